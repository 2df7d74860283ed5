"""Deciding which rows each call of `model_fn` gets."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from torchest.core import nest
from torchest.core.errors import InputError
from torchest.data.batches import slice_batch
from torchest.data.source import Part
from torchest.distribute.context import ReplicaContext
from torchest.distribute.input.replica_input import Share
from torchest.distribute.replica import Replica
from torchest.distribute.variables import variables_of
from torchest.step.split_checks import SplitChecks

# What a model raises when it is given another batch than it expects.
_MISFITS = (AttributeError, IndexError, RuntimeError, TypeError, ValueError)


class Piece(NamedTuple):
    """The rows for one call of `model_fn`."""

    features: Any
    labels: Any
    rows: int


class Lockstep:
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
        self._first, self._meetings = True, replica.meetings
        self._fillers: list[Piece] = []
        self._first_share: Share | None = None  # set while the first round runs
        self._has_run = False
        self.checks = SplitChecks(replica, model)
        self.backward_waits = any(isinstance(m, nn.SyncBatchNorm) for m in model.modules())
        waits = self.backward_waits or any(v.combines_writes for v in variables_of(model).values())
        self.needed = waits and replica.group.size > 1

    def pieces(self, share: Share | None, template: Any) -> list[Piece] | None:
        """The pieces to `run` inside `with self`, or None if no replica has a batch left.

        That is known only when `needed`. Otherwise a replica without a batch gets no pieces.
        """
        replica, pieces = self._replica, self._cut(share)
        self._first_share, self._has_run = None if self._has_run else share, True
        size = replica.group.size
        if size == 1:
            return pieces
        if self.needed or self._first:
            counts = replica.group.all_gather(None if share is None else len(pieces))
        elif share is not None and share.whole_rows is not None:
            counts = [
                self._count(rows)
                for rows in (-(-share.whole_rows // size), share.whole_rows // size)
            ]
        else:
            counts = [len(pieces)]
        most = max(count or 0 for count in counts)
        replica.apart = not self.needed and any((count or 0) != most for count in counts)
        replica.may_rejoin = replica.apart and self._first
        if self.needed or replica.may_rejoin:
            fillers = [Piece(*nest.features_and_labels(template), 0)] * (most - len(pieces))
            pieces, self._fillers = (pieces + fillers, []) if self.needed else (pieces, fillers)
        self._first, self._meetings = False, replica.meetings
        return None if all(count is None for count in counts) else pieces

    def run(self, pieces: list[Piece]) -> Iterator[Piece]:
        """Yields `pieces`, and then any empty ones that turn out to be needed.

        In the first round it is not known yet whether `model_fn` calls a collective. If some
        replicas have fewer pieces, each says once whether it does: at its first one, or here.
        """
        yield from pieces
        replica, fillers, self._fillers = self._replica, self._fillers, []
        if replica.may_rejoin:
            replica.rejoin(wanted=False)
        if fillers and not replica.apart:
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
            replica.apart = replica.may_rejoin = False
            self.needed = self.needed or replica.meetings != self._meetings
        # With several replicas the error may be a lost connection, which must keep its type.
        is_alone = replica.group.size == 1 or not isinstance(error, RuntimeError)
        if not (is_alone and isinstance(error, _MISFITS)):
            return
        if doubt := self.checks.time_axis or _doubt(self._first_share):
            raise InputError(
                f"model_fn failed with {type(error).__name__}: {error} {doubt}"
            ) from error

    def _count(self, rows: int) -> int:
        return -(-rows // self._size) if self._size else min(rows, 1)

    def _cut(self, share: Share | None) -> list[Piece]:
        if share is None or not share.rows:
            return []
        count = self._count(share.rows)
        if share.layout is not None and (count > 1 or (self._size and share.layout.is_guess)):
            share.layout.require_sliceable()
        if count == 1:
            return [Piece(*nest.features_and_labels(share.value), share.rows)]
        # Even pieces, since a last piece of one row would break BatchNorm.
        bounds = (Part(number, count).bounds(share.rows) for number in range(count))
        return [
            Piece(*nest.features_and_labels(slice_batch(share.value, a, b, share.rows)), b - a)
            for a, b in bounds
        ]


def _doubt(share: Share | None) -> str | None:
    """What is unusual about a global batch, and so may be why `model_fn` has failed on it."""
    if share is None or share.whole_rows is None:
        return None
    if type(share.value) is tuple and len(share.value) > 2:
        return (
            f"This batch has {len(share.value)} parts, so all of it is given as `features`, and "
            '`labels` is None. Unpack `features`, or group them, as in ({"a": a, "b": b}, labels).'
        )
    if share.layout is not None and share.layout.obstacle is not None:
        return (
            f"The batch may be at fault: {share.layout.obstacle}. If that is intended, replicas "
            "need a map-style DataLoader, or an input_fn that takes input_context."
        )
    return None
