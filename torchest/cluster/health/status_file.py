"""How the chief and the evaluator show each other, and all other tasks, that they are there.

Each keeps a small file in `model_dir` up to date. That reaches tasks which have no connection to
them, or not even their address, and it outlasts a restart of any side.
"""

import contextlib
import dataclasses
import threading
import time
import uuid
from dataclasses import dataclass
from typing import Any

from torchest.checkpoint import codec
from torchest.checkpoint.documents import read_document, write_document
from torchest.checkpoint.ownership import check_owner
from torchest.checkpoint.writing import naming_write_errors
from torchest.cluster.health.detector import Clock, FailureDetector
from torchest.cluster.health.failures import Failure
from torchest.cluster.health.heartbeat import Heartbeat
from torchest.core import files, outages
from torchest.core.errors import CheckpointError, ConfigError, CorruptCheckpointError
from torchest.core.polling import poll

FORMAT_VERSION = 1
CHIEF, EVALUATOR = "chief", "evaluator"
RUNNING, FINISHED, FAILED, LEFT = "running", "finished", "failed", "left"

_BEAT_SECS = 1.0
_REMOTE_BEAT_SECS = 2.0  # Google's object store allows one write a second to an object
_MISSED_BEATS = 3
_RECENT_SECS = 60.0  # generous, since another machine's clock wrote the time


@dataclass(frozen=True)
class TaskStatus:
    """What a task says of itself.

    Attributes:
        token: Tells this call from all others.
        job: Tells this job from one with other limits or on another cluster.
        state: Whether the call is running, has finished, has failed, or was broken off.
        time: When this was written, in seconds since 1970.
        step: The chief's final step, once it is saved; the step that the evaluator is busy with.
        takes_over: Whether the chief has given up on the evaluator.
        outcome: The result of a call that has finished, or the error of one that has failed.
    """

    token: str
    job: Any
    state: str = RUNNING
    time: float = 0.0
    step: int | None = None
    takes_over: bool = False
    outcome: Any = None


def _path(model_dir: str, role: str) -> str:
    return files.join(model_dir, "state", f"{role}.json")


def _beat_secs(model_dir: str) -> float:
    return _BEAT_SECS if files.is_local(model_dir) else _REMOTE_BEAT_SECS


class HeartbeatWriter:
    """Keeps the notice of `role` fresh for the length of a `with` block, if it is `needed`."""

    def __init__(self, model_dir: str, role: str, name: str, job: Any, needed: bool = True) -> None:
        self._path, self._name, self._needed = _path(model_dir, role), name, needed
        self._status = TaskStatus(uuid.uuid4().hex, job)
        self._model_dir, self._lock = model_dir, threading.Lock()
        self._heartbeat: Heartbeat | None = None

    @property
    def token(self) -> str:
        """See `TaskStatus`."""
        return self._status.token

    def update(self, **changes: Any) -> None:
        """Changes the notice, and returns when others can see that."""
        if self._needed:
            with self._lock, naming_write_errors(self._path):
                self._status = dataclasses.replace(self._status, time=time.time(), **changes)
                check_owner(self._model_dir)
                content = {
                    **vars(self._status),
                    "outcome": codec.encode_lossily(self._status.outcome),
                }
                write_document(self._path, "presence", FORMAT_VERSION, content)

    def __enter__(self) -> "HeartbeatWriter":
        self.update()
        if self._needed:
            self._heartbeat = Heartbeat("status", _beat_secs(self._model_dir), self._beat)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._heartbeat is not None:
            self._heartbeat.stop()
        if self._status.state == RUNNING:
            failure = None if error is None else Failure.of(error, self._name)
            with contextlib.suppress(Exception):  # the first error matters more
                if failure is None or failure.lost:
                    self.update(state=LEFT)
                else:
                    self.update(state=FAILED, outcome=failure.message)

    def __reduce__(self) -> tuple[Any, ...]:
        return HeartbeatWriter, ("", "", "", None, False)  # a copy in another process stays silent

    def _beat(self) -> None:
        # The next beat tries again, and a checkpoint will report a failure that lasts.
        with contextlib.suppress(Exception), outages.not_waiting():
            self.update()


