"""The calls with which workers join a call of `train` and claim its steps, on the first server."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from torchest.cluster.transport.rpc import RpcCall
from torchest.core.errors import MismatchError
from torchest.distribute.parameter_server.server.dispatcher import Claim, ClaimReply, Dispatcher
from torchest.distribute.parameter_server.service_host import ServiceHost

R = TypeVar("R")

_HOLD_SECS = 0.05  # how long a claim that gets nothing is held; it occupies one of few threads


@dataclass
class ServedJob:
    """One call of `train`, as the chief describes it to the first server.

    Attributes:
        key: Names the shards that belong to it. Going back to a checkpoint makes a new one.
        signature: What each worker must agree with.
        resume: The pickled `ResumePlan`, which each worker needs before it builds its model.
        local_state: The pickled part of the model's state that is not on the servers.
        result: What the call returned on the chief, pickled, once it has returned.
    """

    key: str
    signature: dict[str, Any]
    resume: bytes
    local_state: bytes
    result: bytes | None = None


class JobService:
    """The running job, and its `Dispatcher` behind a lock."""

    def __init__(self, host: ServiceHost) -> None:
        self._host, self._changed = host, threading.Condition()
        self._current: tuple[ServedJob, Dispatcher] | None = None

    def start_job(self, job: ServedJob, make_dispatcher: Callable[[], Dispatcher]) -> None:
        """Starts to hand out steps."""
        self._current = job, make_dispatcher()

    def current_job(self, rank: int) -> tuple[str, bytes] | None:
        """The `key` and `resume` of the running job, unless `rank` has left it."""
        if self._current is None or self._current[1].has_left(rank):
            return None
        return self._current[0].key, self._current[0].resume

    def admit(self, key: str, name: str, signature: dict[str, Any]) -> bytes:
        """Checks that a worker belongs to the job, and returns the job's `local_state`."""
        job, _ = self._running(key)
        MismatchError.check(name, signature, job.signature, "the parameter servers")
        return job.local_state

    def dispatch(self, key: str, call: RpcCall[R]) -> R:
        """Calls a method of the job's `Dispatcher`."""
        with self._changed:
            result = call.run(self._running(key)[1])
            self._changed.notify_all()
            return result

    def claim(self, key: str, rank: int, token: str, claim: Claim, waits: bool) -> ClaimReply:
        """See `Dispatcher.claim`. If it `waits`, a caller who gets nothing is held for a moment."""
        with self._changed:
            _, dispatcher = self._running(key)
            before = dispatcher.step, dispatcher.epoch, dispatcher.decision
            reply = dispatcher.claim(rank, token, claim)
            if reply.tickets or before != (reply.step, reply.epoch, reply.decision):
                self._changed.notify_all()
            elif waits and not (rank == 0 and reply.decision):
                self._changed.wait(_HOLD_SECS)
            return reply

    def set_result(self, key: str, result: bytes) -> None:
        """Stores the job's `result`."""
        self._running(key)[0].result = result

    def result(self, key: str) -> bytes | None:
        """The job's `result`, if it has one yet."""
        return self._running(key)[0].result

    def _running(self, key: str) -> tuple[ServedJob, Dispatcher]:
        current = self._current
        if current is None or current[0].key != key:
            raise self._host.job_lost_error()
        return current
