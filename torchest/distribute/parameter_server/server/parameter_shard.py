"""One server's part of the parameters, and of the optimizers that update them."""

import threading
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from torchest.checkpoint.layout import MODEL, OPTIMIZER, Index, step_of
from torchest.checkpoint.reading import Checkpoint
from torchest.checkpoint.shared_tensors import SharedTensors
from torchest.checkpoint.writing import Shard, write_section
from torchest.core import files
from torchest.distribute.parameter_server.flat_layout import FlatLayout
from torchest.distribute.parameter_server.placement import ParameterInfo, Placement
from torchest.distribute.parameter_server.server.dynamic_shard import (
    DynamicPush,
    DynamicShard,
    DynamicStart,
)
from torchest.distribute.parameter_server.server.served_optimizer import ServedOptimizer
from torchest.nn.embedding import InitialRows, set_row_gradients
from torchest.state.finite_check import FiniteCheck
from torchest.state.optimizer_state import (
    SHARED,
    Slots,
    load_slots,
    slot_key,
    split_slots,
    stored_slots,
)


@dataclass
class InitialValues:
    """Where a server's first values come from: `values` by name, and otherwise `checkpoint`.

    A table's value is this server's rows of it, or a recipe for them.
    """

    values: dict[str, torch.Tensor | InitialRows] = field(default_factory=dict)
    checkpoint: str | None = None
    fast_paths: bool = True
    dynamic: DynamicStart = field(default_factory=DynamicStart)


class Push(NamedTuple):
    """One step's gradients for one server.

    Attributes:
        serial: Identifies the step, so that it is applied once however often it arrives.
        floor: All steps below this serial are applied everywhere.
        settings: The optimizers that are to step, each with the settings of its groups.
        dense: The flat gradients.
        untouched: The numbers of the dense parameters that have no gradient.
        rows: For each table that was used: distinct row numbers, and their gradients.
        attempt: See `Ticket`.
        spared: The servers that are not sent this step, since it changes nothing there.
        dynamic: The part for the dynamic tables, if there are any.
    """

    serial: int
    floor: int
    settings: dict[str, list[dict[str, Any]]]
    dense: list[torch.Tensor]
    untouched: list[int]
    rows: dict[str, tuple[np.ndarray, torch.Tensor]]
    attempt: int = 0
    spared: tuple[int, ...] = ()
    dynamic: DynamicPush | None = None


class ShardValues(NamedTuple):
    """What a server holds after `version` updates.

    Attributes:
        dense: Its flat dense values.
        rows: The rows that were asked for.
        refused: Whether the push that this answers came too late, from a worker taken for dead.
        overflow: See `DynamicShard`.
    """

    version: int
    dense: list[torch.Tensor]
    rows: list[torch.Tensor]
    refused: bool = False
    overflow: str | None = None


class SavedShard(NamedTuple):
    """What a server has written of a checkpoint, and what the chief is to write for it.

    Attributes:
        written: The tensors that are in the checkpoint.
        slots: The rest of each optimizer's state.
        groups: See `ServedOptimizer.group_states`.
    """

    written: Index
    slots: dict[str, Slots]
    groups: dict[str, dict[int, dict[str, Any]]]


class RowRequest(NamedTuple):
    """Rows of a table, by their numbers on this server. A dynamic table takes ids instead."""

    table: str
    rows: np.ndarray
    trains: bool = False  # see `DynamicTable.read`


Lookups = Sequence[RowRequest]


