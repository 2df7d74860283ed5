"""Finding out, without a connection to the chief, that its job has ended."""

import time
from typing import Any

from torchest.cluster.health.status_file import CHIEF, FAILED, FINISHED, Notice, Observer
from torchest.cluster.topology.task import Task
from torchest.cluster.topology.timeouts import Timeouts
from torchest.core.errors import AbsentPeerError, ReplicaError
from torchest.estimator.train.resume import Limits

# A task that starts and finds its job finished may have been restarted after the end, or may be
# early for the same job's next run. It waits this long for a new chief to show that it is early.
_DOUBT_SECS = 8.0

_tokens_behind_us: set[str | None] = set()


class JobOver(BaseException):
    """The job has finished without this task. It is no error, so `except Exception` lets it by."""

    def __init__(self, result: Any) -> None:
        self.result = result


def describe_job(task: Task, limits: Limits) -> dict[str, Any]:
    """What tells one job in a `model_dir` from another."""
    trainers = [job for job in sorted(task.cluster.jobs) if job != "evaluator"]
    return {**vars(limits), "cluster": [task.cluster.job_tasks(job) for job in trainers]}


def put_behind(token: str | None) -> None:
    """Notes that this process is done with a call, whose end must not be taken for the next's."""
    _tokens_behind_us.add(token)


class ChiefWatch:
    """What `task` can tell of the chief from its notice."""

    def __init__(self, model_dir: str, task: Task, limits: Limits, timeouts: Timeouts) -> None:
        self._observer = Observer(model_dir, CHIEF)
        self._model_dir, self._task, self._timeouts = model_dir, task, timeouts
        self._job = describe_job(task, limits)

    def notice(self) -> Notice | None:
        """The chief's notice, if it is about the call that this task is in."""
        notice = self._observer.look()
        if notice is None or notice.token in _tokens_behind_us:
            return None
        return notice if self._observer.is_new or notice.job == self._job else None

    def check(self) -> None:
        """Raises `JobOver` if the job has finished, and its error if it has failed."""
        notice, observer = self.notice(), self._observer
        if notice is None:
            return
        if notice.state == FAILED and observer.is_new:
            raise ReplicaError(notice.outcome)
        recent = abs(time.time() - notice.time) < self._timeouts.startup + _DOUBT_SECS
        if notice.state == FINISHED and (observer.is_new or (recent and self.is_absent())):
            put_behind(notice.token)
            raise JobOver(notice.outcome)

    def is_absent(self) -> bool:
        """Whether the chief has been silent for long enough to show that it is not running."""
        self._observer.look()
        return self._observer.silence > min(_DOUBT_SECS, self._timeouts.startup / 2)

    def check_alive(self) -> None:
        """Like `check`, but it also gives up on a chief that has been away for too long."""
        self.check()
        timeouts, observer = self._timeouts, self._observer
        if observer.silence > timeouts.startup + (timeouts.silence if observer.is_new else 0):
            chief = (
                self._task.trainer_name(0)
                if self._task.cluster and self._task.trainers
                else "the chief"
            )
            raise AbsentPeerError(
                f"{self._task.name} has seen no sign of {chief} in {self._model_dir} for "
                f"{observer.silence:.0f} s. Check that it is running and that all tasks share this "
                "model_dir, or raise startup_timeout_secs."
            )
