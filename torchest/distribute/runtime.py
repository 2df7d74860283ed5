"""`Runtime`: how a strategy starts, connects and trains its processes.

`Strategy` is the public API and only holds settings. Each strategy has a subclass of `Runtime`,
and that is all that the Estimator knows of it. Neither holds live state: a running job's is in its
`Replica`.
"""

import atexit
import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator
from typing import ClassVar, TypeVar

import torch
from torch import nn

from torchest.cluster.collectives.group import Group
from torchest.cluster.health.stalls import watching_for_stalls
from torchest.cluster.launch.environment import read_environment
from torchest.cluster.launch.local_tasks import start_local_tasks
from torchest.cluster.topology.task import Task
from torchest.core.determinism import deterministic_kernels
from torchest.core.errors import ClusterError, ConfigError, ModelFnError
from torchest.core.model_fn import ModelFnModule
from torchest.core.polling import CancelCheck, all_checks
from torchest.distribute import context
from torchest.distribute.engine import Engine, EngineSetup
from torchest.distribute.replica import (
    Replica,
    RuntimeSettings,
    running,
    running_replica,
    using_resources,
)
from torchest.distribute.synchronous_engine import SynchronousEngine
from torchest.nn.meta_init import Blueprint
from torchest.state.train_state import TrainState
from torchest.step.reducer import Reducer

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Runtime:
    """Runs jobs for `strategy`. This base class has one replica, on the CPU.

    Attributes:
        trainers_hold_weights: If False, the engine itself restores a checkpoint's tensors.
        trainers_hold_all: Whether one trainer that survives a fault has the whole state.
    """

    strategy: context.StrategyLike
    trainers_hold_weights: ClassVar[bool] = True
    trainers_hold_all: ClassVar[bool] = True

    # What a strategy's runtime overrides, in the order in which a job calls it.

    def needs_stores(self) -> bool:
        """Whether the tasks of a cluster serve a store on their listed ports."""
        return True

    def takes_part(self, task: Task) -> bool:
        """Whether `task` has anything to do while the job trains."""
        return task.is_trainer

    def min_replicas_for(self, task: Task) -> int | None:
        """The fewest replicas that training continues with, if that is not all of them."""
        return None

    def processes(self, task: Task) -> list[Task]:
        """See `Launcher.processes`."""
        return [task]

    def device(self, task: Task) -> torch.device:
        """Where `task` computes."""
        return torch.device("cpu")

    @contextlib.contextmanager
    def connect(
        self, settings: RuntimeSettings, device: torch.device, check: CancelCheck
    ) -> Iterator[Replica]:
        """Connects to the other tasks for the length of the block."""
        yield Replica(self.strategy, settings.task, device)

    def prepare_model(self, build: Callable[[], Blueprint], replica: Replica) -> nn.Module:
        """Builds the model to train, and places or shards it."""
        return build().whole().to(replica.device)

    def prepare_module(self, module: ModelFnModule, replica: Replica) -> ModelFnModule:
        """What runs `model_fn` on that model. Its optimizers are built next."""
        return module

    def make_engine(self, replica: Replica, setup: EngineSetup) -> Engine:
        """What takes the steps of one call of `train`."""
        if replica.task.world_size > 1 and replica.group.watchdog is None:
            raise ConfigError(
                f"This job has {replica.task.world_size} trainers, but {self.strategy!r} trains "
                "alone. Use MirroredStrategy, or leave train_distribute unset."
            )
        return SynchronousEngine(replica, setup, self.make_reducer(replica, setup.state))

    def make_reducer(self, replica: Replica, state: TrainState) -> Reducer:
        """What combines the gradients of synchronous replicas."""
        return Reducer()

    def for_evaluation(self, task: Task, is_chosen: bool) -> "Runtime":
        """The runtime that evaluates. `is_chosen` says that this one is `eval_distribute`."""
        return self

    def run_task(
        self,
        settings: RuntimeSettings,
        job: Callable[[Replica], T],
        task: Task,
        check: CancelCheck = None,
    ) -> T:
        """Runs `job` in this process, which is `task`."""
        if (replica := running_replica(self.strategy)) is not None:  # a call inside `launch`
            with context.entered(self.strategy), deterministic_kernels(settings.deterministic):
                return job(replica)
        settings = dataclasses.replace(settings, task=task)
        with self.connected(settings, check) as replica, context.entered(self.strategy):
            return job(replica)

    # What all runtimes share.

    def execute(
        self, settings: RuntimeSettings, job: Callable[[Replica], T], check: CancelCheck = None
    ) -> T:
        """Runs `job` in this process, and in any that the strategy has to start."""
        run = functools.partial(self.run_task, settings, job)
        with self.started(settings.task, run) as (task, check_children):
            return run(task, all_checks(check_children, check))

    def started(
        self, task: Task, run: Callable[[Task], object]
    ) -> contextlib.AbstractContextManager[tuple[Task, CancelCheck]]:
        """See `start_local_tasks`. Inside `launch`, the other processes are running already."""
        if (replica := running_replica(self.strategy)) is not None:
            return contextlib.nullcontext((replica.task, None))
        task.check()
        return start_local_tasks(self.processes(task), run)

    @contextlib.contextmanager
    def connected(self, settings: RuntimeSettings, check: CancelCheck = None) -> Iterator[Replica]:
        """`connect`, with this process's share of the machine, as the `running_replica`."""
        device = self.device(settings.task)
        with (
            using_resources(settings, device),
            self.connect(settings, device, check) as replica,
            running(replica),
            replica.on_exit,
            watching_for_stalls(settings.task, settings.timeouts.step, replica.group.watchdog)
            if settings.has_steps
            else contextlib.nullcontext(),
            deterministic_kernels(settings.deterministic),  # last, so the others hear its error
        ):
            yield replica

    def current_replica(self) -> Replica:
        """This process's replica. Outside `launch`, the first call joins a launcher's job."""
        if (replica := running_replica(self.strategy)) is not None:
            return replica
        task = read_environment().task
        if self.strategy.num_replicas_in_sync == 1:
            return Replica(self.strategy, Task(), self.device(task))
        task.check()
        if len(self.processes(task)) > 1:
            raise ConfigError(
                f"The other replicas of {self.strategy!r} are not running. Put this code in a "
                "function and call strategy.launch(fn), or start the script with torchrun."
            )
        connection = self.connected(RuntimeSettings(task))
        atexit.register(_disconnect, connection)
        return connection.__enter__()

    def collective_group(self) -> Group:
        """The group for a collective that the user's code is about to call."""
        replica = self.current_replica()
        replica.collective_calls += 1
        if replica.may_rejoin:
            replica.rejoin(wanted=True)
        if replica.ranks_diverged:
            raise ModelFnError(
                "model_fn waits for the other replicas, but it did so for the first time on a "
                "batch that is too small for all of them to have rows. Call it in every step."
            )
        return replica.group


def _disconnect(connection: contextlib.AbstractContextManager[Replica]) -> None:
    # If the script has ended with an error, the other ranks must be told, or they would wait.
    error = getattr(sys, "last_value", None)
    try:
        connection.__exit__(type(error) if error else None, error, None)
    except ClusterError as cause:  # the script itself has seen only a broken connection
        print(cause, file=sys.stderr)
