"""Deciding which rows each call of `model_fn` gets."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from torchest.core import nest
from torchest.core.errors import InputError
from torchest.data.batches import slice_batch
from torchest.data.source import Partition
from torchest.distribute.context import ReplicaContext
from torchest.distribute.input.replica_input import LocalBatch
from torchest.distribute.replica import Replica
from torchest.nn.replica_variable import variables_of
from torchest.step.split_checks import SplitChecks

# What a model raises when it is given another batch than it expects.
_MISFITS = (AttributeError, IndexError, RuntimeError, TypeError, ValueError)


class MicroBatch(NamedTuple):
    """The rows for one call of `model_fn`."""

    features: Any
    labels: Any
    rows: int


class MicroBatcher:
    """Cuts a replica's share into micro-batches.

    A replica without rows normally does not call `model_fn`. But a `model_fn` that waits for the
    other replicas (it all-reduces, or writes an aggregated variable) must run equally often on all
    of them. Once that is known, replicas with fewer pieces get extra ones of no rows.

    Attributes:
        needed: Whether `model_fn` is known to wait for the other replicas.
        checks: Warns if the result depends on the split.
    """

    def __init__(self, replica: Replica, model: nn.Module, micro_batch_size: int | None) -> None:
        self._replica, self._size = replica, micro_batch_size
        self._context = ReplicaContext(replica.strategy, replica.group.rank)
        self._first, self._collective_calls = True, replica.collective_calls
        self._fillers: list[MicroBatch] = []
        self._first_batch: LocalBatch | None = None  # set while the first round runs
        self._has_run = False
        self.checks = SplitChecks(replica, model)
        self.backward_waits = any(isinstance(m, nn.SyncBatchNorm) for m in model.modules())
        waits = self.backward_waits or any(v.combines_writes for v in variables_of(model).values())
        self.needed = waits and replica.group.size > 1

    def micro_batches(self, batch: LocalBatch | None, template: Any) -> list[MicroBatch] | None:
        """The pieces to `run` inside `with self`, or None if no replica has a batch left.

        That is known only when `needed`. Otherwise a replica without a batch gets no pieces.
        """
        replica, micro_batches = self._replica, self._cut(batch)
        self._first_batch, self._has_run = None if self._has_run else batch, True
        size = replica.group.size
        if size == 1:
            return micro_batches
        if self.needed or self._first:
            counts = replica.group.all_gather(None if batch is None else len(micro_batches))
        elif batch is not None and batch.whole_rows is not None:
            counts = [
                self._count(rows)
                for rows in (-(-batch.whole_rows // size), batch.whole_rows // size)
            ]
        else:
            counts = [len(micro_batches)]
        most = max(count or 0 for count in counts)
        replica.ranks_diverged = not self.needed and any((count or 0) != most for count in counts)
        replica.may_rejoin = replica.ranks_diverged and self._first
        if self.needed or replica.may_rejoin:
            fillers = [MicroBatch(*nest.features_and_labels(template), 0)] * (
                most - len(micro_batches)
            )
            micro_batches, self._fillers = (
                (micro_batches + fillers, []) if self.needed else (micro_batches, fillers)
            )
        self._first, self._collective_calls = False, replica.collective_calls
        return None if all(count is None for count in counts) else micro_batches

    def run(self, micro_batches: list[MicroBatch]) -> Iterator[MicroBatch]:
        """Yields `micro_batches`, and then any empty ones that turn out to be needed.

        In the first round it is not known yet whether `model_fn` calls a collective. If some
        replicas have fewer pieces, each says once whether it does: at its first one, or here.
        """
        yield from micro_batches
        replica, fillers, self._fillers = self._replica, self._fillers, []
        if replica.may_rejoin:
            replica.rejoin(wanted=False)
        if fillers and not replica.ranks_diverged:
            yield from fillers

    def take_collectives(self) -> list[torch.Tensor]:
        """A handle on each collective that `model_fn` has called since this was last asked.

        Running backward from them makes this replica take part in their backward pass.
        """
        handles, self._replica.collectives = self._replica.collectives, []
        return handles or []

    def __enter__(self) -> None:
        self._context.__enter__()
        self._replica.collectives = []

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._context.__exit__()
        replica = self._replica
        replica.collectives = None
        if replica.group.size > 1:
            replica.ranks_diverged = replica.may_rejoin = False
            self.needed = self.needed or replica.collective_calls != self._collective_calls
        # With several replicas the error may be a lost connection, which must keep its type.
        is_alone = replica.group.size == 1 or not isinstance(error, RuntimeError)
        if not (is_alone and isinstance(error, _MISFITS)):
            return
        if doubt := self.checks.time_axis or _doubt(self._first_batch):
            raise InputError(
                f"model_fn failed with {type(error).__name__}: {error} {doubt}"
            ) from error

    def _count(self, rows: int) -> int:
        return -(-rows // self._size) if self._size else min(rows, 1)

    def _cut(self, batch: LocalBatch | None) -> list[MicroBatch]:
        if batch is None or not batch.rows:
            return []
        count = self._count(batch.rows)
        if batch.layout is not None and (count > 1 or (self._size and batch.layout.is_guess)):
            batch.layout.require_sliceable()
        if count == 1:
            return [MicroBatch(*nest.features_and_labels(batch.value), batch.rows)]
        # Even pieces, since a last piece of one row would break BatchNorm.
        bounds = (Partition(number, count).bounds(batch.rows) for number in range(count))
        return [
            MicroBatch(*nest.features_and_labels(slice_batch(batch.value, a, b, batch.rows)), b - a)
            for a, b in bounds
        ]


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
