"""Encoding: many columns packed into a few tensors, each with rows on its first axis.

Each extra tensor costs a step about as much as a thousand values, so columns are packed together.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np
import torch

from torchest.core.errors import InputError
from torchest.core.logs import warn_once
from torchest.feature_column.columns import (
    CategoricalColumn,
    CrossedColumn,
    NumericColumn,
    WeightedColumn,
)
from torchest.feature_column.feature_types import TYPE_CODES
from torchest.feature_column.raw import RawBatch

EncodedTensors = dict[str, torch.Tensor]

TYPES = "types"  # the tensor that records the type of each raw key of a cross

# torch.export takes an axis of size 1 to be fixed, which the number of ids in a row is not.
_MIN_WIDTH = 2


@dataclass(frozen=True)
class NumericBlock:
    """Numeric columns, side by side."""

    columns: tuple[NumericColumn, ...]
    plain_keys = ()

    @property
    def leaves(self) -> tuple[str, ...]:
        """The names of the tensors that `encode` returns."""
        return ("values",)

    def encode(self, raw: RawBatch) -> EncodedTensors:
        """The normalized `values`, as float32."""
        values = [column.values(raw) for column in self.columns]
        return {"values": torch.cat([part.to(values[0].device) for part in values], 1)}

    def check_finite(self, values: torch.Tensor, *, refuse: bool) -> None:
        """Names the columns whose `values` hold NaN or infinity, in an error or in a warning."""
        if math.isfinite(values.detach().sum()):
            return
        parts = values.split([column.width for column in self.columns], 1)
        for column, part in zip(self.columns, parts, strict=True):
            if part.isfinite().all():
                continue
            found = "missing values (NaN)" if part.isnan().any() else "infinite values"
            where = " after its normalizer_fn" if column.normalizer_fn else ""
            message = (
                f"Feature {column.key!r} has {found}{where}, which would spread through the model. "
                f"Fill a file's empty cells with the reader's defaults={{{column.key!r}: 0}}, or "
                "give the column a normalizer_fn that replaces them, such as torch.nan_to_num."
            )
            if refuse:
                raise InputError(message)
            warn_once(__name__, message)


@dataclass(frozen=True)
class Bag:
    """A column's ids as rows of a table, where its own begin at `first_row`."""

    column: CategoricalColumn
    first_row: int
    combiner: str

    @property
    def weighted(self) -> bool:
        """Whether an id can have a weight other than 1."""
        return self.combiner != "sum" or isinstance(self.column, WeightedColumn)


@dataclass(frozen=True)
class CategoricalBlock:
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

    @functools.cached_property
    def crosses(self) -> tuple[CrossedColumn, ...]:
        """The crosses that the columns are, or are made of."""
        parts = (part for column in self.columns for part in column.walk())
        return tuple(part for part in parts if isinstance(part, CrossedColumn))

    @functools.cached_property
    def plain_keys(self) -> tuple[str, ...]:
        """The raw features that `crosses` hash directly. No column declares their type."""
        return tuple(sorted({k for c in self.crosses for k in c.keys if isinstance(k, str)}))

    @property
    def leaves(self) -> tuple[str, ...]:
        """The names of the tensors that a layer computes on."""
        weighted = any(bag.weighted for bag in self.bags)
        return ("ids", *["weights"] * weighted, *["starts"] * self.apart)

    def encode(self, raw: RawBatch) -> EncodedTensors:
        """The padded `ids`, the `weights` that combine them, and where each column `starts`.

        If there are plain keys, the leaf `TYPES` comes with them.
        """
        found = [self._rows_and_weights(bag, raw) for bag in self.bags]
        ids = [rows for rows, _ in found]
        arrays = {"ids": _side_by_side(ids, self.padding, np.int64)}
        if "weights" in self.leaves:
            arrays["weights"] = _side_by_side([weights for _, weights in found], 0, np.float32)
        if self.apart:
            starts = np.cumsum([0, *(part.shape[1] for part in ids[:-1])])
            arrays["starts"] = np.tile(starts, (len(ids[0]), 1))
        if self.plain_keys:
            codes = [TYPE_CODES.index(raw.types.get(key)) for key in self.plain_keys]
            arrays[TYPES] = np.full((len(ids[0]), len(codes)), codes, np.int8)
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


Block = NumericBlock | CategoricalBlock


def _side_by_side(parts: list[np.ndarray], fill: int, dtype: type) -> np.ndarray:
    if (short := _MIN_WIDTH - sum(part.shape[1] for part in parts)) > 0:
        parts = [*parts, np.full((len(parts[0]), short), fill, dtype)]
    return np.concatenate(parts, axis=1, dtype=dtype)
