"""The syntax of CSV: cutting text into records and cells.

Arrow splits regular text. It cannot number lines, and misreads a quote after a space, so text with
anything unusual in it goes through the slower `Syntax.records`.
"""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from torchest.core.errors import InputError

_LINE = re.compile(rb"([^\r\n]*)(?:\r\n|\r|\n)")
_QUOTED = rb'"([^"]*(?:""[^"]*)*)'


class Record(NamedTuple):
    """The trimmed cells of one record, the line that it starts on, and the offset of its end."""

    cells: list[str]
    line: int
    end: int


def count_lines(text: bytes) -> int:
    """The line ends in `text`, of any of the three kinds."""
    if b"\r" not in text:
        return text.count(b"\n")
    return text.count(b"\n") + text.count(b"\r") - text.count(b"\r\n")


@dataclass(frozen=True)
class Syntax:
    """How the file at `path` is written. All text is UTF-8, and starts where a record does."""

    path: str
    delimiter: str
    comment: str | None

    def records(self, text: bytes, line: int) -> Iterator[Record]:
        """The complete records, blank ones too. `text` starts on `line`; a comment has no cells."""
        start = 0
        while match := _LINE.match(text, start):
            cells, end = match[1].decode(errors="replace").split(self.delimiter), match.end()
            if self.comment and match[1].startswith(self.comment.encode()):
                cells = []
            elif b'"' in match[1]:
                if (quoted := self._quoted_record(text, start, line)) is None:
                    return
                cells, end = quoted
            yield Record([cell.strip() for cell in cells], line, end)
            line += count_lines(text[start:end])
            start = end

    def complete(self, text: bytes, line: int) -> int:
        """The length of the complete records that `text` starts with."""
        text = text.removesuffix(b"\r")  # which may be half of a line end
        end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        quotes = self._regular_quotes(text[:end])
        if quotes is None:
            return max((record.end for record in self.records(text, line)), default=0)
        while (before := int(quotes.searchsorted(end))) % 2:  # that line end is inside quotes
            opening = quotes[before - 1]
            end = max(text.rfind(b"\n", 0, opening), text.rfind(b"\r", 0, opening)) + 1
        return end

    def table(self, text: bytes, line: int, width: int) -> list[pa.Array]:
        """The `width` columns of complete records, as trimmed text. Blank rows are left out."""
        if columns := self._regular_table(text, width):
            return columns
        rows = []
        for cells, first_line, _ in self.filled_records(text, line):
            if len(cells) < width or any(cells[width:]):
                raise InputError(
                    f"{self.path}, line {first_line}: expected {width} cells separated by "
                    f"{self.delimiter!r}, but found {len(cells)}: "
                    f"{self.delimiter.join(cells)!r:.80}. Correct the line. If it is not a row, "
                    "pass skip_lines= or comment=."
                )
            rows.append(cells[:width])
        cells_by_column = zip(*rows, strict=True) if rows else [()] * width
        return [pa.array(cells, pa.string()) for cells in cells_by_column]

    def filled_records(self, text: bytes, line: int) -> Iterator[Record]:
        """The records that are not blank."""
        return (record for record in self.records(text, line) if any(record.cells))

    def _regular_table(self, text: bytes, width: int) -> list[pa.Array] | None:
        if self._regular_quotes(text) is None or text.startswith(b"\xef\xbb\xbf"):
            return None
        if b"\r" in text:  # a line end inside a cell reads alike, whatever system saved the file
            text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        names = [str(number) for number in range(width)]
        try:
            # `read_csv` would take SIGTERM over meanwhile, and fail at a preemption.
            table = pyarrow.csv.open_csv(
                pa.BufferReader(text),
                pyarrow.csv.ReadOptions(
                    column_names=names, use_threads=False, block_size=len(text) + 1
                ),
                pyarrow.csv.ParseOptions(delimiter=self.delimiter, newlines_in_values=True),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            ).read_all()
        except pa.ArrowInvalid:
            return None
        columns = [pc.utf8_trim_whitespace(column.combine_chunks()) for column in table.columns]
        filled = pc.not_equal(columns[0], "")
        for column in columns[1:]:
            if not filled.false_count:
                break
            filled = pc.or_(filled, pc.not_equal(column, ""))
        return [column.filter(filled) for column in columns] if filled.false_count else columns

    def _regular_quotes(self, text: bytes) -> np.ndarray | None:
        """The offsets of the quotes, if they simply take turns to open and close whole cells."""
        comment = (self.comment or "").encode()
        if comment and comment in text and b"\n" + comment in b"\n" + text.replace(b"\r", b"\n"):
            return None
        if b'"' not in text:
            return np.empty(0, np.int64)
        padded = np.frombuffer(b"\n" + text + b"\n", np.uint8)
        quotes = np.flatnonzero(padded == ord('"'))
        outside = np.concatenate([padded[quotes[0::2] - 1], padded[quotes[1::2] + 1]])
        return (
            quotes - 1 if np.isin(outside, list(f'"\r\n{self.delimiter}'.encode())).all() else None
        )

    def _quoted_record(self, text: bytes, start: int, line: int) -> tuple[list[str], int] | None:
        """The cells of the record at `start`, and its end. None if `text` ends before it does."""
        cell, unfinished = self._patterns
        cells = []
        while match := cell.match(text, start):
            quoted, bare, separator = match.groups()
            content = (
                bare if quoted is None else re.sub(rb"\r\n?", b"\n", quoted).replace(b'""', b'"')
            )
            cells.append(content.decode(errors="replace"))
            start = match.end()
            if separator != self.delimiter.encode():
                return cells, start
        if unfinished.match(text, start):
            return None
        raise InputError(
            f"{self.path}, line {line}: a cell opens a quote that does not close where the cell "
            f"ends: {text[start : start + 60].decode(errors='replace')!r}. Close the quote, and "
            'write a quote inside quotes as "".'
        )

    @functools.cached_property
    def _patterns(self) -> tuple[re.Pattern[bytes], re.Pattern[bytes]]:
        delimiter = re.escape(self.delimiter.encode())
        spaces = b"[%s]*" % b" \t".replace(self.delimiter.encode(), b"")
        quoted = spaces + _QUOTED
        bare = rb'(?!%s")([^\r\n%s]*)' % (spaces, delimiter)
        return (
            re.compile(rb'(?:%s"%s|%s)(%s|\r\n|\r|\n)' % (quoted, spaces, bare, delimiter)),
            re.compile(rb'(?:%s(?:"%s)?|%s)\Z' % (quoted, spaces, bare)),
        )
