"""The group of synchronous replicas, and what they can do together."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from torchest.cluster.collectives.rendezvous import rendezvous
from torchest.cluster.collectives.shared_memory import SharedMemory
from torchest.cluster.health.failures import Failure
from torchest.cluster.health.watchdog import Watchdog
from torchest.cluster.topology.task import Task
from torchest.cluster.topology.timeouts import Timeouts
from torchest.cluster.transport import addresses, pickling, sockets
from torchest.core.polling import CancelCheck

T = TypeVar("T")

_INLINE_BYTES = 504  # an object this small travels with its length, in one collective
_CONNECT_TIMEOUT = timedelta(seconds=60)
_NO_TIMEOUT = timedelta(days=20)  # the watchdog tells a slow peer from a lost one; a timer cannot
_BROKEN_CONNECTION = re.compile(r"gloo[/\]]|NCCL|Connection (closed|reset)|Gloo connectFullMesh")


class Group:
    """The group of one replica. It is also the interface of larger groups."""

    rank = 0
    size = 1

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


class ProcessGroup(Group):
    """Replicas that are processes, joined by torch.distributed.

    Attributes:
        handle: The `torch.distributed` group.
        memory: A quicker way for objects and CPU tensors, if all replicas are on one machine.
    """

    def __init__(self, task: Task, handle: dist.ProcessGroup) -> None:
        self.rank, self.size, self.handle = task.rank, task.world_size, handle
        self.memory: SharedMemory | None = None

    def all_gather(self, value: T) -> list[T]:
        data = pickling.dumps(value)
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
        dist.all_gather(parts, own, group=self.handle)
        return [part.numpy().data for part in parts]

    def broadcast(self, value: T, source: int = 0) -> T:
        return self.all_gather(value if self.rank == source else None)[source]  # type: ignore[return-value]

    def all_reduce_(self, tensor: torch.Tensor) -> None:
        if self.memory and tensor.is_cpu and tensor.is_contiguous():
            self.memory.all_reduce_(tensor)
        else:
            dist.all_reduce(tensor, group=self.handle)

    @torch.no_grad()
    def broadcast_(self, tensors: Sequence[torch.Tensor], source: int = 0) -> None:
        for bucket in _buckets([tensor for tensor in tensors if tensor.numel()]):
            # As bytes, so that tensors of all types share one collective.
            pieces = [tensor.contiguous().reshape(-1).view(torch.uint8) for tensor in bucket]
            flat = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
            dist.broadcast(flat, source, group=self.handle)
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


@contextlib.contextmanager
def join_group(
    task: Task,
    backend: str,
    timeouts: Timeouts,
    check: CancelCheck = None,
    share_memory: bool = True,
) -> Iterator[Group]:
    """Forms the group of all trainers for the duration of the block.

    If the block raises on any replica, or one dies or freezes, it raises on all of them: the
    original error where it happened, and elsewhere a `ReplicaError` or a `PeerLostError` that
    names that replica. `check` is called while waiting for the others to appear, and may raise.
    """
    if task.world_size == 1:
        yield Group()
        return
    link = rendezvous(task, timeouts, check)
    connection = _AbortableGroup(backend)
    watchdog = Watchdog(link, task, connection.abort)
    try:
        connection.open(task, dist.PrefixStore(link.prefix, link.branch("group").raw))
        watchdog.check()
        group = ProcessGroup(task, connection.handle)
        if all(group.all_gather(share_memory)):
            group.memory = SharedMemory.connect(group.rank, group.size, group.all_gather)
            connection.memory = group.memory
            watchdog.check()  # a failure before now has not aborted it
        yield group
        if group.memory is not None:
            group.memory.abort()  # all that we wrote stays readable, but no one can wait for more
        watchdog.finish()
    except BaseException as error:
        if _is_broken_connection(error):
            connection.abort()  # frees the peers that are waiting for us, and not for the culprit
            raise watchdog.diagnose().error() from None
        watchdog.report(Failure.of(error, task.name))
        connection.abort()
        raise
    finally:
        watchdog.close()
        connection.close()


def _is_broken_connection(error: BaseException) -> bool:
    return isinstance(error, dist.DistError) or (
        type(error) is RuntimeError and _BROKEN_CONNECTION.search(str(error)) is not None
    )


class _AbortableGroup:
    """A torch.distributed group that another thread can abort."""

    def __init__(self, backend: str) -> None:
        # Objects and votes are small and live on the CPU, so gloo is there beside NCCL.
        self._backend = "cpu:gloo,cuda:nccl" if backend == "nccl" else backend
        self._sockets: set[sockets.Connection] = set()
        self.handle: Any = None
        self.memory: SharedMemory | None = None

    def open(self, task: Task, store: dist.Store) -> None:
        before = sockets.connections()
        with addresses.binding_to(addresses.interface_towards(task.launcher.peer_hosts(task))):
            if dist.is_initialized():  # the user's own default group stays as it is
                self.handle = dist.new_group(backend=self._backend, timeout=_CONNECT_TIMEOUT)
            else:
                dist.init_process_group(
                    self._backend,
                    store=store,
                    rank=task.rank,
                    world_size=task.world_size,
                    timeout=_CONNECT_TIMEOUT,
                )
                self.handle = dist.group.WORLD
            port, new = task.meeting_point.port, sockets.connections() - before
            # Those to and from the store must outlast a failure: it is where all learn its cause.
            self._sockets = {c for c in new if port not in (c.own_port, c.peer_port)}
            if "nccl" in self._backend:  # it connects, and so reads the interface, on first use
                dist.all_reduce(torch.zeros(1, device="cuda"), group=self.handle)
        self.handle.set_timeout(_NO_TIMEOUT)

    def abort(self) -> None:
        sockets.sever(self._sockets)
        if self.memory is not None:
            self.memory.abort()
        if self.handle is not None and "nccl" in self._backend:
            self.handle.abort()

    def close(self) -> None:
        if self.memory is not None:
            self.memory.close()
        if self.handle is not None:
            dist.destroy_process_group(None if self.handle is dist.group.WORLD else self.handle)
        self.handle = None
