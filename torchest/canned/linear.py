"""Ready-made linear models."""

from collections.abc import Sequence
from typing import Any

from torchest.canned.base_estimator import CannedEstimator, classifier_head
from torchest.canned.head import MEAN, Head, WeightColumn
from torchest.canned.optimizers import OptimizerFactory, OptimizerSpec
from torchest.canned.parts import Columns, LinearPart
from torchest.canned.regression import RegressionHead
from torchest.core.files import PathLike
from torchest.estimator.run_config import RunConfig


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
        loss_reduction: str = MEAN,
        sparse_combiner: str = "sum",
        auc_bins: str = "uniform",
        **options: Any,
    ) -> None:
        head = classifier_head(n_classes, weight_column, label_vocabulary, loss_reduction, auc_bins)
        linear = _part(feature_columns, optimizer, sparse_combiner)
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
        loss_reduction: str = MEAN,
        sparse_combiner: str = "sum",
        **options: Any,
    ) -> None:
        head = RegressionHead(label_dimension, weight_column, loss_reduction)
        linear = _part(feature_columns, optimizer, sparse_combiner)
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
        **options: Any,
    ) -> None:
        linear = _part(feature_columns, optimizer, sparse_combiner)
        super().__init__(head, linear, None, model_dir, config, **options)


def _part(columns: Columns, optimizer: OptimizerSpec, combiner: str) -> LinearPart:
    return LinearPart(columns, OptimizerFactory("optimizer", optimizer, lr=0.2), combiner)
