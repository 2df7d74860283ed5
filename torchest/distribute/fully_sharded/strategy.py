"""`FullyShardedStrategy`: for a model that is too large for each replica to hold."""

import dataclasses
import gc
from collections.abc import Callable, Sequence
from typing import ClassVar

from torch import nn

from torchest.cluster.collectives.group import ProcessGroup
from torchest.core.errors import ConfigTypeError
from torchest.core.model_fn import ModelFnModule
from torchest.distribute.engine import Engine, EngineSetup
from torchest.distribute.fully_sharded.sharded_engine import ShardedEngine
from torchest.distribute.fully_sharded.sharded_module import ShardedModule, shard_units
from torchest.distribute.fully_sharded.units import Selector, choose_units
from torchest.distribute.mirrored.strategy import MirroredRuntime, MirroredStrategy
from torchest.distribute.replica import Replica
from torchest.nn.meta_init import Blueprint


class FullyShardedStrategy(MirroredStrategy):
    """Like `MirroredStrategy`, but the replicas divide the weights, gradients and optimizer state.

    The model is cut into units. A unit's weights are gathered only while it runs, and those that
    are in no unit while `model_fn` runs.

    Args:
        num_replicas: As for `MirroredStrategy`.
        num_gpus: As for `MirroredStrategy`.
        shard_modules: The units: classes, the names of classes, or patterns of the modules' names,
            such as `"encoder.layers.*"`. By default, each block that is repeated.
    """

    def __init__(
        self,
        num_replicas: int | None = None,
        *,
        num_gpus: int | None = None,
        shard_modules: Sequence[Selector] | Selector | None = None,
    ) -> None:
        super().__init__(num_replicas, num_gpus=num_gpus)
        given = [shard_modules] if isinstance(shard_modules, str | type) else shard_modules
        is_list = isinstance(given, list | tuple | set)
        if given is not None and not (is_list and all(isinstance(s, str | type) for s in given)):
            raise ConfigTypeError(
                'shard_modules must list classes or names, as in [Block, "encoder.layers.*"], but '
                f"is {shard_modules!r}."
            )
        self._shard_modules = None if given is None else tuple(given)

    def __repr__(self) -> str:
        return super().__repr__().replace("MirroredStrategy", "FullyShardedStrategy")

    @property
    def _runtime(self) -> "FullyShardedRuntime":
        return FullyShardedRuntime(
            self, self._num_replicas, self._num_gpus, None, self._shard_modules
        )


@dataclasses.dataclass(frozen=True)
class FullyShardedRuntime(MirroredRuntime):
    """Shards the model that is trained. A replica that is alone holds all of it."""

    shard_modules: tuple[Selector, ...] | None
    trainers_hold_all: ClassVar[bool] = False

    def prepare_model(self, build: Callable[[], Blueprint], replica: Replica) -> nn.Module:
        for _ in range(2):  # FSDP's nested cycles would keep the model of a lost group alive
            gc.collect()
        blueprint = build()
        units = choose_units(blueprint.model, self.shard_modules)
        if not isinstance(replica.group, ProcessGroup):
            return blueprint.whole().to(replica.device)
        return shard_units(blueprint, units, replica)

    def prepare_module(self, module: ModelFnModule, replica: Replica) -> ModelFnModule:
        return ShardedModule(module, replica) if isinstance(replica.group, ProcessGroup) else module

    def make_engine(self, replica: Replica, setup: EngineSetup) -> Engine:
        if isinstance(setup.module, ShardedModule):
            return ShardedEngine(replica, setup, setup.module)
        return super().make_engine(replica, setup)
