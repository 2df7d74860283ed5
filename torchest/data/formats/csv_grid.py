"""CSV text without quotes, whose cells are found and parsed for all columns at once.

This is the common case of large files, and it takes a third of the time that Arrow needs for it.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from torchest.core.flat import FlatText
from torchest.data.features import numpy_dtype
from torchest.data.formats.column import Column
from torchest.data.formats.csv_bytes import cell_marks, plain_integers
from torchest.data.formats.packed_text import PackedText
from torchest.data.formats.rounding import FLOAT32_EXACT
from torchest.data.formats.table_part import Finished, TableLayout

_WIDE_ENOUGH = (torch.int32, torch.int64, torch.float32, torch.float64)  # for eight digits


class Grid(Sequence[pa.Array]):
    """The columns of `text`. `marks` are -1, and then the offset of what ends each cell."""

    def __init__(self, text: bytes, marks: np.ndarray, width: int) -> None:
        self._data = np.frombuffer(text, np.uint8)
        self._before, self._after = marks[:-1].reshape(-1, width), marks[1:].reshape(-1, width)
        self._columns: dict[int, pa.Array] = {}
        self.rows = len(self._after)

    @classmethod
    def of(cls, text: bytes, delimiter: str, width: int) -> "Grid | None":
        """The lines of `text`, which end in line feeds, or None unless each has `width` cells."""
        data, (marks, lines) = np.frombuffer(text, np.uint8), cell_marks(text, ord(delimiter))
        if len(marks) != lines * width + 1 or (data[marks[width::width]] != ord("\n")).any():
            return None
        return cls(text, marks, width)

    def __len__(self) -> int:
        return self._after.shape[1]

    def __getitem__(self, column: int) -> pa.Array:  # type: ignore[override]
        if column not in self._columns:
            offsets = np.empty((self.rows, 2), np.int64)
            offsets[:, 0], offsets[:, 1] = self._before[:, column] + 1, self._after[:, column]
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
        """Where the cells start and stop, in the shape `[rows, columns]`."""
        chosen: Any = [places[column.name] for column in columns]
        if chosen == list(range(chosen[0], chosen[-1] + 1)):
            chosen = slice(chosen[0], chosen[-1] + 1)
        return self._before[:, chosen] + 1, self._after[:, chosen]

    def _text(
        self, columns: Sequence[Column], starts: np.ndarray, stops: np.ndarray, trim: bool
    ) -> PackedText | None:
        # A shuffle would keep whole lines in memory, however little of them is used.
        if 4 * (stops[::16] - starts[::16]).sum() < len(self._data) // 16:
            return None
        checked = [at for at, column in enumerate(columns) if column.default not in ("", b"")]
        if (starts[:, checked] == stops[:, checked]).any():
            return None
        if trim and self._may_have_spaces(starts, stops):
            return None
        lines = FlatText.of(self._data, np.append(0, self._after[:, -1] + 1), bytes)
        return PackedText.at(lines, starts, stops)

    def _may_have_spaces(self, starts: np.ndarray, stops: np.ndarray) -> bool:
        """Whether a cell starts or ends with a space, a control or a character beyond ASCII."""
        signed, marks = self._data.view(np.int8), self._after.size
        if self.rows and signed[self._after[0, 0]] > ord(" "):
            marks = self.rows
        if np.count_nonzero(signed <= ord(" ")) == marks:
            return False
        outer = np.minimum(signed.take(starts), signed.take(stops - 1))
        return bool(((outer <= ord(" ")) & (starts < stops)).any())

    def _numbers(
        self, columns: Sequence[Column], starts: np.ndarray, stops: np.ndarray
    ) -> dict[str, np.ndarray]:
        found = {}
        for at, values in plain_integers(self._data, starts, stops):
            if (numbers := _filled(columns[at], values, starts[:, at], stops[:, at])) is not None:
                found[columns[at].name] = numbers
        return found


def _filled(
    column: Column, values: np.ndarray, starts: np.ndarray, stops: np.ndarray
) -> np.ndarray | None:
    """`values` with the default where a cell is empty, or None if a check is needed."""
    if column.may_hold_ids and np.abs(values).max(initial=0) >= FLOAT32_EXACT:
        return None
    numbers = values.astype(numpy_dtype(column.dtype))
    if repr(column.default) in ("0", "0.0") or not (empty := starts == stops).any():
        return numbers
    if column.default is None:
        return None
    np.putmask(numbers, empty, column.filler.as_py())
    return numbers