class ParameterShard:
    """What the server numbered `server` holds of `placement`. Threads may share it."""

    def __init__(self, placement: Placement, server: int, origin: InitialValues) -> None:
        self._placement, self._server = placement, server
        self._lock = threading.Lock()
        self._version, self._floor = 0, 0
        self._applied: dict[int, tuple[int, ...]] = {}  # for a serial, the servers it has spared
        self._fences: dict[int, int] = {}  # for a serial, the last attempt that is refused
        checkpoint = Checkpoint(origin.checkpoint) if origin.checkpoint else None
        self._flat = FlatLayout(placement.dense_on(server), origin.fast_paths)
        self._dense = self._flat.join(
            [self._first(p, origin, checkpoint) for p in self._flat.parameters]
        )
        self._views = self._flat.split(self._dense)
        self._tensors = {
            p.name: view for p, view in zip(self._flat.parameters, self._views, strict=True)
        }
        self._tables = {t.name: self._first(t, origin, checkpoint) for t in placement.tables}
        self._dynamic = DynamicShard(placement, server, origin.dynamic, checkpoint)
        self._tensors |= self._tables | {k: own.weight for k, own in self._dynamic.tables.items()}
        built = {name: recipe.build(self._tensors) for name, recipe in placement.optimizers.items()}
        self._optimizers = {name: optimizer for name, optimizer in built.items() if optimizer}
        homes = dict(zip(self._views, self._flat.split(self._dense), strict=True))
        self._served = {
            name: ServedOptimizer(optimizer, homes, origin.fast_paths)
            for name, optimizer in self._optimizers.items()
        }
        self._shared: SharedTensors | None = None
        self._check_finite = FiniteCheck(self._tensors)
        if checkpoint is not None:
            self._restore_optimizers(checkpoint)

    def pull(self, lookups: Lookups = ()) -> ShardValues:
        """The dense values, and the rows of `lookups`."""
        with self._lock:
            return self._values(lookups)

    def lookup(self, request: RowRequest) -> torch.Tensor:
        """Some rows of a table."""
        with self._lock:
            return self._read(*request)

    def push(self, push: Push, lookups: Lookups = ()) -> ShardValues:
        """Applies an update unless it has been applied already, and then does as `pull`."""
        with self._lock:
            refused = push.serial < self._floor or push.attempt <= self._fences.get(push.serial, -1)
            if not (refused or push.serial in self._applied):
                self._apply(push)
                self._applied[push.serial] = push.spared
                for settled in range(self._floor, push.floor):
                    self._applied.pop(settled, None)
                self._floor = max(self._floor, push.floor)
            return self._values(lookups, refused)

    def fence(self, serial: int, attempt: int) -> set[int]:
        """Refuses that attempt at an update from now on.

        If it has been applied, returns this server's number and those of the servers it spared.
        """
        with self._lock:
            self._fences = {s: last for s, last in self._fences.items() if s >= self._floor}
            self._fences[serial] = max(attempt, self._fences.get(serial, 0))
            if serial >= self._floor and serial not in self._applied:
                return set()
            return {self._server, *self._applied.get(serial, ())}

    def save(self, path: str) -> SavedShard:
        """Streams this server's slices into a checkpoint, and returns what is left to save.

        No ticket is out meanwhile, and a late push is fenced, so nothing is locked or copied.
        """
        own = [placed for placed in self._placement.parameters if placed.name in self._tensors]
        weights = {
            key: self._slice(p, self._tensors[p.name])
            for p in own
            if not p.is_dynamic
            for key in p.keys
        }
        tensors: dict[str, Any] = {}
        others: dict[str, Slots] = {}
        for name, optimizer in self._optimizers.items():
            slots: Slots = {}
            for placed in own:
                for slot, value in optimizer.state.get(self._tensors[placed.name], {}).items():
                    if self._rows(placed) and isinstance(value, torch.Tensor) and value.ndim:
                        key = slot_key(name, placed.name, slot)
                        tensors[key] = self._slice(placed, value.to_dense())
                    elif placed.server is not None or self._server == 0:  # all have the same count
                        slots.setdefault(placed.name, {})[slot] = value
            is_first = self._server == self._placement.first_server_of(name)
            if is_first and any(isinstance(key, str) for key in optimizer.state):
                shared: Any = {k: v for k, v in optimizer.state.items() if isinstance(k, str)}
                slots.setdefault(SHARED, {}).update(shared)
            whole, others[name] = split_slots(name, slots)
            tensors.update(whole)
        slot_values = {key: t.rows if isinstance(t, Shard) else t for key, t in tensors.items()}
        self._check_finite(step_of(path) or 0, self._tensors, slot_values)
        frozen = {key: weights.pop(key) for p in own if p.is_frozen for key in p.keys}
        index = write_section(path, MODEL, weights)
        if frozen:
            self._shared = self._shared or SharedTensors(files.split(path)[0])
            index.add(self._shared.write(frozen))
        index.add(write_section(path, OPTIMIZER, tensors))
        if self._dynamic.saved:
            index.add(self._dynamic.saved.write(files.split(path)[0], step_of(path) or 0))
        groups = {name: served.group_states() for name, served in self._served.items()}
        return SavedShard(index, others, groups)

    def _values(self, lookups: Lookups, refused: bool = False) -> ShardValues:
        dense, rows = [flat.clone() for flat in self._dense], [self._read(*own) for own in lookups]
        return ShardValues(self._version, dense, rows, refused, self._dynamic.overflow)

    def _read(self, table: str, rows: np.ndarray, trains: bool = False) -> torch.Tensor:
        if table in self._dynamic.tables:
            return self._dynamic.read(table, rows, trains)
        return self._tables[table].index_select(0, torch.from_numpy(rows))

    def _apply(self, push: Push) -> None:
        for view, gradient in zip(self._views, self._flat.unpack(push.dense), strict=True):
            view.grad = gradient
        for number in push.untouched:
            self._views[number].grad = None
        for name, weight in self._tables.items():
            weight.grad = None
            if name in push.rows:  # even with no rows here: step counts must stay equal
                set_row_gradients(weight, *push.rows[name])
        stepping = {name: self._optimizers[name] for name in push.settings if name in self._served}
        for name in stepping:
            self._served[name].set_settings(push.settings[name])
        with self._dynamic.updating(push.dynamic, stepping) if push.dynamic else nullcontext():
            for name in stepping:
                self._served[name].step()
        self._version += 1

    def _rows(self, placed: ParameterInfo) -> tuple[int, ...]:
        is_split = placed.server is None and not placed.is_dynamic
        return self._placement.rows_on(placed, self._server) if is_split else ()

    def _slice(self, placed: ParameterInfo, tensor: torch.Tensor) -> torch.Tensor | Shard:
        rows = self._rows(placed)
        return Shard(tensor, rows[0], placed.shape[0]) if rows else tensor

    def _first(
        self, placed: ParameterInfo, origin: InitialValues, checkpoint: Checkpoint | None
    ) -> torch.Tensor:
        if placed.name not in origin.values and checkpoint is not None:
            return checkpoint.tensor(MODEL, placed.name, *self._rows(placed)).to(placed.dtype)
        value = origin.values[placed.name]
        if isinstance(value, InitialRows):
            return value.make(*self._rows(placed)).to(placed.dtype)
        return value

    def _restore_optimizers(self, checkpoint: Checkpoint) -> None:
        saved = checkpoint.state("training")["optimizers"]
        for name, optimizer in self._optimizers.items():
            stored = stored_slots(checkpoint, name)
            shared: Any = load_slots(checkpoint, name, saved[name]["slots"], SHARED, stored)
            optimizer.state.update(shared)
            for placed in self._placement.parameters:
                others = saved[name]["slots"].get(placed.name, {})
                if placed.name not in self._tensors or not (others or placed.name in stored):
                    continue
                # The new state goes first, so that a large table's is never held twice.
                state = optimizer.state[self._tensors[placed.name]] = dict(others)
                rows = self._rows(placed)
                for slot, value in others.items():
                    if rows and isinstance(value, torch.Tensor):  # a sparse momentum
                        state[slot] = value.narrow_copy(0, rows[0], rows[1] - rows[0])
                for slot in stored.get(placed.name, ()):
                    key = slot_key(name, placed.name, slot)
                    by_row = checkpoint.entries(OPTIMIZER)[key]["shape"]
                    state[slot] = checkpoint.tensor(OPTIMIZER, key, *(rows if by_row else ()))
