"""Streaming CSV files, each in its own layout, as rows of one set of types."""

import codecs
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa
import torch

from torchest.core.errors import InputError
from torchest.data.features import DType
from torchest.data.formats import storage
from torchest.data.formats.column_options import Column, ColumnOptions
from torchest.data.formats.csv_cells import NumberFormat, find_decimal
from torchest.data.formats.csv_layout import CsvOptions, Layout, find_layout, unclosed_quote
from torchest.data.formats.csv_rows import CsvBlock
from torchest.data.formats.csv_text import NO_QUOTES, count_lines
from torchest.data.formats.once import warn_once
from torchest.data.formats.reader import FilePosition
from torchest.data.formats.storage import File
from torchest.data.formats.table_reader import Sample, StoredRows, TableReader, chunk_bytes
from torchest.data.formats.text import DecodeError, decode_blocks, encoding_of

MAX_RECORD_BYTES = 16 << 20

_SAMPLE_BYTES = 1 << 20  # the start of a file, from which its layout and types are worked out
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1\x15": "a Parquet file",
    b"BZh91AY": "compressed with bzip2",
    b"\xfd7zXZ": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
}
_DTYPE_OF_DEFAULT: dict[type, DType] = {bool: torch.bool, int: torch.float32, float: torch.float32}


class _Coding(NamedTuple):
    """How a file's text is stored."""

    compression: str
    encoding: str


class _Start(NamedTuple):
    """What the start of a file shows."""

    coding: _Coding
    layout: Layout
    block: CsvBlock


class CsvReader(TableReader):
    """CSV files. The first rows decide the types that the options leave open.

    Attributes:
        blank_row: The place of a row among others that was left out because it is empty.
    """

    def __init__(self, files: list[File], columns: ColumnOptions, options: CsvOptions) -> None:
        self._csv = options
        self._known: dict[File, tuple[_Coding, Layout, NumberFormat]] = {}
        self.blank_row: str | None = None
        super().__init__(files, columns, options.row_settings)

    def _warn(self, option: str, message: str) -> None:
        warn_once((option, self.files[0]), message)

    def _sample(self, file: File) -> Sample | None:
        if (start := self._start(file)) is None:
            return None
        decide = functools.partial(self._decide, file, start)
        return Sample(start.layout.header, start.block.size > 0, decide)

    def _decide(self, file: File, start: _Start, names: list[str]) -> list[Column]:
        options, block = self._options, start.block
        if options.columns is None:
            _check_named(start)
        numbers, columns = self._remember(file, start), []
        for name in names:
            cells, default = block.cells(start.layout.header.find(name)), options.defaults.get(name)
            dtype = (
                options.dtypes.get(name)
                or numbers.infer(name, cells, block.where, default is not None)
                or _DTYPE_OF_DEFAULT.get(type(default), str)
            )
            sample = numbers.numbers(cells) if options.needs_sample(name, dtype) else None
            columns.append(options.column(name, dtype, sample))
        return columns

    def _remember(self, file: File, start: _Start) -> NumberFormat:
        """Works out how `file` writes numbers, and keeps all that a pass needs to know of it."""
        (dialect, header, _), csv, dtypes = start.layout, self._csv, self._options.dtypes
        decimal = csv.decimal or {".": ",", ",": "."}.get(csv.thousands or "")
        if decimal is None and dialect.delimiter != ",":
            names = [n for n in self._names if n in header and dtypes.get(n) not in (str, bytes)]
            cells = {name: start.block.cells(header.find(name)) for name in names}
            decimal = find_decimal(cells, dialect.delimiter, start.block.where, self._warn)
        numbers = NumberFormat(decimal or ".", csv.thousands, csv.na_values)
        self._known[file] = start.coding, start.layout, numbers
        return numbers

    def _rows(self, file: File, mark: FilePosition, names: Sequence[str]) -> Iterator[StoredRows]:
        if file not in self._known:
            if (start := self._start(file)) is None:
                return
            self._remember(file, start)
        coding, layout, numbers = self._known[file]
        places, blank = self._locate(file, layout.header, names), None
        for block in self._blocks(file, coding, layout, max(mark, layout.start)):
            blank = blank or block.first_blank
            if blank and not self.blank_row and block.size and block.line(block.size - 1) > blank:
                self.blank_row = f"{file.path}, line {blank}"
            load = functools.partial(_cells, block, places)
            parse = functools.partial(self._parse, numbers, block)
            yield StoredRows(block.mark, block.size, load, parse, block.where)

    def _parse(
        self, numbers: NumberFormat, block: CsvBlock, column: Column, cells: pa.Array
    ) -> pa.Array:
        return numbers.parse(column, cells, block.where, column.name not in self._options.dtypes)

    def _start(self, file: File) -> _Start | None:
        """The first rows of `file`, or None if it has not even a header."""
        coding, text = _coding(file, self._csv.encoding), b""
        for data in _utf8(file, coding, 0):
            text += data
            if len(text) > MAX_RECORD_BYTES or (len(text) >= _SAMPLE_BYTES and self._has_row(text)):
                break
        else:
            text += b"" if text.endswith(b"\n") else b"\n"
        if (layout := find_layout(file.path, text, self._csv, self._warn)) is None:
            if len(text) > _SAMPLE_BYTES:
                raise _too_long(file, 1)
            return None
        _check_utf8(file, text[: layout.start.offset], 1)
        text = text[layout.start.offset :]
        text = text[: layout.dialect.complete(text, layout.start.line)]
        return _Start(coding, layout, self._block(file, layout, layout.start, text))

    def _has_row(self, text: bytes) -> bool:
        """Whether two lines end outside quotes, as a header and a row would."""
        quote = self._csv.dialect("", "").quote
        return count_lines(b"".join(text.split(quote.encode())[::2]) if quote else text) > 1

    def _blocks(
        self, file: File, coding: _Coding, layout: Layout, mark: FilePosition
    ) -> Iterator[CsvBlock]:
        least = chunk_bytes(len(layout.header.names)) - storage.BLOCK_BYTES
        pending, wanted = bytearray(), least
        for data in itertools.chain(_utf8(file, coding, mark.offset), [None]):
            pending += b"\n" * bool(pending and pending[-1:] != b"\n") if data is None else data
            if data is not None and len(pending) < wanted:
                continue
            text = bytes(pending)
            if size := layout.dialect.complete(text, mark.line):
                block = self._block(file, layout, mark, text[:size])
                yield block
                mark = FilePosition(
                    mark.row + block.size, mark.offset + size, mark.line + block.lines
                )
                pending, wanted = pending[size:], least
            elif len(text) > MAX_RECORD_BYTES:
                raise _too_long(file, mark.line)
            else:  # doubling keeps the cost of a long record linear
                wanted = min(2 * len(text), MAX_RECORD_BYTES)
        if pending:
            raise unclosed_quote(file.path, mark.line)

    def _block(self, file: File, layout: Layout, mark: FilePosition, text: bytes) -> CsvBlock:
        _check_utf8(file, text, mark.line)
        block = CsvBlock(layout, self._csv, mark, text)
        block.check_for_a_second_header(self._warn)
        if self._csv.quote == "auto":
            block.check_for_stray_quotes(self._warn)
        return block


