"""The ready-made estimators: linear models, networks, and wide & deep (Cheng et al., 2016)."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import torch
from typing_extensions import Unpack

from torchest.canned.classification import BinaryClassHead, MultiClassHead
from torchest.canned.encoding import BatchEncoding, encoding_once
from torchest.canned.head import SUM_OVER_BATCH_SIZE, Head, WeightColumn
from torchest.canned.manual_backward import ManualBackward
from torchest.canned.networks import Activation, SumOfLogits
from torchest.canned.optimizers import OptimizerFactory, OptimizerSpec
from torchest.canned.parts import Columns, DNNPart, LinearPart, ModelPart
from torchest.canned.regression import RegressionHead
from torchest.canned.tensorflow_names import tensorflow_names
from torchest.core.checks import check_int
from torchest.core.errors import ConfigError, ConfigTypeError
from torchest.core.estimator_spec import EstimatorSpec, ModeKeys
from torchest.core.files import PathLike
from torchest.estimator.estimator import Estimator
from torchest.estimator.factories import Factory
from torchest.estimator.run_config import RunConfig
from torchest.estimator.warm_start.settings import WarmStartSettings
from torchest.feature_column import FeatureEncoder
from torchest.feature_column.table_layout import as_columns
from torchest.nn.row_access import ReadRows
from torchest.step.shortcut import AsTensors, ReadyMadeModelFn, Shortcut


class _EstimatorOptions(TypedDict, total=False):
    params: Any
    warm_start_from: PathLike | WarmStartSettings | None
    lr_scheduler: Factory | None
    lr_scheduler_interval: str


class CannedOptions(_EstimatorOptions, total=False):
    """The options that every ready-made estimator takes, named for type checkers."""

    encode_once: bool


class CannedEstimator(Estimator):
    """An `Estimator` of a head on a wide part, a deep part, or the sum of both."""

    _other_names = staticmethod(tensorflow_names)

    def __init__(
        self,
        head: Head,
        linear: LinearPart | None,
        dnn: DNNPart | None,
        model_dir: PathLike | None,
        config: RunConfig | None,
        *,
        encode_once: bool = True,
        **options: Unpack[_EstimatorOptions],
    ) -> None:
        if not isinstance(head, Head):
            raise ConfigTypeError(
                f"head must be a head, such as te.RegressionHead(), not {head!r}."
            )
        parts = {name: part for name, part in (("linear", linear), ("dnn", dnn)) if part}
        if not parts:
            raise ConfigError("Give linear_feature_columns, dnn_feature_columns or both.")
        super().__init__(
            _ModelFn(head),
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
        self._make_encoder()  # validates the columns early
        if encode_once:
            prepare = functools.partial(encoding_once, self._make_encoder, kept)
            self._job_context.prepare_input = prepare

    @property
    def feature_encoder(self) -> FeatureEncoder:
        """Encodes features ahead of this estimator's model, as in `dataset.map(encoder)`."""
        return self._make_encoder()


class LinearClassifier(CannedEstimator):
    """Logistic regression, or softmax regression for more than two classes.

    Args:
        feature_columns: Columns of any kind.
        model_dir: As for `Estimator`.
        n_classes: The number of classes.
        weight_column: The feature that weights each row: its name, or a `numeric_column`.
        label_vocabulary: The classes' names, if the labels are text.
        optimizer: `"Adagrad"`, `"Adam"`, `"Ftrl"`, `"RMSProp"` or `"SGD"`, at a rate of 0.2; a dict
            of such a `type` and its options; or a factory as for `Estimator`.
        config: As for `Estimator`.
        loss_reduction: `"sum_over_batch_size"` or `"sum"`.
        sparse_combiner: How to combine a row's ids within a column; see `embedding_column`.
        auc_bins: For two classes: as for `BinaryClassHead`. Choose `"logit"` for rare events.
        options: Further arguments of `Estimator`, such as `params` and `lr_scheduler`. Also
            `encode_once=False`, to encode even a `Dataset` in memory batch by batch.
    """

    def __init__(
        self,
        feature_columns: Columns,
        model_dir: PathLike | None = None,
        n_classes: int = 2,
        weight_column: WeightColumn = None,
        label_vocabulary: Sequence[str] | None = None,
        optimizer: OptimizerSpec = "Ftrl",
        config: RunConfig | None = None,
        *,
        loss_reduction: str = SUM_OVER_BATCH_SIZE,
        sparse_combiner: str = "sum",
        auc_bins: str = "uniform",
        **options: Unpack[CannedOptions],
    ) -> None:
        head = _class_head(n_classes, weight_column, label_vocabulary, loss_reduction, auc_bins)
        linear = _linear(feature_columns, optimizer, sparse_combiner)
        super().__init__(head, linear, None, model_dir, config, **options)


