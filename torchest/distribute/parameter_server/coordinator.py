"""`ClusterCoordinator`: custom training loops on parameter servers."""

import atexit
import contextlib
import functools
import heapq
import itertools
import logging
import threading
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from torchest.cluster.launch import local_tasks
from torchest.cluster.launch.environment import read_environment
from torchest.cluster.launch.processes import pack
from torchest.cluster.topology.cluster_spec import CHIEF, WORKER
from torchest.cluster.topology.task import Task
from torchest.cluster.topology.timeouts import Timeouts, startup_timeout_error
from torchest.cluster.transport import pickling
from torchest.cluster.transport.rpc import Peer, RefusedError, Transport, call_of
from torchest.core import nest
from torchest.core.errors import ConfigError, ConfigTypeError, PeerLostError, TorchestError
from torchest.distribute.parameter_server import directory, executor
from torchest.distribute.parameter_server.endpoint import serve_one_job
from torchest.distribute.parameter_server.executor import PerWorkerValues, SharedModel
from torchest.distribute.parameter_server.placement import place
from torchest.distribute.parameter_server.server.parameter_service import ParameterService
from torchest.distribute.parameter_server.service_host import ServiceHost, call_slowly, tell_all
from torchest.distribute.parameter_server.strategy import ParameterServerStrategy, transport_of
from torchest.distribute.parameter_server.worker import server_variable
from torchest.distribute.parameter_server.worker.parameter_client import initial_values
from torchest.distribute.replica import RuntimeSettings, using_resources
from torchest.distribute.strategy import runtime_of
from torchest.nn.dynamic.dynamic_embedding import dynamic_tables

logger = logging.getLogger(__name__)

_REFUSED_SECS = 10.0  # between attempts to reach a worker that has refused the chief
_Work = tuple[int, int, bytes, Future[Any]]  # serial number, attempt, pickled function, result
_MAX_TRIES = 4  # if this many workers die running a function, it is probably the cause


class RemoteValue:
    """The result of a scheduled function, which may not be there yet."""

    def __init__(self, future: "Future[Any] | None" = None) -> None:
        self._future = future or Future()

    def fetch(self) -> Any:
        """Waits for the result, and returns it or raises the function's error."""
        return self._future.result()

    get = fetch


