"""Encoding: many columns packed into a few tensors, each with rows on its first axis.

Each extra tensor costs a step about as much as a thousand values, so columns are packed together.
"""

import functools
import itertools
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
from torchest.feature_column.text_buckets import TextBuckets, table_rows

EncodedTensors = dict[str, torch.Tensor]

TYPES = "types"  # the tensor that records the type of each raw key of a cross

# torch.export takes an axis of size 1 to be fixed, which the number of ids in a row is not.
_MIN_WIDTH = 2


@dataclass(frozen=True)
class NumericBlock:
    """Numeric columns, side by side."""

    columns: tuple[NumericColumn, ...]
    plain_keys = ()
    leaves = ("values",)  # the names of the tensors that `encode` returns

    def encode(self, raw: RawBatch) -> EncodedTensors:
        """The normalized `values`, as float32."""
        given = raw.equal_tensors(self._raw_scalars) if raw.has_flat else None
        if given and given[0].numel() == raw.rows:
            return {"values": torch.stack(given, 1).view(raw.rows, len(given))}
        values = [column.values(raw) for column in self.columns]
        return {"values": torch.cat([part.to(values[0].device) for part in values], 1)}

    @functools.cached_property
    def _raw_scalars(self) -> list[str]:
        """The columns' keys, if each column is one number that is taken as it is."""
        plain = all(own.width == 1 and own.normalizer_fn is None for own in self.columns)
        return [own.key for own in self.columns] if plain else []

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

    @functools.cached_property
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

    @functools.cached_property
    def leaves(self) -> tuple[str, ...]:
        """The names of the tensors that a layer computes on."""
        weighted = any(bag.weighted for bag in self.bags)
        return ("ids", *["weights"] * weighted, *["starts"] * self.apart)

    def encode(self, raw: RawBatch) -> EncodedTensors:
        """The padded `ids`, the `weights` that combine them, and where each column `starts`.

        If there are plain keys, the leaf `TYPES` comes with them.
        """
        ids, widths = self._table_rows(raw)
        starts, arrays = [0, *itertools.accumulate(widths)], {}
        if "weights" in self.leaves:
            weights = (kept := ids != self.padding).astype(np.float32)
            for bag, start, width in zip(self.bags, starts, widths, strict=False):
                has_own = isinstance(bag.column, WeightedColumn)
                if has_own or (width > 1 and bag.weighted):
                    span = np.s_[:, start : start + width]
                    own = bag.column.ids(raw).weights if has_own else None
                    weights[span] = _weights(bag.combiner, own, kept[span])
                    if has_own:
                        ids[span][~kept[span]] = self.padding
            arrays["weights"] = widened(weights, 0)
        arrays = {"ids": widened(ids, self.padding), **arrays}
        if self.apart:
            arrays["starts"] = np.full((len(ids), len(widths)), starts[:-1])
        if self.plain_keys:
            codes = [TYPE_CODES.index(raw.types.get(key)) for key in self.plain_keys]
            arrays[TYPES] = np.full((len(ids), len(codes)), codes, np.int8)
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def is_one_per_column(self, encoded: EncodedTensors) -> bool:
        """Whether `encoded` is as wide as it is when each column has one id in a row."""
        return encoded["ids"].shape[1] == max(len(self.bags), _MIN_WIDTH)

    def _table_rows(self, raw: RawBatch) -> tuple[np.ndarray, list[int]]:
        """The row of the table for each id, or the padding, and the width of each column."""
        requests, parts, widths = self._buckets.requests(raw), [], list[int]()
        for in_c, run in itertools.groupby(requests, bool):
            bags = slice(len(widths), len(widths) + len(list(run)))
            if in_c:
                part, own = table_rows(requests[bags], raw.rows, self.padding)
            else:
                part, own = self._look_up(bags, raw)
            parts.append(part)
            widths += own
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1), widths

    def _look_up(self, bags: slice, raw: RawBatch) -> tuple[np.ndarray, list[int]]:
        found = [column.ids(raw) for column in self.columns[bags]]
        widths = [own.ids.shape[1] for own in found]
        # All columns go through each operation together, since a call costs more than its values.
        ids = np.concatenate([own.ids for own in found], axis=1)
        given = np.concatenate([own.present for own in found], axis=1) & (ids >= 0)
        sizes, first_rows = self._ranges[:, bags].repeat(widths, axis=1)
        kept = given & (ids < sizes)
        if self.strict and np.count_nonzero(kept) != np.count_nonzero(given):
            place = np.cumsum(widths).searchsorted((given != kept).any(0).argmax(), "right")
            values, present, _ = found[place]
            raise beyond(self.columns[bags][place], values[present])
        ids += first_rows
        return np.where(kept, ids, self.padding), widths

    @functools.cached_property
    def _buckets(self) -> TextBuckets:
        return TextBuckets(self.columns, [bag.first_row for bag in self.bags])

    @functools.cached_property
    def _ranges(self) -> np.ndarray:
        """The number of ids of each column, above the row of its first."""
        return np.array([(bag.column.num_buckets, bag.first_row) for bag in self.bags]).T


@dataclass(frozen=True)
class DynamicBlock:
    """One column of dynamic ids. No id is left over to stand for padding, so a weight of 0 does."""

    column: CategoricalColumn
    combiner: str
    plain_keys = ()
    leaves = ("ids", "weights")

    @property
    def columns(self) -> tuple[CategoricalColumn, ...]:
        """Its one column."""
        return (self.column,)

    def encode(self, raw: RawBatch) -> EncodedTensors:
        """The padded `ids`, and the `weights` that combine them."""
        ids, present, given = self.column.ids(raw)
        weights = _weights(self.combiner, given, present.copy())
        arrays = {"ids": np.where(present, ids, 0), "weights": weights}
        return {name: torch.from_numpy(widened(array, 0)) for name, array in arrays.items()}


Block = NumericBlock | CategoricalBlock | DynamicBlock


def beyond(column: CategoricalColumn, ids: np.ndarray) -> InputError:
    """The error for `ids` of which some are too large for `column`."""
    return InputError(
        f"The column {column.name!r} has ids 0 to {column.num_buckets - 1}, but got "
        f"{ids.max()}. Raise its num_buckets, or give it a default_value."
    )


def _weights(combiner: str, given: np.ndarray | None, kept: np.ndarray) -> np.ndarray:
    """The weights that combine a column's ids. Ids that a mean must skip are taken off `kept`."""
    if given is not None and combiner != "sum":
        kept &= given > 0
    weights = np.where(kept, np.float32(1) if given is None else given, np.float32(0))
    if combiner == "sum":
        return weights
    if combiner == "mean":
        total = weights.sum(1, keepdims=True)
    else:
        total = np.sqrt(np.square(weights).sum(1, keepdims=True))
    return np.divide(weights, total, out=weights, where=kept)


def widened(array: np.ndarray, fill: int) -> np.ndarray:
    """`array`, padded so that an export does not take its width to be fixed."""
    short = _MIN_WIDTH - array.shape[1]
    return np.pad(array, [(0, 0), (0, short)], constant_values=fill) if short > 0 else array
