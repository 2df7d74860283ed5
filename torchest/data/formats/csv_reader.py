"""Streaming CSV files. Each file may have its own layout, but all share the column types."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from torchest.core.errors import InputError, RecordError
from torchest.data.formats import storage
from torchest.data.formats.column import Column
from torchest.data.formats.column_options import ColumnOptions
from torchest.data.formats.csv_cells import NumberFormat, StrayCellsError, find_decimal, odd_boolean
from torchest.data.formats.csv_layout import CsvOptions, Layout, Warn, find_layout, unclosed_quote
from torchest.data.formats.csv_rows import CsvBlock
from torchest.data.formats.csv_text import NO_QUOTES, count_lines
from torchest.data.formats.once import warn_once
from torchest.data.formats.reader import FilePosition, RowLocator
from torchest.data.formats.storage import File
from torchest.data.formats.table_chunk import StoredRows
from torchest.data.formats.table_reader import Sample, TableReader, chunk_bytes
from torchest.data.formats.text_file import TextFile, is_utf8

MAX_RECORD_BYTES = 16 << 20

_SAMPLE_BYTES = 1 << 20  # the start of a file, used to detect its layout and column types
_KNOWN_FILES = 16  # whose layouts are kept for later passes


class _CsvFile:
    """The text of one CSV file, as blocks of complete records. Call `read_start` first."""

    layout: Layout
    numbers: NumberFormat

    def __init__(self, file: File, options: CsvOptions, warn: Warn) -> None:
        self.file, self._options, self._warn = file, options, warn
        self._text = TextFile(file, "CSV", options.encoding)
        self.sample: CsvBlock | None = None  # kept until `blocks` has delivered it
        self.damage: RecordError | None = None  # what cut the sample short

    def read_start(self) -> CsvBlock | None:
        """Detects `layout` and returns the first rows, or None if the file has no header."""
        text, wanted = b"", _SAMPLE_BYTES - self._text.bom
        try:
            for data in self._text.utf8(0):
                text += data
                if len(text) > MAX_RECORD_BYTES or (len(text) >= wanted and self._has_row(text)):
                    break
            else:
                text += b"" if text.endswith(b"\n") else b"\n"
        except RecordError as error:
            self.damage = error  # which `blocks` meets again, after the rows before it
        if (layout := find_layout(self.file.path, text, self._options, self._warn)) is None:
            if self.damage or len(text) > _SAMPLE_BYTES:
                raise self.damage or self._too_long(1)
            return None
        self.layout, start = layout, layout.start
        for number, line in enumerate(text[: start.offset].splitlines(), 1):
            if not is_utf8(line):
                raise InputError(self._text.invalid(number))
        text = text[start.offset :]
        self.sample = sample = self._block(start, text[: layout.dialect.complete(text, start.line)])
        if not sample.size and len(text) > MAX_RECORD_BYTES - start.offset:
            with contextlib.suppress(RecordError):  # the rows after one that is too long decide
                return next((own for own in self.blocks(start) if len(own.cells(0))), sample)
        return sample

    def blocks(self, mark: FilePosition) -> Iterator[CsvBlock]:
        """The rest of the file, from `mark`."""
        least = chunk_bytes(len(self.layout.header.names)) - storage.BLOCK_BYTES
        source, text, wanted = self._text.utf8(mark.offset), b"", least
        while True:
            text, ended, damage = _extended(text, source, wanted)
            if size := self.layout.dialect.complete(text, mark.line):
                block, text = self._block(mark, text[:size]), text[size:]
                yield block
                row, line = mark.row + block.size, mark.line + block.lines
                mark, wanted = FilePosition(row, mark.offset + size, line), least
            elif len(text) > MAX_RECORD_BYTES:
                self.file.check_unchanged()
                size, text = self._past_line(text, source, mark.line)
                fault = str(self._too_long(mark.line))
                yield CsvBlock(
                    self._text, self.layout, self._options, mark, b"\n", self._warn, fault
                )
                mark, wanted = FilePosition(mark.row + 1, mark.offset + size, mark.line + 1), least
                # A resume reads the rest of this block alone, and must cut the same chunks.
                source, text = itertools.chain([text] if text else [], source), b""
            else:  # doubling keeps the cost of a long record linear
                wanted = min(2 * len(text), MAX_RECORD_BYTES)
            if damage or (ended and text):
                raise damage or unclosed_quote(self.file.path, mark.line)
            if ended:
                return

    def _past_line(self, text: bytes, source: Iterator[bytes], line: int) -> tuple[int, bytes]:
        """The size of the line that starts with `text`, and the rest of its last block."""
        size, quote = 0, (self._options.quote_char or "\n").encode()
        for data in itertools.chain([text], source):
            own, end, rest = data.partition(b"\n")
            if quote in own or b"\r" in own[:-1]:  # then there is no telling where the record ends
                raise self._too_long(line)
            size += len(own) + len(end)
            if end:
                break
        return size, rest

    def _has_row(self, text: bytes) -> bool:
        """Whether two lines end outside quotes, as a header and a row would."""
        quote = (self._options.quote_char or "").encode()
        return (
            count_lines(b"".join(text.split(quote)[::2]) if quote and quote in text else text) > 1
        )

    def _block(self, mark: FilePosition, text: bytes) -> CsvBlock:
        sample, self.sample = self.sample, None
        if sample and (sample.mark, sample.text) == (mark, text):
            return sample
        return CsvBlock(self._text, self.layout, self._options, mark, text, self._warn)

    def _too_long(self, line: int) -> RecordError:
        return RecordError(
            f"{self.file.path}, line {line}: this record is longer than the limit of "
            f"{MAX_RECORD_BYTES >> 20} MiB. Look for a quote that is never closed. {NO_QUOTES}"
        )


def _extended(
    text: bytes, source: Iterator[bytes], wanted: int
) -> tuple[bytes, bool, RecordError | None]:
    """`text` with more blocks up to `wanted` bytes, whether they ended, and what cut them off."""
    blocks, size = [text], len(text)
    try:
        for data in source:
            blocks.append(data)
            if (size := size + len(data)) >= wanted:
                return b"".join(blocks), False, None
    except RecordError as error:
        return b"".join(blocks), True, error
    text = b"".join(blocks)
    return text + b"\n" * bool(text and not text.endswith(b"\n")), True, None


class CsvReader(TableReader):
    """CSV files. The first rows decide the types that the options leave open.

    Attributes:
        blank_row: The file and line of the first empty row that was skipped between other rows.
    """

    def __init__(self, files: list[File], columns: ColumnOptions, options: CsvOptions) -> None:
        self._csv = options
        self._known: dict[File, _CsvFile] = {}
        self.blank_row: str | None = None
        super().__init__(files, columns, options.row_settings)

    def _warn(self, option: str, message: str) -> None:
        warn_once((option, self.files[0]), message)

    def _sample(self, file: File) -> Sample | None:
        csv = _CsvFile(file, self._csv, self._warn)
        if (block := csv.read_start()) is None:
            return None
        if csv.damage:  # types are not inferred from a part of the sample
            raise csv.damage
        decide = functools.partial(self._infer_columns, csv, block)
        return Sample(csv.layout.header, block.size > 0, decide)

    def _infer_columns(self, csv: _CsvFile, block: CsvBlock, names: list[str]) -> list[Column]:
        options = self._options
        if options.columns is None:
            block.check_named()
        self._find_numbers(csv, block)
        if csv.file != self.files[0]:
            csv.sample = None
        declared = [options.column(name, str) for name in names if name in options.dtypes]
        open_names = [name for name in names if name not in options.dtypes]
        cells = {name: block.cells(csv.layout.header.find(name)) for name in open_names}
        good = np.arange(len(block.cells(0)))

        def where(index: int) -> str:
            return block.where_cell(int(good[index]))

        while True:  # without the bad rows, until there are none
            columns, stray = [*declared], np.zeros(len(good), bool)
            for name, own in cells.items():
                try:
                    columns.append(self._infer_column(name, own, csv.numbers, where))
                except StrayCellsError as error:
                    stray |= np.asarray(error.mask)
            if not stray.any():
                return columns
            good, cells = good[~stray], {name: own.filter(~stray) for name, own in cells.items()}

    def _infer_column(
        self, name: str, cells: pa.Array, numbers: NumberFormat, where: RowLocator
    ) -> Column:
        options = self._options
        dtype = numbers.infer(name, cells, where, not options.gaps_are_nan(name))
        dtype = dtype or options.dtype_of_default(name)
        if dtype is str and (row := odd_boolean(cells)) is not None:
            self._warn(
                f"dtypes[{name!r}]",
                f"{where(row)}: column {name!r} is read as text because of "
                f"{cells[row].as_py()!r:.60}, although most of its cells are true or false. Pass "
                f"dtypes={{{name!r}: str}} if that is right, or bool if this row is bad.",
            )
        sample = numbers.numbers(cells) if options.needs_sample(name, dtype) else None
        return options.column(name, dtype, sample)

    def _find_numbers(self, csv: _CsvFile, block: CsvBlock) -> None:
        """Detects how a file writes numbers, which completes what is known of it."""
        (dialect, header, _), options, dtypes = csv.layout, self._csv, self._options.dtypes
        decimal = options.decimal or {".": ",", ",": "."}.get(options.thousands or "")
        in_doubt = dialect.delimiter == ";" or (dialect.delimiter != "," and b"," in block.text)
        if decimal is None and in_doubt:
            names = [n for n in self._names if n in header and dtypes.get(n) not in (str, bytes)]
            cells = {name: block.cells(header.find(name)) for name in names}
            decimal = find_decimal(cells, dialect.delimiter, block.where_cell, self._warn)
        csv.numbers = NumberFormat(decimal or ".", options.thousands, options.na_values)
        if len(self._known) < _KNOWN_FILES:
            self._known[csv.file] = csv

    def _rows(self, file: File, mark: FilePosition, names: Sequence[str]) -> Iterator[StoredRows]:
        if (csv := self._known.get(file)) is None:
            csv = _CsvFile(file, self._csv, self._warn)
            if (block := csv.read_start()) is None:
                return
            self._find_numbers(csv, block)
        parse = functools.partial(csv.numbers.parse, self._options.dtypes)
        places, blank = self._locate(file, csv.layout.header, names), None
        for block in csv.blocks(max(mark, csv.layout.start)):
            blank = blank or block.first_blank
            if blank and not self.blank_row and block.size and block.line(block.size - 1) > blank:
                self.blank_row = f"{file.path}, line {blank}"
            load = functools.partial(block.select, places)
            finished = functools.partial(block.finished, places)
            yield StoredRows(block.mark, block.size, load, block.where, parse, finished)
