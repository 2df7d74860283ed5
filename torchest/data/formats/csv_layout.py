"""Detecting the layout of a CSV file: its delimiter, its header and its first row."""

import collections
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torchest.core.checks import check_choice, check_int
from torchest.core.errors import ConfigError, InputError, RecordError
from torchest.data.formats.csv_text import NO_QUOTES, CsvDialect, CsvRecord, count_lines
from torchest.data.formats.header import Header, normalize_name
from torchest.data.formats.reader import FilePosition
from torchest.data.formats.text_file import check_encoding

Warn = Callable[[str, str], None]  # takes the option that would settle a guess, and the message

NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?")

_DELIMITERS = ",;\t|"
_SAMPLED_RECORDS = 200
_SEP_LINE = re.compile(rb'"?sep=([\t -~])"?(\r\n|\r|\n)', re.IGNORECASE)  # Excel's own hint


@dataclass(frozen=True)
class CsvOptions:
    """The CSV arguments of `Dataset.from_csv`, which documents them."""

    column_names: tuple[str, ...] | None
    header: bool | None
    skip_lines: int | None
    comment: str | None
    delimiter: str | None
    decimal: str | None
    thousands: str | None
    na_values: tuple[str, ...]
    encoding: str | None
    quote: str | None = field(default="auto", repr=False)
    trim: bool = field(default=True, repr=False)
    skip_blank_rows: bool = field(default=True, repr=False)

    @property
    def row_settings(self) -> object:
        """What decides where rows start. Saved positions hold a checksum of its `repr`."""
        unusual = self.quote not in ("auto", '"') or not self.skip_blank_rows
        return (self, self.quote, self.skip_blank_rows) if unusual else self

    @property
    def quote_char(self) -> str | None:
        """`quote`, with "auto" resolved."""
        return '"' if self.quote == "auto" else self.quote

    def dialect(self, path: str, delimiter: str) -> CsvDialect:
        """The dialect of a file that uses `delimiter`."""
        return CsvDialect(path, delimiter, self.quote_char, self.comment)

    def __post_init__(self) -> None:
        check_int("skip_lines", self.skip_lines, 0, optional=True)
        if self.header not in (None, True, False) or type(self.header) is int:
            raise ConfigError(
                f"header must be True, False or None, but is {self.header!r}. To pass over lines "
                "above it, use skip_lines."
            )
        if self.header is False and not self.column_names:
            raise ConfigError("A file without a header needs column_names=[...].")
        if self.quote not in (None, "auto") and not re.fullmatch(r"[!-/:-@^-`|~]", str(self.quote)):
            raise ConfigError(f"quote must be a punctuation mark or None, but is {self.quote!r}.")
        if self.delimiter is not None and not (
            isinstance(self.delimiter, str)
            and re.fullmatch(r"[^\r\n]|(_|[^\w\\ \r\n])+", self.delimiter)
            and (self.quote_char or "\n") not in self.delimiter
        ):
            raise ConfigError(
                "delimiter must be one character, or marks such as '::' with no letter, "
                f"space or quote among them, but is {self.delimiter!r}."
            )
        for name in ("trim", "skip_blank_rows"):
            if not isinstance(getattr(self, name), bool):
                raise ConfigError(f"{name} must be True or False, but is {getattr(self, name)!r}.")
        if self.comment is not None and not (isinstance(self.comment, str) and self.comment):
            raise ConfigError(f"comment must be what such lines start with, not {self.comment!r}.")
        if self.decimal is not None:
            check_choice("decimal", self.decimal, (".", ","))
        if self.thousands is not None:
            check_choice("thousands", self.thousands, sorted({*".,' "} - {self.decimal or ""}))
        check_encoding(self.encoding)


class Layout(NamedTuple):
    """How one file is written, what its columns are called, and where its first row is."""

    dialect: CsvDialect
    header: Header
    start: FilePosition


