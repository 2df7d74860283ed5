"""`Task`, which is this process's role and rank, and the `Launcher` that started it."""

import contextlib
import dataclasses
from dataclasses import dataclass, field

from torchest.cluster.topology.cluster_spec import CHIEF, MASTER, TRAINER_TYPES, WORKER, ClusterSpec
from torchest.cluster.transport.addresses import Address
from torchest.core.errors import ConfigError


@dataclass(frozen=True)
class Launcher:
    """What starts the processes of a job. This base class is a plain script, which does it itself.

    `cluster.launch.launchers` has those for torchrun and `TF_CONFIG`.

    Attributes:
        name: What to call it in a message.
        has_launched: Whether the job's other processes have been started.
        is_external: Whether a tool started them, so that they may be on other machines.
        restarts_one_task: Whether a failed task is restarted alone while the others keep running.
            Such tasks also start and exit at different times.
    """

    name: str = "one process"
    has_launched: bool = False
    is_external: bool = False
    restarts_one_task: bool = False

    def processes(self, task: "Task", wanted: dict[str, int], per_trainer: int) -> list["Task"]:
        """The processes that `task` must become: first itself, and then those that it starts.

        The strategy has asked for `wanted` processes of each role if no tool starts them, and for
        `per_trainer` processes (one for each GPU) in each trainer that a tool starts.
        """
        if self.has_launched or (size := sum(wanted.values())) <= 1:
            return [task]
        local = Task(launcher=Launcher("self-started", True), local_size=size, counts=wanted)
        roles = [(type, index) for type, count in wanted.items() for index in range(count)]
        return [local.replace(type=t, index=i, local_rank=n) for n, (t, i) in enumerate(roles)]

    def processes_per_task(self, task: "Task") -> int:
        """How many processes share the type and index of `task`."""
        return 1

    def processes_per_pipeline(self, task: "Task") -> int:
        """How many replicas share one input pipeline in a custom loop."""
        return task.local_size

    def processes_on_machine(self, task: "Task") -> int:
        """How many of the job's processes are known to share this machine's cores."""
        return task.local_size

    def peer_hosts(self, task: "Task") -> list[str]:
        """The other machines that must be able to reach `task`, as far as it knows."""
        return []

    def hold_port(self, task: "Task", with_store: bool = True) -> None:
        """Listens on the task's own port, if it has one, so that others can see when it exits."""

    def running(
        self, task: "Task", with_store: bool = True
    ) -> contextlib.AbstractContextManager[None]:
        """Surrounds the work of `task` with whatever this launcher expects of it.

        `with_store` says whether the job wants a store on the task's listed port.
        """
        return contextlib.nullcontext()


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
    launcher: Launcher = field(default_factory=Launcher)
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
        return self.launcher.processes_per_task(self)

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
    def listed(self) -> list[tuple[str, int]]:
        """The type and index of each task that the cluster has an address for."""
        return [(job, i) for job in self.cluster.jobs for i in self.cluster.task_indices(job)]
