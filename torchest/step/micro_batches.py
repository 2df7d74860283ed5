"""Cutting one replica's batch into the micro-batches that `model_fn` is called on."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from torchest.core import nest
from torchest.core.errors import InputError
from torchest.data.batches import slice_batch
from torchest.data.source import Partition
from torchest.step.local_batch import LocalBatch
from torchest.step.split_checks import SplitChecks

# What a model raises when it is given another batch than it expects.
_MISFITS = (AttributeError, IndexError, RuntimeError, TypeError, ValueError)


class MicroBatch(NamedTuple):
    """The rows for one call of `model_fn`."""

    features: Any
    labels: Any
    rows: int


class MicroBatcher:
    """Cuts batches for a replica that is alone. `LockstepBatcher` extends it to several.

    Attributes:
        size: The most rows in a micro-batch, or None for no limit.
        checks: Warns if the result depends on the split.
        backward_has_collectives: Whether backward must run even on a micro-batch of no rows.
    """

    backward_has_collectives = False

    def __init__(self, size: int | None, checks: SplitChecks) -> None:
        self.size, self.checks = size, checks
        self._first_batch: LocalBatch | None = None  # set while the first step runs
        self._has_run = False

    @property
    def has_combined(self) -> bool:
        """Whether `model_fn` has called `all_gather` or `all_reduce`."""
        return False

    @property
    def reduces_after_backward(self) -> bool:
        """Whether backward has collectives, between which no gradients may be reduced."""
        return False

    def micro_batches(self, batch: LocalBatch | None, template: Any) -> list[MicroBatch] | None:
        """What to `run` inside `with self`. `template` is a batch of no rows."""
        self._first_batch, self._has_run = None if self._has_run else batch, True
        if batch is None or not batch.rows:
            return []
        count = self._count(batch.rows)
        if batch.layout is not None and (count > 1 or (self.size and batch.layout.is_guess)):
            batch.layout.require_sliceable()
        if count == 1:
            return [MicroBatch(*nest.features_and_labels(batch.value), batch.rows)]
        # The sizes are even, since a last micro-batch of one row would break BatchNorm.
        bounds = (Partition(number, count).bounds(batch.rows) for number in range(count))
        return [
            MicroBatch(*nest.features_and_labels(slice_batch(batch.value, a, b, batch.rows)), b - a)
            for a, b in bounds
        ]

    def run(self, micro_batches: list[MicroBatch]) -> Iterator[MicroBatch]:
        """Yields the micro-batches to call `model_fn` on."""
        return iter(micro_batches)

    @property
    def synchronizes_layers(self) -> bool:
        """Whether layers call collectives, which activation checkpointing repeats in backward."""
        return False

    def take_collectives(self) -> list[torch.Tensor]:
        """A handle on each collective that `model_fn` has called since this was last asked.

        Running backward from them makes this replica take part in their backward pass.
        """
        return []

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, _MISFITS) and (
            doubt := self.checks.time_axis or _doubt(self._first_batch)
        ):
            raise InputError(
                f"model_fn failed with {type(error).__name__}: {error} {doubt}"
            ) from error

    def _count(self, rows: int) -> int:
        return -(-rows // self.size) if self.size else min(rows, 1)


def _doubt(batch: LocalBatch | None) -> str | None:
    """What is unusual about a global batch, and so may be why `model_fn` has failed on it."""
    if batch is None or batch.whole_rows is None:
        return None
    if type(batch.value) is tuple and len(batch.value) > 2:
        return (
            f"This batch has {len(batch.value)} parts, so all of it is given as `features`, and "
            '`labels` is None. Unpack `features`, or group them, as in ({"a": a, "b": b}, labels).'
        )
    if batch.layout is not None and batch.layout.obstacle is not None:
        return (
            f"The batch may be at fault: {batch.layout.obstacle}. If that is intended, replicas "
            "need a map-style DataLoader, or an input_fn that takes input_context."
        )
    return None
