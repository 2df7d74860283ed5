"""`DynamicTable`: the rows of a `DynamicEmbedding`, wherever they are, and how a step changes them.

The optimizer never sees the table. Its parameter holds only the rows of the current step, in the
order of their ids, and none between steps. So any optimizer works unchanged, and no result depends
on where a row is stored. Nothing is changed before the optimizer has stepped.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.optim import Optimizer

from torchest.core.keyed.growing_array import GrowingArray
from torchest.core.keyed.keyed_rows import VALUES, KeyedRows
from torchest.nn.dynamic.eviction import Evictor
from torchest.nn.dynamic.first_values import FirstValues
from torchest.nn.dynamic.optimizer_traits import Traits, traits_of
from torchest.nn.embedding import set_row_gradients, set_rows

SLOT = "slot."  # begins the name of a column of optimizer state


class IdGradients(NamedTuple):
    """Distinct ids in order, how often each was looked up, and the gradients of their rows."""

    ids: np.ndarray
    uses: np.ndarray
    values: torch.Tensor

    @staticmethod
    def sum(parts: Sequence["IdGradients"]) -> "IdGradients":
        """The sum of one or more."""
        if len(parts) == 1:
            return parts[0]
        ids, places = distinct_ids(np.concatenate([part.ids for part in parts]))
        uses = np.bincount(places, np.concatenate([part.uses for part in parts]), len(ids))
        values = torch.cat([part.values for part in parts])
        sums = values.new_zeros(len(ids), values.shape[1])
        sums.index_add_(0, torch.from_numpy(places), values)
        return IdGradients(ids, uses.astype(np.int64), sums)

    def where(self, chosen: np.ndarray) -> "IdGradients":
        """The part for which `chosen` is True."""
        if chosen.all():
            return self
        (places,) = chosen.nonzero()
        values = self.values.index_select(0, torch.from_numpy(places))
        return IdGradients(self.ids[places], self.uses[places], values)


def distinct_ids(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values of the flat int64 `ids` in order, and where each id is among them."""
    found, places = torch.from_numpy(ids).unique(return_inverse=True)  # faster than NumPy's
    return found.numpy(), places.numpy()


@dataclass(frozen=True)
class TableSpec:
    """All that makes a new table. See `DynamicEmbedding`.

    Attributes:
        origin: Fills a table that holds the given one of so many parts, in a warm start.
    """

    first_values: FirstValues
    min_count: int
    steps_to_live: int | None
    max_rows: int | None
    origin: Callable[["DynamicTable", int, int], None] | None = None


@dataclass
class _Staged:
    """The rows that the parameter holds, and the ids that have only been counted."""

    gradients: IdGradients
    ids: np.ndarray
    rows: np.ndarray  # -1 for those that this step makes
    trained: np.ndarray | slice  # the places of those that have a gradient
    waiting: np.ndarray  # a mask of `gradients`
    traits: Traits = field(default_factory=lambda: Traits({}))


