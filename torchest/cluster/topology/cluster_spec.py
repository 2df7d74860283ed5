"""`ClusterSpec`: the tasks of a job, and their addresses."""

from collections.abc import Mapping
from typing import Any

from torchest.core.errors import ConfigError, ConfigTypeError, listing

CHIEF, MASTER, WORKER, PS, EVALUATOR = "chief", "master", "worker", "ps", "evaluator"
TRAINER_TYPES = (CHIEF, MASTER, WORKER)


class ClusterSpec:
    """Maps each job name to its tasks' `host:port` addresses.

    A job is a list of addresses, or a dict from task index to address, which may have gaps.
    Job names are case-insensitive.
    """

    def __init__(self, cluster: "ClusterSpec | Mapping[str, Any] | None" = None) -> None:
        cluster = cluster.as_dict() if isinstance(cluster, ClusterSpec) else cluster
        if not isinstance(cluster, Mapping | None):
            raise ConfigTypeError(
                f'A cluster must be a dict such as {{"worker": ["host:2222"]}}, but is {cluster!r}.'
            )
        self._jobs: dict[str, dict[int, str]] = {}
        for job, tasks in (cluster or {}).items():
            if str(job).lower() in self._jobs:
                raise ConfigError(f"The cluster lists the job {job!r} twice. Merge the two.")
            self._jobs[str(job).lower()] = _read_job(job, tasks)

    @property
    def jobs(self) -> list[str]:
        """The job names."""
        return list(self._jobs)

    def num_tasks(self, job_name: str) -> int:
        """How many tasks of a job are listed: 0 for a job that is not."""
        return len(self._jobs.get(job_name.lower(), ()))

    def task_indices(self, job_name: str) -> list[int]:
        """The listed indices of a job, in order."""
        return list(self._jobs.get(job_name.lower(), ()))

    def task_address(self, job_name: str, task_index: int) -> str:
        """The address of one task."""
        try:
            return self._jobs[job_name.lower()][task_index]
        except KeyError:
            raise ConfigError(
                f"The cluster has no task {job_name}:{task_index}; it lists "
                f"{self.describe(job_name.lower())}. Fix the task's index, or add its address."
            ) from None

    def job_tasks(self, job_name: str) -> list[str | None]:
        """A job's addresses by index, with None in the gaps."""
        tasks = self._jobs.get(job_name.lower(), {})
        return [tasks.get(index) for index in range(max(tasks, default=-1) + 1)]

    def as_dict(self) -> dict[str, Any]:
        """Plain values: a list for each job, or a dict if the job is empty or has gaps."""
        return {
            job: list(tasks.values()) if tasks and max(tasks) == len(tasks) - 1 else dict(tasks)
            for job, tasks in self._jobs.items()
        }

    def describe(self, job_name: str) -> str:
        """What is listed of a job, in words."""
        if indices := self.task_indices(job_name):
            return f"{len(indices)} of type {job_name} (index {listing(indices, 8)})"
        return f"no {job_name}, only: {listing(self._jobs) or 'nothing'}"

    def __bool__(self) -> bool:
        return bool(self._jobs)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, ClusterSpec):
            return self._jobs == other._jobs
        return self.as_dict() == other

    def __repr__(self) -> str:
        return f"ClusterSpec({self.as_dict()})"


def _read_job(job: object, tasks: Any) -> dict[int, str]:
    if tasks is None or isinstance(tasks, (list, tuple)):
        tasks = dict(enumerate(tasks or ()))
    if not isinstance(tasks, Mapping) or not all(isinstance(a, str) for a in tasks.values()):
        raise ConfigTypeError(
            f'The job {job!r} must be a list of addresses such as ["host:2222"], but is {tasks!r}.'
        )
    if not all(str(index).isdecimal() for index in tasks):
        raise ConfigError(f"The keys of the job {job!r} must be task indices: {list(tasks)}.")
    return dict(sorted((int(index), address) for index, address in tasks.items()))
