"""What the ready-made estimators share."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torchest.canned.classification import BinaryClassHead, MultiClassHead
from torchest.canned.encoding import encoding_once
from torchest.canned.head import Head, SingleHead, WeightColumn
from torchest.canned.networks import SumOfLogits
from torchest.canned.parts import DNNPart, LinearPart, Part
from torchest.canned.regression import RegressionHead
from torchest.canned.tensorflow_names import tensorflow_names
from torchest.core import files
from torchest.core.checks import check_int
from torchest.core.errors import ConfigError, ConfigTypeError
from torchest.core.spec import EstimatorSpec, ModeKeys
from torchest.estimator.estimator import Estimator
from torchest.estimator.run_config import RunConfig
from torchest.feature_column import FeatureEncoder


class CannedEstimator(Estimator):
    """An `Estimator` of a head on a wide part, a deep part, or the sum of both."""

    _other_names = staticmethod(tensorflow_names)

    def __init__(
        self,
        head: Head,
        linear: LinearPart | None,
        dnn: DNNPart | None,
        model_dir: files.PathLike | None,
        config: RunConfig | None,
        *,
        encode_once: bool = True,
        **options: Any,
    ) -> None:
        if not isinstance(head, Head):
            raise ConfigTypeError(
                f"head must be a head, such as te.RegressionHead(), not {head!r}."
            )
        parts = {name: part for name, part in (("linear", linear), ("dnn", dnn)) if part}
        if not parts:
            raise ConfigError("Give linear_feature_columns, dnn_feature_columns or both.")
        super().__init__(
            functools.partial(_model_fn, head),
            model_dir,
            config,
            model=functools.partial(_build_model, parts, head.logits_dimension),
            optimizer=functools.partial(_build_optimizers, parts),
            **options,
        )
        self._encode_once = encode_once
        self._kept = _features_read_by(head)
        self._encoder = FeatureEncoder(
            dense=dnn.columns if dnn else (),
            linear=linear.columns if linear else (),
            sparse_combiner=linear.combiner if linear else "sum",
            keep=self._kept or (),
        )

    @property
    def feature_encoder(self) -> FeatureEncoder:
        """Encodes features ahead of this estimator's model, as in `dataset.map(encoder)`."""
        return self._encoder

    def _training_job(self, input_fn: Any, *others: Any, **named: Any) -> Any:
        return super()._training_job(self._prepared(input_fn), *others, **named)

    def _evaluation(self, input_fn: Any, *others: Any, **named: Any) -> Any:
        return super()._evaluation(self._prepared(input_fn), *others, **named)

    def _prepared(self, input_fn: Any) -> Any:
        return encoding_once(input_fn, self._encoder, self._kept) if self._encode_once else input_fn


def classifier_head(
    n_classes: int,
    weight_column: WeightColumn,
    label_vocabulary: Sequence[str] | None,
    loss_reduction: str,
) -> Head:
    """The head of a classifier: one logit for two classes, and otherwise one for each."""
    check_int("n_classes", n_classes, 2)
    if n_classes == 2:
        return BinaryClassHead(weight_column, None, label_vocabulary, loss_reduction)
    return MultiClassHead(n_classes, weight_column, label_vocabulary, loss_reduction)


def _features_read_by(head: Head) -> list[str] | None:
    """The raw features that `head` reads, or None if the user's code in it might read any."""
    if type(head) not in (BinaryClassHead, MultiClassHead, RegressionHead):
        return None
    assert isinstance(head, SingleHead)
    if head._loss_fn is not None:
        return None
    return [head.weight_column.key] if head.weight_column else []


def _model_fn(
    head: Head, features: Any, labels: Any, mode: ModeKeys, model: SumOfLogits
) -> EstimatorSpec:
    return head.create_estimator_spec(features, mode, model(features), labels)


def _build_model(parts: Mapping[str, Part], units: int, params: Any, config: Any) -> SumOfLogits:
    return SumOfLogits({name: part.build(units, params, config) for name, part in parts.items()})


def _build_optimizers(
    parts: Mapping[str, Part], model: SumOfLogits, params: Any, config: Any
) -> dict[str, torch.optim.Optimizer]:
    return {name: part.optimizer(model[name], params, config) for name, part in parts.items()}