class LinearRegressor(CannedEstimator):
    """Linear regression of `label_dimension` numbers. See `LinearClassifier` for the rest."""

    def __init__(
        self,
        feature_columns: Columns,
        model_dir: PathLike | None = None,
        label_dimension: int = 1,
        weight_column: WeightColumn = None,
        optimizer: OptimizerSpec = "Ftrl",
        config: RunConfig | None = None,
        *,
        loss_reduction: str = SUM_OVER_BATCH_SIZE,
        sparse_combiner: str = "sum",
        **options: Unpack[CannedOptions],
    ) -> None:
        head = RegressionHead(label_dimension, weight_column, loss_reduction)
        linear = _linear(feature_columns, optimizer, sparse_combiner)
        super().__init__(head, linear, None, model_dir, config, **options)


class LinearEstimator(CannedEstimator):
    """A linear model with any head. See `LinearClassifier` for the other arguments."""

    def __init__(
        self,
        head: Head,
        feature_columns: Columns,
        model_dir: PathLike | None = None,
        optimizer: OptimizerSpec = "Ftrl",
        config: RunConfig | None = None,
        sparse_combiner: str = "sum",
        **options: Unpack[CannedOptions],
    ) -> None:
        linear = _linear(feature_columns, optimizer, sparse_combiner)
        super().__init__(head, linear, None, model_dir, config, **options)


class DNNClassifier(CannedEstimator):
    """A fully connected network that chooses among classes.

    See `LinearClassifier` for the arguments that are not listed here.

    Args:
        hidden_units: The width of each hidden layer.
        feature_columns: Numeric, bucketized, indicator and embedding columns.
        optimizer: As for `LinearClassifier`, but a named one has a rate of 0.001 (SGD: 0.01).
        activation_fn: A function, or the name of a common one in `torch.nn.functional`.
        dropout: The share of each hidden layer's values to drop in training.
        batch_norm: Whether to normalize after each hidden layer.
    """

    def __init__(
        self,
        hidden_units: Sequence[int],
        feature_columns: Columns,
        model_dir: PathLike | None = None,
        n_classes: int = 2,
        weight_column: WeightColumn = None,
        label_vocabulary: Sequence[str] | None = None,
        optimizer: OptimizerSpec = "Adagrad",
        activation_fn: Activation | str | None = "relu",
        dropout: float | None = None,
        config: RunConfig | None = None,
        *,
        loss_reduction: str = SUM_OVER_BATCH_SIZE,
        batch_norm: bool = False,
        auc_bins: str = "uniform",
        **options: Unpack[CannedOptions],
    ) -> None:
        head = _class_head(n_classes, weight_column, label_vocabulary, loss_reduction, auc_bins)
        dnn = _dnn(feature_columns, optimizer, hidden_units, activation_fn, dropout, batch_norm)
        super().__init__(head, None, dnn, model_dir, config, **options)


class DNNRegressor(CannedEstimator):
    """A network that predicts `label_dimension` numbers. See `DNNClassifier` for the rest."""

    def __init__(
        self,
        hidden_units: Sequence[int],
        feature_columns: Columns,
        model_dir: PathLike | None = None,
        label_dimension: int = 1,
        weight_column: WeightColumn = None,
        optimizer: OptimizerSpec = "Adagrad",
        activation_fn: Activation | str | None = "relu",
        dropout: float | None = None,
        config: RunConfig | None = None,
        *,
        loss_reduction: str = SUM_OVER_BATCH_SIZE,
        batch_norm: bool = False,
        **options: Unpack[CannedOptions],
    ) -> None:
        head = RegressionHead(label_dimension, weight_column, loss_reduction)
        dnn = _dnn(feature_columns, optimizer, hidden_units, activation_fn, dropout, batch_norm)
        super().__init__(head, None, dnn, model_dir, config, **options)


class DNNEstimator(CannedEstimator):
    """A fully connected network with any head. See `DNNClassifier` for the other arguments."""

    def __init__(
        self,
        head: Head,
        hidden_units: Sequence[int],
        feature_columns: Columns,
        model_dir: PathLike | None = None,
        optimizer: OptimizerSpec = "Adagrad",
        activation_fn: Activation | str | None = "relu",
        dropout: float | None = None,
        config: RunConfig | None = None,
        *,
        batch_norm: bool = False,
        **options: Unpack[CannedOptions],
    ) -> None:
        dnn = _dnn(feature_columns, optimizer, hidden_units, activation_fn, dropout, batch_norm)
        super().__init__(head, None, dnn, model_dir, config, **options)


class DNNLinearCombinedClassifier(CannedEstimator):
    """A classifier whose logits are the sum of a linear model's and a network's.

    The `linear_` arguments are `LinearClassifier`'s, and the `dnn_` ones `DNNClassifier`'s. Either
    part may have no columns. Named optimizers have rates of 0.005 (linear) and 0.001 (dnn).
    """

    def __init__(
        self,
        model_dir: PathLike | None = None,
        linear_feature_columns: Columns | None = None,
        linear_optimizer: OptimizerSpec = "Ftrl",
        dnn_feature_columns: Columns | None = None,
        dnn_optimizer: OptimizerSpec = "Adagrad",
        dnn_hidden_units: Sequence[int] | None = None,
        dnn_activation_fn: Activation | str | None = "relu",
        dnn_dropout: float | None = None,
        n_classes: int = 2,
        weight_column: WeightColumn = None,
        label_vocabulary: Sequence[str] | None = None,
        config: RunConfig | None = None,
        *,
        loss_reduction: str = SUM_OVER_BATCH_SIZE,
        batch_norm: bool = False,
        linear_sparse_combiner: str = "sum",
        auc_bins: str = "uniform",
        **options: Unpack[CannedOptions],
    ) -> None:
        head = _class_head(n_classes, weight_column, label_vocabulary, loss_reduction, auc_bins)
        layers = dnn_hidden_units, dnn_activation_fn, dnn_dropout, batch_norm
        linear = _wide(linear_feature_columns, linear_optimizer, linear_sparse_combiner)
        dnn = _deep(dnn_feature_columns, dnn_optimizer, *layers)
        super().__init__(head, linear, dnn, model_dir, config, **options)


