"""Rows of a table, kept as Arrow columns until they are batched."""

from collections.abc import Hashable, Sequence

import numpy as np
import pyarrow as pa

from torchest.core.flat import FlatText, Ragged
from torchest.data.blocks import Part, Piece
from torchest.data.formats.buffers import text_buffers
from torchest.data.formats.reader import FlatColumn, Label, batches_of


class TablePart(Part):
    """Columns as `Column.finish` leaves them."""

    def __init__(self, rows: pa.RecordBatch, label: Label, kind: Hashable, row_bytes: int) -> None:
        self.rows, self._label, self.kind = rows, label, kind
        self.row_bytes: int = row_bytes

    def __len__(self) -> int:
        return len(self.rows)

    def join(self, pieces: Sequence[Piece], order: np.ndarray | None) -> "TablePart":
        rows, *others = (_take(part.rows, chosen) for part, chosen in pieces)
        if others:
            table = pa.Table.from_batches([rows, *others]).combine_chunks()
            rows = table.to_batches()[0] if len(table) else rows
        rows = rows if order is None else _take(rows, order)
        return TablePart(rows, self._label, self.kind, self.row_bytes)

    def batches(self, bounds: Sequence[int]) -> list[object]:
        rows = self.rows[bounds[0] : bounds[-1]]
        columns = dict(zip(rows.schema.names, map(flat_column, rows.columns), strict=True))
        return batches_of(columns, self._label, [bound - bounds[0] for bound in bounds])


def _take(rows: pa.RecordBatch, chosen: np.ndarray) -> pa.RecordBatch:
    if (chosen[1:] - chosen[:-1] == 1).all():
        return rows.slice(chosen[0] if len(chosen) else 0, len(chosen))
    return rows.take(chosen)


def flat_column(values: pa.Array) -> FlatColumn:
    """A finished column as flat buffers. Numbers are copied, so that they can be written to."""
    if not isinstance(values, pa.LargeListArray):
        return _dense(values)
    offsets = values.offsets.to_numpy() if len(values) else np.zeros(1, np.int64)
    return Ragged(_dense(values.flatten()), offsets - offsets[0])


def _dense(values: pa.Array) -> np.ndarray | FlatText:
    if isinstance(values, pa.FixedSizeListArray):
        inner = _dense(values.flatten())
        return inner.reshape(len(values), values.type.list_size, *inner.shape[1:])
    if isinstance(values, (pa.LargeStringArray, pa.LargeBinaryArray)):
        offsets, data = text_buffers(values)
        dtype = str if isinstance(values, pa.LargeStringArray) else bytes
        return FlatText(data, offsets[:-1], offsets[1:], dtype)
    return np.array(values.to_numpy(zero_copy_only=False))
