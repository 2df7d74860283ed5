"""`DynamicShard`: one server's ids of each dynamic table."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch.optim import Optimizer

from torchest.checkpoint.reading import Checkpoint
from torchest.checkpoint.row_links import IdPart
from torchest.data.source import Partition
from torchest.distribute.parameter_server.placement import Placement
from torchest.nn.dynamic.dynamic_table import DynamicTable, IdGradients, TableSpec
from torchest.nn.dynamic.memory_guard import MemoryGuard
from torchest.state.saved_tables import SavedTables


class DynamicStart(NamedTuple):
    """The spec of each table, the job's global step, and its `max_table_bytes`."""

    specs: Mapping[str, TableSpec] = {}
    step: int = 0
    max_table_bytes: int | None = None


class DynamicPush(NamedTuple):
    """The number of a step, its gradients for this server's ids, and the tables that it ages."""

    step: int
    gradients: Mapping[str, IdGradients]
    trained: Collection[str]


class DynamicShard:
    """Each server admits and evicts its own ids, and has an equal share of `max_rows`.

    Attributes:
        tables: The tables, by name.
        saved: Writes them into checkpoints.
        overflow: Why the job must stop, if they are outgrowing their memory.
    """

    def __init__(
        self, placement: Placement, server: int, start: DynamicStart, checkpoint: Checkpoint | None
    ) -> None:
        part = IdPart(server, placement.servers)
        self.tables: dict[str, DynamicTable] = {}
        for placed in placement.dynamic_tables:
            weight = torch.empty(placed.shape, dtype=placed.dtype)
            table = DynamicTable(_share_of(start.specs[placed.name], part), weight)
            table.name = f"the table {placed.name!r}"
            self.tables[placed.name] = table
        self.saved = SavedTables(self.tables, part)
        if checkpoint is not None:
            self.saved.restore(checkpoint, slots=True)
        for table in self.tables.values():
            if checkpoint is None and table.spec.origin is not None:
                table.spec.origin(table, *part)
            table.start_at(start.step)
        self._trainers = {
            member: name
            for name, config in placement.optimizers.items()
            for member in self.tables.keys() & set().union(*config.members)
        }
        self._guard = MemoryGuard(self.tables.values(), start.max_table_bytes)
        self.overflow: str | None = None

    def read(self, name: str, ids: np.ndarray, trains: bool) -> torch.Tensor:
        """The rows of `ids`. To train with a `min_count`, a last column has 1 where one waits."""
        rows = (table := self.tables[name]).read(ids, trains)
        if not trains or table.spec.min_count == 1:
            return rows
        return torch.cat([rows, torch.from_numpy(~table.trainable(ids))[:, None]], 1)

    @contextlib.contextmanager
    def updating(self, push: DynamicPush, optimizers: Mapping[str, Optimizer]) -> Iterator[None]:
        """Step `optimizers` in the block. The tables then keep the result."""
        stepping = {name: optimizers[self._trainers[name]] for name in push.gradients}
        for name, optimizer in stepping.items():
            self.tables[name].stage(push.gradients[name])
            self.tables[name].before_update(optimizer)
        yield
        for name, optimizer in stepping.items():
            self.tables[name].after_update(optimizer, push.step)
        for name, table in self.tables.items():
            table.end_step(push.step, evicts=name in push.trained)
        self.overflow = self.overflow or self._guard.overflow()


def _share_of(spec: TableSpec, part: IdPart) -> TableSpec:
    if spec.max_rows is None:
        return spec
    start, stop = Partition(*part).bounds(spec.max_rows)
    return dataclasses.replace(spec, max_rows=stop - start)
