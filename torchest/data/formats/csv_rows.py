"""Splitting a block of CSV text into columns, and detecting malformed rows."""

import functools
import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchest.core.errors import InputError
from torchest.data.formats import buffers
from torchest.data.formats.csv_grid import Grid
from torchest.data.formats.csv_layout import NUMBER, CsvOptions, Layout, Warn
from torchest.data.formats.csv_text import NO_QUOTES, CsvRecord, count_lines, trimmed
from torchest.data.formats.faults import Faults
from torchest.data.formats.reader import FilePosition
from torchest.data.formats.table_chunk import Stored
from torchest.data.formats.table_part import Finished, TableLayout
from torchest.data.formats.text_file import TextFile, is_utf8


class CsvBlock:
    """Some complete records of a file, which start at `mark`.

    With a `fault`, it is one line that could not be held, and `text` is only its end.

    Attributes:
        size: The number of rows, with those that could not be split.
        first_blank: The line of the first row that was left out because its cells are empty.
    """

    def __init__(
        self,
        file: TextFile,
        layout: Layout,
        options: CsvOptions,
        mark: FilePosition,
        text: bytes,
        warn: Warn,
        fault: str = "",
    ) -> None:
        self.mark, self.text, self._file, self._options = mark, text, file, options
        self._dialect, self._header = layout.dialect, layout.header
        self._width = len(layout.header.names)
        self.first_blank: int | None = None
        self._faults, self._valid = Faults(), is_utf8(text)
        self._columns: Sequence[pa.Array] = [pa.nulls(0, pa.large_string())] * self._width
        if fault:
            self._faults.add(0, fault)
        else:
            regular = self._dialect.regular_columns(text, self._width) if self._valid else None
            self._columns = regular or self._split()
        self.size = len(self._columns[0]) + len(self._faults)
        if self._width > 1:
            self._check_repeated_header(warn)
            if options.quote == "auto" and b'"' in text and self.lines != self.size:
                self._check_stray_quotes(warn)

    @functools.cached_property
    def lines(self) -> int:
        """The number of lines in the text."""
        return self.size if isinstance(self._columns, Grid) else count_lines(self.text)

    def cells(self, column: int) -> pa.Array:
        """The text of one column's cells, in the rows that could be split."""
        cells = self._columns[column]
        return trimmed(cells) if self._options.trim else cells

    def select(self, places: dict[str, int], names: Sequence[str]) -> Stored:
        """See `StoredRows.load`. `places` says where the columns are."""
        return {name: self.cells(places[name]) for name in names if name in places}, self._faults

    def finished(self, places: dict[str, int], layout: TableLayout) -> Finished:
        """See `StoredRows.finished`."""
        if not isinstance(self._columns, Grid):
            return Finished()
        return self._columns.finished(layout, places, self._options.na_values, self._options.trim)

    def check_named(self) -> None:
        """Refuses a column with values but no name, except the first: pandas' index."""
        for at, name in enumerate(self._header.names):
            if at and not name and any(map(str.strip, self.cells(at).to_pylist())):
                raise InputError(
                    f"{self._header.place}: column {at + 1} has values but no name. Name it, or "
                    "choose the others with columns=[...]. If the header is further down, pass "
                    "skip_lines=."
                )

    def line(self, row: int) -> int:
        """The line on which a row starts."""
        return self.mark.line + row if self.lines == self.size else self._row_lines[row]

    def where(self, row: int) -> str:
        """The file and the line of a row."""
        return f"{self._dialect.path}, line {self.line(row)}"

    def where_cell(self, index: int) -> str:
        """The file and the line of one of `cells`."""
        return self.where(self._faults.row(index))

    @functools.cached_property
    def _row_lines(self) -> list[int]:
        return [record.line for record in self._rows()]

    def _rows(self) -> Iterator[CsvRecord]:
        start = 0
        for record in self._dialect.records(self.text, self.mark.line, whole=True):
            valid = self._valid or is_utf8(self.text[start : record.end])
            start = record.end
            if not valid and not record.blank:
                yield record._replace(fault=self._file.invalid(record.line))
            elif not record.blank:
                yield record
            elif len(record.cells) >= self._width:  # an empty line is a row only of one column
                if self._options.skip_blank_rows:
                    self.first_blank = self.first_blank or record.line
                else:
                    yield record

    def _split(self) -> list[pa.Array]:
        rows, width, delimiter = [], self._width, self._dialect.delimiter
        quotes = self._dialect.quote and self._dialect.quote.encode() in self.text
        for row, (cells, line, _, fault) in enumerate(self._rows()):
            if fault:
                self._faults.add(row, fault)
            elif len(cells) < width or any(map(str.strip, cells[width:])):
                self._faults.add(
                    row,
                    f"{self._dialect.path}, line {line}: expected {width} cells separated by "
                    f"{delimiter!r}, but found {len(cells)}: {delimiter.join(cells)!r:.80}. "
                    "Correct the line, or pass delimiter=. If it is not a row, pass skip_lines= "
                    f"or comment=. {NO_QUOTES if quotes else ''}".strip(),
                )
            else:
                rows.append(cells[:width])
        cells_by_column = zip(*rows, strict=True) if rows else [()] * width
        return [pa.array(cells, pa.large_string()) for cells in cells_by_column]

    def _check_repeated_header(self, warn: Warn) -> None:
        """Looks for a row that repeats the names, as in files that were joined end to end."""
        rows = pa.array(np.arange(len(self._columns[0])))
        for at, name in enumerate(self._header.names):
            cells = self._columns[at].take(rows) if at else self._columns[at]
            if buffers.least_byte(cells) <= ord(" "):
                cells = pc.utf8_trim(cells, " \ufeff")
            if not (repeats := pc.equal(cells, pa.scalar(name, cells.type))).true_count:
                return
            rows = rows.filter(repeats)
        warn(
            "header",
            f"{self.where_cell(rows[0].as_py())} repeats the header, and is read as a row. If "
            "files were joined here, remove the line, or pass the files as a list.",
        )

    def _check_stray_quotes(self, warn: Warn) -> None:
        """Detects a stray quote: a multi-line cell whose lines each look like a full row."""
        delimiter = self._dialect.delimiter
        in_prose = delimiter in ",; "  # these are common inside quoted text
        spanning = (pc.match_substring(cells, "\n") for cells in self._columns)
        rows = pc.indices_nonzero(functools.reduce(pc.or_, spanning))
        by_column = [cells.take(rows).to_pylist() for cells in self._columns]
        doubtful = None
        for row, *cells in zip(rows.to_pylist(), *by_column, strict=True):
            lines = [line for line in delimiter.join(cells).split("\n") if line]
            if len(lines) < 2 or any(line.count(delimiter) != self._width - 1 for line in lines):
                continue
            split = [line.split(delimiter) for line in lines]
            numeric = [at for at, cell in enumerate(cells) if NUMBER.fullmatch(cell.strip())]
            alike = all(not re.search(r"[^\W\d]", own[at]) for own in split for at in numeric)
            if numeric and alike and not in_prose:
                raise InputError(self._stray_quote(row, len(lines)))
            if alike or not in_prose:
                doubtful = doubtful or (row, len(lines))
        if doubtful:
            warn("quote", self._stray_quote(*doubtful))

    def _stray_quote(self, row: int, lines: int) -> str:
        return (
            f"{self.where_cell(row)}: a quote joins {lines} lines into one row, but each of them "
            f"has the cells of a row. {NO_QUOTES} If it is one row, pass quote='\"'."
        )
