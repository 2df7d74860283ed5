"""Copying a stored variable into any range of a tensor's rows, in bounded memory."""

import math
from dataclasses import dataclass

import torch

from torchest.checkpoint.casting import check_cast
from torchest.estimator.warm_start.sources import Stored, WeightSource
from torchest.nn.embedding import InitialRows

_CHUNK_VALUES = 2**22


@dataclass(frozen=True)
class Copy:
    """Where some rows of a tensor come from.

    Attributes:
        source: The files.
        stored: The variable in them.
        rows: The rows to fill.
        axes: The order in which to take the stored axes, if it is not their own.
        old_ids: For a changed vocabulary: each entry's index in the stored variable, or -1.
        axis: The axis that `old_ids` is for.
        backup: Initializes the entries whose old id is -1.
        interleaved: The number of stored partitions, if id `i` is in partition `i % interleaved`.
    """

    source: WeightSource
    stored: Stored
    rows: range
    axes: tuple[int, ...] | None = None
    old_ids: torch.Tensor | None = None
    axis: int = 0
    backup: InitialRows | None = None
    interleaved: int = 1

    @torch.no_grad()
    def fill(self, values: torch.Tensor, offset: int = 0) -> None:
        """Fills its part of `values`, which are the rows of the tensor from `offset` on."""
        low, high = max(self.rows.start, offset), min(self.rows.stop, offset + len(values))
        if low >= high:
            return
        part = values[low - offset : high - offset]
        start, stop = low - self.rows.start, high - self.rows.start
        if self.backup is not None:
            part.copy_(self.backup.make(start, stop).view(part.shape))
        size = max(1, _CHUNK_VALUES // max(1, math.prod(part.shape[1:])))
        if self.old_ids is not None and self.axis == 0:
            ids = self.old_ids[start:stop]
            end = int(ids.max()) + 1
            for first in range(0, end, size):
                if (here := (ids >= first) & (ids < first + size)).any():
                    chunk = self._read(first, min(first + size, end), part.dtype)
                    part[here] = chunk[ids[here] - first].to(part)
            return
        for first, into in zip(range(start, stop, size), part.split(size), strict=True):
            chunk = self._read(first, first + len(into), part.dtype)
            if self.old_ids is None:
                into.copy_(chunk)
            else:
                kept = self.old_ids >= 0
                into[:, kept] = chunk[:, self.old_ids[kept]].to(into)

    def _read(self, start: int, stop: int, dtype: torch.dtype) -> torch.Tensor:
        key, shape, first_row, _ = self.stored
        if self.axes is not None:
            values = self._rows(0, shape[0]).permute(self.axes)[start:stop]
        else:
            values = self._rows(first_row + start, first_row + stop)
        check_cast(values, dtype, f"{key!r} in {self.source.path}")
        return values

    def _rows(self, start: int, stop: int) -> torch.Tensor:
        if self.interleaved == 1:
            return self.source.read(self.stored.key, start, stop)
        total, ids = self.stored.shape[0], torch.arange(start, stop)
        size, longer = divmod(total, self.interleaved)  # the first `longer` have one row more
        partition = ids % self.interleaved
        positions = partition * size + partition.clamp(max=longer) + ids // self.interleaved
        return self.source.read(self.stored.key, 0, total)[positions]


@dataclass(frozen=True)
class WarmRows(InitialRows):
    """Warm-started rows of a sharded table. Each parameter server reads only its own."""

    copies: tuple[Copy, ...] = ()

    @classmethod
    def of(cls, initial: InitialRows, copy: Copy) -> "WarmRows":
        """`initial`, overwritten by `copy`."""
        earlier = initial.copies if isinstance(initial, WarmRows) else ()
        return cls(**{**vars(initial), "copies": (*earlier, copy)})

    def make(self, start: int, stop: int) -> torch.Tensor:
        values = super().make(start, stop)
        for copy in self.copies:
            copy.fill(values, start)
        return values
