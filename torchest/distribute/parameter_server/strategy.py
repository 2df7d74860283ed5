"""`ParameterServerStrategy`."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Literal, TypeVar

import torch
from torch import nn

from torchest.cluster.health.failures import Failure
from torchest.cluster.topology.cluster_spec import PS, WORKER
from torchest.cluster.topology.task import Task
from torchest.cluster.transport import pickling
from torchest.cluster.transport.choice import transport_named
from torchest.cluster.transport.rpc import Transport, call_of
from torchest.core.checks import check_int
from torchest.core.determinism import deterministic_kernels
from torchest.core.errors import ConfigError, MismatchError, PeerLostError
from torchest.core.polling import CancelCheck
from torchest.distribute import context
from torchest.distribute.context import InputContext
from torchest.distribute.engine import Engine, EngineSetup
from torchest.distribute.input.distributed_dataset import DistributedDataset
from torchest.distribute.input.input_options import InputOptions
from torchest.distribute.parameter_server import directory
from torchest.distribute.parameter_server.endpoint import serve_one_job
from torchest.distribute.parameter_server.service_host import ServiceHost, tell_all
from torchest.distribute.parameter_server.worker.asynchronous_engine import AsynchronousEngine
from torchest.distribute.parameter_server.worker.membership import Worker
from torchest.distribute.parameter_server.worker.server_variable import ServerVariable, use_server
from torchest.distribute.replica import Replica, RuntimeSettings, pick_gpu, using_resources
from torchest.distribute.runtime import Runtime
from torchest.distribute.strategy import OneDeviceStrategy, Strategy, runtime_of
from torchest.nn.embedding import defer_table_allocation
from torchest.nn.meta_init import Blueprint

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
        transport: What carries the calls. "rpc" is `torch.distributed.rpc`, which authenticates
            no one. "zmq" is ZeroMQ: it uses only each task's listed port, and answers only callers
            that know `TORCHEST_TOKEN`, which must be set unless all tasks are on loopback.
        encrypt: Whether "zmq" encrypts its traffic when there is a token. Callers are
            authenticated either way. "rpc" never encrypts.
    """

    def __init__(
        self,
        num_workers: int | None = None,
        num_ps: int | None = None,
        *,
        num_gpus_per_worker: int = 0,
        max_staleness: int | None = None,
        transport: Literal["rpc", "zmq"] = "rpc",
        encrypt: bool = True,
    ) -> None:
        check_int("num_workers", num_workers, optional=True)
        check_int("num_ps", num_ps, optional=True)
        check_int("num_gpus_per_worker", num_gpus_per_worker, 0)
        check_int("max_staleness", max_staleness, 0, optional=True)
        self._num_workers, self._num_ps = num_workers or 1, num_ps or 1
        self._num_gpus, self._max_staleness = num_gpus_per_worker, max_staleness
        self._transport = transport_named(transport, encrypt)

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
        task = self._runtime.current_replica().task
        shard = InputContext(max(1, task.world_size - 1), max(0, task.rank - 1))  # less the chief
        return super().distribute_datasets_from_function(lambda _: dataset_fn(shard), options)

    def __repr__(self) -> str:
        return f"ParameterServerStrategy(num_workers={self._num_workers}, num_ps={self._num_ps})"

    def _create_variable(self, next_creator: Callable[..., Any], **kwargs: Any) -> Any:
        return ServerVariable(**kwargs)

    @property
    def _runtime(self) -> Runtime:
        sizes = self._num_workers, self._num_ps, self._num_gpus
        return _ParameterServerRuntime(self, *sizes, self._max_staleness, self._transport)


def transport_of(strategy: ParameterServerStrategy) -> Transport:
    """What carries the calls of `strategy`."""
    return strategy._transport  # noqa: SLF001


@dataclasses.dataclass(frozen=True)
class _ParameterServerRuntime(Runtime):
    num_workers: int
    num_ps: int
    gpus_per_worker: int
    max_staleness: int | None
    transport: Transport
    trainers_hold_all: ClassVar[bool] = False
    trainers_hold_weights: ClassVar[bool] = False

    def needs_stores(self) -> bool:
        return self.transport.picks_its_port

    def takes_part(self, task: Task) -> bool:
        is_server = task.type == PS and task.local_rank % task.replicas_per_task == 0
        return task.is_trainer or is_server

    def processes(self, task: Task) -> list[Task]:
        per_worker = max(1, self.gpus_per_worker)
        wanted = {WORKER: self.num_workers * per_worker, PS: self.num_ps}
        return task.launcher.processes(task, wanted, per_worker)

    def device(self, task: Task) -> torch.device:
        on_gpu = self.gpus_per_worker and task.is_trainer
        return pick_gpu(task.local_rank, task) if on_gpu else torch.device("cpu")

    def prepare_model(self, build: Callable[[], Blueprint], replica: Replica) -> nn.Module:
        with defer_table_allocation():
            return super().prepare_model(build, replica)

    def make_engine(self, replica: Replica, setup: EngineSetup) -> Engine:
        assert isinstance(replica, Worker)
        return AsynchronousEngine(replica, setup, self.max_staleness)

    def for_evaluation(self, task: Task, is_chosen: bool) -> Runtime:
        on_gpu = self.gpus_per_worker and task.type != PS
        return runtime_of(OneDeviceStrategy(None if on_gpu else "cpu"))

    def run_task(
        self,
        settings: RuntimeSettings,
        job: Callable[[Replica], T],
        task: Task,
        check: CancelCheck = None,
    ) -> T:
        settings = dataclasses.replace(settings, task=task)
        if task.type == PS:
            with (
                using_resources(settings, torch.device("cpu")),
                deterministic_kernels(settings.deterministic),
            ):
                timeouts = settings.timeouts
                return serve_one_job(task, self.transport, timeouts, timeouts.startup, check)
        with self.connected(settings, check) as worker, context.entered(self.strategy):
            assert isinstance(worker, Worker)
            result = job(worker)
            if task.is_chief:
                tell_all(worker.servers, call_of(ServiceHost.close, pickling.dumps(result)))
            return result

    @contextlib.contextmanager
    def connect(
        self, settings: RuntimeSettings, device: torch.device, check: CancelCheck
    ) -> Iterator[Replica]:
        task, timeouts = settings.task, settings.timeouts
        servers = directory.find_servers(task, self.transport, timeouts, check)
        use_server(servers[0])
        try:
            yield Worker(
                self.strategy, task, device, servers=servers, timeouts=timeouts, check=check
            )
        except (PeerLostError, MismatchError):  # neither is a reason for the others to stop
            raise
        except Exception as error:
            tell_all(servers, call_of(ServiceHost.fail, Failure.of(error, task.name)))
            raise
        finally:
            use_server(None)
            for server in servers:
                server.close()
