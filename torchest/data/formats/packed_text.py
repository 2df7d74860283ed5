"""The text columns of a table, stored a row at a time.

A shuffle then moves one span of bytes for each row, and not one for each cell.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from torchest.core.flat import FlatText, gathered
from torchest.data.formats.buffers import text_buffers

_PIECE_CELLS = 1 << 14  # the temporary arrays for this many stay in the cache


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
    def at(cls, rows: FlatText, starts: np.ndarray, stops: np.ndarray) -> "PackedText":
        """The cells at spans of `rows.data`, which have the shape `[rows, cells]`."""
        is_short = (rows.stops - rows.starts).max(initial=0) < 2**16
        bounds = np.empty((len(rows), 2, starts.shape[1]), np.uint16 if is_short else np.int64)
        first = rows.starts.astype(starts.dtype)[:, None]
        np.subtract(starts, first, out=bounds[:, 0], casting="unsafe")
        np.subtract(stops, first, out=bounds[:, 1], casting="unsafe")
        return cls(rows, bounds)

    @classmethod
    def of(cls, columns: Sequence[pa.Array]) -> "PackedText":
        """The cells of Arrow's string or binary arrays. Nulls count as the bytes that they hide."""
        if len(columns) == 1:
            offsets, data = text_buffers(columns[0])
            rows = FlatText.of(data, offsets, bytes)
            return cls.at(rows, rows.starts[:, None], rows.stops[:, None])
        edges, buffers, size = np.empty((len(columns), len(columns[0]) + 1), np.int64), [], 0
        for own, (offsets, data) in zip(edges, map(text_buffers, columns), strict=True):
            np.add(offsets, size - int(offsets[0]), out=own, dtype=np.int64)
            buffers.append(data[offsets[0] : offsets[-1]])
            size += len(buffers[-1])
        data, step, pieces = np.concatenate(buffers), _PIECE_CELLS // len(columns) + 1, []
        for start in range(0, max(len(columns[0]), 1), step):
            own = np.ascontiguousarray(edges[:, start : start + step + 1].T)
            cells = gathered([FlatText(data, own[:-1], own[1:], bytes)]).reshape(-1, len(columns))
            rows = FlatText(cells.data, cells.starts[:, 0], cells.stops[:, -1], bytes)
            pieces.append(cls.at(rows, cells.starts, cells.stops))
        return cls.concatenate(pieces)

    @classmethod
    def concatenate(cls, pieces: Sequence["PackedText"]) -> "PackedText":
        """The rows of `pieces`, in a buffer of their own."""
        rows = gathered([piece.rows for piece in pieces])
        return cls(rows, np.concatenate([piece.bounds for piece in pieces]))

    @classmethod
    def from_buffers(cls, buffers: Sequence[Any]) -> "PackedText":
        """The reverse of `to_buffers`. Nothing is copied."""
        data, spans, width, bounds = buffers
        starts, stops = np.frombuffer(spans, np.int64).reshape(2, -1)
        rows = FlatText(np.frombuffer(data, np.uint8), starts, stops, bytes)
        dtype = np.uint16 if bytes(width) == b"2" else np.int64
        return cls(rows, np.frombuffer(bounds, dtype).reshape(len(rows), 2, -1))

    def to_buffers(self) -> list[Any]:
        """One or more rows, as contiguous buffers."""
        spans = np.stack([self.rows.starts, self.rows.stops])
        return [self.rows.data, spans, b"%d" % self.bounds.itemsize, self.bounds]

    def __getitem__(self, rows: slice | np.ndarray) -> "PackedText":
        bounds = self.bounds[rows] if isinstance(rows, slice) else self.bounds.take(rows, 0)
        return PackedText(self.rows[rows], bounds)

    @property
    def nbytes(self) -> int:
        """The memory that the rows take."""
        return int((self.rows.stops - self.rows.starts).sum()) + self.bounds.nbytes

    def spans(self) -> np.ndarray:
        """Where each cell starts and stops in `rows.data`, in the shape `[2, cells, rows]`."""
        spans = self.bounds.transpose(1, 2, 0).astype(np.int64, order="C")
        spans += self.rows.starts
        return spans
