"""The `Strategy` base class, `OneDeviceStrategy`, and access to the strategy in scope."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

import torch

from torchest.cluster.launch.environment import read_environment
from torchest.cluster.launch.exit_codes import with_exit_code
from torchest.cluster.topology.task import Task
from torchest.core.errors import ConfigError
from torchest.distribute import context, reduction
from torchest.distribute.context import InputContext, ReplicaContext
from torchest.distribute.input.distributed_dataset import DistributedDataset
from torchest.distribute.input.input_options import InputOptions
from torchest.distribute.reduction import ReduceOp
from torchest.distribute.replica import Replica, RuntimeSettings, pick_gpu, running_replica
from torchest.distribute.runtime import Runtime

T = TypeVar("T")


class Strategy:
    """How a program runs on its replicas. This base class has one replica, on the CPU.

    Every replica runs the whole program, so a value is always this replica's value, and `reduce`
    and `gather` are calls that all replicas make together. A subclass may override
    `_call_for_each_replica` and `_create_variable`.
    """

    @property
    def num_replicas_in_sync(self) -> int:
        """The number of replicas that take each step together."""
        replica = running_replica(self)
        return replica.group.size if replica else 1

    @property
    def worker_devices(self) -> tuple[str, ...]:
        """The device of each of those replicas."""
        return (str(self.device),)

    @property
    def device(self) -> torch.device:
        """The device of this process's replica."""
        replica = running_replica(self)
        return replica.device if replica else self._runtime.device(read_environment().task)

    @contextlib.contextmanager
    def scope(self) -> Iterator["Strategy"]:
        """Makes this the current strategy of the thread, in the cross-replica context."""
        if has_strategy() and get_strategy() is not self:
            raise RuntimeError(
                f"Cannot enter the scope of {self!r} inside that of {get_strategy()!r}."
            )
        frame = context.innermost()
        with context.entered(self, frame.replica if frame and frame.strategy is self else None):
            yield self

    def run(
        self,
        fn: Callable[..., T],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> T:
        """Calls `fn` in this replica's context, and returns its result."""
        with self.scope():
            return self.call_for_each_replica(fn, *args, **(kwargs or {}))

    def call_for_each_replica(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Like `run`, but it must be called inside `scope()`."""
        if get_cross_replica_context() is not self:
            raise RuntimeError(
                "call_for_each_replica must be called inside `with strategy.scope():`, and not "
                "from a function that is already running on a replica."
            )
        return self._call_for_each_replica(fn, *args, **kwargs)

    call_for_each_tower = call_for_each_replica

    def reduce(self, reduce_op: ReduceOp | str, value: Any, axis: int | None = None) -> Any:
        """The sum or the mean of the replicas' values. With `axis=0`, that of all their rows."""
        group = self._runtime.collective_group()
        return reduction.reduce(group, reduce_op, value, axis, self._tape())

    def gather(self, value: Any, axis: int = 0) -> Any:
        """The replicas' values, joined along `axis`."""
        return reduction.gather(self._runtime.collective_group(), value, axis, self._tape())

    def launch(
        self,
        fn: Callable[..., T],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[T]:
        """Runs `fn` in this strategy's scope on every replica, and returns their results by rank.

        It starts the other replicas if no launcher has, and gives them copies of `fn` and its
        arguments. Under any launcher, all start from the chief's state of torch's random generator.
        """
        random_state = torch.get_rng_state()

        def job(replica: Replica) -> list[T]:
            torch.set_rng_state(replica.group.broadcast(random_state))
            return replica.group.all_gather(fn(*args, **(kwargs or {})))

        with with_exit_code():
            return self._runtime.execute(RuntimeSettings(read_environment().task), job)

    def distribute_dataset(
        self, dataset: Any, options: InputOptions | None = None
    ) -> DistributedDataset:
        """Gives each replica an even, contiguous slice of each of the batches in `dataset`."""
        replica = self._runtime.current_replica()
        return DistributedDataset.of_global_batches(replica, dataset, options)

    experimental_distribute_dataset = distribute_dataset

    def distribute_datasets_from_function(
        self, dataset_fn: Callable[[InputContext], Any], options: InputOptions | None = None
    ) -> DistributedDataset:
        """Distributes the per-replica batches that `dataset_fn(input_context)` returns."""
        return DistributedDataset.of_function(self._runtime.current_replica(), dataset_fn, options)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    # What a user's subclass may override.

    def _call_for_each_replica(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        return self._call_for_each_tower(fn, *args, **kwargs)

    def _call_for_each_tower(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        with ReplicaContext(self, self._runtime.current_replica().group.rank):
            return fn(*args, **kwargs)

    def _create_variable(self, next_creator: Callable[..., Any], **kwargs: Any) -> Any:
        return next_creator(**kwargs)

    @property
    def _runtime(self) -> Runtime:
        return Runtime(self)

    def _tape(self) -> reduction.Tape | None:
        """The tape for a collective's backward pass. None outside `run`, where it has none."""
        if not context.is_on_replica():
            return None
        replica = self._runtime.current_replica()
        replica.has_combined = True
        return [] if replica.collectives is None else replica.collectives


def runtime_of(strategy: Strategy) -> Runtime:
    """The `Runtime` of `strategy`. This is a function to keep it out of the public API."""
    return strategy._runtime  # noqa: SLF001


class OneDeviceStrategy(Strategy):
    """One replica, on `device`. By default that is the first GPU if there is one."""

    def __init__(self, device: torch.device | str | None = None) -> None:
        name = str(device).lower().removeprefix("/").removeprefix("device:").replace("gpu", "cuda")
        try:
            self._chosen = None if device is None else torch.device(name)
        except RuntimeError:
            raise ConfigError(f'{device!r} is not a device. Use "cpu" or "cuda:0".') from None

    @property
    def _runtime(self) -> Runtime:
        return _OneDeviceRuntime(self, self._chosen)

    def __repr__(self) -> str:
        return f"OneDeviceStrategy({repr(str(self._chosen)) if self._chosen else ''})"


@dataclasses.dataclass(frozen=True)
class _OneDeviceRuntime(Runtime):
    chosen: torch.device | None

    def device(self, task: Task) -> torch.device:
        device = self.chosen or torch.device("cuda" if torch.cuda.is_available() else "cpu")
        if device.type == "cuda":
            return pick_gpu(task.local_rank if device.index is None else device.index, task)
        return torch.device("cpu") if device.type == "cpu" else device


_DEFAULT = context.Frame(_strategy := Strategy(), ReplicaContext(_strategy, 0))


def get_strategy() -> Strategy:
    """The strategy in scope, or else the default one, which has a single replica."""
    return cast(Strategy, (context.innermost() or _DEFAULT).strategy)


def has_strategy() -> bool:
    """Whether a strategy other than the default one is in scope."""
    return get_strategy() is not _DEFAULT.strategy


def get_replica_context() -> ReplicaContext | None:
    """The current replica's context, or None in a scope but outside `Strategy.run`."""
    return (context.innermost() or _DEFAULT).replica


def get_cross_replica_context() -> Strategy | None:
    """The strategy in scope, or None in a replica context."""
    return get_strategy() if get_replica_context() is None else None
