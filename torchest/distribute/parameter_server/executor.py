"""A worker's side of `ClusterCoordinator`: it runs the functions that it is sent."""

import contextlib
import math
import pickle
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from torchest.cluster.health.failures import Failure
from torchest.cluster.topology.task import Task
from torchest.cluster.topology.timeouts import Timeouts
from torchest.cluster.transport import pickling
from torchest.cluster.transport.rpc import Peer, Transport, call_of
from torchest.core.errors import ConfigError
from torchest.distribute import context
from torchest.distribute.parameter_server import directory
from torchest.distribute.parameter_server.placement import Placement
from torchest.distribute.parameter_server.server.dispatcher import Ticket
from torchest.distribute.parameter_server.server.parameter_service import ParameterService
from torchest.distribute.parameter_server.service_host import PIECE_BYTES, call_slowly
from torchest.distribute.parameter_server.worker.membership import Worker
from torchest.distribute.parameter_server.worker.parameter_client import ParameterClient
from torchest.distribute.parameter_server.worker.server_variable import use_server
from torchest.distribute.replica import running
from torchest.distribute.strategy import get_strategy, runtime_of


class _WorkerState:
    """What this process keeps between scheduled functions."""

    def __init__(self) -> None:
        self.servers: list[Peer] = []
        self.kept: dict[str, Any] = {}
        self.serial: tuple[int, int] | None = None  # of the function that is running, and its floor


process = _WorkerState()


class ExecutorService:
    """Runs a coordinator's functions, one at a time."""

    def __init__(self, task: Task, transport: Transport, timeouts: Timeouts) -> None:
        self._task, self._transport, self._timeouts = task, transport, timeouts

    def forget(self) -> None:
        """Drops what an earlier coordinator left."""
        process.kept, process.servers = {}, []

    def execute(self, function: bytes, serial: int, floor: int) -> tuple[Failure | None, Any]:
        """Runs a scheduled function. An error in it is that function's, and not the job's."""
        task = self._task
        try:
            if not process.servers:
                process.servers = directory.find_servers(task, self._transport, self._timeouts)
                use_server(process.servers[0])
            strategy, fn, args, kwargs = pickling.loads(function)
            process.serial = serial, floor
            worker = Worker(strategy, task, runtime_of(strategy).device(task))
            with running(worker), context.entered(strategy):
                args = [_own(value) for value in args]
                return None, fn(*args, **{name: _own(value) for name, value in kwargs.items()})
        except Exception as error:
            return Failure.of(error, task.name), None


class PerWorkerValues:
    """Stands for a value that each worker makes for itself, once, by calling `make`.

    As an argument of `ClusterCoordinator.schedule` it becomes the value of the worker that runs
    the function. A worker that is restarted makes it anew.
    """

    def __init__(self, make: Callable[[], Any]) -> None:
        self._key, self._make = uuid.uuid4().hex, make

    def __iter__(self) -> "PerWorkerValues":
        return PerWorkerValues(lambda: iter(_own(self)))

    def __next__(self) -> Any:
        raise ConfigError(
            "Only a worker can read a per-worker iterator. Pass it in the args of "
            "coordinator.schedule, and call next() in the scheduled function."
        )

    def _local(self) -> Any:
        if self._key not in process.kept:
            process.kept[self._key] = self._make()
        return process.kept[self._key]


def _own(value: Any) -> Any:
    return value._local() if isinstance(value, PerWorkerValues) else value  # noqa: SLF001


class SharedModel:
    """A model and its optimizers on the parameter servers. `ClusterCoordinator.share` makes one."""

    def __init__(self, key: str, placement: Placement) -> None:
        self._key, self._placement = key, placement

    def pull(self) -> nn.Module:
        """This process's copy of the model, with fresh values. Its tables look their rows up."""
        model, _, client = self._local()
        client.pull()
        return model

    @contextlib.contextmanager
    def step(self) -> Iterator[nn.Module]:
        """Yields the model. Call `backward` in the block; the servers then apply the gradients.

        A scheduled function takes at most one step, which counts once even if it has to be rerun.
        """
        if process.serial is None:
            raise ConfigError("A scheduled function can take one step(), and no other code can.")
        (serial, floor), process.serial = process.serial, None
        model, optimizers, client = self._local()
        client.pull()
        client.begin_step()
        model.zero_grad()
        yield model
        client.check_unedited()
        client.push(Ticket(serial, serial, floor), list(optimizers), client.row_gradients())()

    def state_dict(self) -> dict[str, torch.Tensor]:
        """The model's state, with its tables fetched whole."""
        state = {key: value.clone() for key, value in self.pull().state_dict().items()}
        for placed, table in zip(self._placement.tables, self._local()[2].tables, strict=True):
            size = math.prod(placed.shape) * placed.dtype.itemsize
            blocks = np.array_split(np.arange(placed.shape[0]), size // PIECE_BYTES + 1)
            state.update(dict.fromkeys(placed.keys, torch.cat(list(map(table.read, blocks)))))
        return state

    def _local(self) -> tuple[nn.Module, dict[str, Optimizer], ParameterClient]:
        if self._key not in process.kept:
            fetch = call_of(ParameterService.template, self._key)
            model, optimizers = pickle.loads(call_slowly(process.servers[:1], [fetch])[0])
            model.to(get_strategy().device)
            client = ParameterClient(process.servers, self._key, self._placement, model, optimizers)
            for table in client.tables:
                table.warn_of_hidden_gradient()
            process.kept[self._key] = model, optimizers, client
        return process.kept[self._key]
