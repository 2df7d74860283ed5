"""What each process of a job tells people of itself, in `model_dir`. No task depends on it."""

import contextlib
import dataclasses
import os
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from torchest.checkpoint.documents import read_document, write_document
from torchest.cluster.health.failures import Failure
from torchest.cluster.health.heartbeat import Heartbeat
from torchest.cluster.health.stalls import stack_of
from torchest.cluster.topology.cluster_spec import EVALUATOR, PS
from torchest.cluster.topology.task import Task
from torchest.core import files, outages, progress
from torchest.core.errors import CheckpointError, CorruptCheckpointError
from torchest.core.tracebacks import is_in_collective, user_place

FORMAT_VERSION = 1
STARTING, RUNNING, WAITING, STALLED = LIVE = "starting", "running", "waiting", "stalled"
FINISHED, FAILED, INTERRUPTED = "finished", "failed", "interrupted"
BEAT_SECS, REMOTE_BEAT_SECS = 2.0, 5.0
STALL_SECS = 30.0  # or ten steps, if that is longer
_WINDOW_SECS = 30.0


class StepCounts(NamedTuple):
    """Where a trainer is, and totals over the steps that it has taken itself."""

    step: int
    last_step: int | None
    own_steps: int
    secs: float
    input_secs: float
    collective_secs: float


@dataclass
class TaskReport:
    """One process of a job. The rates are those of about the last half minute.

    Attributes:
        name: Its role and index, such as `worker:1`, and its process if the task has several.
        state: `starting`, `running`, `waiting` for other tasks, `stalled`, `finished`, `failed`
            or `interrupted`. A reader adds `lost` for one that has died, and `absent`.
        host: Its machine's name.
        pid: Its process id there.
        pid_namespace: Tells the processes that know it by that id.
        started: When it joined the job, in seconds since 1970.
        time: When it last reported.
        peers: On the chief, the names of all processes of the job.
        call_id: The call of `train` that it is in.
        step: The global step, as it last saw it.
        last_step: Where training will end, if that is known.
        steps_per_sec: How fast the global step rises.
        own_step_secs: The time that a step takes it, without waiting for other replicas.
        input_wait: The share of its steps that it spends waiting for input.
        message: Its error, or where it is stuck.
    """

    name: str
    state: str
    host: str | None = None
    pid: int | None = None
    pid_namespace: str | None = None
    started: float | None = None
    time: float | None = None
    peers: list[str] = field(default_factory=list)
    call_id: str | None = None
    step: int | None = None
    last_step: int | None = None
    steps_per_sec: float | None = None
    own_step_secs: float | None = None
    input_wait: float | None = None
    message: str | None = None


def pid_namespace() -> str:
    """Equal for processes that see each other's ids. Containers may share only a host name."""
    return f"{socket.gethostname()}/{os.path.basename(os.path.realpath('/proc/self/ns/pid'))}"


def reports_folder(model_dir: str) -> str:
    """Where the reports are."""
    return files.join(model_dir, "state", "tasks")


def read_reports(model_dir: str) -> list[TaskReport]:
    """The last report of each process that has ever run in `model_dir`."""
    folder, reports = reports_folder(model_dir), []
    for name in (name for name in files.list_names(folder) if name.endswith(".json")):
        with contextlib.suppress(FileNotFoundError, CorruptCheckpointError):
            saved = read_document(files.join(folder, name), "task", FORMAT_VERSION)
            reports.append(
                TaskReport(**{f.name: saved[f.name] for f in dataclasses.fields(TaskReport)})
            )
    return reports