class DNNLinearCombinedRegressor(CannedEstimator):
    """Wide & deep regression. See `DNNLinearCombinedClassifier` for the arguments."""

    def __init__(
        self,
        model_dir: PathLike | None = None,
        linear_feature_columns: Columns | None = None,
        linear_optimizer: OptimizerSpec = "Ftrl",
        dnn_feature_columns: Columns | None = None,
        dnn_optimizer: OptimizerSpec = "Adagrad",
        dnn_hidden_units: Sequence[int] | None = None,
        dnn_activation_fn: Activation | str | None = "relu",
        dnn_dropout: float | None = None,
        label_dimension: int = 1,
        weight_column: WeightColumn = None,
        config: RunConfig | None = None,
        *,
        loss_reduction: str = SUM_OVER_BATCH_SIZE,
        batch_norm: bool = False,
        linear_sparse_combiner: str = "sum",
        **options: Unpack[CannedOptions],
    ) -> None:
        head = RegressionHead(label_dimension, weight_column, loss_reduction)
        layers = dnn_hidden_units, dnn_activation_fn, dnn_dropout, batch_norm
        linear = _wide(linear_feature_columns, linear_optimizer, linear_sparse_combiner)
        dnn = _deep(dnn_feature_columns, dnn_optimizer, *layers)
        super().__init__(head, linear, dnn, model_dir, config, **options)


class DNNLinearCombinedEstimator(CannedEstimator):
    """Wide & deep with any head. See `DNNLinearCombinedClassifier` for the other arguments."""

    def __init__(
        self,
        head: Head,
        model_dir: PathLike | None = None,
        linear_feature_columns: Columns | None = None,
        linear_optimizer: OptimizerSpec = "Ftrl",
        dnn_feature_columns: Columns | None = None,
        dnn_optimizer: OptimizerSpec = "Adagrad",
        dnn_hidden_units: Sequence[int] | None = None,
        dnn_activation_fn: Activation | str | None = "relu",
        dnn_dropout: float | None = None,
        config: RunConfig | None = None,
        batch_norm: bool = False,
        linear_sparse_combiner: str = "sum",
        **options: Unpack[CannedOptions],
    ) -> None:
        layers = dnn_hidden_units, dnn_activation_fn, dnn_dropout, batch_norm
        linear = _wide(linear_feature_columns, linear_optimizer, linear_sparse_combiner)
        dnn = _deep(dnn_feature_columns, dnn_optimizer, *layers)
        super().__init__(head, linear, dnn, model_dir, config, **options)


def _linear(columns: Columns, optimizer: OptimizerSpec, combiner: str) -> LinearPart:
    return LinearPart(columns, OptimizerFactory("optimizer", optimizer, lr=0.2), combiner)


def _dnn(columns: Columns, optimizer: OptimizerSpec, *layers: Any) -> DNNPart:
    return DNNPart(columns, OptimizerFactory("optimizer", optimizer), *layers)


def _wide(given: Columns | None, optimizer: OptimizerSpec, combiner: str) -> LinearPart | None:
    if not (columns := as_columns(given or ())):
        return None
    return LinearPart(columns, OptimizerFactory("linear_optimizer", optimizer, lr=0.005), combiner)


def _deep(given: Columns | None, optimizer: OptimizerSpec, *layers: Any) -> DNNPart | None:
    if not (columns := as_columns(given or ())):
        return None
    return DNNPart(columns, OptimizerFactory("dnn_optimizer", optimizer, lr=0.001), *layers)


def _class_head(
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


class _ModelFn(ReadyMadeModelFn):
    def __init__(self, head: Head) -> None:
        self._head = head

    def __call__(
        self, features: Any, labels: Any, mode: ModeKeys, model: SumOfLogits
    ) -> EstimatorSpec:
        return self._head.create_estimator_spec(features, mode, model(features), labels)

    def by_hand(self, model: Any, read_rows: ReadRows) -> Shortcut | None:
        is_covered = ManualBackward.covers(model, self._head)
        return ManualBackward(model, self._head, read_rows) if is_covered else None

    def as_tensors(self, model: Any) -> AsTensors | None:
        kept = self._head.features_read()
        is_known = "dnn" not in model or model["dnn"].has_stock_activation
        return BatchEncoding(model, kept) if kept is not None and is_known else None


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
