"""Streaming CSV files. Each file may have its own layout, but all share the column types."""

import codecs
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

import torch

from torchest.core.errors import InputError
from torchest.data.features import DType
from torchest.data.formats import storage
from torchest.data.formats.column_options import Column, ColumnOptions
from torchest.data.formats.csv_cells import NumberFormat, find_decimal
from torchest.data.formats.csv_layout import CsvOptions, Layout, Warn, find_layout, unclosed_quote
from torchest.data.formats.csv_rows import CsvBlock
from torchest.data.formats.csv_text import NO_QUOTES, count_lines
from torchest.data.formats.once import warn_once
from torchest.data.formats.reader import FilePosition
from torchest.data.formats.storage import File
from torchest.data.formats.table_reader import Sample, StoredRows, TableReader, chunk_bytes
from torchest.data.formats.text import DecodeError, decode_blocks, encoding_of

MAX_RECORD_BYTES = 16 << 20

_SAMPLE_BYTES = 1 << 20  # the start of a file, used to detect its layout and column types
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1\x15": "a Parquet file",
    b"BZh91AY": "compressed with bzip2",
    b"\xfd7zXZ": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
}
_DTYPE_OF_DEFAULT: dict[type, DType] = {bool: torch.bool, int: torch.float32, float: torch.float32}


class _CsvFile:
    """The text of one CSV file, as blocks of complete records. Call `read_start` first."""

    layout: Layout

    def __init__(self, file: File, options: CsvOptions, warn: Warn) -> None:
        self.file, self._options, self._warn = file, options, warn
        head = file.head(8)
        self._compression = "GZIP" if head.startswith(storage.GZIP_MAGIC) else ""
        head = next(file.blocks("GZIP"), b"") if self._compression else head
        for magic, kind in _OTHER_FORMATS.items():
            if head.startswith(magic):
                raise InputError(f"{file.path} is {kind}. Save it as CSV, plain or with gzip.")
        declared = codecs.lookup(options.encoding or "utf-8").name.removesuffix("-sig")
        self._encoding = encoding_of(head, declared)
        if self._encoding == "utf-8" and head[:4].count(0) > 1:
            raise InputError(
                f"{file.path} is not UTF-8 text. If it is UTF-16, pass encoding='utf-16-le' or "
                "'utf-16-be'."
            )

    def read_start(self) -> CsvBlock | None:
        """Detects `layout` and returns the first rows, or None if the file has no header."""
        text = b""
        for data in self._utf8(0):
            text += data
            if len(text) > MAX_RECORD_BYTES or (len(text) >= _SAMPLE_BYTES and self._has_row(text)):
                break
        else:
            text += b"" if text.endswith(b"\n") else b"\n"
        if (layout := find_layout(self.file.path, text, self._options, self._warn)) is None:
            if len(text) > _SAMPLE_BYTES:
                raise self._too_long(1)
            return None
        self.layout, start = layout, layout.start
        self._check_utf8(text[: start.offset], 1)
        text = text[start.offset :]
        return self._block(start, text[: layout.dialect.complete(text, start.line)])

    def blocks(self, mark: FilePosition) -> Iterator[CsvBlock]:
        """The rest of the file, from `mark`."""
        least = chunk_bytes(len(self.layout.header.names)) - storage.BLOCK_BYTES
        pending, wanted = bytearray(), least
        for data in itertools.chain(self._utf8(mark.offset), [None]):
            pending += b"\n" * bool(pending and pending[-1:] != b"\n") if data is None else data
            if data is not None and len(pending) < wanted:
                continue
            text = bytes(pending)
            if size := self.layout.dialect.complete(text, mark.line):
                block = self._block(mark, text[:size])
                yield block
                row, line = mark.row + block.size, mark.line + block.lines
                mark = FilePosition(row, mark.offset + size, line)
                pending, wanted = pending[size:], least
            elif len(text) > MAX_RECORD_BYTES:
                raise self._too_long(mark.line)
            else:  # doubling keeps the cost of a long record linear
                wanted = min(2 * len(text), MAX_RECORD_BYTES)
        if pending:
            raise unclosed_quote(self.file.path, mark.line)

    def _has_row(self, text: bytes) -> bool:
        """Whether two lines end outside quotes, as a header and a row would."""
        quote = self._options.quote_char
        return count_lines(b"".join(text.split(quote.encode())[::2]) if quote else text) > 1

    def _block(self, mark: FilePosition, text: bytes) -> CsvBlock:
        self._check_utf8(text, mark.line)
        return CsvBlock(self.layout, self._options, mark, text, self._warn)

    def _utf8(self, offset: int) -> Iterator[bytes]:
        """The text from `offset` on, as UTF-8 without a byte-order mark."""
        if self._encoding.startswith("utf-8"):
            bom = len(codecs.BOM_UTF8) if self._encoding == "utf-8-sig" else 0
            return self.file.blocks(self._compression, offset + bom)
        decoded = self._decode(self.file.blocks(self._compression), self._encoding, 1)
        return storage.skip(map(str.encode, decoded), offset)

    def _check_utf8(self, lines: bytes, line: int) -> None:
        next(self._decode([lines], "UTF-8", line), None)

    def _decode(self, blocks: Iterable[bytes], encoding: str, line: int) -> Iterator[str]:
        try:
            yield from decode_blocks(blocks, encoding, line)
        except DecodeError as error:
            raise InputError(
                f"{self.file.path}, line {error.line}: this is not {encoding} text. Pass the "
                "file's encoding, such as encoding='cp1252' for one that Excel saved in western "
                "Europe or America."
            ) from None

    def _too_long(self, line: int) -> InputError:
        return InputError(
            f"{self.file.path}, line {line}: this record is longer than the limit of "
            f"{MAX_RECORD_BYTES >> 20} MiB. Look for a quote that is never closed. {NO_QUOTES}"
        )