class TaskReporter:
    """Reports on the thread that enters it, from another. A failure to write is ignored."""

    def __init__(self, model_dir: str, task: Task, clock: Callable[[], float] = time.time) -> None:
        name = _name(task.type, task.index, task.local_rank % task.replicas_per_task)
        self._path = files.join(reports_folder(model_dir), f"{name.replace(':', '-')}.json")
        self._beat_secs = BEAT_SECS if files.is_local(model_dir) else REMOTE_BEAT_SECS
        self._report = TaskReport(name, STARTING if task.is_trainer else RUNNING)
        self._report.peers = _peers(task) if task.is_chief else []
        self._trains, self._clock, self._lock = task.is_trainer, clock, threading.Lock()
        self._counts: Callable[[], StepCounts] | None = None
        self._earlier: bytes | None = None
        self._history: list[tuple[float, StepCounts]] = []

    def follow(self, call_id: str, counts: Callable[[], StepCounts]) -> None:
        """Notes that training has begun. `counts` is called from another thread."""
        with self._lock:
            self._report.call_id, self._counts = call_id, counts
            self._history = [(self._clock(), counts())]

    def __enter__(self) -> "TaskReporter":
        report = self._report
        report.host, report.pid, report.started = socket.gethostname(), os.getpid(), self._clock()
        report.pid_namespace = pid_namespace()
        self._thread, self._progress = threading.get_ident(), progress.current()
        self._work, self._waits, self._moved_at = 0, 0, self._clock()
        with contextlib.suppress(Exception), outages.not_waiting():
            self._earlier = files.read(self._path)
        self.beat()
        self._heartbeat = Heartbeat("report", self._beat_secs, self.beat)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._heartbeat.stop()
        if isinstance(error, CheckpointError) and self._counts is None and self._earlier:
            with contextlib.suppress(Exception), outages.not_waiting():
                files.publish(self._path, self._earlier)  # the checkpoint is another job's
            return
        self._measure()
        self._report.state, self._report.message, self._counts = FINISHED, None, None
        if error is not None and not getattr(error, "is_success", False):
            failure = Failure.of(error, self._report.name)
            self._report.state = INTERRUPTED if failure.lost else FAILED
            self._report.message = failure.message
        self._write()

    def beat(self) -> None:
        """Reports now."""
        self._measure()
        report, now = self._report, self._clock()
        ticks, waits = self._progress.ticks, self._progress.waits
        is_polling, self._waits = waits != self._waits, waits
        if ticks - waits > self._work:
            self._work, self._moved_at = ticks - waits, now
        if self._counts is not None:
            report.state, report.message = RUNNING, None
        limit = max(STALL_SECS, 10 * (report.own_step_secs or 0))
        if self._trains and (idle := now - self._moved_at) > limit:
            stack = stack_of(self._thread)
            report.message = f"No progress for {idle:.0f} s, {user_place(stack)}."
            if self._counts is not None:
                report.state = WAITING if is_polling or is_in_collective(stack) else STALLED
        self._write()

    def _measure(self) -> None:
        with self._lock:
            if self._counts is None:
                return
            now, new, history, report = self._clock(), self._counts(), self._history, self._report
            history.append((now, new))
            # The window reaches back to before the last step, however long ago that was.
            while len(history) > 2 and now - history[1][0] > _WINDOW_SECS:
                if history[1][1].own_steps == new.own_steps:
                    history[2:-1] = []
                    break
                del history[0]
            then, old = history[0]
            report.step, report.last_step = new.step, new.last_step
            if (steps := new.own_steps - old.own_steps) and (secs := new.secs - old.secs):
                report.steps_per_sec = (new.step - old.step) / max(now - then, secs)
                report.input_wait = min(1.0, (new.input_secs - old.input_secs) / secs)
                own_secs = secs - (new.collective_secs - old.collective_secs)
                report.own_step_secs = max(0.0, own_secs) / steps

    def _write(self) -> None:
        self._report.time = self._clock()
        with contextlib.suppress(Exception), outages.not_waiting():
            write_document(self._path, "task", FORMAT_VERSION, vars(self._report))


def _name(role: str, index: int, process: int = 0) -> str:
    return f"{role}:{index}.{process}" if process else f"{role}:{index}"


def _peers(task: Task) -> list[str]:
    trainers = [_name(*own, n) for own in task.trainers for n in range(task.replicas_per_task)]
    return [
        *trainers,
        *(_name(role, n) for role in (PS, EVALUATOR) for n in range(task.count(role))),
    ]
