"""A model whose parameters live on servers, as one worker sees it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from torchest.cluster.transport.rpc import Peer, RpcCall, call_of
from torchest.core import nest, torch_internals
from torchest.core.errors import ModelFnError
from torchest.distribute.parameter_server.placement import FlatLayout, Placement
from torchest.distribute.parameter_server.server.parameter_service import (
    ParameterService,
)
from torchest.distribute.parameter_server.server.parameter_shard import (
    DenseValues,
    InitialValues,
    Push,
)
from torchest.distribute.parameter_server.worker.remote_table import RemoteTable
from torchest.nn.embedding import Table
from torchest.state.optimizer_state import hyperparameters

R = TypeVar("R")
RowGradients = dict[str, tuple[np.ndarray, torch.Tensor]]


def initial_values(model: nn.Module, placement: Placement, server: int) -> InitialValues:
    """The values that `model` has now, for one server to start from."""
    values: dict[str, Any] = {}
    for placed in placement.dense_on(server):
        values[placed.name] = model.get_parameter(placed.name).detach()
    for placed in placement.tables:
        module = model.get_submodule(placed.name.rpartition(".")[0])
        if isinstance(module, Table) and not len(module.weight):
            values[placed.name] = module.initial_rows
        else:
            rows = slice(*placement.rows_on(placed, server))
            values[placed.name] = model.get_parameter(placed.name).detach()[rows]
    return InitialValues(values)


class ParameterClient:
    """Keeps a local `model` up to date with the shards named `key` on `servers`.

    From now on the model's tables hold no rows, and its `optimizers` hold only settings.

    Attributes:
        tables: The sharded tables.
        staleness: How many other updates came between the last push and the values it came from.
    """

    def __init__(
        self,
        servers: Sequence[Peer],
        key: str,
        placement: Placement,
        model: nn.Module,
        optimizers: Mapping[str, Optimizer],
    ) -> None:
        self._servers, self._key, self._optimizers = servers, key, optimizers
        self._flats = [FlatLayout(placement.dense_on(server)) for server in range(len(servers))]
        self._dense = [[model.get_parameter(p.name) for p in f.parameters] for f in self._flats]
        self._versions = [0] * len(servers)
        self._edit_marks = self._current_marks()
        self._groups = {name: len(o.param_groups) for name, o in optimizers.items()}
        self.staleness = 0
        self.tables = [
            RemoteTable(
                placed,
                placement,
                list({model.get_submodule(key.rpartition(".")[0]): None for key in placed.keys}),
                self._fetch,
            )
            for placed in placement.tables
        ]
        for optimizer in optimizers.values():
            optimizer.state.clear()

    def pull(self) -> None:
        """Fetches the dense values."""
        call = call_of(ParameterService.pull, self._key)
        self._receive([reply() for reply in [server.send(call) for server in self._servers]])
        for table in self.tables:
            table.lookahead.drop()

    def begin_step(self, batch: Any = None) -> None:
        """Starts a step. Given its `batch`, the tables learn which leaves they are called on."""
        leaves = nest.leaves(batch) if self.tables else []
        for table in self.tables:
            table.begin_step(leaves)

    def row_gradients(self) -> RowGradients:
        """The gradients of the rows that this step has used, by table."""
        return {table.name: found for table in self.tables if (found := table.gradient())}

    def push(
        self,
        serial: int,
        floor: int,
        names: Sequence[str],
        rows: RowGradients,
        piggyback: RpcCall[R] | None = None,
        next_batch: Any = None,
        attempt: int = 0,
    ) -> R | None:
        """Sends each server one message, with the gradients, and takes the fresh values back.

        They include the rows that `next_batch` is expected to look up. `piggyback` is a call
        for the first server, in the same message. Returns its result.
        """
        if self._current_marks() != self._edit_marks:
            raise ModelFnError(
                "A hook or model_fn has changed a parameter in place, but parameters live on the "
                "servers, where only the optimizer changes them. Use MirroredStrategy for this."
            )
        settings = {name: hyperparameters(self._optimizers[name]) for name in names}
        if any(len(settings[name]) != self._groups[name] for name in names):
            raise ModelFnError(
                "A hook has added a parameter group, but parameter servers build their optimizers "
                "once. Put the group into the optimizer factory, with its parameters frozen."
            )
        split = {t.name: t.by_server(*rows[t.name]) for t in self.tables if t.name in rows}
        leaves = nest.leaves(next_batch) if self.tables else []
        ahead = [(t, lookup) for t in self.tables for lookup in t.lookahead.expect(leaves)]
        wanted = [(table.name, table.own_numbers(lookup.ids)) for table, lookup in ahead]
        replies = []
        for number, server in enumerate(self._servers):
            own = {name: parts[number] for name, parts in split.items()}
            push = Push(serial, floor, settings, *self._dense_gradients(number), own, attempt)
            lookups = [(name, parts[number]) for name, parts in wanted]
            extra = None if number else piggyback
            replies.append(
                server.send(call_of(ParameterService.push, self._key, push, lookups, extra))
            )
        values, found, results = zip(*[reply() for reply in replies], strict=True)
        ages = (new.version - old - 1 for new, old in zip(values, self._versions, strict=True))
        self.staleness = max(0, *ages)
        self._receive(values)
        for (_, lookup), *parts in zip(ahead, *found, strict=True):
            lookup.rows = parts[0] if len(parts) == 1 else torch.cat(parts)
        return results[0]

    def _dense_gradients(self, server: int) -> tuple[list[torch.Tensor], list[int]]:
        """The flat gradients for one server, and the numbers of the parameters that have none."""
        gradients, untouched = [], []
        for number, parameter in enumerate(self._dense[server]):
            if (gradient := parameter.grad) is None:
                gradient = torch.zeros_like(parameter)
                untouched.append(number)
            gradients.append(gradient.to_dense() if gradient.is_sparse else gradient)
        return self._flats[server].join(gradients), untouched

    def _fetch(self, server: int, table: str, rows: np.ndarray) -> Callable[[], torch.Tensor]:
        return self._servers[server].send(call_of(ParameterService.lookup, self._key, table, rows))

    @torch.no_grad()
    def _receive(self, values: Sequence[DenseValues]) -> None:
        for parameters, flat, fresh in zip(self._dense, self._flats, values, strict=True):
            if parameters:
                device = parameters[0].device
                fresh_values = flat.split([tensor.to(device) for tensor in fresh.dense])
                torch_internals.foreach("copy_", parameters, fresh_values)
        self._versions = [fresh.version for fresh in values]
        self._edit_marks = self._current_marks()

    def _current_marks(self) -> list[int]:
        return torch_internals.edit_marks(p for parameters in self._dense for p in parameters)