class ClusterCoordinator:
    """Runs functions on whichever worker is free. Variables and shared models are on the servers.

    The chief coordinates and takes no steps. On workers and parameter servers, the constructor
    never returns: it runs the chief's requests, and exits the process with 0 when the chief closes
    its coordinator. In a plain script, it starts the strategy's workers and servers. If a worker
    dies, the function that it was running is scheduled again.
    """

    def __init__(self, strategy: ParameterServerStrategy, *, timeout_secs: float = 300.0) -> None:
        if not isinstance(strategy, ParameterServerStrategy):
            raise ConfigTypeError(
                f"ClusterCoordinator needs a ParameterServerStrategy, not {strategy!r}."
            )
        self.strategy = strategy
        self._timeouts = Timeouts(silence=timeout_secs)
        self._transport = transport_of(strategy)
        tasks = _tasks(strategy)
        serve = functools.partial(_serve, self._transport, self._timeouts)
        if not tasks[0].is_chief:
            serve(tasks[0])
            raise SystemExit(0)
        self._changed = threading.Condition()
        self._waiting: list[_Work] = []
        self._unfinished: set[int] = set()
        self._serials = itertools.count()
        self._error: BaseException | None = None
        self._closed = False
        self._workers: dict[directory.TaskId, Peer] = {}
        with contextlib.ExitStack() as stack:
            self._task, check = stack.enter_context(local_tasks.start_local_tasks(tasks, serve))
            self._servers = directory.find_servers(
                self._task, self._transport, self._timeouts, check
            )
            self._stack = stack.pop_all()
        executor.process.servers = self._servers
        server_variable.use_server(self._servers[0])
        self._threads = [
            threading.Thread(target=self._dispatch_to, args=(worker,), daemon=True)
            for worker in self._task.trainers[1:]
        ]
        for thread in self._threads:
            thread.start()
        atexit.register(self.close)

    def schedule(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> RemoteValue:
        """Queues `fn(*args, **kwargs)` for a worker. It raises an earlier function's error."""
        if self._closed:
            raise ConfigError("This ClusterCoordinator is closed. Make a new one.")
        self._raise_error()
        function = pack((self.strategy, fn, args, kwargs or {}), _refuse_optimizer)
        value: Future[Any] = Future()
        with self._changed:
            serial = next(self._serials)
            self._unfinished.add(serial)
            heapq.heappush(self._waiting, (serial, 1, function, value))
            self._changed.notify_all()
        return RemoteValue(value)

    def join(self) -> None:
        """Waits for all scheduled functions. If one failed, it raises that error, once."""
        self._wait_until_idle()
        self._raise_error()

    def done(self) -> bool:
        """Whether all scheduled functions have run. If one failed, it raises as `join` does."""
        self._raise_error()
        return not self._unfinished

    def fetch(self, values: Any) -> Any:
        """`values`, which may be nested, with each `RemoteValue` replaced by its result."""

        def leaf(value: Any) -> Any:
            if isinstance(value, list):
                return [self.fetch(item) for item in value]
            return value.fetch() if isinstance(value, RemoteValue) else value

        return nest.map_leaves(leaf, values)

    def create_per_worker_dataset(self, dataset_fn: Any) -> PerWorkerValues:
        """Has each worker make its own input. Pass `iter()` of the result to `schedule`."""
        return PerWorkerValues(dataset_fn if callable(dataset_fn) else lambda: dataset_fn)

    def share(
        self, model: nn.Module, optimizer: Optimizer | Mapping[str, Optimizer]
    ) -> SharedModel:
        """Moves a model to the servers, where a new optimizer of the same settings trains it."""
        if tables := dynamic_tables(model):
            raise ConfigError(
                f"A shared model cannot have the dynamic table {next(iter(tables))!r}, since "
                "nothing would save its rows. Train it with an Estimator."
            )
        optimizers = dict(optimizer) if isinstance(optimizer, Mapping) else {"optimizer": optimizer}
        key, placement = uuid.uuid4().hex, place(model, optimizers, len(self._servers))
        shards = ((n, initial_values(model, placement, n)) for n in range(placement.servers))
        calls = (call_of(ParameterService.load_shard, key, placement, *shard) for shard in shards)
        call_slowly(self._servers, calls)
        template = call_of(ParameterService.set_template, key, pack((model, optimizers)))
        call_slowly(self._servers[:1], [template])
        return SharedModel(key, placement)

    def close(self) -> None:
        """Waits for the scheduled functions, and ends the other tasks. Also done at exit."""
        if self._closed:
            return
        atexit.unregister(self.close)
        with self._stack:
            self._wait_until_idle()
            with self._changed:
                self._closed = True
                self._changed.notify_all()
            for thread in self._threads:
                thread.join()
            server_variable.use_server(None)
            close = call_of(ServiceHost.close, pickling.dumps(None))
            tell_all(peers := [*self._workers.values(), *self._servers], close)
            for peer in peers:
                peer.close()

    def __enter__(self) -> "ClusterCoordinator":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _wait_until_idle(self) -> None:
        worker_seen_at = time.monotonic()
        with self._changed:
            while not self._changed.wait_for(lambda: not self._unfinished, 0.2):
                worker_seen_at = time.monotonic() if self._workers else worker_seen_at
                if time.monotonic() - worker_seen_at > self._timeouts.startup:
                    self._cancel_waiting(
                        startup_timeout_error(["any worker"], self._task, self._timeouts)
                    )

    def _raise_error(self) -> None:
        if self._error is not None:
            self._wait_until_idle()
            error, self._error = self._error, None
            raise error

    def _cancel_waiting(self, error: BaseException) -> None:
        self._error = self._error or error
        while self._waiting:
            serial, _, _, value = self._waiting.pop()
            value.set_exception(CancelledError(f"An earlier function failed: {error}"))
            self._unfinished.discard(serial)

    def _dispatch_to(self, name: directory.TaskId) -> None:
        """Sends queued functions to one worker, and reconnects whenever that worker is lost."""
        deadline = time.monotonic() + 5  # a worker that starts late must still be shut down
        while not self._closed or (name not in self._workers and time.monotonic() < deadline):
            if name not in self._workers:
                if (peer := self._find_worker(name)) is None:
                    time.sleep(0.05)
                    continue
                tell_all([peer], call_of(executor.ExecutorService.forget))
                self._workers[name] = peer
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._closed)
                if self._closed:
                    return
                work, floor = heapq.heappop(self._waiting), min(self._unfinished)
            self._run(name, floor, work)

    def _find_worker(self, name: directory.TaskId) -> Peer | None:
        try:
            return directory.find(self._task, self._transport, name, self._timeouts)
        except RefusedError as error:  # the other workers go on, and this one may be put right
            with self._changed:
                if not self._closed:
                    logger.warning("%s", error)
                    self._changed.wait_for(lambda: self._closed, _REFUSED_SECS)
            return None

    def _run(self, name: directory.TaskId, floor: int, work: _Work) -> None:
        serial, tries, function, value = work
        error: TorchestError | None = None
        try:
            call = call_of(executor.ExecutorService.execute, function, serial, floor)
            ((failure, result),) = call_slowly([self._workers[name]], [call])
            error = failure.error() if failure else None
        except TorchestError as raised:
            error = raised
            if isinstance(raised, PeerLostError):
                self._workers.pop(name).close()
        with self._changed:
            if name not in self._workers and tries < _MAX_TRIES:
                heapq.heappush(self._waiting, (serial, tries + 1, function, value))
            elif error is not None:
                self._unfinished.discard(serial)
                self._cancel_waiting(error)
                value.set_exception(error)
            else:
                self._unfinished.discard(serial)
                value.set_result(result)
            self._changed.notify_all()


def _refuse_optimizer(value: object) -> None:
    if isinstance(value, Optimizer):
        raise ConfigError(
            "A scheduled function holds an optimizer, so each call would train a copy and drop it. "
            "Use shared = coordinator.share(model, optimizer), and `with shared.step() as model:`."
        )


def _tasks(strategy: ParameterServerStrategy) -> list[Task]:
    task = read_environment().task
    task.check()
    tasks = runtime_of(strategy).processes(task)
    if not task.launcher.has_launched:  # this process is the chief, in addition to the workers
        counts = {CHIEF: 1, **tasks[0].counts}
        tasks = [t.replace(counts=counts) for t in (tasks[0].replace(type=CHIEF), *tasks)]
    elif tasks[0].is_chief and len(tasks[0].trainers) < 2:
        raise ConfigError(f"The chief only coordinates, so the cluster needs another {WORKER}.")
    return tasks[:1] if task.launcher.has_launched else tasks


def _serve(transport: Transport, timeouts: Timeouts, task: Task) -> None:
    with using_resources(RuntimeSettings(task), torch.device("cpu")):
        serve_one_job(task, transport, timeouts, float("inf"))
