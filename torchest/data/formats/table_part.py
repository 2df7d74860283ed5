"""Rows of a table. They are stored a row at a time, which makes any of them cheap to pick."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from torchest.core.flat import FlatText, Ragged
from torchest.data.features import numpy_dtype
from torchest.data.formats.buffers import text_buffers
from torchest.data.formats.column import Column
from torchest.data.formats.packed_text import PackedText
from torchest.data.formats.reader import FlatColumn, Label, batch_of
from torchest.data.stream_blocks import Part, Piece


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
        self.names = [column.name for column in columns]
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

    def text_columns(self, text: PackedText | None, rows: int) -> Iterator[tuple[str, FlatText]]:
        """Each of `texts`, by name. All of them point into one buffer."""
        data = text.rows.data if text else np.zeros(0, np.uint8)
        starts, stops = text.spans() if text else np.zeros((2, 0, rows), np.int64)
        at = 0
        for column in self.texts:
            dtype = str if column.dtype is str else bytes
            if not column.shape:
                yield column.name, FlatText(data, starts[at], stops[at], dtype)
                at += 1
                continue
            cells = slice(at, at := at + math.prod(column.shape))
            flat = FlatText(data, starts[cells].T, stops[cells].T, dtype)
            yield column.name, flat.reshape(rows, *column.shape)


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

    @classmethod
    def from_buffers(cls, layout: TableLayout, buffers: Sequence[Any]) -> "TablePart":
        """The reverse of `to_buffers`. Nothing is copied."""
        numbers = np.frombuffer(buffers[0], np.uint8).reshape(-1, layout.record.itemsize)
        lists = pa.ipc.open_stream(buffers[1]).read_next_batch() if layout.lists else None
        text = PackedText.from_buffers(buffers[2:]) if buffers[2:] else None
        return cls(layout, numbers, text, lists)

    def to_buffers(self) -> list[Any]:
        """The rows of a part that `TableLayout.pack` has made, as contiguous buffers."""
        lists = pa.BufferOutputStream()
        if self.lists is not None:
            with pa.ipc.new_stream(lists, self.lists.schema) as writer:
                writer.write_batch(self.lists)
        return [self.numbers, lists.getvalue(), *(self.text.to_buffers() if self.text else ())]

    def __len__(self) -> int:
        return len(self.numbers)

    @functools.cached_property
    def row_bytes(self) -> int:  # type: ignore[override]
        stores = (self.numbers, self.text, self.lists)
        return sum(own.nbytes for own in stores if own is not None) // max(len(self), 1) + 1

    def __getitem__(self, rows: slice | np.ndarray) -> "TablePart":
        if isinstance(rows, slice):
            numbers, lists = self.numbers[rows], None if self.lists is None else self.lists[rows]
        else:
            numbers = self.numbers.take(rows, 0)
            lists = None if self.lists is None else self.lists.take(rows)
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
        layout, own = self.layout, self[bounds[0] : bounds[-1]]
        records = own.numbers.view(layout.record)[:, 0]
        columns: dict[str, FlatColumn] = {n: records[f].copy() for n, f in layout.fields.items()}
        if own.lists is not None:
            columns.update((name, flat_column(own.lists[name])) for name in layout.lists)
        batches = []
        for start, stop in itertools.pairwise(bound - bounds[0] for bound in bounds):
            found = {name: column[start:stop] for name, column in columns.items()}
            found.update(layout.text_columns(own.text and own.text[start:stop], stop - start))
            batches.append(batch_of({name: found[name] for name in layout.names}, layout.label))
        return batches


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
