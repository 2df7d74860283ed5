"""TensorFlow's Estimator and tf.distribute, rebuilt on PyTorch."""

from torchest import data, distribute, metrics, summary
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
from torchest.training.specs import EvalSpec, TrainSpec
from torchest.version import __version__

__all__ = [
    "CheckpointError",
    "CheckpointSaverListener",
    "CheckpointState",
    "ClusterError",
    "ClusterSpec",
    "ConfigError",
    "CoordinatorMode",
    "DistributeConfig",
    "Estimator",
    "EstimatorSpec",
    "EvalSpec",
    "Hook",
    "InputError",
    "ModeKeys",
    "ModelFnError",
    "NanLossDuringTrainingError",
    "NotFoundError",
    "PeerLostError",
    "ReplicaError",
    "Run",
    "RunConfig",
    "TorchestError",
    "TrainSpec",
    "__version__",
    "data",
    "distribute",
    "get_checkpoint_state",
    "latest_checkpoint",
    "list_variables",
    "load_variable",
    "metrics",
    "summary",
    "supervised",
    "train_and_evaluate",
]
