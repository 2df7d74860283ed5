"""Finding out, without a connection to the chief, that its job has ended."""

import time
from typing import Any

from torchest.cluster.health.detector import Clock
from torchest.cluster.health.status_file import CHIEF, FAILED, FINISHED, HeartbeatReader, TaskStatus
from torchest.cluster.topology.task import Task
from torchest.cluster.topology.timeouts import Timeouts
from torchest.core import files
from torchest.core.errors import AbsentPeerError, ReplicaError, StorageUnavailableError
from torchest.core.polling import poll
from torchest.state.call_state import TrainLimits

# How long a task of a job at its max_steps waits for a chief that would check the stored result.
_NEW_CHIEF_SECS = 8.0

_seen_runs: set[str | None] = set()


class JobFinished(BaseException):
    """The job has finished without this task. It is no error, so `except Exception` lets it by."""

    is_success = True

    def __init__(self, result: Any) -> None:
        self.result = result


def describe_job(task: Task, limits: TrainLimits) -> dict[str, Any]:
    """What tells one job in a `model_dir` from another."""
    trainers = [job for job in sorted(task.cluster.jobs) if job != "evaluator"]
    given = {k: v for k, v in vars(limits).items() if k != "span" or v}  # as earlier notices were
    return {**given, "cluster": [task.cluster.job_tasks(job) for job in trainers]}


def mark_run_seen(token: str | None) -> None:
    """Notes that this process is done with a call, whose end must not be taken for the next's."""
    _seen_runs.add(token)


class ChiefMonitor:
    """What `task` can tell of the chief from its notice.

    A task that starts and finds its job finished may be late for that run, or early for the next.
    It takes itself for late only if the run is recent, and no chief appears in `timeouts.startup`.
    """

    def __init__(
        self,
        model_dir: str,
        task: Task,
        limits: TrainLimits,
        timeouts: Timeouts,
        clock: Clock = time.monotonic,
    ) -> None:
        self._reader = HeartbeatReader(model_dir, CHIEF, clock)
        self._model_dir, self._task, self._timeouts = model_dir, task, timeouts
        self._job, self._began = describe_job(task, limits), time.time()

    def status(self) -> TaskStatus | None:
        """The chief's notice, if it is about the call that this task is in."""
        reader, startup = self._reader, self._timeouts.startup
        status = reader.look()
        if status is None or status.token in _seen_runs:
            return None
        if reader.is_new:
            return status
        is_recent = abs(self._began - status.time) < startup + _NEW_CHIEF_SECS
        if status.state == FINISHED and not (is_recent and reader.is_silent_for(startup)):
            return None
        return status if status.job == self._job else None

    def check(self) -> None:
        """Raises `JobFinished` if the job has finished, and its error if it has failed."""
        if (status := self.status()) is None:
            return
        if status.state == FAILED and self._reader.is_new:
            raise ReplicaError(status.outcome)
        if status.state == FINISHED:
            mark_run_seen(status.token)
            raise JobFinished(status.outcome)

    def check_once_more(self) -> None:
        """Like `check`, for a task whose own wait for the others has just run out."""
        poll(lambda: False, 2 * files.poll_secs(self._model_dir), self.check)

    def is_absent(self) -> bool:
        """Whether the chief has been silent for long enough to show that it is not running."""
        self._reader.look()
        return self._reader.is_silent_for(min(_NEW_CHIEF_SECS, self._timeouts.startup / 2))

    def check_alive(self) -> None:
        """Like `check`, but it also gives up on a chief that has been away for too long."""
        self.check()
        timeouts, reader = self._timeouts, self._reader
        if reader.is_unreadable_for(timeouts.silence):
            raise StorageUnavailableError(
                f"{self._task.name} could not read {self._model_dir} for {timeouts.silence:g} s "
                f"({reader.error!r}). Run the job again when its storage is back, or raise "
                "timeout_secs."
            )
        if reader.is_dead(timeouts.startup + (timeouts.silence if reader.is_new else 0)):
            chief = (
                self._task.trainer_name(0)
                if self._task.cluster and self._task.trainers
                else "the chief"
            )
            raise AbsentPeerError(
                f"{self._task.name} has seen no sign of {chief} in {self._model_dir} for "
                f"{reader.silence:.0f} s. Check that it is running and that all tasks share this "
                "model_dir, or raise startup_timeout_secs."
            )
