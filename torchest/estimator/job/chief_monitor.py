"""Finding out, without a connection to the chief, that its job has ended."""

import time
from typing import Any

from torchest.cluster.health.status_file import CHIEF, FAILED, FINISHED, HeartbeatReader, TaskStatus
from torchest.cluster.topology.task import Task
from torchest.cluster.topology.timeouts import Timeouts
from torchest.core.errors import AbsentPeerError, ReplicaError
from torchest.state.call_state import TrainLimits

# A task that starts and finds its job finished may have been restarted after the end, or may be
# early for the same job's next run. It waits this long for a new chief to show that it is early.
_NEW_CHIEF_SECS = 8.0

_seen_runs: set[str | None] = set()


class JobFinished(BaseException):
    """The job has finished without this task. It is no error, so `except Exception` lets it by."""

    def __init__(self, result: Any) -> None:
        self.result = result


def describe_job(task: Task, limits: TrainLimits) -> dict[str, Any]:
    """What tells one job in a `model_dir` from another."""
    trainers = [job for job in sorted(task.cluster.jobs) if job != "evaluator"]
    return {**vars(limits), "cluster": [task.cluster.job_tasks(job) for job in trainers]}


def mark_run_seen(token: str | None) -> None:
    """Notes that this process is done with a call, whose end must not be taken for the next's."""
    _seen_runs.add(token)


class ChiefMonitor:
    """What `task` can tell of the chief from its notice."""

    def __init__(self, model_dir: str, task: Task, limits: TrainLimits, timeouts: Timeouts) -> None:
        self._reader = HeartbeatReader(model_dir, CHIEF)
        self._model_dir, self._task, self._timeouts = model_dir, task, timeouts
        self._job = describe_job(task, limits)

    def status(self) -> TaskStatus | None:
        """The chief's notice, if it is about the call that this task is in."""
        status = self._reader.look()
        if status is None or status.token in _seen_runs:
            return None
        return status if self._reader.is_new or status.job == self._job else None

    def check(self) -> None:
        """Raises `JobFinished` if the job has finished, and its error if it has failed."""
        status, reader = self.status(), self._reader
        if status is None:
            return
        if status.state == FAILED and reader.is_new:
            raise ReplicaError(status.outcome)
        recent = abs(time.time() - status.time) < self._timeouts.startup + _NEW_CHIEF_SECS
        if status.state == FINISHED and (reader.is_new or (recent and self.is_absent())):
            mark_run_seen(status.token)
            raise JobFinished(status.outcome)

    def is_absent(self) -> bool:
        """Whether the chief has been silent for long enough to show that it is not running."""
        self._reader.look()
        return self._reader.silence > min(_NEW_CHIEF_SECS, self._timeouts.startup / 2)

    def check_alive(self) -> None:
        """Like `check`, but it also gives up on a chief that has been away for too long."""
        self.check()
        timeouts, reader = self._timeouts, self._reader
        if reader.silence > timeouts.startup + (timeouts.silence if reader.is_new else 0):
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
