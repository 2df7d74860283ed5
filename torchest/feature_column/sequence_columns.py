"""The kinds of column whose rows are sequences. Their field names are stored, as in `columns`."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from torchest.core import flat
from torchest.core.errors import InputError
from torchest.data.features import VarLenFeature
from torchest.feature_column.columns import (
    CategoricalColumn,
    FeatureColumn,
    FeatureSpecs,
    Ids,
    NumericColumn,
)
from torchest.feature_column.raw import RawBatch, is_missing, read_numbers
from torchest.feature_column.raw_sequences import StepValues, read_steps


class StepIds(NamedTuple):
    """The ids of a sequence column in one run, each with its row and its step."""

    ids: np.ndarray
    rows: np.ndarray
    steps: np.ndarray
    width: int


@dataclass(frozen=True)
class SequenceColumn(CategoricalColumn):
    """See the `sequence_categorical_column_with_*` functions."""

    categorical_column: CategoricalColumn

    @property
    def name(self) -> str:
        return self.categorical_column.name

    @property
    def num_buckets(self) -> int:  # type: ignore[override]
        return self.categorical_column.num_buckets

    def needs(self) -> FeatureSpecs:
        return self.categorical_column.needs()

    def read(self, raw: RawBatch) -> StepIds:
        """The ids of the values that are not missing. An unknown value's id may be negative."""
        return raw.cached(("steps", id(self)), self._read)

    def _read(self, raw: RawBatch) -> StepIds:
        found = read_steps(raw.column(self.name), self.name)
        if not len(found.rows):
            return StepIds(found.rows, found.rows, found.steps, found.width)
        ids, (present,), _ = self.categorical_column.ids(RawBatch({self.name: found.as_one_row()}))
        return StepIds(ids[0, present], found.rows[present], found.steps[present], found.width)

    def _find_ids(self, raw: RawBatch) -> Ids:
        raise AssertionError("Only SequenceFeatures takes a sequence column, and it calls `read`.")


@dataclass(frozen=True)
class SequenceNumericColumn(FeatureColumn):
    """See `sequence_numeric_column`. `source_column` describes one step."""

    source_column: NumericColumn
    padding: float

    @property
    def name(self) -> str:
        return self.source_column.key

    def needs(self) -> FeatureSpecs:
        yield self.name, VarLenFeature(self.source_column.dtype)

    def read(self, raw: RawBatch) -> StepValues:
        """The numbers, grouped into steps of the column's shape."""
        given, size = raw.column(self.name), self.source_column.width
        found = read_steps(given, self.name)
        if found.places is None:
            steps, places = np.divmod(found.steps, size)
            found = found._replace(steps=steps, places=places, width=-(-found.width // size))
        assert found.places is not None
        # A sparse tensor may leave numbers out. Elsewhere each step begins once and is filled.
        is_whole = np.count_nonzero(found.places == 0) * size == len(found.places)
        if (found.places >= size).any() or not (is_whole or found.form == "sparse"):
            raise InputError(
                f"Each step of feature {self.name!r} must have {size} number(s), since its column "
                f"has shape {self.source_column.shape}, but one has another count. Fix the input, "
                "or sequence_numeric_column's shape."
            )
        return found

    def padded(self, found: StepValues, mask: np.ndarray) -> torch.Tensor:
        """The normalized numbers of the steps in `mask`, as float32 `[rows, steps, width]`."""
        assert found.places is not None
        values, size = flat.to_objects(found.values), self.source_column.width
        if isinstance(values, list) and not set(map(type, values)) <= {int, float}:
            values = [np.nan if is_missing(item) else item for item in values]
        numbers = read_numbers(values, f"Feature {self.name!r}")
        output = numbers.new_full((mask.size, size), self.padding, dtype=torch.float32)
        if (kept := mask[found.rows, found.steps]).any():
            cells = (found.rows * mask.shape[1] + found.steps)[kept]
            distinct, owners = np.unique(cells, return_inverse=True)
            places = found.places[kept]
            steps = numbers.new_zeros(len(distinct), size)
            steps[owners, places] = numbers[kept]
            steps = self.source_column.values(RawBatch({self.name: steps}))
            output[cells, places] = steps[owners, places]
        return output.view(*mask.shape, size)


def is_sequence(column: FeatureColumn) -> bool:
    """Whether `column` is a sequence column, or is made of one."""
    return any(isinstance(part, (SequenceColumn, SequenceNumericColumn)) for part in column.walk())