def find_layout(path: str, text: bytes, options: CsvOptions, warn: Warn) -> Layout | None:
    """The layout of the file that starts with `text`, or None if there is nothing in it."""
    start = FilePosition()
    for match in itertools.islice(re.finditer(rb"\r\n|\r|\n", text), options.skip_lines or 0):
        start = FilePosition(0, match.end(), start.line + 1)
    delimiter = options.delimiter
    if hint := _SEP_LINE.match(text, start.offset):
        delimiter = delimiter or hint[1].decode()
        start = FilePosition(0, hint.end(), start.line + 1)
    text = text[start.offset :]
    dialect = options.dialect(path, delimiter or _delimiter(path, text, start.line, options))
    records = _sample(dialect, text, start.line, options)
    if not records:
        if fault := next((r.fault for r in dialect.records(text, start.line) if r.fault), None):
            raise RecordError(fault)
        if text.strip() and dialect.complete(text, start.line) < len(text.removesuffix(b"\r")):
            raise unclosed_quote(path, start.line)
        return None

    names = options.column_names
    if names and not options.header:
        first_cells = list(map(normalize_name, _trimmed(records[0])))
        if options.header is False or first_cells != list(map(normalize_name, names)):
            above = itertools.takewhile(lambda r: r.blank, dialect.records(text, 1))
            first_row = _after(start, text, max((record.end for record in above), default=0))
            return Layout(dialect, Header(names, f"{path}, by column_names"), first_row)
    record = records[0] if options.skip_lines is not None else _below_titles(records)
    place = f"{path}, line {record.line}"
    if not names and not options.header and (number := _first_number(record)):
        raise InputError(
            f"{place}: this should be the header, but it holds the number {number}. If the file "
            "has no header, pass column_names=[...]. If that is a name, pass header=True. If the "
            "header is further down, pass skip_lines=. For a single column with decimal commas, "
            "pass decimal=','."
        )
    if record is not records[0]:
        doubt = (
            f"{place} looks like the header, and {records[0].cells[0]!r:.60} like a title. "
            f"If so, pass skip_lines={record.line - 1}. If line {records[0].line} is the header, "
            f"pass skip_lines={records[0].line - 1}, and delimiter= if the file has one column."
        )
        if not delimiter and _could_be_lists(records, dialect.delimiter):
            raise InputError(doubt)
        warn("skip_lines", doubt)
    header = Header(names or _trimmed(record), place)
    return Layout(dialect, header, _after(start, text, record.end))


def _after(start: FilePosition, text: bytes, size: int) -> FilePosition:
    return FilePosition(0, start.offset + size, start.line + count_lines(text[:size]))


def unclosed_quote(path: str, line: int) -> RecordError:
    """The error for a record that the end of the file interrupts."""
    return RecordError(
        f"{path}, line {line}: a quote is opened and never closed. Close it, or, if the file is "
        f"cut short, copy it again. {NO_QUOTES}"
    )


def _sample(dialect: CsvDialect, text: bytes, line: int, options: CsvOptions) -> list[CsvRecord]:
    """The first records, trimmed. It stops at a malformed one, which the reader reports later."""
    filled = (record for record in dialect.records(text, line) if not record.blank)
    first: Iterable[CsvRecord] = itertools.islice(filled, _SAMPLED_RECORDS)
    if options.column_names and not options.header:  # then the first record is only a row
        first = itertools.dropwhile(lambda record: record.fault, first)
    records = itertools.takewhile(lambda record: not record.fault, first)
    return [record._replace(cells=list(map(str.strip, record.cells))) for record in records]


def _delimiter(path: str, text: bytes, line: int, options: CsvOptions) -> str:
    """The delimiter that gives the most records one width."""
    agreeing = {}
    for delimiter in (own for own in _DELIMITERS if own.encode() in text):
        records = _sample(options.dialect(path, delimiter), text, line, options)
        widths = collections.Counter(len(record.cells) for record in records)
        if options.column_names:
            width = len(options.column_names)
            count = sum(len(_trimmed(record)) <= width <= len(record.cells) for record in records)
        else:
            width, count = max(widths.items(), key=lambda item: item[::-1], default=(0, 0))
        if delimiter == options.decimal and width == 2 and count and len(records[0].cells) == 1:
            continue  # one name above numbers like 1,5
        if options.skip_lines is not None and count and len(records[0].cells) == 1:
            continue  # the header is known, and this does not split it
        # Lines that are not split at all may be titles, but the last line is not one.
        if width > 1 and count and (2 * count >= len(records) or len(records[-1].cells) == width):
            agreeing[delimiter] = count, width
    if not agreeing:  # a single column
        return ";" if options.decimal == "," else ","
    best, *others = sorted(agreeing, key=agreeing.__getitem__, reverse=True)
    if others and agreeing[others[0]][0] == agreeing[best][0]:
        raise InputError(
            f"{path}: both {best!r} and {others[0]!r} could be what separates the cells. "
            f"Pass delimiter={best!r} or delimiter={others[0]!r}."
        )
    return best


def _below_titles(records: list[CsvRecord]) -> CsvRecord:
    """The first record with about as many filled cells as most have. Titles have fewer."""
    lengths = [1 + sum(map(bool, r.cells[1:])) for r in records]  # an index column has no name
    later = collections.Counter(lengths[1:] or lengths)
    usual = max(later, key=lambda length: (later[length], length))
    full = (
        r for r, n in zip(records, lengths, strict=True) if n >= usual or n > max(2, usual // 2)
    )
    return next(full)


def _could_be_lists(records: list[CsvRecord], delimiter: str) -> bool:
    """Whether this looks as much like one named column of lists, such as `Action|Comedy`."""
    name, first, *_ = records
    adjacent = len(name.cells) == 1 and first.line == name.line + 1
    return delimiter == "|" and adjacent and not any(map(_first_number, records))


def _trimmed(record: CsvRecord) -> Sequence[str]:
    """The cells, up to the last that is filled."""
    cells = record.cells
    return cells[: next(at for at in range(len(cells), 0, -1) if cells[at - 1])]


def _first_number(record: CsvRecord) -> str | None:
    return next(filter(NUMBER.fullmatch, record.cells), None)
