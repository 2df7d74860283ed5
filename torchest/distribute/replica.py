"""This process as a member of a running job."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

import torch

from torchest.cluster.collectives.group import Group
from torchest.cluster.collectives.rendezvous import Admission
from torchest.cluster.topology.task import Task
from torchest.cluster.topology.timeouts import Timeouts
from torchest.core.errors import ConfigError
from torchest.distribute.context import InputContext, StrategyLike
from torchest.step.threads import using_threads

T = TypeVar("T")


@dataclass(frozen=True)
class RuntimeSettings:
    """What a strategy needs to know in order to run a job.

    `has_steps` says that the job counts its progress, so that a stall can be noticed.
    """

    task: Task = field(default_factory=Task)
    backend: str = "auto"
    timeouts: Timeouts = field(default_factory=Timeouts)
    num_cores: int = 0
    gpu_memory_fraction: float = 1.0
    fast_paths: bool = True
    has_steps: bool = False
    admission: Admission = field(default_factory=Admission)
    deterministic: bool = False


@dataclass
class Replica:
    """This process's part in a job.

    Attributes:
        strategy: The strategy that runs the job.
        task: Who this process is.
        device: Where it computes.
        group: The replicas that take each step together with it.
        collective_calls: How many collectives the user's code has called.
        ranks_diverged: Set while a collective would deadlock, as other ranks skip `model_fn`.
        may_rejoin: Set while those replicas wait to hear whether any calls a collective.
        is_standing_in: Set while `model_fn` runs on rows that do not count, only to keep in step.
        collectives: Handles on the collectives of the running `model_fn`, for its backward pass.
        has_combined: Whether `model_fn` has called `all_gather` or `all_reduce`.
        warned: The causes that this job has been warned of.
        on_exit: What to close when this replica stops running.
    """

    strategy: StrategyLike
    task: Task
    device: torch.device
    group: Group = field(default_factory=Group)
    collective_calls: int = 0
    ranks_diverged: bool = False
    may_rejoin: bool = False
    collectives: list[torch.Tensor] | None = None
    has_combined: bool = False
    is_standing_in: bool = False
    warned: set[str] = field(default_factory=set)
    on_exit: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    @property
    def input_context(self) -> InputContext:
        """This replica's place among those that read the training input."""
        return InputContext(self.group.size, self.group.rank, self.group.size)

    def rejoin(self, wanted: bool) -> None:
        """Tells the others whether this replica calls a collective. If any does, all take part."""
        self.may_rejoin = False
        self.ranks_diverged = not any(self.group.all_gather(wanted))

    def from_chief(self, make: Callable[[], T]) -> T:
        """What `make` returns on the first replica, which alone calls it."""
        return self.group.broadcast(make() if self.group.rank == 0 else None)  # type: ignore[return-value]


_running: dict[int, Replica | None] = {}  # by the id of the strategy, which the replica keeps alive


def running_replica(strategy: StrategyLike) -> Replica | None:
    """This process's replica in the job that `strategy` is running, if it is running one."""
    return _running.get(id(strategy))


@contextlib.contextmanager
def running(replica: Replica) -> Iterator[Replica]:
    """Makes `replica` the `running_replica` of its strategy."""
    key = id(replica.strategy)
    outer, _running[key] = _running.get(key), replica
    try:
        yield replica
    finally:
        _running[key] = outer
        if outer is None:
            del _running[key]


def pick_gpu(index: int, task: Task) -> torch.device:
    """The GPU `index` of this machine."""
    if index >= torch.cuda.device_count():
        raise ConfigError(
            f"{task.name} needs GPU {index}, but this machine has {torch.cuda.device_count()} "
            "that torch can use. Ask for fewer GPUs; with 0, replicas run on the CPU."
        )
    return torch.device("cuda", index)


def take_resources(settings: RuntimeSettings, device: torch.device) -> None:
    """Takes this process's share of the cores and of its GPU."""
    task = settings.task
    sharing = 1 if "OMP_NUM_THREADS" in os.environ else task.launcher.processes_on_machine(task)
    threads = settings.num_cores or max(1, torch.get_num_threads() // sharing)
    if threads != torch.get_num_threads():
        torch.set_num_threads(threads)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        if settings.gpu_memory_fraction < 1:
            torch.cuda.set_per_process_memory_fraction(settings.gpu_memory_fraction, device)


@contextlib.contextmanager
def using_resources(settings: RuntimeSettings, device: torch.device) -> Iterator[None]:
    """`take_resources`, with the number of threads put back after the block."""
    with using_threads(None):
        take_resources(settings, device)
        yield
