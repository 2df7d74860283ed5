"""Ready-made fully connected networks."""

from collections.abc import Sequence
from typing import Any

from torchest.canned.base_estimator import CannedEstimator, classifier_head
from torchest.canned.head import MEAN, Head, WeightColumn
from torchest.canned.networks import Activation
from torchest.canned.optimizers import OptimizerFactory, OptimizerSpec
from torchest.canned.parts import Columns, DNNPart
from torchest.canned.regression import RegressionHead
from torchest.core.files import PathLike
from torchest.estimator.run_config import RunConfig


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
        loss_reduction: str = MEAN,
        batch_norm: bool = False,
        auc_bins: str = "uniform",
        **options: Any,
    ) -> None:
        head = classifier_head(n_classes, weight_column, label_vocabulary, loss_reduction, auc_bins)
        factory = OptimizerFactory("optimizer", optimizer)
        dnn = DNNPart(feature_columns, factory, hidden_units, activation_fn, dropout, batch_norm)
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
        loss_reduction: str = MEAN,
        batch_norm: bool = False,
        **options: Any,
    ) -> None:
        head = RegressionHead(label_dimension, weight_column, loss_reduction)
        factory = OptimizerFactory("optimizer", optimizer)
        dnn = DNNPart(feature_columns, factory, hidden_units, activation_fn, dropout, batch_norm)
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
        **options: Any,
    ) -> None:
        factory = OptimizerFactory("optimizer", optimizer)
        dnn = DNNPart(feature_columns, factory, hidden_units, activation_fn, dropout, batch_norm)
        super().__init__(head, None, dnn, model_dir, config, **options)
