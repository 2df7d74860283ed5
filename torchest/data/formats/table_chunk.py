"""Turning the rows that a file stores into a part, and finding those that do not fit."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from torchest.core.errors import RecordError
from torchest.data.formats.column import Column
from torchest.data.formats.faults import Faults
from torchest.data.formats.reader import FilePosition, RowLocator
from torchest.data.formats.storage import File
from torchest.data.formats.table_part import Finished, TableLayout, TablePart

Stored = tuple[dict[str, pa.Array], Faults]


class StoredRows(NamedTuple):
    """Consecutive rows of a file.

    Attributes:
        load: Returns those of the named columns that the file has, as it stores them.
        parse: Prepares one column's stored values for `Column.finish`.
        finished: Returns the columns for which the format has a shorter way.
    """

    mark: FilePosition
    size: int
    load: Callable[[Sequence[str]], Stored]
    where: RowLocator
    parse: Callable[[Column, pa.Array, RowLocator], pa.Array] = lambda _, values, __: values
    finished: Callable[[TableLayout], Finished] = lambda _: Finished()


class TableChunk:
    """Loads any range of `rows`. Whether a row is bad does not depend on the range."""

    def __init__(self, file: File, rows: StoredRows, layout: TableLayout) -> None:
        self._file, self._rows, self._layout = file, rows, layout
        self._failure = ""  # why no row can be read

    def load(self, start: int, stop: int) -> TablePart:
        """See `Chunk.load`."""
        if stop - start == self._rows.size:
            return self._whole()
        if self._failure:
            raise RecordError(self._failure)
        try:
            part, faults = self._good_rows
        except RecordError as error:
            self._failure = str(error)
            raise
        return part[faults.span(start, stop)]

    def _whole(self) -> TablePart:
        """All rows. It stops at the first fault, since finding them all can take long."""
        layout, rows = self._layout, self._rows
        given = rows.finished(layout)
        done = {*given.numbers, *(column.name for column in layout.texts if given.text)}
        columns = [column for column in layout.columns if column.name not in done]
        stored, faults = rows.load([column.name for column in columns])
        faults.span(0, rows.size)
        places = np.arange(rows.size)
        arrays = {own.name: self._finish(own, stored.get(own.name), places) for own in columns}
        return layout.pack(rows.size, arrays, given)

    @functools.cached_property
    def _good_rows(self) -> tuple[TablePart, Faults]:
        columns = self._layout.columns
        stored, faults = self._rows.load([column.name for column in columns])
        messages, every = dict(faults.messages), np.arange(self._rows.size)
        places = every[~np.isin(every, list(messages))]
        arrays = {c.name: self._sift(c, stored.get(c.name), places, messages) for c in columns}
        good = every[~np.isin(every, list(messages))]
        chosen = {n: array.take(own.searchsorted(good)) for n, (array, own) in arrays.items()}
        return self._layout.pack(len(good), chosen, Finished()), Faults(messages)

    def _sift(
        self, column: Column, values: pa.Array | None, places: np.ndarray, messages: dict[int, str]
    ) -> tuple[pa.Array, np.ndarray]:
        """A finished column without its bad rows, which go to `messages`, and the rows it has."""
        # A fraction in any good row shows that the others are not ids, so those are sought last.
        for own in (dataclasses.replace(column, may_hold_ids=False), column):
            try:
                return self._finish(column, values, places), places
            except RecordError:
                if values is None:
                    raise
            bad = dict(self._bad_rows(own, values, places))
            messages.update({row: text for row, text in bad.items() if row not in messages})
            keep = ~np.isin(places, list(bad))
            values, places = values.filter(keep), places[keep]
        return self._finish(column, values, places), places

    def _bad_rows(
        self, column: Column, values: pa.Array, places: np.ndarray
    ) -> Iterator[tuple[int, str]]:
        """Each bad one of the rows at `places` with its message, found by bisection."""
        try:
            self._finish(column, values, places)
        except RecordError as error:
            message = str(error)
        else:
            return
        if len(places) == 1:
            yield int(places[0]), message
            return
        for half in (slice(len(places) // 2), slice(len(places) // 2, None)):
            yield from self._bad_rows(column, values[half], places[half])

    def _finish(self, column: Column, values: pa.Array | None, places: np.ndarray) -> pa.Array:
        """`column` in the rows at `places`. `values` is None if the file lacks it."""
        if values is None:
            text = self._file.partition().get(column.name)
            return column.constant(text, len(places), lambda _: self._file.path)

        def where(index: int) -> str:
            return self._rows.where(int(places[index]))

        return column.finish(self._rows.parse(column, values, where), where)
