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
from torchest.checkpoint.writing import naming_write_errors
from torchest.cluster.health.failures import Failure
from torchest.core import files
from torchest.core.errors import CheckpointError, CorruptCheckpointError
from torchest.core.polling import poll

FORMAT_VERSION = 1
CHIEF, EVALUATOR = "chief", "evaluator"
RUNNING, FINISHED, FAILED, LEFT = "running", "finished", "failed", "left"

_BEAT_SECS = 1.0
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


class HeartbeatWriter:
    """Keeps the notice of `role` fresh for the length of a `with` block, if it is `needed`."""

    def __init__(self, model_dir: str, role: str, name: str, job: Any, needed: bool = True) -> None:
        self._path, self._name, self._needed = _path(model_dir, role), name, needed
        self._status = TaskStatus(uuid.uuid4().hex, job)
        self._lock, self._stopping = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._beat, name="torchest-status", daemon=True)

    @property
    def token(self) -> str:
        """See `TaskStatus`."""
        return self._status.token

    def update(self, **changes: Any) -> None:
        """Changes the notice, and returns when others can see that."""
        if self._needed:
            with self._lock, naming_write_errors(self._path):
                self._status = dataclasses.replace(self._status, time=time.time(), **changes)
                content = {
                    **vars(self._status),
                    "outcome": codec.encode_lossily(self._status.outcome),
                }
                write_document(self._path, "presence", FORMAT_VERSION, content)

    def __enter__(self) -> "HeartbeatWriter":
        self.update()
        if self._needed:
            self._thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._stopping.set()
        if self._needed:
            self._thread.join()
        if self._status.state == RUNNING:
            failure = None if error is None else Failure.of(error, self._name)
            with contextlib.suppress(CheckpointError):  # the first error matters more
                if failure is None or failure.lost:
                    self.update(state=LEFT)
                else:
                    self.update(state=FAILED, outcome=failure.message)

    def __reduce__(self) -> tuple[Any, ...]:
        return HeartbeatWriter, ("", "", "", None, False)  # a copy in another process stays silent

    def _beat(self) -> None:
        while not self._stopping.wait(_BEAT_SECS):
            with contextlib.suppress(CheckpointError):  # a checkpoint will report a full disk
                self.update()


class HeartbeatReader:
    """Watches the notice of `role`. Only its own clock measures silence.

    Attributes:
        is_new: Whether the notice has changed since the first look. If not, it may be an old job's.
    """

    def __init__(self, model_dir: str, role: str) -> None:
        self.is_new = False
        self._path = _path(model_dir, role)
        self._pause = 0.05 if files.is_local(model_dir) else 0.5
        self._status = self._read()
        self._read_at = self._changed_at = time.monotonic()

    @property
    def silence(self) -> float:
        """For how many seconds the notice is known to have stayed the same."""
        return self._read_at - self._changed_at

    def look(self, fresh: bool = False) -> TaskStatus | None:
        """The notice. Unless `fresh`, it may be a moment old."""
        if fresh or time.monotonic() - self._read_at > self._pause:
            status, self._read_at = self._read(), time.monotonic()
            if _version(status) != _version(self._status):
                self._status, self._changed_at, self.is_new = status, self._read_at, True
        return self._status

    def seems_running(self) -> bool:
        """Whether the notice says so, and is not plainly an old one."""
        status = self.look()
        if status is None or status.state != RUNNING:
            return False
        return self.is_new or abs(time.time() - status.time) < _RECENT_SECS

    def is_beating(self) -> bool:
        """Waits long enough to see whether the task is running."""
        return self.seems_running() and poll(lambda: self.look() and self.is_new, 3 * _BEAT_SECS)

    def _read(self) -> TaskStatus | None:
        try:
            saved = read_document(self._path, "presence", FORMAT_VERSION)
        except (OSError, CorruptCheckpointError):
            return None
        values = {field.name: saved[field.name] for field in dataclasses.fields(TaskStatus)}
        return TaskStatus(**{**values, "outcome": codec.decode(saved["outcome"])})


def _version(status: TaskStatus | None) -> Any:
    return status and (status.token, status.time, status.state)
