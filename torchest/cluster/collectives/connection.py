"""Forming a group of replicas, and taking it down again when any of them fails."""

import contextlib
import os
import traceback
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from torchest.cluster.collectives.default_group import (
    CONNECT_TIMEOUT,
    CancellableStore,
    init_default_group,
    new_group,
)
from torchest.cluster.collectives.fork_safety import protect_children
from torchest.cluster.collectives.group import Group, ProcessGroup
from torchest.cluster.collectives.rendezvous import Admission, Meeting, rendezvous
from torchest.cluster.collectives.shared_memory import SharedMemory
from torchest.cluster.health.failures import Failure
from torchest.cluster.health.watchdog import Watchdog, has_exited
from torchest.cluster.topology.task import Task
from torchest.cluster.topology.timeouts import Timeouts
from torchest.cluster.transport import addresses, sockets
from torchest.core.errors import PeerLostError
from torchest.core.polling import CancelCheck
from torchest.core.tracebacks import is_raised_by_torch_distributed

_NO_TIMEOUT = timedelta(days=20)  # the watchdog tells a slow peer from a lost one; a timer cannot
# By default torch ends the process when a peer is lost. With these it lets us abort the group.
_SURVIVABLE_NCCL = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    "NCCL_NVLS_ENABLE": "0",
}


@contextlib.contextmanager
def join_group(
    task: Task,
    backend: str,
    timeouts: Timeouts,
    admission: Admission,
    check: CancelCheck = None,
    share_memory: bool = True,
) -> Iterator[Group]:
    """Forms the group of the trainers for the duration of the block.

    If the block raises on any replica, or one dies or freezes, it raises on all of them: the
    original error where it happened, and elsewhere a `ReplicaError` or a `PeerLostError` that
    names that replica. `check` is called while waiting for the others to appear, and may raise.
    """
    if task.world_size == 1:
        yield Group()
        return
    task.launcher.hold_port(task)
    meeting = rendezvous(task, timeouts, admission, check)
    connection = _Connection(task, meeting, backend)
    watchdog, is_ending = connection.watchdog, True
    try:
        group = connection.open(share_memory)
        if task.is_chief and admission.describe_job is not None:
            meeting.advertise(admission.describe_job())
        yield group
        if group.memory is not None:
            group.memory.abort()  # all that we wrote stays readable, but no one can wait for more
        if task.is_chief and not group.will_regroup:
            meeting.advertise(None)
        watchdog.finish()
    except BaseException as error:
        if (failure := connection.explain(error)) is not None:
            is_ending = not failure.lost
            raise failure.error() from None
        is_ending = not isinstance(error, PeerLostError)
        watchdog.report(Failure.of(error, task.name, [task.rank]))
        connection.abort()
        raise
    finally:
        if is_ending and watchdog.failure is not None and task.is_chief:
            with contextlib.suppress(PeerLostError):
                meeting.advertise(None)
        watchdog.close()
        connection.close()


