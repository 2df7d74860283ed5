"""A model whose parameters live on servers, as one worker sees it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from torchest.cluster.transport.rpc import Peer, RpcCall, call_of
from torchest.core import nest, torch_internals
from torchest.core.edit_watch import EditWatch
from torchest.core.errors import ModelFnError
from torchest.core.logs import warn_once
from torchest.distribute.parameter_server.flat_layout import FlatLayout
from torchest.distribute.parameter_server.placement import Placement
from torchest.distribute.parameter_server.server.dispatcher import Ticket
from torchest.distribute.parameter_server.server.dynamic_shard import DynamicPush
from torchest.distribute.parameter_server.server.parameter_service import ParameterService
from torchest.distribute.parameter_server.server.parameter_shard import (
    InitialValues,
    Lookups,
    Push,
    RowRequest,
    ShardValues,
)
from torchest.distribute.parameter_server.worker.lookahead import Lookup, Origin
from torchest.distribute.parameter_server.worker.remote_dynamic_table import RemoteDynamicTable
from torchest.distribute.parameter_server.worker.remote_table import RemoteTable
from torchest.distribute.parameter_server.worker.sparing import Sparing
from torchest.distribute.parameter_server.worker.stand_ins import RemoteState, warn_of_remote_state
from torchest.nn.dynamic.dynamic_embedding import dynamic_tables
from torchest.nn.embedding import Table
from torchest.state.optimizer_state import hyperparameters
from torchest.step.local_batch import LocalBatch

R = TypeVar("R")
RowGradients = dict[str, tuple[np.ndarray, torch.Tensor]]
_VAIN_EDIT = (
    "%s has been changed in place, as by torch.nn.init, which has no effect: under parameter "
    "servers that parameter holds no rows. Give the table an initializer."
)


def initial_values(model: nn.Module, placement: Placement, server: int) -> InitialValues:
    """The values that `model` has now, for one server to start from."""
    values: dict[str, Any] = {}
    for placed in placement.dense_on(server):
        values[placed.name] = model.get_parameter(placed.name).detach()
    for placed in placement.tables:
        module = model.get_submodule(placed.name.rpartition(".")[0])
        if isinstance(module, Table) and not len(module.weight):
            values[placed.name] = module.initial_rows
            if torch_internals.edit_marks([module.weight]) != [0]:
                warn_once(__name__, _VAIN_EDIT % placed.name)
        else:
            rows = slice(*placement.rows_on(placed, server))
            values[placed.name] = model.get_parameter(placed.name).detach()[rows]
    return InitialValues(values)


class _Expected(NamedTuple):
    """A coming batch, with its leaves and the lookups that each table expects of it."""

    batch: LocalBatch
    leaves: list[Any]
    lookups: list[dict[Origin, Lookup]]


class ParameterClient:
    """Keeps a local `model` up to date with the shards named `key` on `servers`.

    From now on the model's tables hold no rows, and its `optimizers` hold only settings. With
    `fast_paths`, rows are fetched ahead, and servers that a step leaves alone are not called.

    Attributes:
        tables: The tables that are sharded by row.
        overflow: Why a server's dynamic tables need the job to stop, if they do.
        staleness: How many other updates came between the last push and the values it came from.
        refused: Whether a server has refused the last push.
    """

    def __init__(
        self,
        servers: Sequence[Peer],
        key: str,
        placement: Placement,
        model: nn.Module,
        optimizers: Mapping[str, Optimizer],
        fast_paths: bool = False,
    ) -> None:
        self._servers, self._key, self._optimizers = servers, key, optimizers
        self._flats = [FlatLayout(placement.dense_on(n), fast_paths) for n in range(len(servers))]
        self._dense = [[model.get_parameter(p.name) for p in f.parameters] for f in self._flats]
        self._all_dense = [parameter for own in self._dense for parameter in own]
        self._versions: dict[int, int] = {}  # of the values here, by server
        self._step_versions = self._versions  # of those that the step has begun with
        self._expected: list[_Expected] = []
        self._fast_paths, self._sparing = fast_paths, Sparing(placement, fast_paths)
        self._configs = placement.optimizers
        self.staleness, self.refused = 0, False
        self.tables = [
            RemoteTable(
                placed,
                placement,
                list({model.get_submodule(key.rpartition(".")[0]): None for key in placed.keys}),
                self._fetch,
            )
            for placed in placement.tables
        ]
        self._dynamic = {
            name: RemoteDynamicTable(name, link, len(servers), self._fetch)
            for name, link in dynamic_tables(model).items()
        }
        self._all_tables: list[RemoteTable | RemoteDynamicTable] = [
            *self.tables,
            *self._dynamic.values(),
        ]
        self._edits = EditWatch(first=10)
        self._edits.begin(self._all_dense + [model.get_parameter(t.name) for t in self.tables])
        self.overflow: str | None = None
        self.drop_optimizer_state()

    def drop_optimizer_state(self) -> None:
        """Leaves the optimizers only their settings."""
        for optimizer in self._optimizers.values():
            optimizer.state = RemoteState(dict)

    def pull(self, coming: Sequence[LocalBatch] = ()) -> None:
        """Fetches the dense values, and the rows that the `coming` batches will look up."""
        self.forget_rows()
        ahead, wanted = self._expect(coming)
        replies = [
            server.send(call_of(ParameterService.pull, self._key, lookups))
            for server, lookups in zip(self._servers, wanted, strict=True)
        ]
        self._receive({number: reply() for number, reply in enumerate(replies)}, ahead)

    def has_rows_for(self, batch: LocalBatch) -> bool:
        """Whether the rows of `batch` have been asked for, and it is the next such batch."""
        return bool(self._expected) and self._expected[0].batch is batch

    def forget_rows(self) -> None:
        """Discards the rows that were fetched ahead."""
        self._expected = []

    def begin_step(self, batch: LocalBatch | None = None) -> None:
        """Starts a step. Given its `batch`, the tables learn which leaves they are called on."""
        if batch is not None and self.has_rows_for(batch):
            _, leaves, lookups = self._expected.pop(0)
        else:
            leaves, lookups = self._leaves(batch), [{} for _ in self._all_tables]
            self.forget_rows()
        for table, expected in zip(self._all_tables, lookups, strict=True):
            table.begin_step(leaves, expected)
        self._step_versions = self._versions

    def row_gradients(self) -> RowGradients:
        """The gradients of the rows that this step has used, by table."""
        return {table.name: found for table in self.tables if (found := table.gradient())}

    def check_unedited(self) -> None:
        """Raises if a parameter has been changed since it was fetched."""
        if self._edits.has_changed():
            raise ModelFnError(
                "A hook or model_fn has changed a parameter in place, but parameters live on the "
                "servers, where only the optimizer changes them. Use MirroredStrategy for this."
            )

    def push(
        self,
        ticket: Ticket,
        names: Sequence[str],
        rows: RowGradients,
        piggyback: RpcCall[R] | None = None,
        coming: Sequence[LocalBatch] = (),
        dynamic: DynamicPush | None = None,
    ) -> Callable[[], R | None]:
        """Sends each server one message, with the gradients for the optimizers `names`.

        Returns a function that waits for the replies, which is to be called before the next push.
        They bring fresh values as `pull` does. `piggyback` is a call for the first server, in the
        same message, and the function returns its result.
        """
        settings = {name: hyperparameters(self._optimizers[name]) for name in names}
        if any(len(settings[name]) != len(self._configs[name].groups) for name in names):
            raise ModelFnError(
                "A hook has added a parameter group, but parameter servers build their optimizers "
                "once. Put the group into the optimizer factory, with its parameters frozen."
            )
        for name, optimizer in self._optimizers.items():
            self._configs[name].refuse_step_hooks(name, optimizer)
            if type(optimizer.state) is not RemoteState:
                warn_of_remote_state()
        split = {t.name: t.by_server(*rows[t.name]) for t in self.tables if t.name in rows}
        by_id = self._split(dynamic)
        ahead, wanted = self._expect(coming)
        spared = self._sparing.choose(settings, split, wanted, piggyback is not None)
        (serial, _, floor, attempt), before, replies = ticket, self._step_versions, {}
        for number, server in enumerate(self._servers):
            if number not in spared:
                own = {name: parts[number] for name, parts in split.items()}
                dense, untouched = self._dense_gradients(number)
                push = Push(
                    serial, floor, settings, dense, untouched, own, attempt, spared, by_id[number]
                )
                extra = None if number else piggyback
                call = call_of(ParameterService.push, self._key, push, wanted[number], extra)
                replies[number] = server.send(call)

        def finish() -> R | None:
            answers = {number: reply() for number, reply in replies.items()}
            values = {number: own for number, (own, _) in answers.items()}
            ages = [own.version - before[n] - 1 for n, own in values.items() if n in before]
            self.staleness = max([0, *ages])
            self.refused = any(own.refused for own in values.values())
            if self.refused:
                self._sparing.forget()
            self._receive(values, ahead)
            return answers[0][1] if piggyback else None

        return finish

    def _split(self, push: DynamicPush | None) -> Sequence[DynamicPush | None]:
        if push is None:
            return [None] * len(self._servers)
        parts = {name: self._dynamic[name].by_server(own) for name, own in push.gradients.items()}
        return [
            push._replace(gradients={name: own[server] for name, own in parts.items()})
            for server in range(len(self._servers))
        ]

    def _leaves(self, batch: LocalBatch | None) -> list[Any]:
        return nest.leaves(batch.value) if batch and self._all_tables and self._fast_paths else []

    def _expect(self, coming: Sequence[LocalBatch]) -> tuple[list[Lookup], list[Lookups]]:
        """The lookups of those batches that are not expected yet, and each server's part."""
        ahead: list[Lookup] = []
        wanted: list[Any] = [[] for _ in self._servers]
        for batch in coming[len(self._expected) :]:
            leaves = self._leaves(batch)
            lookups = [table.lookahead.expect(leaves) for table in self._all_tables]
            self._expected.append(_Expected(batch, leaves, lookups))
            for table, expected in zip(self._all_tables, lookups, strict=True):
                for lookup in expected.values():
                    ahead.append(lookup)
                    for own, request in zip(wanted, table.requests(lookup.ids), strict=True):
                        own.append(request)
        return ahead, wanted

    def _dense_gradients(self, server: int) -> tuple[list[torch.Tensor], list[int]]:
        """The flat gradients for one server, and the numbers of the parameters that have none."""
        gradients, untouched = [], []
        for number, parameter in enumerate(self._dense[server]):
            if (gradient := parameter.grad) is None:
                gradient = torch.zeros_like(parameter)
                untouched.append(number)
            gradients.append(gradient.to_dense() if gradient.is_sparse else gradient)
        return self._flats[server].pack(gradients), untouched

    def _fetch(self, server: int, request: RowRequest) -> Callable[[], torch.Tensor]:
        return self._servers[server].send(call_of(ParameterService.lookup, self._key, request))

    def _receive(self, values: dict[int, ShardValues], ahead: list[Lookup]) -> None:
        for number, fresh in values.items():
            self.overflow = self.overflow or fresh.overflow
            if parameters := self._dense[number]:
                flats = [flat.to(parameters[0].device) for flat in fresh.dense]
                with torch.no_grad():
                    torch_internals.foreach("copy_", parameters, self._flats[number].unpack(flats))
        for lookup, *parts in zip(ahead, *(own.rows for own in values.values()), strict=True):
            lookup.rows = parts[0] if len(parts) == 1 else torch.cat(parts)
        self._versions = {number: fresh.version for number, fresh in values.items()}
        self._edits.begin(self._edits.tensors)
