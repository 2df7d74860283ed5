"""`ParameterServerStrategy`."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from torchest.cluster.health.failures import Failure
from torchest.cluster.topology.cluster_spec import PS, WORKER
from torchest.cluster.topology.task import Launcher, Task
from torchest.cluster.transport import pickling
from torchest.cluster.transport.rpc import Peer
from torchest.core.checks import check_int
from torchest.core.errors import ConfigError, PeerLostError, TorchestError
from torchest.distribute import context
from torchest.distribute.engine import Engine, EngineSetup
from torchest.distribute.input.distributed_dataset import DistributedDataset
from torchest.distribute.input.input_options import InputContext, InputOptions
from torchest.distribute.parameter_server import directory
from torchest.distribute.parameter_server.endpoint import serve_one_job
from torchest.distribute.parameter_server.server.services import MismatchError
from torchest.distribute.parameter_server.worker.asynchronous_engine import AsynchronousEngine
from torchest.distribute.parameter_server.worker.membership import Worker
from torchest.distribute.parameter_server.worker.server_variable import ServerVariable, use_server
from torchest.distribute.replica import Replica, RuntimeSettings, pick_gpu, using_resources
from torchest.distribute.strategy import Check, OneDeviceStrategy, Strategy
from torchest.nn.embedding import defer_table_allocation

T = TypeVar("T")


class ParameterServerStrategy(Strategy):
    """Servers hold the parameters and the optimizer state, and each worker takes its own steps.

    Under `TF_CONFIG` the cluster's `ps` tasks are the servers. Under torchrun the last `num_ps`
    ranks are. From a plain script the strategy starts all processes itself, on this machine.

    Args:
        num_workers: How many workers to start when no launcher has. The caller is one of them.
        num_ps: How many servers to start, or how many of torchrun's ranks are servers.
        num_gpus_per_worker: 0 keeps workers on the CPU. Otherwise each worker task runs one
            process on each of this many GPUs, and each process takes its own steps.
        max_staleness: The most updates by others that may come between a worker's reading the
            parameters and its own update. Workers wait so that it holds. 0 makes them take turns.
    """

    def __init__(
        self,
        num_workers: int | None = None,
        num_ps: int | None = None,
        *,
        num_gpus_per_worker: int = 0,
        max_staleness: int | None = None,
    ) -> None:
        check_int("num_workers", num_workers, optional=True)
        check_int("num_ps", num_ps, optional=True)
        check_int("num_gpus_per_worker", num_gpus_per_worker, 0)
        check_int("max_staleness", max_staleness, 0, optional=True)
        self._num_workers, self._num_ps = num_workers or 1, num_ps or 1
        self._num_gpus, self._max_staleness = num_gpus_per_worker, max_staleness

    def launch(self, *arguments: Any, **keywords: Any) -> list[Any]:
        """Not available: workers do not run in step. See `ClusterCoordinator`."""
        raise ConfigError(
            "Parameter-server workers do not run one program in step. For a custom loop, use "
            "te.distribute.ClusterCoordinator(strategy)."
        )

    @contextlib.contextmanager
    def scope(self) -> Iterator[Strategy]:
        with super().scope(), defer_table_allocation():
            yield self

    def distribute_datasets_from_function(
        self, dataset_fn: Callable[[InputContext], Any], options: InputOptions | None = None
    ) -> DistributedDataset:
        """On a worker of a `ClusterCoordinator`: each is an input pipeline of its own."""
        task = self._current().task
        shard = InputContext(max(1, task.world_size - 1), max(0, task.rank - 1))  # less the chief
        return super().distribute_datasets_from_function(lambda _: dataset_fn(shard), options)

    def __repr__(self) -> str:
        return f"ParameterServerStrategy(num_workers={self._num_workers}, num_ps={self._num_ps})"

    def _create_variable(self, next_creator: Callable[..., Any], **kwargs: Any) -> Any:
        return ServerVariable(**kwargs)

    def _tasks(self, task: Task) -> list[Task]:
        per_worker = max(1, self._num_gpus)
        if task.launcher is Launcher.NONE:
            counts = {WORKER: self._num_workers * per_worker, PS: self._num_ps}
            local = Task(launcher=Launcher.SELF, local_size=sum(counts.values()), counts=counts)
            roles = [(type, index) for type, count in counts.items() for index in range(count)]
            return [local.replace(type=t, index=i, local_rank=n) for n, (t, i) in enumerate(roles)]
        if task.launcher is Launcher.TORCHRUN:
            workers = task.world_size - self._num_ps
            if workers < 1:
                raise ConfigError(
                    f"torchrun started {task.world_size} processes, which num_ps={self._num_ps} "
                    "leaves no worker of. Start more processes."
                )
            type, index = (WORKER, task.rank) if task.rank < workers else (PS, task.rank - workers)
            return [
                task.replace(type=type, index=index, counts={WORKER: workers, PS: self._num_ps})
            ]
        if task.type != PS and task.cluster.task_indices(PS) != list(range(task.count(PS) or 1)):
            raise ConfigError(
                f"{task.name} needs the address of every parameter server, but TF_CONFIG lists "
                f"{task.cluster.describe(PS)}. Add them, or use MirroredStrategy."
            )
        if task.is_trainer and task.local_size == 1 and per_worker > 1:
            return [task.replace(local_rank=r, local_size=per_worker) for r in range(per_worker)]
        return [task]

    def _device(self, task: Task) -> torch.device:
        on_gpu = self._num_gpus and task.is_trainer
        return pick_gpu(task.local_rank, task) if on_gpu else torch.device("cpu")

    def _takes_part(self, task: Task) -> bool:
        return task.is_trainer or (
            task.type == PS and task.local_rank % task.replicas_per_task == 0
        )

    def _building(self) -> contextlib.AbstractContextManager[Any]:
        return defer_table_allocation()

    def _engine(self, replica: Replica, setup: EngineSetup) -> Engine:
        assert isinstance(replica, Worker)
        return AsynchronousEngine(replica, setup, self._max_staleness)

    def _for_evaluation(self, task: Task, chosen: bool) -> Strategy:
        return OneDeviceStrategy(None if self._num_gpus and task.type != PS else "cpu")

    def _run_task(
        self,
        settings: RuntimeSettings,
        job: Callable[[Replica], T],
        task: Task,
        check: Check = None,
    ) -> T:
        settings = dataclasses.replace(settings, task=task)
        if task.type == PS:
            with using_resources(settings, torch.device("cpu")):
                return serve_one_job(task, settings.timeouts, settings.timeouts.startup, check)
        with self._joined(settings, check) as worker, context.entered(self):
            assert isinstance(worker, Worker)
            result = job(worker)
            if task.is_chief:
                tell_all(worker.servers, "close", pickling.dumps(result))
            return result

    @contextlib.contextmanager
    def _join(
        self, settings: RuntimeSettings, device: torch.device, check: Check
    ) -> Iterator[Replica]:
        task, timeouts = settings.task, settings.timeouts
        servers = directory.find_all(
            task, [(PS, i) for i in range(task.count(PS))], timeouts, check
        )
        use_server(servers[0].call)
        try:
            yield Worker(self, task, device, servers=servers, timeouts=timeouts, check=check)
        except (PeerLostError, MismatchError):  # neither is a reason for the others to stop
            raise
        except Exception as error:
            tell_all(servers, "fail", Failure.of(error, task.name))
            raise
        finally:
            use_server(None)
            for server in servers:
                server.close()


def tell_all(peers: list[Peer], method: str, *arguments: Any) -> None:
    """Makes a call to each of `peers` that is still there."""
    for peer in peers:
        with contextlib.suppress(TorchestError):
            peer.call(method, *arguments)
