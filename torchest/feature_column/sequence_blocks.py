"""Encoding sequence columns. One block holds all those of a layer, so it can compare lengths."""

import functools
from dataclasses import dataclass

import numpy as np
import torch

from torchest.core.errors import InputError
from torchest.feature_column.blocks import Block, EncodedTensors, NumericBlock, beyond, widened
from torchest.feature_column.columns import FeatureColumn, dynamic_ids_of
from torchest.feature_column.raw import RawBatch
from torchest.feature_column.raw_sequences import StepValues, positions
from torchest.feature_column.sequence_columns import SequenceColumn, SequenceNumericColumn, StepIds


@dataclass(frozen=True)
class StepBag:
    """A sequence column whose ids are combined within each step.

    Attributes:
        strict: Whether an id that is too large is an error, or is left out.
    """

    column: SequenceColumn
    combiner: str
    strict: bool

    def encode(self, found: StepIds, count: int, width: int) -> dict[str, np.ndarray]:
        """Each row's `ids`, their `weights` and their `steps`. Padding has a weight of 0.

        A step may have any number of ids, so they are listed by row, and not by step.
        """
        ids, rows, steps, _ = found
        if not dynamic_ids_of(self.column):
            size = self.column.num_buckets
            if self.strict and (ids >= size).any():
                raise beyond(self.column, ids)
            kept = (ids >= 0) & (ids < size)
            ids, rows, steps = ids[kept], rows[kept], steps[kept]
        cells = rows * width + steps
        power = {"sum": 0.0, "sqrtn": -0.5, "mean": -1.0}[self.combiner]
        weights = (np.bincount(cells)[cells] ** power).astype(np.float32)
        counts = np.bincount(rows, minlength=count)
        shape, where = (count, counts.max(initial=0)), positions(counts)
        leaves = {}
        for name, values, fill in (
            ("ids", ids, self.column.num_buckets),
            ("weights", weights, 0),
            ("steps", steps, 0),
        ):
            leaves[name] = widened(np.full(shape, fill, values.dtype), fill)
            leaves[name][where] = values
        return leaves


@dataclass(frozen=True)
class SequenceBlock:
    """The sequence columns of one layer. The leaves of each part end in its number."""

    parts: tuple[StepBag | SequenceNumericColumn, ...]
    plain_keys = ()

    @functools.cached_property
    def columns(self) -> tuple[FeatureColumn, ...]:
        """The column of each part."""
        return tuple(part.column if isinstance(part, StepBag) else part for part in self.parts)

    @functools.cached_property
    def step_leaves(self) -> tuple[str, ...]:
        """The names of the tensors whose second axis is the steps."""
        numeric = (n for n, part in enumerate(self.parts) if not isinstance(part, StepBag))
        return ("mask", *(f"values{number}" for number in numeric))

    @functools.cached_property
    def leaves(self) -> tuple[str, ...]:
        """The names of the tensors that `encode` returns."""
        bags = [n for n, part in enumerate(self.parts) if isinstance(part, StepBag)]
        names = (f"{name}{number}" for number in bags for name in ("ids", "weights", "steps"))
        return (*self.step_leaves, *names)

    def encode(self, raw: RawBatch) -> EncodedTensors:
        """The `mask` of each row's steps, and the leaves of each part."""
        found = [(p.column if isinstance(p, StepBag) else p).read(raw) for p in self.parts]
        # Many layers fail on no steps at all, which a replica's slice could have by chance.
        width = max(1, *(own.width for own in found))
        mask = np.arange(width) < self._lengths(found, raw.rows)[:, None]
        leaves = {"mask": torch.from_numpy(mask)}
        for number, (part, own) in enumerate(zip(self.parts, found, strict=True)):
            if isinstance(part, StepBag):
                assert isinstance(own, StepIds)
                arrays = part.encode(own, raw.rows, width)
                leaves |= {f"{name}{number}": torch.from_numpy(a) for name, a in arrays.items()}
            else:
                assert isinstance(own, StepValues)
                leaves[f"values{number}"] = values = part.padded(own, mask)
                if values.is_cpu:
                    numbers = NumericBlock((part.source_column,))
                    numbers.check_finite(values.flatten(0, 1), refuse=False)
        return leaves

    def _lengths(self, found: list[StepIds | StepValues], count: int) -> np.ndarray:
        """The number of steps in each row, up to the last one that has a value."""
        exact, padded = dict[str, np.ndarray](), dict[str, np.ndarray]()
        for column, own in zip(self.columns, found, strict=True):
            lengths = np.zeros(count, np.int64)
            np.maximum.at(lengths, own.rows, own.steps + 1)
            # No number marks padding, so an array of them only bounds the lengths.
            is_padded = isinstance(own, StepValues) and own.form == "padded"
            (padded if is_padded else exact)[column.name] = lengths
        first, expected = next(iter((exact or padded).items()))
        for name, lengths in (exact | padded).items():
            wrong = lengths < expected if exact and name in padded else lengths != expected
            if wrong.any():
                row = wrong.argmax()
                raise InputError(
                    "The sequence columns of a layer must have equally many steps in each row, but "
                    f"in row {row} of this batch {first!r} has {expected[row]} and {name!r} has "
                    f"{lengths[row]}. Fix the input, or give each its own SequenceFeatures."
                )
        return expected


AnyBlock = Block | SequenceBlock
