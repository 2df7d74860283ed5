"""Strategies: how one program runs on many replicas. One process is one replica."""

from torchest.data.tensor_spec import TensorSpec
from torchest.distribute.context import InputContext, ReplicaContext
from torchest.distribute.fully_sharded.strategy import FullyShardedStrategy
from torchest.distribute.input.distributed_dataset import (
    DistributedDataset,
    DistributedIterator,
    Optional,
)
from torchest.distribute.input.input_options import (
    InputOptions,
    InputReplicationMode,
    InputWorkers,
)
from torchest.distribute.mirrored.strategy import MirroredStrategy
from torchest.distribute.parameter_server.coordinator import ClusterCoordinator, RemoteValue
from torchest.distribute.parameter_server.endpoint import Server
from torchest.distribute.parameter_server.executor import PerWorkerValues, SharedModel
from torchest.distribute.parameter_server.strategy import ParameterServerStrategy
from torchest.distribute.reduction import ReduceOp
from torchest.distribute.strategy import (
    OneDeviceStrategy,
    Strategy,
    get_cross_replica_context,
    get_replica_context,
    get_strategy,
    has_strategy,
)
from torchest.distribute.variables import (
    Variable,
    VariableAggregation,
    VariableSynchronization,
    variable,
)
from torchest.nn.dynamic.dynamic_embedding import DynamicEmbedding
from torchest.nn.embedding import Embedding, EmbeddingBag

MultiWorkerMirroredStrategy = MirroredStrategy

# TensorFlow 1 called a replica a tower.
DistributionStrategy = Strategy
TowerContext = ReplicaContext
get_cross_tower_context = get_cross_replica_context
get_distribution_strategy = get_strategy
get_tower_context = get_replica_context
has_distribution_strategy = has_strategy

__all__ = [
    "ClusterCoordinator",
    "DistributedDataset",
    "DistributedIterator",
    "DistributionStrategy",
    "DynamicEmbedding",
    "Embedding",
    "EmbeddingBag",
    "FullyShardedStrategy",
    "InputContext",
    "InputOptions",
    "InputReplicationMode",
    "InputWorkers",
    "MirroredStrategy",
    "MultiWorkerMirroredStrategy",
    "OneDeviceStrategy",
    "Optional",
    "ParameterServerStrategy",
    "PerWorkerValues",
    "ReduceOp",
    "RemoteValue",
    "ReplicaContext",
    "Server",
    "SharedModel",
    "Strategy",
    "TensorSpec",
    "TowerContext",
    "Variable",
    "VariableAggregation",
    "VariableSynchronization",
    "get_cross_replica_context",
    "get_cross_tower_context",
    "get_distribution_strategy",
    "get_replica_context",
    "get_strategy",
    "get_tower_context",
    "has_distribution_strategy",
    "has_strategy",
    "variable",
]