class HeartbeatReader:
    """Watches the notice of `role`. Only its own `clock` measures silence.

    Silence is the time between reads that found the same notice. A read that fails says nothing,
    and the time around it does not count, since the writer may be cut off as well.

    Attributes:
        is_new: Whether the notice has changed since the first look. If not, it may be an old job's.
        error: Why the last read failed, if it did.
    """

    def __init__(self, model_dir: str, role: str, clock: Clock = time.monotonic) -> None:
        self.is_new = False
        self.error: Exception | None = None
        self._role, self._path, self._clock = role, _path(model_dir, role), clock
        self._pause = files.poll_secs(model_dir)
        self._least_silence = _MISSED_BEATS * _beat_secs(model_dir)
        self._status: TaskStatus | None = None
        self._has_read = False
        self._started_at = self._tried_at = clock()
        self._watched = 0.0
        self._detector = FailureDetector(self._least_silence, clock=lambda: self._watched)
        self._storage = FailureDetector(0.0, clock=clock)
        self._refresh(must_succeed=False)

    @property
    def silence(self) -> float:
        """For how many seconds the notice is known to have stayed the same."""
        return self._detector.silence(self._role)

    def is_silent_for(self, seconds: float) -> bool:
        """Whether the notice is known to have stayed the same for longer than `seconds`."""
        return self._detector.is_dead(self._role, seconds)

    def is_dead(self, timeout: float) -> bool:
        """Like `is_silent_for`, but never before a few beats have been missed."""
        return self.is_silent_for(max(timeout, self._least_silence))

    def is_unreadable_for(self, seconds: float) -> bool:
        """Whether every read has failed for longer than `seconds`."""
        return self.error is not None and self._storage.is_dead(self._path, seconds)

    def look(self, fresh: bool = False) -> TaskStatus | None:
        """The last notice that was read. If `fresh`, it is read now, and a failure is raised."""
        if fresh or self._clock() - self._tried_at > self._pause:
            self._refresh(must_succeed=fresh)
        return self._status

    def seems_running(self) -> bool:
        """Whether the notice says so, and is not plainly an old one."""
        status = self.look()
        if status is None or status.state != RUNNING:
            return False
        return self.is_new or abs(time.time() - status.time) < _RECENT_SECS

    def is_beating(self, is_expected: bool = False) -> bool:
        """Waits long enough to see whether the task is running, if it seems so or `is_expected`."""

        def is_decided() -> bool:
            self.look(fresh=True)
            return self.is_new or self.is_dead(0)

        self.look(fresh=True)
        if is_expected or self.seems_running():
            poll(is_decided, float("inf"), every=self._pause)
        return self.is_new and self.seems_running()

    def _refresh(self, must_succeed: bool) -> None:
        started, was_readable = self._clock(), self._has_read and self.error is None
        try:
            with contextlib.nullcontext() if must_succeed else outages.not_waiting():
                status = self._read()
        except Exception as error:
            if must_succeed or isinstance(error, CheckpointError | ConfigError):
                raise
            if self.error is None:
                self._storage.heard(self._path)
            self.error, self._tried_at = error, self._clock()
            return
        if started < self._started_at:
            return  # the saver's thread has made a later read meanwhile
        self._started_at = started
        if was_readable:  # a slow read may have waited out an outage
            self._watched += min(self._clock(), started + self._pause) - self._tried_at
        if status is not None:
            version = status.token, status.time, status.state
            self.is_new |= self._detector.observe(self._role, version) and self._has_read
            self._status = status
        self.error, self._has_read, self._tried_at = None, True, self._clock()

    def _read(self) -> TaskStatus | None:
        try:
            saved = read_document(self._path, "presence", FORMAT_VERSION)
        except (FileNotFoundError, NotADirectoryError, CorruptCheckpointError):
            return None
        values = {field.name: saved[field.name] for field in dataclasses.fields(TaskStatus)}
        return TaskStatus(**{**values, "outcome": codec.decode(saved["outcome"])})
