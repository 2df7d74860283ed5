"""The rows in a block of CSV text, and the signs that they are not the rows that were written."""

import functools
import itertools
import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchest.core.errors import InputError
from torchest.data.formats.csv_layout import NUMBER, CsvOptions, Layout, Warn
from torchest.data.formats.csv_text import NO_QUOTES, CsvRecord, count_lines
from torchest.data.formats.reader import FilePosition


class CsvBlock:
    """Some complete records of a file, which start at `mark`.

    Attributes:
        size: The number of rows.
        first_blank: The line of the first row that was left out because its cells are empty.
    """

    def __init__(
        self, layout: Layout, options: CsvOptions, mark: FilePosition, text: bytes
    ) -> None:
        self.mark, self._text, self._options = mark, text, options
        self._dialect, self._names = layout.dialect, layout.header.names
        self._width = len(self._names)
        self.first_blank: int | None = None
        self._columns = self._dialect.regular_columns(text, self._width) or self._split()
        self.size = len(self._columns[0])

    @functools.cached_property
    def lines(self) -> int:
        """The number of lines in the text."""
        return count_lines(self._text)

    def cells(self, column: int) -> pa.Array:
        """The text of one column's cells."""
        cells = self._columns[column]
        return pc.utf8_trim_whitespace(cells) if self._options.trim else cells

    def line(self, row: int) -> int:
        """The line on which a row starts."""
        return next(itertools.islice(self._rows(), row, None)).line

    def where(self, row: int) -> str:
        """The file and the line of a row."""
        return f"{self._dialect.path}, line {self.line(row)}"

    def _rows(self) -> Iterator[CsvRecord]:
        for record in self._dialect.records(self._text, self.mark.line):
            if not record.blank:
                yield record
            elif len(record.cells) >= self._width:  # an empty line is a row only of one column
                if self._options.skip_blank_rows:
                    self.first_blank = self.first_blank or record.line
                else:
                    yield record

    def _split(self) -> list[pa.Array]:
        rows, width, delimiter = [], self._width, self._dialect.delimiter
        for cells, line, _ in self._rows():
            if len(cells) < width or any(map(str.strip, cells[width:])):
                quotes = self._dialect.quote and self._dialect.quote.encode() in self._text
                raise InputError(
                    f"{self._dialect.path}, line {line}: expected {width} cells separated by "
                    f"{delimiter!r}, but found {len(cells)}: {delimiter.join(cells)!r:.80}. "
                    "Correct the line, or pass delimiter=. If it is not a row, pass skip_lines= "
                    f"or comment=. {NO_QUOTES if quotes else ''}".strip()
                )
            rows.append(cells[:width])
        cells_by_column = zip(*rows, strict=True) if rows else [()] * width
        return [pa.array(cells, pa.string()) for cells in cells_by_column]

    def check_for_a_second_header(self, warn: Warn) -> None:
        """Looks for a row that repeats the names, as in files that were joined end to end."""
        if self._width == 1:
            return
        rows = pa.array(np.arange(self.size))
        for cells, name in zip(self._columns[::-1], self._names[::-1], strict=True):
            bare = pc.utf8_trim(cells.take(rows), " \ufeff")
            if not len(rows := rows.filter(pc.equal(bare, name))):
                return
        warn(
            "header",
            f"{self.where(rows[0].as_py())} repeats the header, and is read as a row. If files "
            "were joined here, remove the line, or pass the files as a list.",
        )

    def check_for_stray_quotes(self, warn: Warn) -> None:
        """Looks for a quoted cell whose lines would be rows of the right width without quotes."""
        if self._width == 1 or self.lines == self.size or b'"' not in self._text:
            return
        delimiter = self._dialect.delimiter
        in_prose = delimiter in ",; "  # so a real cell may well hold it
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
            f"{self.where(row)}: a quote joins {lines} lines into one row, but each of them has "
            f"the cells of a row. {NO_QUOTES} If it is one row, pass quote='\"'."
        )