def _cells(block: CsvBlock, places: dict[str, int]) -> dict[str, pa.Array]:
    return {name: block.cells(at) for name, at in places.items()}


def _check_named(start: _Start) -> None:
    """Refuses values without a name, except in the first column, where pandas puts its index."""
    header = start.layout.header
    for at, name in enumerate(header.names):
        if at and not name and any(map(str.strip, start.block.cells(at).to_pylist())):
            raise InputError(
                f"{header.place}: column {at + 1} has values but no name. Name it, or choose the "
                "others with columns=[...]. If the header is further down, pass skip_lines=."
            )


def _coding(file: File, declared: str | None) -> _Coding:
    head = file.head(8)
    if compression := "GZIP" if head.startswith(storage.GZIP_MAGIC) else "":
        head = next(file.blocks(compression), b"")
    for magic, kind in _OTHER_FORMATS.items():
        if head.startswith(magic):
            raise InputError(f"{file.path} is {kind}. Save it as CSV, plain or with gzip.")
    encoding = encoding_of(head, codecs.lookup(declared or "utf-8").name.removesuffix("-sig"))
    if encoding == "utf-8" and head[:4].count(0) > 1:
        raise InputError(
            f"{file.path} is not UTF-8 text. If it is UTF-16, pass encoding='utf-16-le' or "
            "'utf-16-be'."
        )
    return _Coding(compression, encoding)


def _utf8(file: File, coding: _Coding, offset: int) -> Iterator[bytes]:
    """The text from `offset` on, as UTF-8 without a byte-order mark."""
    if coding.encoding.startswith("utf-8"):
        mark = len(codecs.BOM_UTF8) if coding.encoding == "utf-8-sig" else 0
        return file.blocks(coding.compression, offset + mark)
    decoded = _decoded(file, file.blocks(coding.compression), coding.encoding, 1)
    return storage.skip(map(str.encode, decoded), offset)


def _check_utf8(file: File, lines: bytes, line: int) -> None:
    next(_decoded(file, [lines], "UTF-8", line), None)


def _decoded(file: File, blocks: Iterable[bytes], encoding: str, line: int) -> Iterator[str]:
    try:
        yield from decode_blocks(blocks, encoding, line)
    except DecodeError as error:
        raise InputError(
            f"{file.path}, line {error.line}: this is not {encoding} text. Pass the file's "
            "encoding, such as encoding='cp1252' for one that Excel saved in western Europe or "
            "America."
        ) from None


def _too_long(file: File, line: int) -> InputError:
    return InputError(
        f"{file.path}, line {line}: this record is longer than the limit of "
        f"{MAX_RECORD_BYTES >> 20} MiB. Look for a quote that is never closed. {NO_QUOTES}"
    )
