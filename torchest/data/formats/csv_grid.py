"""CSV text without quotes, whose cells are found and parsed for all columns at once.

This is the common case of large files, and it takes a third of the time that Arrow needs for it.
"""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import torch

from torchest.data.features import numpy_dtype
from torchest.data.formats.column import Column
from torchest.data.formats.packed_text import PackedText
from torchest.data.formats.rounding import FLOAT32_EXACT
from torchest.data.formats.table_part import Finished, TableLayout

_PIECE_BYTES = 1 << 16  # NumPy's temporary arrays for this much text stay in the cache
_WIDE_ENOUGH = (torch.int32, torch.int64, torch.float32, torch.float64)  # for eight digits
_EACH_BYTE = 0x0101010101010101
_u64 = np.uint64


class Grid(Sequence[pa.Array]):
    """The columns of `text`. Cell `[column, row]` starts after `edges` there, up to the next."""

    def __init__(self, text: bytes, edges: np.ndarray) -> None:
        self._data, self._edges = np.frombuffer(text, np.uint8), edges
        self._columns: dict[int, pa.Array] = {}
        self.rows = edges.shape[1]

    @classmethod
    def of(cls, text: bytes, delimiter: str, width: int) -> "Grid | None":
        """The lines of `text`, which end in line feeds, or None unless each has `width` cells."""
        data, found, lines = np.frombuffer(text, np.uint8), [np.array([-1], np.int32)], 0
        for start in range(0, len(data), _PIECE_BYTES):
            piece = data[start : start + _PIECE_BYTES]
            lines += np.count_nonzero(ends := piece == ord("\n"))
            ends |= piece == ord(delimiter)
            found.append(np.add(ends.nonzero()[0], start, dtype=np.int32, casting="unsafe"))
        marks = np.concatenate(found)
        if len(marks) != lines * width + 1 or (data[marks[width::width]] != ord("\n")).any():
            return None
        edges = np.empty((width + 1, lines), np.int32)
        edges[0], edges[1:] = marks[:-1:width], marks[1:].reshape(lines, width).T
        return cls(text, edges)

    def __len__(self) -> int:
        return len(self._edges) - 1

    def __getitem__(self, column: int) -> pa.Array:  # type: ignore[override]
        if column not in self._columns:
            offsets = np.empty((self.rows, 2), np.int64)
            offsets[:, 0], offsets[:, 1] = self._edges[column] + 1, self._edges[column + 1]
            # Every second string of this array is what lies between two of the cells.
            buffers = [None, pa.py_buffer(offsets), pa.py_buffer(self._data)]
            both = pa.Array.from_buffers(pa.large_string(), max(2 * self.rows - 1, 0), buffers)
            self._columns[column] = both.take(np.arange(0, 2 * self.rows, 2))
        return self._columns[column]

    def finished(
        self, layout: TableLayout, places: Mapping[str, int], na_values: Sequence[str], trim: bool
    ) -> Finished:
        """The columns at `places` that are plain whole numbers, and text that is used as it is."""
        numeric = [
            column
            for column in layout.columns
            if column.name in places and column.dtype in _WIDE_ENOUGH and not column.classes
        ]
        numbers, text = {}, None
        if numeric and not any(re.fullmatch(r"-?[0-9]+", word) for word in na_values):
            numbers = self._numbers(numeric, *self._spans(numeric, places))
        if layout.texts and not na_values and all(c.name in places for c in layout.texts):
            text = self._text(layout.texts, *self._spans(layout.texts, places), trim)
        return Finished(numbers, text)

    def _spans(
        self, columns: Sequence[Column], places: Mapping[str, int]
    ) -> tuple[np.ndarray, np.ndarray]:
        chosen = np.array([places[column.name] for column in columns])
        starts = self._edges[chosen]
        starts += 1
        return starts, self._edges[chosen + 1]

    def _text(
        self, columns: Sequence[Column], starts: np.ndarray, stops: np.ndarray, trim: bool
    ) -> PackedText | None:
        for column, own_starts, own_stops in zip(columns, starts, stops, strict=True):
            if column.default not in ("", b"") and (own_starts == own_stops).any():
                return None
        if trim and self._may_have_spaces(starts, stops):
            return None
        text = PackedText.at(self._data, starts, stops)
        # A shuffle would keep all of the block in memory, however little of it is used.
        return text if 4 * (int(stops.sum()) - int(starts.sum())) > len(self._data) else None

    def _may_have_spaces(self, starts: np.ndarray, stops: np.ndarray) -> bool:
        """Whether a cell starts or ends with a space, a control or a character beyond ASCII."""
        signed, marks = self._data.view(np.int8), self._edges[1:].size
        if self.rows and signed[self._edges[1, 0]] > ord(" "):
            marks = self.rows
        if np.count_nonzero(signed <= ord(" ")) == marks:
            return False
        outer = np.minimum(signed.take(starts), signed.take(stops - 1))
        return bool(((outer <= ord(" ")) & (starts < stops)).any())

    def _numbers(
        self, columns: Sequence[Column], starts: np.ndarray, stops: np.ndarray
    ) -> dict[str, np.ndarray]:
        padded = np.append(self._data, np.zeros(8, np.uint8))
        words = np.ndarray(len(self._data), "<u8", padded, strides=(1,))  # one at every byte
        step, found = max(_PIECE_BYTES // 4 // max(self.rows, 1), 1), {}
        for first in range(0, len(columns), step):
            some = slice(first, first + step)
            sizes = stops[some] - starts[some]
            values, are_plain = _integers(words[starts[some]], sizes)
            for column, own, size, is_plain in zip(
                columns[some], values, sizes, are_plain, strict=True
            ):
                if is_plain and (numbers := _filled(column, own, size)) is not None:
                    found[column.name] = numbers
        return found


def _integers(words: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The value of each cell, given its first eight bytes, and which columns have only such cells.

    Such a cell is empty, or is up to eight characters of an integer with no leading zero.
    """
    negative = ((words & _u64(0xFF)) == ord("-")) & (sizes > 1)
    has_signs, digits = negative.any(), sizes
    if has_signs:
        words, digits = np.where(negative, words >> _u64(8), words), sizes - negative
    words ^= _u64(ord("0") * _EACH_BYTE)
    unusual = (sizes > 8) | (((words & _u64(0xFF)) == 0) & (sizes > 1))
    words <<= (64 - 8 * digits).astype(np.uint64)  # which leaves zeros before the digits
    above_nine = np.bitwise_or.reduce((words + _u64(0x76 * _EACH_BYTE)) | words, axis=1)
    are_plain = ((above_nine & _u64(0x80 * _EACH_BYTE)) == 0) & ~unusual.any(axis=1)
    # Each step adds up neighbours, which gives numbers of two, four and then eight digits.
    for bits, mask in ((8, 0x00FF00FF00FF00FF), (16, 0x0000FFFF0000FFFF), (32, 0xFFFFFFFF)):
        words *= _u64((10 ** (bits // 8) << bits) + 1)
        words >>= _u64(bits)
        words &= _u64(mask)
    values = words.astype(np.int32)
    return np.where(negative, -values, values) if has_signs else values, are_plain


def _filled(column: Column, values: np.ndarray, sizes: np.ndarray) -> np.ndarray | None:
    """`values` with the default where a cell is empty, or None if a check is needed."""
    if column.may_hold_ids and np.abs(values).max(initial=0) >= FLOAT32_EXACT:
        return None
    numbers = values.astype(numpy_dtype(column.dtype))
    if sizes.all():
        return numbers
    if column.default is None:
        return None
    np.putmask(numbers, sizes == 0, column.filler.as_py())
    return numbers
