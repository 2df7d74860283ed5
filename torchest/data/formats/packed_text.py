"""The text columns of a table, stored a row at a time.

A shuffle then moves one span of bytes for each row, and not one for each cell.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchest.core.flat import FlatText
from torchest.core.spans import gathered
from torchest.data.formats.buffers import text_buffers


@dataclass(frozen=True, eq=False)
class PackedText:
    """Rows that have equally many cells.

    Attributes:
        rows: The bytes of each row. There may be other bytes between its cells.
        bounds: Where each cell starts and stops within its row, in the shape `[rows, 2, cells]`.
    """

    rows: FlatText
    bounds: np.ndarray

    @classmethod
    def at(cls, data: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> "PackedText":
        """The cells at spans of `data`, which have the shape `[cells, rows]`."""
        rows = FlatText(data, starts.min(0).astype(np.int64), stops.max(0).astype(np.int64), bytes)
        is_short = (rows.stops - rows.starts).max(initial=0) < 2**16
        bounds = np.empty((len(rows), 2, len(starts)), np.uint16 if is_short else np.int64)
        first = rows.starts.astype(starts.dtype)
        bounds[:, 0], bounds[:, 1] = (starts - first).T, (stops - first).T
        return cls(rows, bounds)

    @classmethod
    def of(cls, columns: Sequence[pa.Array]) -> "PackedText":
        """The cells of large string or large binary arrays that have no nulls."""
        if len(columns) == 1:
            offsets, data = text_buffers(columns[0])
            return cls.at(data, offsets[None, :-1], offsets[None, 1:])
        binary = [column.view(pa.large_binary()) for column in columns]
        nothing = pa.scalar(b"", pa.large_binary())
        offsets, data = text_buffers(pc.binary_join_element_wise(*binary, nothing))
        edges = np.empty((len(columns) + 1, len(offsets) - 1), np.int64)
        edges[0] = offsets[:-1]
        for at, column in enumerate(columns):
            own = text_buffers(column)[0]
            np.add(edges[at], own[1:] - own[:-1], out=edges[at + 1])
        return cls.at(data, edges[:-1], edges[1:])

    @classmethod
    def concatenate(cls, pieces: Sequence["PackedText"]) -> "PackedText":
        """The rows of `pieces`, in a buffer of their own."""
        rows = gathered([piece.rows for piece in pieces])
        return cls(rows, np.concatenate([piece.bounds for piece in pieces]))

    def __getitem__(self, rows: slice | np.ndarray) -> "PackedText":
        bounds = self.bounds[rows] if isinstance(rows, slice) else self.bounds.take(rows, 0)
        return PackedText(self.rows[rows], bounds)

    @property
    def nbytes(self) -> int:
        """The memory that the rows take."""
        return int((self.rows.stops - self.rows.starts).sum()) + self.bounds.nbytes

    def spans(self) -> np.ndarray:
        """Where each cell starts and stops in `rows.data`, in the shape `[2, cells, rows]`."""
        return np.ascontiguousarray(self.bounds.transpose(1, 2, 0)) + self.rows.starts