class _Connection:
    """A torch.distributed group that the watchdog's thread can abort."""

    def __init__(self, task: Task, meeting: Meeting, backend: str) -> None:
        # Objects and flags are small and live on the CPU, so gloo is there beside NCCL.
        self._backend = "cpu:gloo,cuda:nccl" if backend == "nccl" else backend
        self._task, self._meeting = task, meeting
        self._sockets: set[sockets.Connection] = set()
        self._handle: Any = None
        self._group: ProcessGroup | None = None
        self.watchdog = Watchdog(meeting.link, task, meeting.members, self.abort, self._on_beat)

    def open(self, share_memory: bool) -> ProcessGroup:
        task, members = self._task, self._meeting.members
        # torch does not keep the Python side of a store alive.
        self._store = store = CancellableStore(self._meeting, self._check_members)
        protect_children()
        before = sockets.connections()
        if "nccl" in self._backend:
            os.environ.update({k: v for k, v in _SURVIVABLE_NCCL.items() if k not in os.environ})
        with addresses.binding_to(addresses.interface_towards(task.launcher.peer_hosts(task))):
            if dist.is_initialized():  # the user's own default group stays as it is
                self._handle = new_group(self._backend, self._check_members)
            else:
                rank, size = members.index(task.rank), len(members)
                self._handle = init_default_group(self._backend, store, rank, size)
            # Until its sockets are known, only a timeout ends a collective with a frozen member.
            is_retried = task.launcher.restarts_one_task
            brief = timedelta(seconds=10 + 2.5 * len(members))
            self._handle.set_timeout(brief if is_retried else 10 * CONNECT_TIMEOUT)
            group = ProcessGroup(members, task.rank, self._handle, self.watchdog)
            self._find_sockets(group, sockets.connections() - before)
            if "nccl" in self._backend:  # it connects, and so reads the interface, on first use
                dist.all_reduce(torch.zeros(1, device="cuda"), group=self._handle)
        self._handle.set_timeout(_NO_TIMEOUT)
        self.watchdog.check()  # a failure before now has not aborted the group
        if group.size > 1 and all(group.all_gather(share_memory)):
            group.memory = SharedMemory.connect(group.rank, group.size, group.all_gather)
        self._group = group
        self.watchdog.check()
        return group

    def explain(self, error: BaseException) -> Failure | None:
        """The failure behind `error`, or None if `error` is this replica's own.

        That depends on where it arose, and never on its text.
        """
        is_ours = self._group is None or self._group.is_broken
        if not isinstance(error, RuntimeError) or isinstance(error, PeerLostError):
            return None
        if not (is_ours or is_raised_by_torch_distributed(error)):
            return None
        self.abort()  # frees the peers that are waiting for us, and not for the culprit
        failure = self.watchdog.diagnose()
        if failure is None and is_ours:
            cause = traceback.format_exception_only(error)[0].splitlines()[0]
            return self.watchdog.report(
                Failure(f"{self._task.name} lost a connection: {cause}", True)
            )
        return failure

    def abort(self) -> None:
        sockets.sever(self._sockets)
        if self._group is not None and self._group.memory is not None:
            self._group.memory.abort()
        if self._handle is not None and "nccl" in self._backend:
            if self._group is not None:
                self._group.is_broken = True  # an aborted kernel ends without an error
            self._handle.abort()

    def close(self) -> None:
        sockets.keep_from_children(self, None)
        if self._group is not None and self._group.memory is not None:
            self._group.memory.close()
        if self._handle is not None:
            dist.destroy_process_group(None if self._handle is dist.group.WORLD else self._handle)
        self._handle = None

    def _find_sockets(self, group: Group, new: set[sockets.Connection]) -> None:
        """gloo's are those whose other end is a new socket of another member."""
        everyone = group.all_gather({(c.peer, c.own) for c in new if c.peer})
        ends = set().union(*(own for rank, own in enumerate(everyone) if rank != group.rank))
        store_port = self._meeting.link.address.port  # it must outlast a failure, to tell its cause
        self._sockets = {
            c
            for c in new
            if c.own and c.peer and (c.own, c.peer) in ends
            if store_port not in (c.own[1], c.peer[1])
        }
        sockets.keep_from_children(self, self._sockets.__contains__)

    def _check_members(self) -> None:
        self.watchdog.check()
        task, meeting = self._task, self._meeting
        # A replacement may have opened the dead member's port again already.
        is_replaced = task.launcher.restarts_one_task and meeting.has_lost_a_member()
        if is_replaced or any(has_exited(task, rank) for rank in meeting.members):
            raise dist.DistNetworkError("A trainer has exited while the group was forming.")

    def _on_beat(self) -> None:
        group, size = self._group, self._task.world_size
        if group is not None and self._task.is_chief and group.size < size:
            group.has_applicants = self._meeting.has_applicants(size)