class DynamicTable:
    """One step is `stage`, `before_update`, the optimizer's step, `after_update` and `end_step`.

    Attributes:
        name: What errors call it.
        weight: The parameter that the optimizer holds.
        rows: The embeddings, with a column for each of the optimizer's slots.
        counts: How often each id without a row has been trained on.
        step: The last step that is complete.
        loads: How often its contents have been replaced.
    """

    def __init__(self, spec: TableSpec, weight: torch.Tensor) -> None:
        self.spec, self.weight, self.step, self.loads = spec, weight, 0, 0
        self.name = "a DynamicEmbedding"
        self.rows = KeyedRows(weight)
        self.counts = KeyedRows(torch.empty(0, dtype=torch.int64, device="cpu"))
        limits = spec.steps_to_live, spec.max_rows
        self._evictors = Evictor(self.rows, *limits), Evictor(self.counts, *limits)
        self._staged: _Staged | None = None
        self._traits: dict[Any, Traits] = {}

    @property
    def nbytes(self) -> int:
        """Its memory."""
        return self.rows.nbytes + self.counts.nbytes

    def read(self, ids: np.ndarray, training: bool) -> torch.Tensor:
        """The rows of `ids`. In `training`, an id that this use admits reads its first values."""
        found = self.rows.find(ids)
        values = _take(self.rows.columns[VALUES], found)
        if len(unknown := (found < 0).nonzero()[0]):
            values[torch.from_numpy(unknown)] = 0
            if training and len(new := unknown[self._is_admitted(ids[unknown])]):
                values[torch.from_numpy(new)] = self._first_values(ids[new])
        return values

    def trainable(self, ids: np.ndarray) -> np.ndarray:
        """Whether each of `ids` has a row, or is admitted by one more use."""
        return (self.rows.find(ids) >= 0) | self._is_admitted(ids)

    def stage(self, gradients: IdGradients) -> None:
        """Gives the parameter the rows of `gradients`, and their gradient."""
        found = self.rows.find(gradients.ids)
        waiting = found < 0
        waiting[waiting] = ~self._is_admitted(gradients.ids[waiting])
        trained = gradients.where(~waiting)
        self._staged = _Staged(gradients, trained.ids, found[~waiting], slice(None), waiting)
        self._fill_weight(self._staged, np.arange(len(trained.ids)), trained.values)

    def staged(self) -> IdGradients | None:
        """What `stage` was given, with the parameter's gradient as it is now, if it has one."""
        if self._staged is None or self.weight.grad is None:
            return None
        ids, uses, values = self._staged.gradients
        values = torch.zeros_like(values)
        values[torch.from_numpy(~self._staged.waiting)] = self.weight.grad.to_dense().cpu()
        return IdGradients(ids, uses, values)

    def unstage(self) -> None:
        """Empties the parameter."""
        if self._staged is not None:
            self._staged, self.weight.grad = None, None
            set_rows(self.weight, _no_rows(self.weight))

    def traits(self, optimizer: Optimizer) -> Traits:
        """How `optimizer` treats rows. Raises if it cannot train them."""
        (group,) = (g for g in optimizer.param_groups if any(p is self.weight for p in g["params"]))
        # A schedule may turn a setting such as momentum on or off.
        zeros = [key for key, value in group.items() if key != "lr" and _is_zero(value)]
        if (key := (type(optimizer), self.weight.dtype, *zeros)) not in self._traits:
            self._traits[key] = traits_of(optimizer, group, self.weight.dtype, self.name)
        return self._traits[key]

    def before_update(self, optimizer: Optimizer) -> None:
        """Gives `optimizer` its state for the staged rows."""
        if (staged := self._staged) is None or self.weight.grad is None:
            self.unstage()
            return
        staged.traits = self.traits(optimizer)
        if not staged.traits.is_lazy:
            self._stage_all_rows(staged)
        elif staged.traits.takes_dense:
            self.weight.grad = _dense(self.weight.grad)
        state, is_new = optimizer.state.get(self.weight, {}), torch.from_numpy(staged.rows < 0)
        for name, (initial, is_sparse) in staged.traits.slots.items():
            if name not in state or SLOT + name not in self.rows.columns:
                like = initial.expand(0, self.weight.shape[1])
                self.rows.set_column(SLOT + name, like).tensor().fill_(initial)
            if name in state:  # or else the optimizer makes it
                values = _take(self.rows.columns[SLOT + name], staged.rows)
                if is_new.any():
                    values[is_new] = initial
                state[name] = (values.to_sparse(1) if is_sparse else values).to(self.weight.device)

    def after_update(self, optimizer: Optimizer, step: int) -> None:
        """Stores what `optimizer` has made of the staged rows, in the step numbered `step`."""
        if (staged := self._staged) is None:
            return
        self.step, rows = max(self.step, step), staged.rows
        if (is_new := rows < 0).any():
            rows[is_new] = self._make_rows(staged.ids[is_new])
        self.rows.columns[VALUES].put(rows, self.weight.data)
        state = optimizer.state.get(self.weight, {})
        for name, (initial, is_sparse) in staged.traits.slots.items():
            values = state.get(name, initial.expand(self.weight.shape)).to_dense()
            self.rows.columns[SLOT + name].put(rows, values)
            if name in state:
                state[name] = _no_rows(values).to_sparse(1) if is_sparse else _no_rows(values)
        self.rows.touch(rows[staged.trained], self.step)
        if not staged.traits.is_lazy:
            self.rows.mark_changed()
        if staged.waiting.any():
            self._count(staged.gradients.where(staged.waiting), staged.traits)
        self.unstage()

    def end_step(self, step: int, evicts: bool = True) -> None:
        """Moves on to the end of the step numbered `step`, whether or not that used the table."""
        self.unstage()
        self.step = max(self.step, step)
        for evictor in self._evictors if evicts else ():
            evictor.evict(self.step)

    def after_load(self, step: int) -> None:
        """Call it when `rows` and `counts` have been filled, as they were after `step`."""
        self.unstage()
        self.step, self.loads = step, self.loads + 1
        for evictor in self._evictors:
            evictor.forget()

    def start_at(self, step: int) -> None:
        """Counts on from `step`. Each row stays as many steps old as it is."""
        for store in (self.rows, self.counts) if step != self.step else ():
            store.touch(slice(None), store.last_used + np.int64(step - self.step))
        self.after_load(step)

    def _first_values(self, ids: np.ndarray) -> torch.Tensor:
        return self.spec.first_values.of(ids).to(self.weight.dtype)

    def _is_admitted(self, ids: np.ndarray) -> np.ndarray:
        """Whether one more use is enough. A replica cannot know of the others' uses in a step."""
        if self.spec.min_count == 1:
            return np.ones(len(ids), bool)
        return self._counts_of(self.counts.find(ids)) + 1 >= self.spec.min_count

    def _counts_of(self, found: np.ndarray) -> np.ndarray:
        return np.where(found < 0, 0, _take(self.counts.columns[VALUES], found).numpy())

    def _fill_weight(self, staged: _Staged, places: np.ndarray, gradient: torch.Tensor) -> None:
        values, device = _take(self.rows.columns[VALUES], staged.rows), self.weight.device
        if len(new := (staged.rows < 0).nonzero()[0]):
            values[torch.from_numpy(new)] = self._first_values(staged.ids[new])
        self.weight.grad = None
        set_rows(self.weight, values.to(device))
        set_row_gradients(self.weight, places, gradient)

    def _stage_all_rows(self, staged: _Staged) -> None:
        assert self.weight.grad is not None
        gradient, trained = self.weight.grad.to_dense(), staged.ids
        staged.ids = np.union1d(trained, self.rows.ids)
        staged.rows, staged.trained = self.rows.find(staged.ids), staged.ids.searchsorted(trained)
        self._fill_weight(staged, staged.trained, gradient)

    def _make_rows(self, ids: np.ndarray) -> np.ndarray:
        if len(self.counts):
            self.counts.remove((found := self.counts.find(ids))[found >= 0])
        return self.rows.add(ids)

    def _count(self, used: IdGradients, traits: Traits) -> None:
        """Counts the uses of ids that have read zeros. Several in one step may be enough."""
        found = self.counts.find(used.ids)
        totals = self._counts_of(found) + used.uses
        is_short = totals < self.spec.min_count
        found[is_short & (found < 0)] = self.counts.add(used.ids[is_short & (found < 0)])
        self.counts.columns[VALUES].bits[found[is_short]] = totals[is_short]
        self.counts.touch(found[is_short], self.step)
        if len(ids := used.ids[~is_short]):
            self.rows.touch(rows := self._make_rows(ids), self.step)
            self.rows.columns[VALUES].put(rows, self._first_values(ids))
            for name, slot in traits.slots.items():
                self.rows.columns[SLOT + name].put(rows, slot.initial)


def _take(column: GrowingArray, rows: np.ndarray) -> torch.Tensor:
    """A copy of `rows`, with undefined values for those that are -1."""
    if len(column.bits):
        return column.take(rows)
    return torch.empty(len(rows), *column.bits.shape[1:], dtype=column.dtype, device="cpu")


def _dense(gradient: torch.Tensor) -> torch.Tensor:
    is_whole = gradient.is_sparse and gradient.is_coalesced()
    return (
        gradient.values()
        if is_whole and gradient.values().shape == gradient.shape
        else gradient.to_dense()
    )


def _no_rows(like: torch.Tensor) -> torch.Tensor:
    return like.new_empty(0, like.shape[1])


def _is_zero(setting: Any) -> bool:
    return isinstance(setting, int | float) and not setting
