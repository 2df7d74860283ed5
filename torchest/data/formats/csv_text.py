"""The syntax of CSV: cutting text into records and cells.

`Grid` or Arrow splits regular text. `CsvDialect.records` is for what they cannot do: numbering
lines, and reading comments, lines of unequal width and quotes with spaces around them.
"""

import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from torchest.data.formats import buffers
from torchest.data.formats.csv_grid import Grid

NO_QUOTES = "If quotes are ordinary characters in this file, pass quote=None."

_LINE = re.compile(rb"([^\r\n]*)(?:\r\n|\r|\n)")
_SPARE_DELIMITER = "\x1f"  # Arrow takes only one byte, so this stands in for a longer delimiter


class CsvRecord(NamedTuple):
    """The cells of one record, the line that it starts on, and the offset of its end.

    Attributes:
        fault: Why it has no cells, if its quotes are malformed.
    """

    cells: list[str]
    line: int
    end: int
    fault: str = ""

    @property
    def blank(self) -> bool:
        """Whether all cells are empty or spaces. Comments count as blank."""
        return not self.fault and not any(map(str.strip, self.cells))


def count_lines(text: bytes) -> int:
    """The line ends in `text`, of any of the three kinds."""
    if b"\r" not in text:
        if len(text) < 4096:
            return text.count(b"\n")
        return int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n")))
    return text.count(b"\n") + text.count(b"\r") - text.count(b"\r\n")


def trimmed(cells: pa.Array) -> pa.Array:
    """`cells` without the spaces around them."""
    return cells if buffers.least_byte(cells) > ord(" ") else pc.utf8_trim_whitespace(cells)


