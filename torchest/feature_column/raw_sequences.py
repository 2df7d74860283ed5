"""Reading a raw feature as a sequence: its values in one run, each with its row and its step."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
import torch

from torchest.core import flat
from torchest.core.errors import InputError
from torchest.core.flat import FlatText, Ragged
from torchest.feature_column.raw import ROW_TYPES, as_list, is_missing


class StepValues(NamedTuple):
    """The values of a sequence feature, ordered by row and then by step.

    Attributes:
        values: A list, a `FlatText`, or an array or a tensor of one axis.
        rows: The row of each.
        steps: Its place on the second axis.
        places: Its place within its step. None if the feature has no third axis.
        width: The size of the second axis.
        form: `"lists"`, `"sparse"`, or `"padded"` for an array, which cannot have short rows.
    """

    values: Any
    rows: np.ndarray
    steps: np.ndarray
    places: np.ndarray | None
    width: int
    form: str

    def as_one_row(self) -> Any:
        """`values` as a feature of one row, in which `""` and -1 mean what they meant before."""
        if self.form == "padded":
            return self.values.reshape(1, len(self.rows))
        if isinstance(self.values, (np.ndarray, FlatText)):
            return Ragged.of(self.values, np.array([len(self.rows)]))
        return [self.values]


def read_steps(value: Any, key: str) -> StepValues:
    """`value`, each of whose rows has a value or a list of values for each step."""
    if isinstance(value, Ragged):
        if len(value.values.shape) == 1 and value.values.dtype != object:
            rows, steps = positions(value.lengths)
            own = value.values[value.offsets[0] : value.offsets[-1]]
            return StepValues(own, rows, steps, None, int(value.lengths.max(initial=0)), "lists")
    elif isinstance(value, torch.Tensor) and value.is_sparse:
        return _read_sparse(value)
    elif isinstance(value, (torch.Tensor, FlatText)):
        return _read_padded(value)
    value = flat.to_objects(value)
    if isinstance(value, np.ndarray) and (value.dtype != object or value.ndim > 1):
        return _read_padded(value)
    return _read_lists(value, key)


def positions(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For runs of `counts` items, the run of each item and its place in that run."""
    runs = np.repeat(np.arange(len(counts)), counts)
    return runs, np.arange(len(runs)) - (counts.cumsum() - counts)[runs]


def without_steps(value: Any) -> Any:
    """`value` with one list for each row, if its rows are lists of lists."""
    if not isinstance(value, (list, tuple)) or not all(isinstance(row, list) for row in value):
        return value
    return [[item for step in row for item in _step(step)] for row in value]


def _step(step: Any) -> list[Any]:
    return step if isinstance(step, list) else [step]


def _read_padded(value: Any) -> StepValues:
    count, width, size = len(value), math.prod(value.shape[1:2]), math.prod(value.shape[2:])
    rows, steps, places = np.indices((count, width, size)).reshape(3, count * width * size)
    own = places if len(value.shape) > 2 else None
    return StepValues(value.reshape(len(rows)), rows, steps, own, width, "padded")


def _read_sparse(tensor: torch.Tensor) -> StepValues:
    tensor = tensor.detach().cpu().coalesce()
    rows, *others = tensor.indices().numpy()
    steps = others[0] if others else np.zeros_like(rows)
    places: Any = np.ravel_multi_index(others[1:], tensor.shape[2:]) if tensor.ndim > 2 else None
    width = math.prod(tensor.shape[1:2])
    return StepValues(tensor.values().tolist(), rows, steps, places, width, "sparse")


def _read_lists(value: Any, key: str) -> StepValues:
    lists = [row if type(row) is list else _row(row) for row in value]
    counts = np.fromiter(map(len, lists), np.int64, len(lists))
    rows, steps = positions(counts)
    items, places = list(itertools.chain.from_iterable(lists)), None
    if _has_lists(items):
        lists = list(map(_innermost, items))
        owners, places = positions(np.fromiter(map(len, lists), np.int64, len(lists)))
        items, rows, steps = list(itertools.chain.from_iterable(lists)), rows[owners], steps[owners]
        if _has_lists(items):
            raise InputError(f"The steps of feature {key!r} hold lists of unequal depth.")
    return StepValues(items, rows, steps, places, int(counts.max(initial=0)), "lists")


def _row(row: Any) -> list[Any]:
    if isinstance(row, (np.ndarray, torch.Tensor)):
        row = row.tolist()
    if isinstance(row, (list, tuple)):
        return list(row)
    if is_missing(row):
        return []
    is_blank = row in ("", b"") or (isinstance(row, (int, np.integer)) and row == -1)
    return [] if is_blank else [row]


def _innermost(step: Any) -> list[Any]:
    items = as_list(step)
    return [item for part in items for item in as_list(part)] if _has_lists(items) else items


def _has_lists(items: list[Any]) -> bool:
    return any(issubclass(kind, ROW_TYPES) for kind in set(map(type, items)))
