"""What a task answers when it is called. Each public method of `Host` is a call that it takes."""

import contextlib
import itertools
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from torchest.checkpoint.model_dir_id import check_shared_model_dir
from torchest.cluster.health.failures import Failure
from torchest.cluster.transport import pickling
from torchest.core.errors import ClusterError, PeerLostError, TorchestError
from torchest.distribute.parameter_server.placement import Placement
from torchest.distribute.parameter_server.server.dispatcher import Claim, ClaimReply, Dispatcher
from torchest.distribute.parameter_server.server.parameter_shard import (
    InitialValues,
    ParameterShard,
    Push,
    Values,
)

_HOLD_SECS = 0.05  # how long a caller with nothing to do is kept waiting, in one of few threads


class MismatchError(ClusterError):
    """A task does not belong to the job that the servers are running. The job goes on."""


@dataclass
class Job:
    """One call of `train`, on the first server.

    Attributes:
        key: Names the shards that belong to it. Going back to a checkpoint makes a new one.
        signature: What each worker must agree with.
        resume: What the chief has to tell each worker before it can build its model.
        local_state: The model's state that is not on the servers.
        dispatcher: Hands out the steps.
        result: What the call returned on the chief, once it has.
    """

    key: str
    signature: dict[str, Any]
    resume: bytes
    local_state: bytes
    dispatcher: Dispatcher
    result: bytes | None = None


