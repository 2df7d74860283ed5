"""Ready-made wide & deep models (Cheng et al., 2016)."""

from collections.abc import Sequence
from typing import Any

from torchest.canned.base_estimator import CannedEstimator, classifier_head
from torchest.canned.head import MEAN, Head, WeightColumn
from torchest.canned.networks import Activation
from torchest.canned.optimizers import OptimizerFactory, OptimizerSpec
from torchest.canned.parts import Columns, DNNPart, LinearPart
from torchest.canned.regression import RegressionHead
from torchest.core.files import PathLike
from torchest.estimator.run_config import RunConfig
from torchest.feature_column.table_layout import as_columns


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
        loss_reduction: str = MEAN,
        batch_norm: bool = False,
        linear_sparse_combiner: str = "sum",
        auc_bins: str = "uniform",
        **options: Any,
    ) -> None:
        head = classifier_head(n_classes, weight_column, label_vocabulary, loss_reduction, auc_bins)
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
        loss_reduction: str = MEAN,
        batch_norm: bool = False,
        linear_sparse_combiner: str = "sum",
        **options: Any,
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
        **options: Any,
    ) -> None:
        layers = dnn_hidden_units, dnn_activation_fn, dnn_dropout, batch_norm
        linear = _wide(linear_feature_columns, linear_optimizer, linear_sparse_combiner)
        dnn = _deep(dnn_feature_columns, dnn_optimizer, *layers)
        super().__init__(head, linear, dnn, model_dir, config, **options)


def _wide(given: Columns | None, optimizer: OptimizerSpec, combiner: str) -> LinearPart | None:
    if not (columns := as_columns(given or ())):
        return None
    return LinearPart(columns, OptimizerFactory("linear_optimizer", optimizer, lr=0.005), combiner)


def _deep(given: Columns | None, optimizer: OptimizerSpec, *layers: Any) -> DNNPart | None:
    if not (columns := as_columns(given or ())):
        return None
    return DNNPart(columns, OptimizerFactory("dnn_optimizer", optimizer, lr=0.001), *layers)
