"""Rows that differ along a dynamic axis. Padding would change their answers, so they run apart."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from torchest.core import nest
from torchest.export.inputs import count_rows
from torchest.export.signature import Input
from torchest.feature_column.raw import as_column


def groups_by_shape(features: Mapping[str, Any], inputs: Mapping[str, Input]) -> list[list[int]]:
    """The rows of each shape, or nothing if they all have the same."""
    varying = [name for name, spec in inputs.items() if None in spec.shape and name in features]
    columns = [own for name in varying if _holds_rows(own := as_column(features[name]))]
    if not columns:
        return []
    count_rows({name: as_column(features[name]) for name in inputs if name in features})
    groups: dict[Any, list[int]] = {}
    for place, rows in enumerate(zip(*columns, strict=True)):
        groups.setdefault(tuple(map(shape_of, rows)), []).append(place)
    return list(groups.values()) if len(groups) > 1 else []


def shape_of(row: Any) -> tuple[int, ...]:
    """The shape of nested lists, going by the first item of each."""
    shape = []
    while isinstance(row, list | tuple):
        shape.append(len(row))
        row = row[0] if row else None
    return (*shape, *getattr(row, "shape", ()))


def take(features: Mapping[str, Any], names: Iterable[str], rows: list[int]) -> dict[str, Any]:
    """Some `rows` of the features in `names`."""
    columns = {name: as_column(features[name]) for name in names if name in features}
    return {n: [c[r] for r in rows] if _holds_rows(c) else c[rows] for n, c in columns.items()}


def in_order(
    parts: Sequence[Mapping[str, np.ndarray]], groups: Sequence[list[int]]
) -> dict[str, np.ndarray]:
    """The predictions of all groups by row. One whose rows differ is an array of arrays."""
    order = np.concatenate(groups).argsort()

    def joined(arrays: list[np.ndarray]) -> np.ndarray:
        if len({array.shape[1:] for array in arrays}) == 1:
            return np.concatenate(arrays)[order]
        return nest.object_array([row for array in arrays for row in array])[order]

    return {name: joined([part[name] for part in parts]) for name in parts[0]}


def _holds_rows(column: Any) -> bool:
    if isinstance(column, np.ndarray):
        return column.dtype == object and column.ndim == 1
    return isinstance(column, list | tuple)
