"""What the ready-made estimators share."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torchest.canned.classification import BinaryClassHead, MultiClassHead
from torchest.canned.encoding import encoding_once
from torchest.canned.head import Head, WeightColumn
from torchest.canned.networks import SumOfLogits
from torchest.canned.parts import DNNPart, LinearPart, ModelPart
from torchest.canned.tensorflow_names import tensorflow_names
from torchest.core import files
from torchest.core.checks import check_int
from torchest.core.errors import ConfigError, ConfigTypeError
from torchest.core.estimator_spec import EstimatorSpec, ModeKeys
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
            model=functools.partial(_build_model, parts, head),
            optimizer=functools.partial(_build_optimizers, parts),
            **options,
        )
        kept = head.features_read()
        self._make_encoder = functools.partial(
            FeatureEncoder,
            dense=dnn.columns if dnn else (),
            linear=linear.columns if linear else (),
            sparse_combiner=linear.combiner if linear else "sum",
            keep=kept or (),
        )
        self._make_encoder()  # refuses columns that clash now, and not when training starts
        if encode_once:
            prepare = functools.partial(_encoding_once, self._make_encoder, kept)
            self._job_context.prepare_input = prepare

    @property
    def feature_encoder(self) -> FeatureEncoder:
        """Encodes features ahead of this estimator's model, as in `dataset.map(encoder)`."""
        return self._make_encoder()


def _encoding_once(
    make_encoder: Callable[[], FeatureEncoder],
    kept: list[str] | None,
    input_fn: Any,
    mode: ModeKeys,
) -> Any:
    # Evaluation keeps the raw features, so that a layer can convert those of another type.
    return encoding_once(input_fn, make_encoder(), kept if mode is ModeKeys.TRAIN else None)


def classifier_head(
    n_classes: int,
    weight_column: WeightColumn,
    label_vocabulary: Sequence[str] | None,
    loss_reduction: str,
    auc_bins: str,
) -> Head:
    """The head of a classifier: one logit for two classes, and otherwise one for each."""
    check_int("n_classes", n_classes, 2)
    if n_classes == 2:
        return BinaryClassHead(
            weight_column, None, label_vocabulary, loss_reduction, auc_bins=auc_bins
        )
    if auc_bins != "uniform":
        raise ConfigError(f"auc_bins is for two classes, but n_classes is {n_classes}. Remove it.")
    return MultiClassHead(n_classes, weight_column, label_vocabulary, loss_reduction)


def _model_fn(
    head: Head, features: Any, labels: Any, mode: ModeKeys, model: SumOfLogits
) -> EstimatorSpec:
    return head.create_estimator_spec(features, mode, model(features), labels)


def _build_model(
    parts: Mapping[str, ModelPart], head: Head, params: Any, config: Any
) -> SumOfLogits:
    units = head.logits_dimension
    built = {name: part.build(units, params, config) for name, part in parts.items()}
    return SumOfLogits(built, head.describe())


def _build_optimizers(
    parts: Mapping[str, ModelPart], model: SumOfLogits, params: Any, config: Any
) -> dict[str, torch.optim.Optimizer]:
    return {name: part.optimizer(model[name], params, config) for name, part in parts.items()}
