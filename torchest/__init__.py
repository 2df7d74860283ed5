"""TensorFlow's Estimator and tf.distribute, rebuilt on PyTorch."""

from torchest import data, distribute, feature_column, metrics, optim, summary
from torchest.canned import (
    BinaryClassHead,
    DNNClassifier,
    DNNEstimator,
    DNNLinearCombinedClassifier,
    DNNLinearCombinedEstimator,
    DNNLinearCombinedRegressor,
    DNNRegressor,
    Head,
    LinearClassifier,
    LinearEstimator,
    LinearRegressor,
    LogisticRegressionHead,
    MultiClassHead,
    MultiHead,
    MultiLabelHead,
    PoissonRegressionHead,
    RegressionHead,
)
from torchest.checkpoint import (
    CheckpointState,
    get_checkpoint_state,
    latest_checkpoint,
    list_variables,
    load_variable,
)
from torchest.cluster import ClusterSpec
from torchest.core.errors import (
    CheckpointError,
    ClusterError,
    ConfigError,
    ExportError,
    InputError,
    ModelFnError,
    NanLossDuringTrainingError,
    NotFoundError,
    PeerLostError,
    ReplicaError,
    TorchestError,
)
from torchest.core.spec import EstimatorSpec, ModeKeys
from torchest.estimator.estimator import Estimator
from torchest.estimator.hooks import CheckpointSaverListener, Hook, Run
from torchest.estimator.run_config import CoordinatorMode, DistributeConfig, RunConfig
from torchest.estimator.supervised import supervised
from torchest.training.coordinator import train_and_evaluate
from torchest.training.exporters import BestExporter, Exporter, FinalExporter, LatestExporter
from torchest.training.specs import EvalSpec, TrainSpec
from torchest.version import __version__

__all__ = [
    "BestExporter",
    "BinaryClassHead",
    "CheckpointError",
    "CheckpointSaverListener",
    "CheckpointState",
    "ClusterError",
    "ClusterSpec",
    "ConfigError",
    "CoordinatorMode",
    "DNNClassifier",
    "DNNEstimator",
    "DNNLinearCombinedClassifier",
    "DNNLinearCombinedEstimator",
    "DNNLinearCombinedRegressor",
    "DNNRegressor",
    "DistributeConfig",
    "Estimator",
    "EstimatorSpec",
    "EvalSpec",
    "ExportError",
    "Exporter",
    "FinalExporter",
    "Head",
    "Hook",
    "InputError",
    "LatestExporter",
    "LinearClassifier",
    "LinearEstimator",
    "LinearRegressor",
    "LogisticRegressionHead",
    "ModeKeys",
    "ModelFnError",
    "MultiClassHead",
    "MultiHead",
    "MultiLabelHead",
    "NanLossDuringTrainingError",
    "NotFoundError",
    "PeerLostError",
    "PoissonRegressionHead",
    "RegressionHead",
    "ReplicaError",
    "Run",
    "RunConfig",
    "TorchestError",
    "TrainSpec",
    "__version__",
    "data",
    "distribute",
    "feature_column",
    "get_checkpoint_state",
    "latest_checkpoint",
    "list_variables",
    "load_variable",
    "metrics",
    "optim",
    "summary",
    "supervised",
    "train_and_evaluate",
]
