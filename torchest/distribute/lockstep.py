"""Deciding which rows each call of `model_fn` gets."""

from typing import Any, NamedTuple

from torch import nn

from torchest.core import nest
from torchest.data.source import Part
from torchest.distribute.context import ReplicaContext
from torchest.distribute.feed import Share
from torchest.distribute.replica import Replica
from torchest.distribute.variables import variables_of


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
    """

    def __init__(self, replica: Replica, model: nn.Module, micro_batch_size: int | None) -> None:
        self._replica, self._size = replica, micro_batch_size
        self._context = ReplicaContext(replica.strategy, replica.group.rank)
        self._first, self._meetings = True, replica.meetings
        self.backward_waits = any(isinstance(m, nn.SyncBatchNorm) for m in model.modules())
        waits = self.backward_waits or any(v.combines_writes for v in variables_of(model).values())
        self.needed = waits and replica.group.size > 1

    def pieces(self, share: Share | None, template: Any) -> list[Piece] | None:
        """The pieces to run inside `with self`, or None if no replica has a batch left.

        That is known only when `needed`. Otherwise a replica without a batch gets no pieces.
        """
        replica, pieces = self._replica, self._cut(share)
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
        if self.needed:
            pieces += [Piece(*nest.features_and_labels(template), 0)] * (most - len(pieces))
        self._first, self._meetings = False, replica.meetings
        replica.apart = not self.needed and any((count or 0) != most for count in counts)
        return None if all(count is None for count in counts) else pieces

    def __enter__(self) -> None:
        self._context.__enter__()

    def __exit__(self, *exception: object) -> None:
        self._context.__exit__()
        replica = self._replica
        if replica.group.size > 1:
            replica.apart = False
            self.needed = self.needed or replica.meetings != self._meetings

    def _count(self, rows: int) -> int:
        return -(-rows // self._size) if self._size else min(rows, 1)

    def _cut(self, share: Share | None) -> list[Piece]:
        if share is None or not share.rows:
            return []
        count = self._count(share.rows)
        if count == 1:
            return [Piece(*nest.features_and_labels(share.value), share.rows)]
        nest.count_rows(share.value)  # cutting needs equal rows, even of the user's own shard
        # Even pieces, since a last piece of one row would break BatchNorm.
        bounds = (Part(number, count).bounds(share.rows) for number in range(count))
        return [
            Piece(
                *nest.features_and_labels(nest.slice_rows(share.value, start, stop)), stop - start
            )
            for start, stop in bounds
        ]
