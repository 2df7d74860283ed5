"""`Strategy`, and the strategies that have one replica."""

import atexit
import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch

from torchest.cluster.collectives.group import Group
from torchest.cluster.launch import local_tasks
from torchest.cluster.launch.environment import read_environment
from torchest.cluster.topology.task import Task
from torchest.core.errors import ClusterError, ConfigError, ModelFnError
from torchest.distribute import context, reduction
from torchest.distribute.context import ReplicaContext
from torchest.distribute.engine import Engine, EngineSetup
from torchest.distribute.input.distributed_dataset import DistributedDataset
from torchest.distribute.input.input_options import InputContext, InputOptions
from torchest.distribute.reduction import ReduceOp
from torchest.distribute.replica import Replica, RuntimeSettings, pick_gpu, using_resources
from torchest.distribute.synchronous_engine import SynchronousEngine

T = TypeVar("T")
Check = Callable[[], None] | None


class Strategy:
    """How a program runs on its replicas. This base class has one replica, on the CPU.

    Every replica runs the whole program, so a value is always this replica's value, and `reduce`
    and `gather` are calls that all replicas make together. A subclass may override
    `_call_for_each_replica` and `_create_variable`.
    """

    _replica: Replica | None = None

    @property
    def num_replicas_in_sync(self) -> int:
        """The number of replicas that take each step together."""
        return self._replica.group.size if self._replica else 1

    @property
    def worker_devices(self) -> tuple[str, ...]:
        """The device of each of those replicas."""
        return (str(self.device),)

    @property
    def device(self) -> torch.device:
        """The device of this process's replica."""
        return self._replica.device if self._replica else self._device(read_environment().task)

    @contextlib.contextmanager
    def scope(self) -> Iterator["Strategy"]:
        """Makes this the current strategy of the thread, in the cross-replica context."""
        if context.has_strategy() and context.get_strategy() is not self:
            raise RuntimeError(
                f"Cannot enter the scope of {self!r} inside that of {context.get_strategy()!r}."
            )
        frame = context.innermost()
        with context.entered(self, frame.replica if frame and frame.strategy is self else None):
            yield self

    def run(
        self,
        fn: Callable[..., T],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> T:
        """Calls `fn` in this replica's context, and returns its result."""
        with self.scope():
            return self.call_for_each_replica(fn, *args, **(kwargs or {}))

    def call_for_each_replica(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Like `run`, but it must be called inside `scope()`."""
        if context.get_cross_replica_context() is not self:
            raise RuntimeError(
                "call_for_each_replica must be called inside `with strategy.scope():`, and not "
                "from a function that is already running on a replica."
            )
        return self._call_for_each_replica(fn, *args, **kwargs)

    call_for_each_tower = call_for_each_replica

    def reduce(self, reduce_op: ReduceOp | str, value: Any, axis: int | None = None) -> Any:
        """The sum or the mean of the replicas' values. With `axis=0`, that of all their rows."""
        return reduction.reduce(self._meet(), reduce_op, value, axis, self._tape())

    def gather(self, value: Any, axis: int = 0) -> Any:
        """The replicas' values, joined along `axis`."""
        return reduction.gather(self._meet(), value, axis, self._tape())

    def launch(
        self,
        fn: Callable[..., T],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[T]:
        """Runs `fn` in this strategy's scope on every replica, and returns their results by rank.

        It starts the other replicas if no launcher has. They get copies of `fn` and its arguments,
        and of the state of torch's random generator.
        """
        random_state = torch.get_rng_state()

        def job(replica: Replica) -> list[T]:
            torch.set_rng_state(random_state)
            return replica.group.all_gather(fn(*args, **(kwargs or {})))

        return self._execute(RuntimeSettings(read_environment().task), job)

    def distribute_dataset(
        self, dataset: Any, options: InputOptions | None = None
    ) -> DistributedDataset:
        """Gives each replica an even, contiguous slice of each of the batches in `dataset`."""
        return DistributedDataset.of_global_batches(self._current(), dataset, options)

    experimental_distribute_dataset = distribute_dataset

    def distribute_datasets_from_function(
        self, dataset_fn: Callable[[InputContext], Any], options: InputOptions | None = None
    ) -> DistributedDataset:
        """Deals out the per-replica batches that `dataset_fn(input_context)` returns."""
        return DistributedDataset.of_function(self._current(), dataset_fn, options)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_replica"}

    # What a user's subclass may override.

    def _call_for_each_replica(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        return self._call_for_each_tower(fn, *args, **kwargs)

    def _call_for_each_tower(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        with ReplicaContext(self, self._current().group.rank):
            return fn(*args, **kwargs)

    def _create_variable(self, next_creator: Callable[..., Any], **kwargs: Any) -> Any:
        return next_creator(**kwargs)

    # What torchest's strategies override. This is all that the Estimator knows of them.

    def _tasks(self, task: Task) -> list[Task]:
        """The processes that `task` must become: first itself, and then those that it starts."""
        return [task]

    def _device(self, task: Task) -> torch.device:
        """Where `task` computes."""
        return torch.device("cpu")

    @contextlib.contextmanager
    def _join(
        self, settings: RuntimeSettings, device: torch.device, check: Check
    ) -> Iterator[Replica]:
        """Meets the other tasks. `check` is to be called while waiting for them."""
        yield Replica(self, settings.task, device)

    def _engine(self, replica: Replica, setup: EngineSetup) -> Engine:
        """What takes the steps of one call of `train`."""
        if replica.task.world_size != replica.group.size:
            raise ConfigError(
                f"This job has {replica.task.world_size} trainers, but {self!r} trains alone. "
                "Use MirroredStrategy, or leave train_distribute unset."
            )
        return SynchronousEngine(replica, setup)

    def _takes_part(self, task: Task) -> bool:
        """Whether `task` has anything to do while the job trains."""
        return task.is_trainer

    def _building(self) -> contextlib.AbstractContextManager[Any]:
        """The context in which a model is built for training."""
        return contextlib.nullcontext()

    def _for_evaluation(self, task: Task, chosen: bool) -> "Strategy":
        """The strategy that evaluates. `chosen` says that the user picked this one for that."""
        return self

    def _execute(
        self, settings: RuntimeSettings, job: Callable[[Replica], T], watch: Check = None
    ) -> T:
        """Runs `job` on this process, and on any that the strategy has to start.

        `watch` is called while this process waits for others, and may raise to end the wait.
        """
        if self._replica is not None:  # called from a function that is itself running on it
            with context.entered(self):
                return job(self._replica)
        settings.task.check()
        run = functools.partial(self._run_task, settings, job)
        with local_tasks.start_local_tasks(self._tasks(settings.task), run) as (
            task,
            check_children,
        ):

            def check() -> None:
                check_children()
                if watch is not None:
                    watch()

            return run(task, check)

    def _run_task(
        self,
        settings: RuntimeSettings,
        job: Callable[[Replica], T],
        task: Task,
        check: Check = None,
    ) -> T:
        settings = dataclasses.replace(settings, task=task)
        with self._joined(settings, check) as replica, context.entered(self):
            return job(replica)

    @contextlib.contextmanager
    def _joined(self, settings: RuntimeSettings, check: Check = None) -> Iterator[Replica]:
        device = self._device(settings.task)
        with using_resources(settings, device), self._join(settings, device, check) as replica:
            self._replica = replica
            try:
                yield replica
            finally:
                self._replica = None

    def _current(self) -> Replica:
        """This process's replica. Outside `launch`, the first call joins a launcher's job."""
        if self._replica is not None:
            return self._replica
        if self.num_replicas_in_sync == 1:
            return Replica(self, Task(), self.device)
        task = read_environment().task
        task.check()
        if len(self._tasks(task)) > 1:
            raise ConfigError(
                f"The other replicas of {self!r} are not running. Put this code in a function and "
                "call strategy.launch(fn), or start the script with torchrun."
            )
        joined = self._joined(RuntimeSettings(task))
        atexit.register(_leave, joined)
        return joined.__enter__()

    def _meet(self) -> Group:
        """The group, for a call that the user's code makes on all replicas together."""
        replica = self._current()
        replica.collective_calls += 1
        if replica.may_rejoin:
            replica.rejoin(wanted=True)
        if replica.ranks_diverged:
            raise ModelFnError(
                "model_fn waits for the other replicas, but it did so for the first time on a "
                "batch that is too small for all of them to have rows. Call it in every step."
            )
        return replica.group

    def _tape(self) -> reduction.Tape | None:
        """Gradients flow through a collective in a replica's function. Elsewhere it reports."""
        if not context.is_on_replica():
            return None
        replica = self._current()
        replica.has_combined = True
        return [] if replica.collectives is None else replica.collectives


def _leave(joined: contextlib.AbstractContextManager[Replica]) -> None:
    # If the script has ended with an error, the others must hear of it, and not wait for us.
    error = getattr(sys, "last_value", None)
    try:
        joined.__exit__(type(error) if error else None, error, None)
    except ClusterError as cause:  # the script has seen only a broken connection
        print(cause, file=sys.stderr)


class OneDeviceStrategy(Strategy):
    """One replica, on `device`. By default that is the first GPU if there is one."""

    def __init__(self, device: torch.device | str | None = None) -> None:
        name = str(device).lower().removeprefix("/").removeprefix("device:").replace("gpu", "cuda")
        try:
            self._chosen = None if device is None else torch.device(name)
        except RuntimeError:
            raise ConfigError(f'{device!r} is not a device. Use "cpu" or "cuda:0".') from None

    def _device(self, task: Task) -> torch.device:
        device = self._chosen or torch.device("cuda" if torch.cuda.is_available() else "cpu")
        if device.type == "cuda":
            return pick_gpu(task.local_rank if device.index is None else device.index, task)
        return torch.device("cpu") if device.type == "cpu" else device

    def __repr__(self) -> str:
        return (
            f"OneDeviceStrategy({str(self._chosen)!r})" if self._chosen else "OneDeviceStrategy()"
        )


context.set_default(Strategy())
