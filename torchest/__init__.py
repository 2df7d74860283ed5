"""TensorFlow's Estimator and tf.distribute, rebuilt on PyTorch."""

from torchest import data, distribute, export, feature_column, learn, metrics, optim, summary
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
    MismatchError,
    ModelFnError,
    NanLossDuringTrainingError,
    NotFoundError,
    PeerLostError,
    ReplicaError,
    StalledError,
    TorchestError,
)
from torchest.core.estimator_spec import EstimatorSpec, ModeKeys
from torchest.estimator.early_stopping import (
    stop_if_higher_hook,
    stop_if_lower_hook,
    stop_if_no_decrease_hook,
    stop_if_no_increase_hook,
)
from torchest.estimator.estimator import Estimator
from torchest.estimator.hooks import CheckpointSaverListener, Hook, Run
from torchest.estimator.run_config import CoordinatorMode, DistributeConfig, RunConfig
from torchest.estimator.stock_hooks import (
    LoggingTensorHook,
    ProfilerHook,
    StepCounterHook,
    StopAtStepHook,
)
from torchest.estimator.supervised import supervised
from torchest.estimator.warm_start.settings import VocabInfo, WarmStartSettings
from torchest.training.exporters import BestExporter, Exporter, FinalExporter, LatestExporter
from torchest.training.specs import EvalSpec, TrainSpec
from torchest.training.train_and_evaluate import train_and_evaluate
from torchest.verification.verifier import verify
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
    "LoggingTensorHook",
    "LogisticRegressionHead",
    "MismatchError",
    "ModeKeys",
    "ModelFnError",
    "MultiClassHead",
    "MultiHead",
    "MultiLabelHead",
    "NanLossDuringTrainingError",
    "NotFoundError",
    "PeerLostError",
    "PoissonRegressionHead",
    "ProfilerHook",
    "RegressionHead",
    "ReplicaError",
    "Run",
    "RunConfig",
    "StalledError",
    "StepCounterHook",
    "StopAtStepHook",
    "TorchestError",
    "TrainSpec",
    "VocabInfo",
    "WarmStartSettings",
    "__version__",
    "data",
    "distribute",
    "export",
    "feature_column",
    "get_checkpoint_state",
    "latest_checkpoint",
    "learn",
    "list_variables",
    "load_variable",
    "metrics",
    "optim",
    "stop_if_higher_hook",
    "stop_if_lower_hook",
    "stop_if_no_decrease_hook",
    "stop_if_no_increase_hook",
    "summary",
    "supervised",
    "train_and_evaluate",
    "verify",
]
