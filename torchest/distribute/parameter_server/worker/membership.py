"""A worker's part in one job on the servers: setting it up or joining it, and staying in it."""

import contextlib
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Concatenate, ParamSpec, TypeVar

from torchest.cluster.health.heartbeat import Heartbeat
from torchest.cluster.topology.timeouts import Timeouts, startup_timeout_error
from torchest.cluster.transport import pickling
from torchest.cluster.transport.rpc import Peer, RpcCall, call_of
from torchest.core import progress
from torchest.core.errors import TorchestError
from torchest.core.polling import CancelCheck, poll
from torchest.distribute.context import InputContext
from torchest.distribute.parameter_server.server.dispatcher import (
    Claim,
    ClaimReply,
    Dispatcher,
    Ticket,
)
from torchest.distribute.parameter_server.server.job_service import JobService
from torchest.distribute.parameter_server.server.parameter_service import ParameterService
from torchest.distribute.replica import Replica
from torchest.state.input_state import ShardCursor

P = ParamSpec("P")
T = TypeVar("T")

_BEAT_SECS = 0.4
_POLL_SECS = 0.02


@dataclass
class Worker(Replica):
    """A replica that takes its steps alone, against `servers`.

    Attributes:
        check: Raises if a process that this one started has failed.
        key: Names the job on the servers, once this worker has found it.
        resume: The pickled value that the chief has passed to `from_chief`.
    """

    servers: list[Peer] = field(default_factory=list)
    timeouts: Timeouts = field(default_factory=Timeouts)
    check: CancelCheck = None
    key: str | None = None
    resume: bytes = b""

    @property
    def input_context(self) -> InputContext:
        return InputContext(self.task.world_size, self.task.rank, 1)

    def from_chief(self, make: Callable[[], T]) -> T:
        """The chief's value reaches the others with the job itself, however late they come."""
        if self.task.is_chief:
            self.resume = pickling.dumps(value := make())
            return value
        if not poll(self.find_job, self.timeouts.startup, self.check):
            raise startup_timeout_error([self.task.trainer_name(0)], self.task, self.timeouts)
        return pickling.loads(self.resume)

    def find_job(self) -> bool:
        """Looks for a job that every server still has its part of."""
        found = self.servers[0].call(JobService.current_job, self.task.rank)
        if found is None or not all(
            server.call(ParameterService.status, found[0])[0] for server in self.servers
        ):
            return False
        self.key, self.resume = found
        return True


class Membership:
    """Calls to the job's dispatcher in this worker's name, and the heartbeat that keeps it there.

    Attributes:
        servers_signalled: Whether a server has been told to end. Only the chief finds out.
    """

    def __init__(self, worker: Worker, key: str) -> None:
        self.servers_signalled = False
        self._worker, self._key, self._first = worker, key, worker.servers[0]
        self._rank, self._token = worker.task.rank, uuid.uuid4().hex
        self._error: TorchestError | None = None
        self._heartbeat: Heartbeat | None = None

    def join(self) -> ShardCursor:
        """Joins, or joins again after an eviction. Returns this worker's place in the input."""

        def try_to_join() -> ShardCursor | None:
            if (cursor := self.ask(Dispatcher.join, self._rank, self._token)) is None:
                self.settle(self.ask(Dispatcher.in_doubt))
            return cursor

        cursor = self.wait_for(try_to_join)
        self._heartbeat = self._heartbeat or Heartbeat("heartbeat", _BEAT_SECS, self._beat)
        return cursor

    def settle(self, tickets: Sequence[Ticket]) -> None:
        """Fences the tickets of silent workers on every server, and reports the outcome."""
        for ticket in tickets:
            fence = call_of(ParameterService.fence, self._key, ticket.serial, ticket.attempt)
            servers = self._worker.servers
            done = {number for server in servers for number in server.send(fence)()}
            self.ask(Dispatcher.settle, ticket, [number in done for number in range(len(servers))])

    def wait_for(self, find: Callable[[], T | None]) -> T:
        """Polls until `find` returns a value. It raises if the chief is lost meanwhile."""
        while (found := find()) is None:
            self.ask(Dispatcher.attendance)
            progress.tick_waiting()
            time.sleep(_POLL_SECS)
        return found

    def ask(
        self, method: Callable[Concatenate[Dispatcher, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Calls a method of the dispatcher."""
        return self._first.call(JobService.dispatch, self._key, call_of(method, *args, **kwargs))

    def lease(self, epoch: int) -> int | None:
        """See `Dispatcher.lease`."""
        return self.ask(Dispatcher.lease, self._rank, self._token, epoch)

    def claim_call(self, claim: Claim, waits: bool) -> RpcCall[ClaimReply]:
        """The call that makes `claim`, to send alone or along with a push."""
        return call_of(JobService.claim, self._key, self._rank, self._token, claim, waits)

    def check(self) -> None:
        """Raises the error that has ended the heartbeat thread, if any has."""
        if self._error is not None:
            raise self._error

    def leave(self) -> None:
        """Says that this worker is done with the job."""
        self.close()
        with contextlib.suppress(TorchestError):
            self.ask(Dispatcher.leave, self._rank)

    def close(self) -> None:
        """Stops the heartbeat."""
        if self._heartbeat is not None:
            self._heartbeat.stop(wait=False)

    def _beat(self) -> bool:
        try:
            self.ask(Dispatcher.beat, self._rank, self._token)
            for server in self._worker.servers if self._worker.task.is_chief else ():
                self.servers_signalled |= server.call(ParameterService.status, self._key)[1]
        except TorchestError as error:
            self._error = error
        return self._error is not None
