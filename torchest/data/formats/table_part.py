"""Rows of a table. They are stored a row at a time, which makes any of them cheap to pick."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from torchest.core.flat import FlatText, Ragged
from torchest.data.blocks import Part, Piece
from torchest.data.features import numpy_dtype
from torchest.data.formats.buffers import text_buffers
from torchest.data.formats.column import Column
from torchest.data.formats.packed_text import PackedText
from torchest.data.formats.reader import FlatColumn, Label, batches_of


class Finished(NamedTuple):
    """Columns that need no `Column.finish`: some numbers by name, and all the text or none."""

    numbers: Mapping[str, np.ndarray] = {}
    text: PackedText | None = None


class TableLayout:
    """Where a part keeps each column.

    Attributes:
        record: One row's numbers, with a field for each column that has a fixed shape.
        texts: The text columns of a fixed shape, in the order of their cells.
        lists: The names of the ragged columns.
    """

    def __init__(self, columns: Sequence[Column], label: Label) -> None:
        self.columns, self.label = columns, label
        self.kind = repr((label, [(column.name, column.delivered) for column in columns]))
        self.lists = [column.name for column in columns if column.shape is None]
        self.texts: list[Column] = []
        self.fields: dict[str, str] = {}  # a column's name may not be a valid one for NumPy
        fields = []
        for at, column in enumerate(columns):
            dtype = torch.int64 if column.classes else column.dtype
            if column.shape is not None and isinstance(dtype, torch.dtype):
                self.fields[column.name] = f"f{at}"
                fields.append((f"f{at}", numpy_dtype(dtype), column.shape))
            elif column.shape is not None:
                self.texts.append(column)
        self.record = np.dtype([*fields, ("spare", np.uint8)], align=True)  # so it is never empty

    def pack(self, rows: int, arrays: Mapping[str, pa.Array], given: Finished) -> "TablePart":
        """A part of the columns that are `given`, and of the results of `Column.finish`."""
        numbers = np.zeros((rows, self.record.itemsize), np.uint8)
        records = numbers.view(self.record)[:, 0]
        for name, field in self.fields.items():
            records[field] = given.numbers[name] if name in given.numbers else _dense(arrays[name])
        text = given.text
        if text is None:
            cells = [own for column in self.texts for own in _cells(arrays[column.name])]
            text = PackedText.of(cells) if cells else None
        lists = pa.record_batch({name: arrays[name] for name in self.lists}) if self.lists else None
        return TablePart(self, numbers, text, lists)


class TablePart(Part):
    """Some rows.

    Args:
        layout: Where the columns are.
        numbers: The bytes of each row's `layout.record`.
        text: The cells of `layout.texts`, if there are any.
        lists: The ragged columns, if there are any.
    """

    def __init__(
        self,
        layout: TableLayout,
        numbers: np.ndarray,
        text: PackedText | None,
        lists: pa.RecordBatch | None,
    ) -> None:
        self.layout, self.numbers, self.text, self.lists = layout, numbers, text, lists
        self.kind = layout.kind

    def __len__(self) -> int:
        return len(self.numbers)

    @functools.cached_property
    def row_bytes(self) -> int:  # type: ignore[override]
        stores = (self.numbers, self.text, self.lists)
        return sum(own.nbytes for own in stores if own is not None) // max(len(self), 1) + 1

    def __getitem__(self, rows: slice | np.ndarray) -> "TablePart":
        is_run, lists = isinstance(rows, slice), self.lists
        if lists is not None:
            lists = lists[rows] if is_run else lists.take(rows)
        numbers = self.numbers[rows] if is_run else self.numbers.take(rows, 0)
        return TablePart(self.layout, numbers, self.text and self.text[rows], lists)

    def join(self, pieces: Sequence[Piece], order: np.ndarray | None) -> "TablePart":
        parts = [part[rows] for part, rows in pieces]
        numbers = np.concatenate([part.numbers for part in parts])
        text = self.text and PackedText.concatenate([part.text for part in parts])
        lists = self.lists
        if lists is not None:
            columns = {n: [part.lists[n] for part in parts] for n in self.layout.lists}
            lists = pa.record_batch({n: pa.concat_arrays(own) for n, own in columns.items()})
        joined = TablePart(self.layout, numbers, text, lists)
        return joined if order is None else joined[order]

    def batches(self, bounds: Sequence[int]) -> list[object]:
        columns = self[bounds[0] : bounds[-1]].columns()
        return batches_of(columns, self.layout.label, [bound - bounds[0] for bound in bounds])

    def columns(self) -> dict[str, FlatColumn]:
        """Each column. Numbers are copied, so that they can be written to."""
        layout, records = self.layout, self.numbers.view(self.layout.record)[:, 0]
        found: dict[str, FlatColumn] = {n: records[f].copy() for n, f in layout.fields.items()}
        data, spans = np.zeros(0, np.uint8), np.zeros((2, 0, len(self)), np.int64)
        if self.text is not None:
            data, spans = self.text.rows.data, self.text.spans()
        stop = 0
        for column in layout.texts:
            shape, dtype = column.shape or (), str if column.dtype is str else bytes
            start, stop = stop, stop + math.prod(shape)
            own = spans[:, start:stop].transpose(0, 2, 1).reshape(2, len(self), *shape)
            found[column.name] = FlatText(data, own[0], own[1], dtype)
        if self.lists is not None:
            found.update((name, flat_column(self.lists[name])) for name in layout.lists)
        return {column.name: found[column.name] for column in layout.columns}


def _cells(values: pa.Array) -> list[pa.Array]:
    """An array for each place in the rows of a text column that has a fixed shape."""
    if not isinstance(values, pa.FixedSizeListArray):
        return [values]
    flat, width = values.flatten(), values.type.list_size
    places = (flat.take(np.arange(at, len(flat), width)) for at in range(width))
    return [own for place in places for own in _cells(place)]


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
