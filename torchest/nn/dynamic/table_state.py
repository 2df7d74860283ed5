"""A dynamic table as entries of a `state_dict`. They are copies, in the order of the ids."""

from collections.abc import Mapping

import numpy as np
import torch

from torchest.core.errors import CheckpointError
from torchest.core.keyed.keyed_rows import VALUES, KeyedRows
from torchest.nn.dynamic.dynamic_table import SLOT, DynamicTable

_ROWS = "ids", "last_used", "weight"
_COUNTS = "counted_ids", "last_counted", "counts"
KEYS = (*_ROWS, *_COUNTS, "step")


def state_of(table: DynamicTable) -> dict[str, torch.Tensor]:
    """`KEYS`, and the optimizer's slots."""
    found = _sorted(table.rows, _ROWS) | _sorted(table.counts, _COUNTS)
    return found | {"step": torch.tensor(table.step)}


def load(table: DynamicTable, state: Mapping[str, torch.Tensor]) -> None:
    """The reverse of `state_of`."""
    ids, width = state["ids"], table.weight.shape[1]
    if state["weight"].shape != (len(ids), width) or len(ids.unique()) != len(ids):
        raise CheckpointError(
            f"{table.name} needs distinct ids, each with a row of {width} values. It was given "
            f"{len(ids)} ids and a weight of shape {list(state['weight'].shape)}."
        )
    rows = _fill(table.rows, *(state[key] for key in _ROWS))
    for name in (key for key in state if key.startswith(SLOT)):
        table.rows.set_column(name, state[name]).put(rows, state[name])
    _fill(table.counts, *(state[key] for key in _COUNTS))
    table.after_load(int(state["step"]))


def _sorted(store: KeyedRows, names: tuple[str, str, str]) -> dict[str, torch.Tensor]:
    order, (ids, last_used, values) = store.ids.argsort(), names
    return {
        ids: torch.from_numpy(store.ids[order]),
        last_used: torch.from_numpy(store.last_used[order]).long(),
        **{values if n == VALUES else n: own.take(order) for n, own in store.columns.items()},
    }


def _fill(
    store: KeyedRows, ids: torch.Tensor, last_used: torch.Tensor, values: torch.Tensor
) -> np.ndarray:
    store.clear()
    store.touch(rows := store.add(ids.numpy(force=True)), last_used.numpy(force=True))
    store.columns[VALUES].put(rows, values)
    return rows