@dataclass(frozen=True)
class CsvDialect:
    """How the file at `path` is written. All text is UTF-8, and starts where a record does."""

    path: str
    delimiter: str
    quote: str | None
    comment: str | None

    def records(self, text: bytes, line: int, *, whole: bool = False) -> Iterator[CsvRecord]:
        """The complete records, blank ones too. `text` starts on `line`.

        `whole` says that `complete` has cut the text, so that an open quote is a malformed one.
        """
        start = 0
        while match := _LINE.match(text, start):
            content = match[1].decode(errors="replace")
            if self.comment and content.startswith(self.comment):
                record = CsvRecord([], line, match.end())
            elif not self.quote or self.quote not in content:
                record = CsvRecord(content.split(self.delimiter), line, match.end())
            elif quoted := self._quoted_record(text, start, line, whole):
                record = quoted
            else:
                return
            yield record
            line += count_lines(text[start : record.end])
            start = record.end

    def complete(self, text: bytes, line: int) -> int:
        """The length of the complete records that `text` starts with."""
        text = text.removesuffix(b"\r")  # which may be half of a line end
        end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        quotes = self._regular_quotes(text, end)
        if quotes is None:
            return max((record.end for record in self.records(text, line)), default=0)
        if len(quotes) % 2 == 0:
            return end
        ends = np.flatnonzero(np.isin(np.frombuffer(text, np.uint8), list(b"\r\n")))
        return int(ends[quotes.searchsorted(ends) % 2 == 0].max(initial=-1)) + 1

    def regular_columns(self, text: bytes, width: int) -> Sequence[pa.Array] | None:
        """The columns of complete, valid records, or None if one is unusual or blank."""
        quotes, delimiter = self._regular_quotes(text, len(text)), self.delimiter
        if quotes is None or len(quotes) % 2 or text.startswith(b"\xef\xbb\xbf"):
            return None
        if not re.fullmatch(r"[\x01-\x7f]", delimiter):
            if len(quotes) or _SPARE_DELIMITER.encode() in text:
                return None
            text = text.replace(delimiter.encode(), _SPARE_DELIMITER.encode())
            delimiter = _SPARE_DELIMITER
        if b"\r" in text:  # normalize the line ends inside cells too
            text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        grid = None if len(quotes) else Grid.of(text, delimiter, width)
        if not (columns := grid or self._arrow_columns(text, delimiter, width, bool(len(quotes)))):
            return None
        filled = np.zeros(len(columns[0]), bool)
        for column in columns:
            filled |= np.diff(buffers.text_buffers(trimmed(column))[0]) > 0
            if filled.all():
                return columns
        return None

    def _arrow_columns(
        self, text: bytes, delimiter: str, width: int, has_quotes: bool
    ) -> list[pa.Array] | None:
        names = [str(number) for number in range(width)]
        try:
            # `read_csv` installs its own SIGTERM handler, and would fail on a preemption.
            table = pyarrow.csv.open_csv(
                pa.BufferReader(text),
                pyarrow.csv.ReadOptions(
                    column_names=names, use_threads=False, block_size=len(text) + 1
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=delimiter,
                    quote_char=self.quote or False,
                    newlines_in_values=has_quotes,
                    ignore_empty_lines=width > 1,
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.large_string()), check_utf8=False
                ),
            ).read_all()
        except pa.ArrowInvalid:
            return None
        return [c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for c in table.columns]

    def _regular_quotes(self, text: bytes, end: int) -> np.ndarray | None:
        """The offsets of the quotes before `end`, or None unless they all enclose whole cells."""
        comment = (self.comment or "").encode()
        if comment and comment in text and b"\n" + comment in b"\n" + text.replace(b"\r", b"\n"):
            return None
        if not self.quote or text.find(self.quote.encode(), 0, end) < 0:
            return np.empty(0, np.int64)
        if len(self.delimiter.encode()) > 1:
            return None
        padded = np.frombuffer(b"\n" + text[:end] + b"\n", np.uint8)
        quotes = np.flatnonzero(padded == ord(self.quote))
        outside = np.concatenate([padded[quotes[0::2] - 1], padded[quotes[1::2] + 1]])
        allowed = list(f"{self.quote}\r\n{self.delimiter}".encode())
        return quotes - 1 if np.isin(outside, allowed).all() else None

    def _quoted_record(self, text: bytes, start: int, line: int, whole: bool) -> CsvRecord | None:
        """The record at `start`, or None if `text` ends before it does.

        A malformed one ends with the line on which its bad cell starts.
        """
        (cell, unfinished), quote = self._patterns, str(self.quote).encode()
        cells = []
        while match := cell.match(text, start):
            quoted, content, separator = match.groups()
            if quoted is not None:
                content = re.sub(rb"\r\n?", b"\n", quoted).replace(2 * quote, quote)
            cells.append(content.decode(errors="replace"))
            start = match.end()
            if separator != self.delimiter.encode():
                return CsvRecord(cells, line, start)
        rest = _LINE.match(text, start)
        if not rest or (not whole and unfinished.match(text, start)):
            return None
        fault = (
            f"{self.path}, line {line}: a cell opens a quote that does not close where the cell "
            f"ends: {rest[1][:60].decode(errors='replace')!r}. Close the quote, and write a quote "
            f"inside quotes twice. {NO_QUOTES}"
        )
        return CsvRecord([], line, rest.end(), fault)

    @functools.cached_property
    def _patterns(self) -> tuple[re.Pattern[bytes], re.Pattern[bytes]]:
        delimiter, quote = re.escape(self.delimiter), re.escape(str(self.quote))
        spaces = f"(?:(?!{delimiter})(?: |\t|\xa0))*"
        quoted = f"{spaces}{quote}([^{quote}]*(?:{quote}{quote}[^{quote}]*)*)"
        bare = f"(?!{spaces}{quote})([^\r\n]*?)"
        cell = f"(?:{quoted}{quote}{spaces}|{bare})({delimiter}|\r\n|\r|\n)"
        unfinished = rf"(?:{quoted}(?:{quote}[^\r\n]*)?|{bare})\Z"
        return re.compile(cell.encode()), re.compile(unfinished.encode())
