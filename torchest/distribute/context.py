"""The current strategy, and whether code runs in a replica or cross-replica context."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

from torchest.core.errors import ConfigError
from torchest.distribute.reduction import ReduceOp

T = TypeVar("T")


class StrategyLike(Protocol):
    """The part of `Strategy` that the modules below it use."""

    @property
    def num_replicas_in_sync(self) -> int: ...

    @property
    def worker_devices(self) -> tuple[str, ...]: ...

    def reduce(self, reduce_op: ReduceOp | str, value: Any, axis: int | None = None) -> Any: ...

    def gather(self, value: Any, axis: int = 0) -> Any: ...


class Frame(NamedTuple):
    """A strategy, and its replica context, or None for the cross-replica context."""

    strategy: StrategyLike
    replica: "ReplicaContext | None"


class _Stack(threading.local):
    def __init__(self) -> None:
        self.frames: list[Frame] = []


_stack = _Stack()


def innermost() -> Frame | None:
    """The frame that this thread entered last, if any."""
    return _stack.frames[-1] if _stack.frames else None


def is_on_replica() -> bool:
    """Whether this thread runs a replica's function, perhaps by way of `merge_call`."""
    return any(frame.replica is not None for frame in _stack.frames)


@contextlib.contextmanager
def entered(strategy: StrategyLike, replica: "ReplicaContext | None" = None) -> Iterator[None]:
    """Makes `strategy` and `replica` current in this thread."""
    _stack.frames.append(Frame(strategy, replica))
    try:
        yield
    finally:
        _stack.frames.pop()


class ReplicaContext:
    """One replica's id and collectives. Entering it makes it the current context.

    Every replica must make the same calls to `merge_call`, `all_reduce` and `all_gather`.
    Gradients flow through the last two, so every replica must run backward through them as well.
    """

    def __init__(
        self,
        strategy: StrategyLike,
        replica_id_in_sync_group: int = 0,
        *,
        tower_id: int | None = None,
    ) -> None:
        self.strategy = strategy
        self.replica_id_in_sync_group = replica_id_in_sync_group if tower_id is None else tower_id

    @property
    def tower_id(self) -> int:
        """TensorFlow 1's name for `replica_id_in_sync_group`."""
        return self.replica_id_in_sync_group

    @property
    def num_replicas_in_sync(self) -> int:
        """The number of replicas that take each step together."""
        return self.strategy.num_replicas_in_sync

    def __enter__(self) -> "ReplicaContext":
        _stack.frames.append(Frame(self.strategy, self))
        return self

    def __exit__(self, *exception: object) -> None:
        _stack.frames.pop()

    def merge_call(self, merge_fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Calls `merge_fn(strategy, *args, **kwargs)` in the cross-replica context.

        It runs in each replica's process, on that replica's arguments. TensorFlow 2's spelling,
        `merge_call(fn, args=(...), kwargs={...})`, works too.
        """
        if not args and kwargs.keys() <= {"args", "kwargs"}:
            args, kwargs = kwargs.get("args", ()), kwargs.get("kwargs") or {}
        with entered(self.strategy):
            return merge_fn(self.strategy, *args, **kwargs)

    def all_reduce(self, reduce_op: ReduceOp | str, value: Any) -> Any:
        """The sum or the mean of every replica's `value`: a tensor, or a nest or list of them."""
        with self:
            return self.strategy.reduce(reduce_op, value)

    def all_gather(self, value: Any, axis: int = 0) -> Any:
        """Every replica's `value`, joined along `axis`. The lengths may differ on that axis."""
        with self:
            return self.strategy.gather(value, axis)


@dataclass(frozen=True)
class InputContext:
    """Tells an input function which shard of the data to read."""

    num_input_pipelines: int = 1
    input_pipeline_id: int = 0
    num_replicas_in_sync: int = 1

    def get_per_replica_batch_size(self, global_batch_size: int) -> int:
        """Each replica's share of `global_batch_size`, which must divide evenly."""
        if global_batch_size % self.num_replicas_in_sync:
            raise ConfigError(
                f"A global batch of {global_batch_size} does not divide between "
                f"{self.num_replicas_in_sync} replicas. Choose a multiple of that, or return "
                "global batches without input_context, which may have any size."
            )
        return global_batch_size // self.num_replicas_in_sync