class CsvReader(TableReader):
    """CSV files. The first rows decide the types that the options leave open.

    Attributes:
        blank_row: The file and line of the first empty row that was skipped between other rows.
    """

    def __init__(self, files: list[File], columns: ColumnOptions, options: CsvOptions) -> None:
        self._csv = options
        self._known: dict[File, tuple[_CsvFile, NumberFormat]] = {}
        self.blank_row: str | None = None
        super().__init__(files, columns, options.row_settings)

    def _warn(self, option: str, message: str) -> None:
        warn_once((option, self.files[0]), message)

    def _sample(self, file: File) -> Sample | None:
        csv = _CsvFile(file, self._csv, self._warn)
        if (block := csv.read_start()) is None:
            return None
        decide = functools.partial(self._infer_columns, csv, block)
        return Sample(csv.layout.header, block.size > 0, decide)

    def _infer_columns(self, csv: _CsvFile, block: CsvBlock, names: list[str]) -> list[Column]:
        options = self._options
        if options.columns is None:
            block.check_named()
        numbers, columns = self._number_format(csv, block), []
        for name in names:
            cells, default = block.cells(csv.layout.header.find(name)), options.defaults.get(name)
            dtype = (
                options.dtypes.get(name)
                or numbers.infer(name, cells, block.where, default is not None)
                or _DTYPE_OF_DEFAULT.get(type(default), str)
            )
            sample = numbers.numbers(cells) if options.needs_sample(name, dtype) else None
            columns.append(options.column(name, dtype, sample))
        return columns

    def _number_format(self, csv: _CsvFile, block: CsvBlock) -> NumberFormat:
        """Detects how a file writes numbers, and caches that and the file for later passes."""
        (dialect, header, _), options, dtypes = csv.layout, self._csv, self._options.dtypes
        decimal = options.decimal or {".": ",", ",": "."}.get(options.thousands or "")
        if decimal is None and dialect.delimiter != ",":
            names = [n for n in self._names if n in header and dtypes.get(n) not in (str, bytes)]
            cells = {name: block.cells(header.find(name)) for name in names}
            decimal = find_decimal(cells, dialect.delimiter, block.where, self._warn)
        numbers = NumberFormat(decimal or ".", options.thousands, options.na_values)
        self._known[csv.file] = csv, numbers
        return numbers

    def _rows(self, file: File, mark: FilePosition, names: Sequence[str]) -> Iterator[StoredRows]:
        if file not in self._known:
            csv = _CsvFile(file, self._csv, self._warn)
            if (block := csv.read_start()) is None:
                return
            self._number_format(csv, block)
        csv, numbers = self._known[file]
        places, blank = self._locate(file, csv.layout.header, names), None
        for block in csv.blocks(max(mark, csv.layout.start)):
            blank = blank or block.first_blank
            if blank and not self.blank_row and block.size and block.line(block.size - 1) > blank:
                self.blank_row = f"{file.path}, line {blank}"
            load = functools.partial(block.select, places)
            parse = functools.partial(numbers.parse, block.where, self._options.dtypes)
            yield StoredRows(block.mark, block.size, load, parse, block.where)