class Host:
    """The state of one server, for any number of jobs in a row.

    Attributes:
        heard_at: When it was last called.
        signalled: Whether it has been told to end, which the chief will hear of.
    """

    def __init__(self, name: str) -> None:
        self.heard_at, self.signalled = time.monotonic(), False
        self._name = name
        self._changed = threading.Condition()
        self._open = False
        self._result_future: Future[bytes] = Future()
        self._shards: dict[str, ParameterShard] = {}
        self._variables: dict[str, torch.Tensor] = {}
        self._blueprints: dict[str, bytes] = {}
        self._job: Job | None = None
        self._slow = ThreadPoolExecutor(1, "torchest-server")
        self._numbers = itertools.count()
        self._running: dict[int, Future[Any]] = {}

    def __call__(self, method: str, *arguments: Any) -> Any:
        self.heard_at = time.monotonic()
        if (
            method != "is_open"
            and self._result_future.done()
            and (error := self._result_future.exception())
        ):
            raise error.with_traceback(None)
        with self._failing_the_job():
            return getattr(self, method)(*arguments)

    @contextlib.contextmanager
    def _failing_the_job(self) -> Iterator[None]:
        try:
            yield
        except TorchestError:
            raise
        except Exception as error:
            failure = Failure.of(error, self._name)
            self.fail(failure)
            raise failure.error() from None

    @contextlib.contextmanager
    def taking_a_job(self) -> Iterator["Future[bytes]"]:
        """Opens the host. The future gets the job's result, or its error."""
        self._result_future, self._open, self.heard_at = Future(), True, time.monotonic()
        try:
            yield self._result_future
        finally:
            self._open, self._job = False, None
            self._shards, self._variables, self._blueprints = {}, {}, {}

    # Any job.

    def is_open(self) -> bool:
        """Whether the host takes part in a job now."""
        return self._open

    def close(self, result: bytes) -> None:
        """Ends the job."""
        with self._changed:
            self._open = False
            if not self._result_future.done():
                self._result_future.set_result(result)

    def fail(self, failure: Failure) -> None:
        """Ends the job with an error, which all later calls raise."""
        with self._changed:
            if not self._result_future.done():
                self._result_future.set_exception(failure.error())

    def begin(self, method: str, arguments: bytes) -> int:
        """Starts a slow method, and returns the number to ask `outcome` for."""

        def run() -> bytes:
            with self._failing_the_job():
                return pickling.dumps(getattr(self, method)(*pickling.loads(arguments)))

        number = next(self._numbers)
        self._running[number] = self._slow.submit(run)
        return number

    def outcome(self, number: int) -> bytes | None:
        """The result of a slow method, or None if it is still running."""
        done, _ = wait([self._running[number]], _HOLD_SECS * 4)
        return self._running.pop(number).result() if done else None

    # Parameters.

    def hold(
        self, key: str, placement: Placement, server: int, origin: InitialValues, alone: bool
    ) -> None:
        """Takes this server's part of a model. If `alone`, all earlier ones go."""
        if alone:
            self._job, self._shards, self._variables = None, {}, {}
        self._shards[key] = ParameterShard(placement, server, origin)

    def check_model_dir(self, model_dir: str, identity: str) -> None:
        """Refuses a `model_dir` that this server could not write its slices to."""
        check_shared_model_dir(model_dir, identity, self._name)

    def holds(self, key: str) -> tuple[bool, bool]:
        """Whether this server has that model, and whether it has been signalled to end."""
        return key in self._shards, self.signalled

    def pull(self, key: str) -> Values:
        """See `ParameterShard.pull`."""
        return self._shard(key).pull()

    def lookup(self, key: str, table: str, rows: np.ndarray) -> torch.Tensor:
        """See `ParameterShard.lookup`."""
        return self._shard(key).lookup(table, rows)

    def push(
        self, key: str, push: Push, lookups: list[tuple[str, np.ndarray]], piggyback: Any
    ) -> tuple[Values, list[torch.Tensor], Any]:
        """See `ParameterShard.push`. `lookups` and `piggyback` are answered afterwards."""
        shard = self._shard(key)
        values = shard.push(push)
        return values, [shard.lookup(*lookup) for lookup in lookups], piggyback and self(*piggyback)

    def save(self, key: str, path: str) -> Any:
        """See `ParameterShard.save`."""
        return self._shard(key).save(path)

    def variable(self, key: str, operation: str, operand: torch.Tensor | None) -> torch.Tensor:
        """Does `create`, `assign`, `add` or `read` to a variable, and returns its value."""
        with self._changed:
            if operation == "create" and operand is not None:
                self._variables.setdefault(key, operand)
            if key not in self._variables:
                raise PeerLostError(f"{self._name} was restarted, and has lost its variables.")
            if operation in ("assign", "add") and operand is not None:
                self._variables[key] = operand + (self._variables[key] if operation == "add" else 0)
            return self._variables[key]

    def blueprint(self, key: str, packed: bytes | None) -> bytes:
        """Stores a shared model for workers to copy, if one is given, and returns it."""
        return self._blueprints.setdefault(key, packed) if packed else self._blueprints[key]

    def _shard(self, key: str) -> ParameterShard:
        if (shard := self._shards.get(key)) is None:
            raise self._gone_back()
        return shard

    def _gone_back(self) -> PeerLostError:
        return PeerLostError(f"{self._name} has lost or replaced the parameters of this job.")

    # A call of `train`, on the first server.

    def start_job(self, key: str, signature: Any, resume: bytes, state: bytes, rules: Any) -> None:
        """Starts to hand out steps. `rules` are the arguments of a `Dispatcher`."""
        self._job = Job(key, signature, resume, state, Dispatcher(*rules))

    def current_job(self, rank: int) -> tuple[str, bytes] | None:
        """The key and the opening of the job that is running, unless `rank` is done with it."""
        job = self._job
        return None if job is None or job.dispatcher.has_left(rank) else (job.key, job.resume)

    def admit(self, key: str, name: str, signature: dict[str, Any]) -> bytes:
        """Checks that a worker belongs to the job, and returns the model's local state."""
        job = self._running_job(key)
        if differing := [what for what, ours in job.signature.items() if signature[what] != ours]:
            what = differing[0]
            raise MismatchError(
                f"{name} does not match the job that the parameter servers are running: {what} "
                f"differs ({_difference(signature[what], job.signature[what])}). Give every task "
                "the same code, params and cluster."
            )
        return job.local_state

    def dispatch(self, key: str, method: str, *arguments: Any) -> Any:
        """Calls a method of the job's `Dispatcher`."""
        with self._changed:
            result = getattr(self._running_job(key).dispatcher, method)(*arguments)
            self._changed.notify_all()
            return result

    def claim(self, key: str, rank: int, token: str, claim: Claim, waits: bool) -> ClaimReply:
        """See `Dispatcher.claim`. If it `waits`, a caller who gets nothing is held for a moment."""
        with self._changed:
            dispatcher = self._running_job(key).dispatcher
            before = dispatcher.step, dispatcher.epoch, dispatcher.decision
            answer = dispatcher.claim(rank, token, claim)
            if answer.ticket or before != (answer.step, answer.epoch, answer.decision):
                self._changed.notify_all()
            elif waits and not (rank == 0 and answer.decision):
                self._changed.wait(_HOLD_SECS)
            return answer

    def job_result(self, key: str, result: bytes | None) -> bytes | None:
        """Sets the result of the job if one is given, and returns it."""
        job = self._running_job(key)
        job.result = result or job.result
        return job.result

    def _running_job(self, key: str) -> Job:
        job = self._job
        if job is None or job.key != key:
            raise self._gone_back()
        return job


def _difference(own: Any, theirs: Any) -> str:
    if isinstance(own, dict) and isinstance(theirs, dict):
        key = next(key for key in {**own, **theirs} if own.get(key) != theirs.get(key))
        return f"{key}: {_difference(own.get(key), theirs.get(key))}"
    return f"{own} here, {theirs} there"[:300]
