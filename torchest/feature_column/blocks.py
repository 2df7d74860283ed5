"""Encoding: many columns packed into a few tensors, each with rows on its first axis.

A step costs about as much per tensor as per thousand values, so a layer's columns travel together.
"""

from dataclasses import dataclass

import numpy as np
import torch

from torchest.core.errors import InputError
from torchest.feature_column.columns import CategoricalColumn, NumericColumn, WeightedColumn
from torchest.feature_column.raw import RawBatch

Leaves = dict[str, torch.Tensor]

# torch.export takes an axis of size 1 to be fixed, which the number of ids in a row is not.
_MIN_WIDTH = 2


@dataclass(frozen=True)
class Numbers:
    """Numeric columns, side by side."""

    columns: tuple[NumericColumn, ...]

    @property
    def leaves(self) -> tuple[str, ...]:
        """The names of the tensors that `encode` returns."""
        return ("values",)

    def encode(self, raw: RawBatch) -> Leaves:
        """The normalized `values`, as float32."""
        values = [column.values(raw) for column in self.columns]
        return {"values": torch.cat([part.to(values[0].device) for part in values], 1)}


@dataclass(frozen=True)
class Bag:
    """A column's ids as rows of a table, where its own begin at `first_row`."""

    column: CategoricalColumn
    first_row: int
    combiner: str

    @property
    def weighted(self) -> bool:
        """Whether an id can count for anything but 1."""
        return self.combiner != "sum" or isinstance(self.column, WeightedColumn)


@dataclass(frozen=True)
class Bags:
    """Categorical columns that index one table.

    Attributes:
        bags: The columns.
        padding: The row that stands for no id. It is the table's last.
        apart: Whether each column has a sum of its own, or all go into one.
        strict: Whether an id that is too large is an error, or is left out.
    """

    bags: tuple[Bag, ...]
    padding: int
    apart: bool = False
    strict: bool = True

    @property
    def columns(self) -> tuple[CategoricalColumn, ...]:
        """The column of each bag."""
        return tuple(bag.column for bag in self.bags)

    @property
    def leaves(self) -> tuple[str, ...]:
        """The names of the tensors that `encode` returns."""
        weighted = any(bag.weighted for bag in self.bags)
        return ("ids", *["weights"] * weighted, *["starts"] * self.apart)

    def encode(self, raw: RawBatch) -> Leaves:
        """The padded `ids`, the `weights` that combine them, and where each column `starts`."""
        found = [self._rows_and_weights(bag, raw) for bag in self.bags]
        ids = [rows for rows, _ in found]
        arrays = {"ids": _side_by_side(ids, self.padding, np.int64)}
        if "weights" in self.leaves:
            arrays["weights"] = _side_by_side([weights for _, weights in found], 0, np.float32)
        if self.apart:
            starts = np.cumsum([0, *(part.shape[1] for part in ids[:-1])])
            arrays["starts"] = np.tile(starts, (len(ids[0]), 1))
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def _rows_and_weights(self, bag: Bag, raw: RawBatch) -> tuple[np.ndarray, np.ndarray]:
        ids, present, weights = bag.column.ids(raw)
        given = present & (ids >= 0)
        kept = given & (ids < bag.column.num_buckets)
        if self.strict and np.count_nonzero(kept) != np.count_nonzero(given):
            raise InputError(
                f"The column {bag.column.name!r} has ids 0 to {bag.column.num_buckets - 1}, but "
                f"got {ids[given].max()}. Raise its num_buckets, or give it a default_value."
            )
        if weights is not None and bag.combiner != "sum":
            kept &= weights > 0
        rows = np.where(kept, ids + bag.first_row, self.padding)
        if not bag.weighted:
            return rows, kept
        weights = np.where(kept, np.float32(1) if weights is None else weights, np.float32(0))
        if bag.combiner == "sum":
            return rows, weights
        if bag.combiner == "mean":
            total = weights.sum(1, keepdims=True)
        else:
            total = np.sqrt(np.square(weights).sum(1, keepdims=True))
        return rows, np.divide(weights, total, out=weights, where=kept)


Block = Numbers | Bags


def _side_by_side(parts: list[np.ndarray], fill: int, dtype: type) -> np.ndarray:
    if (short := _MIN_WIDTH - sum(part.shape[1] for part in parts)) > 0:
        parts = [*parts, np.full((len(parts[0]), short), fill, dtype)]
    return np.concatenate(parts, axis=1, dtype=dtype)
