"""`Server`: a task's endpoint on its cluster port."""

import contextlib
import ctypes
import platform
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import wait
from typing import Any, Literal, Protocol

import torch

from torchest.cluster.health.detector import FailureDetector
from torchest.cluster.launch import launchers
from torchest.cluster.topology.cluster_spec import ClusterSpec
from torchest.cluster.topology.task import Task
from torchest.cluster.topology.timeouts import Timeouts, startup_timeout_error
from torchest.cluster.transport import pickling
from torchest.cluster.transport.choice import transport_named
from torchest.cluster.transport.rpc import Transport
from torchest.core.determinism import deterministic_kernels
from torchest.core.errors import ConfigError
from torchest.core.polling import CancelCheck
from torchest.distribute.parameter_server import directory
from torchest.distribute.parameter_server.executor import ExecutorService
from torchest.distribute.parameter_server.server.job_service import JobService
from torchest.distribute.parameter_server.server.parameter_service import ParameterService
from torchest.distribute.parameter_server.service_host import ServiceHost
from torchest.distribute.replica import RuntimeSettings, take_resources

_INFORM_SECS = 1.0  # a failed job's servers stay this long: two heartbeats, to tell the workers why
_LAST_REPLY_SECS = 0.05  # for the reply to `close` to leave
_SIGNALLED_SECS = 25.0  # torchrun kills its workers 30 s after its signal
_M_ARENA_MAX = -8  # from glibc's malloc.h

_host: list[ServiceHost] = []


def open_endpoint(task: Task, transport: Transport, timeouts: Timeouts) -> ServiceHost:
    """Has this process answer calls as `task`, for as long as it lives."""
    if not _host:
        if task.is_trainer:
            services = [lambda _: ExecutorService(task, transport, timeouts)]
            _host.append(ServiceHost(task.name, services))
        else:
            _share_one_heap()
            _host.append(ServiceHost(task.name, [ParameterService, JobService]))
    directory.publish(task, transport, _host[0].answer, timeouts)
    return _host[0]


def _share_one_heap() -> None:
    """By default glibc gives each thread a heap, and each keeps what its largest call needed."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def serve_one_job(
    task: Task,
    transport: Transport,
    timeouts: Timeouts,
    idle_secs: float,
    check: CancelCheck = None,
) -> Any:
    """Serves until the chief ends its job, and returns what that job returned on the chief."""
    host = open_endpoint(task, transport, timeouts)
    with host.taking_a_job() as result_future, _outlasting_signals(host):
        signalled_at, callers = None, FailureDetector(idle_secs, max_gap=1.0)
        while not wait([result_future], 0.1).done:
            now = time.monotonic()
            signalled_at = signalled_at or (now if host.signalled else None)
            callers.observe("any", host.calls)
            unneeded = callers.is_dead("any", _INFORM_SECS * 2)
            if signalled_at and (unneeded or now - signalled_at > _SIGNALLED_SECS):
                raise SystemExit(128 + signal.SIGTERM)
            if unneeded and check is not None:
                check()
            if callers.is_dead("any"):
                raise startup_timeout_error(
                    [task.trainer_name(0) if task.trainers else "a worker"], task, timeouts
                )
        time.sleep(_INFORM_SECS if result_future.exception() else _LAST_REPLY_SECS)
        return pickling.loads(result_future.result())


@contextlib.contextmanager
def _outlasting_signals(host: ServiceHost) -> Iterator[None]:
    """A launcher signals every task at once, and the chief needs the servers in order to save."""
    numbers = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
    main = threading.current_thread() is threading.main_thread()
    before = {
        n: signal.signal(n, lambda *_: setattr(host, "signalled", True)) for n in numbers if main
    }
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class ServerConfig(Protocol):
    """What a `Server` reads from a `RunConfig`."""

    num_cores: int
    gpu_memory_fraction: float
    startup_timeout_secs: float
    timeout_secs: float


class Server:
    """A task's endpoint. As a `ps` it holds parameters; as a `worker` it runs scheduled functions.

    A task that only calls `Server(...).join()` needs none of the model's code beyond what can be
    imported. With the "rpc" transport, anyone who can reach the port can run code here: keep the
    cluster's network private.

    Args:
        cluster_spec: The cluster.
        job_name: This task's job. It may be left out if the cluster has only one.
        task_index: This task's index. It may be left out if the job has only one task.
        config: A `RunConfig`, for its `num_cores`, `gpu_memory_fraction`, `deterministic` and
            timeouts.
        start: Whether to start listening at once.
        transport: The `transport` of the job's `ParameterServerStrategy`. If it is left out,
            `config.train_distribute` decides this and `encrypt`, or else it is "rpc".
        encrypt: That strategy's `encrypt`.
    """

    def __init__(
        self,
        cluster_spec: ClusterSpec | Mapping[str, Any],
        job_name: str | None = None,
        task_index: int | None = None,
        config: ServerConfig | None = None,
        start: bool = True,
        *,
        transport: Literal["rpc", "zmq"] | None = None,
        encrypt: bool = True,
    ) -> None:
        strategy = getattr(config, "train_distribute", None) if transport is None else None
        named = transport_named(transport or "rpc", encrypt)
        self._transport: Transport = getattr(strategy, "_transport", named)
        cluster = ClusterSpec(cluster_spec)
        job = (job_name or _only("job_name", cluster.jobs)).lower()
        index = _only("task_index", cluster.task_indices(job)) if task_index is None else task_index
        task = Task(job, index, cluster, launchers.TF_CONFIG)
        self.target = str(task.address_of(job, index))
        self._settings = RuntimeSettings(task)
        if config is not None:
            timeouts = Timeouts(config.startup_timeout_secs, config.timeout_secs)
            self._settings = RuntimeSettings(
                task, "auto", timeouts, config.num_cores, config.gpu_memory_fraction
            )
        self._deterministic = getattr(config, "deterministic", False)
        self._started = False
        if start:
            self.start()

    def start(self) -> None:
        """Takes the task's share of the machine, and listens on its port."""
        if not self._started:
            task, gpus = self._settings.task, torch.cuda.device_count()
            open_endpoint(task, self._transport, self._settings.timeouts)
            device = torch.device("cuda:0" if gpus and task.is_trainer else "cpu")
            take_resources(self._settings, device)
            self._started = True

    def join(self) -> None:
        """Serves until the job ends, and raises if it fails. It waits for a job without limit."""
        self.start()
        settings = self._settings
        with deterministic_kernels(self._deterministic):
            serve_one_job(settings.task, self._transport, settings.timeouts, float("inf"))


def _only(argument: str, choices: list[Any]) -> Any:
    if len(choices) != 1:
        raise ConfigError(f"Server needs {argument}, since the cluster offers {choices}.")
    return choices[0]
