"""The group of synchronous replicas, and what they can do together."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from torchest.cluster.collectives.shared_memory import SharedMemory
from torchest.cluster.health.watchdog import Watchdog
from torchest.cluster.transport import pickling
from torchest.core import progress
from torchest.core.errors import TorchestError
from torchest.core.torch_internals import collective_count

T = TypeVar("T")

_INLINE_BYTES = 504  # an object this small travels with its length, in one collective


class Group:
    """The group of one replica. It is also the interface of larger groups.

    Attributes:
        members: The trainers that take part, by their ranks in the whole cluster.
        watchdog: Watches the other members.
        has_applicants: On the chief, whether a trainer that is no member is waiting to join.
        will_regroup: Set it to say that the job goes on in a new group when this one ends.
        is_broken: Whether one of its collectives has failed.
        mesh: The group as a `DeviceMesh`, once a model has been sharded over it.
        waited_secs: The time that this replica has spent in its collectives.
    """

    rank = 0
    size = 1
    members: Sequence[int] = (0,)
    watchdog: Watchdog | None = None
    mesh: Any = None
    waited_secs = 0.0
    has_applicants = will_regroup = is_broken = False

    def all_gather(self, value: T) -> list[T]:
        """Every replica's `value`, by rank."""
        return [value]

    def broadcast(self, value: T, source: int = 0) -> T:
        """The `value` of the replica `source`."""
        return value

    def all_reduce_(self, tensor: torch.Tensor) -> None:
        """Replaces `tensor` with its sum over the replicas."""

    def broadcast_(self, tensors: Sequence[torch.Tensor], source: int = 0) -> None:
        """Overwrites `tensors` with those of the replica `source`."""

    def direct_calls(self) -> int:
        """A count of the collectives that were made past this class, through torch.distributed."""
        return 0


class DetachedGroup(Group):
    """Stands in for `group` while one replica works alone, as if all others did the same."""

    def __init__(self, group: Group) -> None:
        self.rank, self.size, self.members = group.rank, group.size, group.members

    def all_gather(self, value: T) -> list[T]:
        return [value] * self.size

    def all_reduce_(self, tensor: torch.Tensor) -> None:
        tensor.mul_(self.size)


class _Collectives:
    """Records that an error has arisen in a collective, which is how it is told from a user's."""

    def __init__(self, group: Group) -> None:
        self._group = group

    def __enter__(self) -> None:
        self._offset = self._group.waited_secs - time.perf_counter()  # so that they may nest

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._group.waited_secs = self._offset + time.perf_counter()
        if error is None and self._group.is_broken:
            raise dist.DistNetworkError("The group was aborted.")  # NCCL's kernels do not say so
        if isinstance(error, RuntimeError) and not isinstance(error, TorchestError):
            self._group.is_broken = True
        progress.tick()


class ProcessGroup(Group):
    """Replicas that are processes, joined by torch.distributed.

    Attributes:
        handle: The `torch.distributed` group.
        memory: A quicker way for objects and CPU tensors, if all replicas are on one machine.
    """

    def __init__(
        self, members: Sequence[int], own: int, handle: dist.ProcessGroup, watchdog: Watchdog
    ) -> None:
        self.members, self.rank, self.size = members, members.index(own), len(members)
        self.handle, self.watchdog = handle, watchdog
        self.memory: SharedMemory | None = None
        self._own_calls = 0

    def running_collectives(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds code in which any `RuntimeError` is a failure of the group."""
        return _Collectives(self)

    def direct_calls(self) -> int:
        return collective_count(self.handle) - self._own_calls

    def _call(self, collective: Callable[..., Any], *arguments: Any) -> None:
        before = collective_count(self.handle)
        with self.running_collectives():
            collective(*arguments, group=self.handle)
        self._own_calls += collective_count(self.handle) - before

    def all_gather(self, value: T) -> list[T]:
        data = pickling.dumps(value)
        with self.running_collectives():
            parts = self.memory.all_gather(data) if self.memory else self._gather_any_bytes(data)
        return [value if rank == self.rank else pickling.loads(p) for rank, p in enumerate(parts)]

    def _gather_any_bytes(self, data: bytes) -> list[Any]:
        heads = self._gather_bytes(len(data).to_bytes(8, "little") + data, 8 + _INLINE_BYTES)
        longest = max(int.from_bytes(head[:8], "little") for head in heads)
        if longest <= _INLINE_BYTES:
            return [head[8:] for head in heads]
        return self._gather_bytes(data, longest)

    def _gather_bytes(self, data: bytes, size: int) -> list[memoryview]:
        own = torch.frombuffer(bytearray(data[:size].ljust(size, b"\0")), dtype=torch.uint8)
        parts = [torch.empty_like(own) for _ in range(self.size)]
        self._call(dist.all_gather, parts, own)
        return [part.numpy().data for part in parts]

    def broadcast(self, value: T, source: int = 0) -> T:
        return self.all_gather(value if self.rank == source else None)[source]  # type: ignore[return-value]

    def all_reduce_(self, tensor: torch.Tensor) -> None:
        if self.memory and tensor.is_cpu and tensor.is_contiguous():
            with self.running_collectives():
                self.memory.all_reduce_(tensor)
        else:
            self._call(dist.all_reduce, tensor)

    @torch.no_grad()
    def broadcast_(self, tensors: Sequence[torch.Tensor], source: int = 0) -> None:
        for bucket in _buckets([tensor for tensor in tensors if tensor.numel()]):
            # As bytes, so that tensors of all types share one collective.
            pieces = [tensor.contiguous().reshape(-1).view(torch.uint8) for tensor in bucket]
            flat = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
            self._call(dist.broadcast, flat, source)
            if self.rank != source:
                for tensor, piece in zip(bucket, flat.split([len(p) for p in pieces]), strict=True):
                    aligned = piece.clone() if len(pieces) > 1 else piece
                    tensor.copy_(aligned.view(tensor.dtype).view(tensor.shape))


def _buckets(tensors: Sequence[torch.Tensor], limit: int = 2**24) -> Iterator[list[torch.Tensor]]:
    bucket: list[torch.Tensor] = []
    held = 0
    for tensor in tensors:
        if bucket and (held + tensor.nbytes > limit or tensor.device != bucket[0].device):
            yield bucket
            bucket, held = [], 0
        bucket.append(tensor)
        held += tensor.nbytes
    if bucket:
        yield bucket
