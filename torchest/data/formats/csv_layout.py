"""Working out how a CSV file is laid out: its delimiter, its header, and where its rows start."""

import codecs
import collections
import itertools
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torchest.core.checks import check_choice, check_int
from torchest.core.errors import ConfigError, InputError
from torchest.data.formats.columns import Header, plain
from torchest.data.formats.csv_text import Record, Syntax, count_lines
from torchest.data.formats.reader import Mark

logger = logging.getLogger(__name__)

_DELIMITERS = ",;\t|"
_SAMPLED_RECORDS = 200
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?")
_SEP_LINE = re.compile(rb'"?sep=([\t -~])"?(\r\n|\r|\n)', re.IGNORECASE)  # Excel's own hint


@dataclass(frozen=True)
class CsvOptions:
    """How the user says that the files are written. `Dataset.from_csv` describes the fields."""

    column_names: tuple[str, ...] | None
    header: bool | None
    skip_lines: int | None
    comment: str | None
    delimiter: str | None
    decimal: str | None
    thousands: str | None
    na_values: tuple[str, ...]
    encoding: str | None

    def __post_init__(self) -> None:
        check_int("skip_lines", self.skip_lines, 0, optional=True)
        if self.header not in (None, True, False) or type(self.header) is int:
            raise ConfigError(
                f"header must be True, False or None, but is {self.header!r}. To pass over lines "
                "above it, use skip_lines."
            )
        if self.header is False and not self.column_names:
            raise ConfigError("A file without a header needs column_names=[...].")
        if self.delimiter is not None and not re.fullmatch(r"[\t !#-~]", str(self.delimiter)):
            raise ConfigError(f"delimiter must be one ASCII character, but is {self.delimiter!r}.")
        if self.comment is not None and not (isinstance(self.comment, str) and self.comment):
            raise ConfigError(f"comment must be what such lines start with, not {self.comment!r}.")
        if self.decimal is not None:
            check_choice("decimal", self.decimal, (".", ","))
        if self.thousands is not None:
            check_choice("thousands", self.thousands, sorted({*".,' "} - {self.decimal or ""}))
        try:
            codecs.lookup(self.encoding or "utf-8")
        except (LookupError, TypeError):
            raise ConfigError(
                f"There is no encoding {self.encoding!r}. Try 'utf-8' or 'cp1252'."
            ) from None


class Layout(NamedTuple):
    """How one file is written, what its columns are called, and where its first row is."""

    syntax: Syntax
    header: Header
    start: Mark


def find_layout(path: str, text: bytes, options: CsvOptions) -> Layout | None:
    """The layout of the file that starts with `text`, or None if there is nothing in it."""
    start = Mark()
    for match in itertools.islice(re.finditer(rb"\r\n|\r|\n", text), options.skip_lines or 0):
        start = Mark(0, match.end(), start.line + 1)
    delimiter = options.delimiter
    if hint := _SEP_LINE.match(text, start.offset):
        delimiter, start = delimiter or hint[1].decode(), Mark(0, hint.end(), start.line + 1)
    text = text[start.offset :]
    syntax = Syntax(path, delimiter or _delimiter(path, text, start.line, options), options.comment)
    records = _sample(syntax, text, start.line)
    if not records:
        list(syntax.records(text, start.line))  # raises if the first record is malformed
        if text.strip() and syntax.complete(text, start.line) < len(text.removesuffix(b"\r")):
            raise unclosed_quote(path, start.line)
        return None

    names = options.column_names
    if names and not options.header:
        repeats = list(map(plain, _trimmed(records[0]))) == list(map(plain, names))
        if options.header is False or not repeats:
            above = itertools.takewhile(lambda r: not any(r.cells), syntax.records(text, 1))
            first_row = _after(start, text, max((record.end for record in above), default=0))
            return Layout(syntax, Header(names, f"{path}, by column_names"), first_row)
    record = records[0] if options.skip_lines is not None else _below_titles(path, records)
    place = f"{path}, line {record.line}"
    if not names and not options.header and (number := _first_number(record)):
        raise InputError(
            f"{place}: this should be the header, but it holds the number {number}. If the file "
            "has no header, pass column_names=[...]. If that is a name, pass header=True. If the "
            "header is further down, pass skip_lines=. For a single column with decimal commas, "
            "pass decimal=','."
        )
    return Layout(syntax, Header(names or _trimmed(record), place), _after(start, text, record.end))


def _after(start: Mark, text: bytes, size: int) -> Mark:
    return Mark(0, start.offset + size, start.line + count_lines(text[:size]))


def unclosed_quote(path: str, line: int) -> InputError:
    """The error for a record that the end of the file interrupts."""
    return InputError(
        f"{path}, line {line}: a quote is opened and never closed. Close it, or, if the file is "
        "cut short, copy it again."
    )


def _sample(syntax: Syntax, text: bytes, line: int) -> list[Record]:
    """The first records. A malformed one ends them: the reader will report it in its turn."""
    records = []
    try:
        for record in itertools.islice(syntax.filled_records(text, line), _SAMPLED_RECORDS):
            records.append(record)
    except InputError:
        pass
    return records


def _delimiter(path: str, text: bytes, line: int, options: CsvOptions) -> str:
    """The delimiter that gives the most records one width."""
    agreeing = {}
    for delimiter in _DELIMITERS:
        records = _sample(Syntax(path, delimiter, options.comment), text, line)
        widths = collections.Counter(len(record.cells) for record in records)
        if options.column_names:
            width = len(options.column_names)
            count = sum(len(_trimmed(record)) <= width <= len(record.cells) for record in records)
        else:
            width, count = max(widths.items(), key=lambda item: item[::-1], default=(0, 0))
        if delimiter == options.decimal and width == 2 and count and len(records[0].cells) == 1:
            continue  # one name above numbers like 1,5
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


def _below_titles(path: str, records: list[Record]) -> Record:
    """The first record that is not much emptier than the usual one."""
    lengths = [1 + sum(map(bool, r.cells[1:])) for r in records]  # an index has no name above it
    later = collections.Counter(lengths[1:] or lengths)
    usual = max(later, key=lambda length: (later[length], length))
    for record, length in zip(records, lengths, strict=True):
        if length >= usual or length > max(2, usual // 2):
            break
        logger.info("%s, line %d is taken for a title: %.80r", path, record.line, record.cells[0])
    return record


def _trimmed(record: Record) -> Sequence[str]:
    """The cells, up to the last that is filled."""
    return record.cells[: max(at for at, cell in enumerate(record.cells, 1) if cell)]


def _first_number(record: Record) -> str | None:
    return next(filter(_NUMBER.fullmatch, record.cells), None)
