"""`Task`: this process's place in a job."""

import dataclasses
import enum
from dataclasses import dataclass, field

from torchest.cluster.topology.cluster_spec import CHIEF, MASTER, TRAINER_TYPES, WORKER, ClusterSpec
from torchest.cluster.transport.addresses import Address
from torchest.core.errors import ConfigError


class Launcher(enum.Enum):
    """Who started the job's tasks, and so who would start a failed one again."""

    NONE = "one process"
    SELF = "self-started"
    TORCHRUN = "torchrun"
    TF_CONFIG = "TF_CONFIG"


@dataclass(frozen=True)
class Task:
    """This process's identity.

    Attributes:
        type: The task's role.
        index: Its number among the tasks of that role.
        cluster: The addresses that it knows.
        launcher: Who started it.
        local_rank: Its number among the processes that were started together on its machine.
        local_size: How many those are.
        counts: The number of tasks of each role, for launchers that give no `cluster`.
        store: Where such tasks meet.
        store_is_served: Whether the launcher serves the store there, so that the chief need not.
        problem: Why this task cannot train. It is raised when training starts.
    """

    type: str = WORKER
    index: int = 0
    cluster: ClusterSpec = field(default_factory=ClusterSpec)
    launcher: Launcher = Launcher.NONE
    local_rank: int = 0
    local_size: int = 1
    counts: dict[str, int] = field(default_factory=lambda: {WORKER: 1})
    store: Address | None = None
    store_is_served: bool = False
    problem: str | None = None

    def replace(self, **changes: object) -> "Task":
        """A copy with `changes`."""
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    def check(self) -> None:
        """Raises the reason why this task cannot run, if there is one."""
        if self.problem is not None:
            raise ConfigError(self.problem)

    def count(self, type: str) -> int:
        """How many tasks of a role this task knows of."""
        return self.cluster.num_tasks(type) if self.cluster else self.counts.get(type, 0)

    @property
    def replicas_per_task(self) -> int:
        """How many processes share this task's type and index."""
        return self.local_size if self.launcher is Launcher.TF_CONFIG else 1

    @property
    def trainers(self) -> list[tuple[str, int]]:
        """The tasks that train, in the order of their ranks. Gaps in a sparse job are filled in."""
        sizes = (
            {type: len(self.cluster.job_tasks(type)) for type in TRAINER_TYPES}
            if self.cluster
            else self.counts
        )
        return [(type, index) for type in TRAINER_TYPES for index in range(sizes.get(type, 0))]

    @property
    def is_trainer(self) -> bool:
        """Whether this process trains."""
        return self.type in TRAINER_TYPES

    @property
    def world_size(self) -> int:
        """The number of training processes."""
        return max(1, len(self.trainers)) * self.replicas_per_task

    @property
    def rank(self) -> int:
        """This trainer's number among all training processes."""
        leaders = self.count(CHIEF) + self.count(MASTER) if self.type == WORKER else 0
        within = self.local_rank if self.replicas_per_task > 1 else 0
        return (leaders + self.index) * self.replicas_per_task + within

    @property
    def is_chief(self) -> bool:
        """Whether this is the one process that writes checkpoints, events and exports."""
        return self.is_trainer and self.rank == 0

    @property
    def name(self) -> str:
        """What to call this process in a message."""
        within = f", process {self.local_rank}" if self.replicas_per_task > 1 else ""
        rank = f" (rank {self.rank}{within})" if self.is_trainer else ""
        return f"{self.type}:{self.index}{rank}"

    def trainer_name(self, rank: int) -> str:
        """The `name` of the trainer that has `rank`."""
        number, local_rank = divmod(rank, self.replicas_per_task)
        type, index = self.trainers[number]
        return self.replace(type=type, index=index, local_rank=local_rank).name

    def address_of(self, type: str, index: int) -> Address:
        """Where a task of the cluster listens."""
        return Address.parse(self.cluster.task_address(type, index), f"{type}:{index}")

    @property
    def meeting_point(self) -> Address:
        """Where the trainers meet: at the launcher's store, or else at the first of them."""
        if self.store is not None:
            return self.store
        for type, index in self.trainers:
            if index not in self.cluster.task_indices(type):
                raise ConfigError(
                    f"{self.name} must meet every other trainer, but its cluster has no address "
                    f"for {type}:{index}. List all of the workers in TF_CONFIG."
                )
        return self.address_of(*self.trainers[0])

    @property
    def peer_hosts(self) -> list[str]:
        """The machines that this task must be reachable from, as far as it knows."""
        if self.store is not None:
            alone = self.launcher is not Launcher.TORCHRUN or self.local_size == sum(
                self.counts.values()
            )
            return [] if alone else [self.store.host]
        listed = [(job, i) for job in self.cluster.jobs for i in self.cluster.task_indices(job)]
        return [self.address_of(*task).host for task in listed]
