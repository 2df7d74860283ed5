"""Streaming CSV files, each in its own layout, as rows of one set of types."""

import codecs
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from torchest.core.errors import InputError
from torchest.data.features import DType
from torchest.data.formats import storage
from torchest.data.formats.columns import Column, Selection
from torchest.data.formats.csv_cells import Notation, find_decimal
from torchest.data.formats.csv_layout import CsvOptions, Layout, find_layout, unclosed_quote
from torchest.data.formats.csv_text import count_lines
from torchest.data.formats.reader import Chunk, Mark, Reader, block_of
from torchest.data.formats.storage import File

MAX_RECORD_BYTES = 16 << 20

_SAMPLE_BYTES = 1 << 20  # the start of a file, from which its layout and types are worked out
_BOMS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, with which it starts
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1\x15": "a Parquet file",
    b"BZh91AY": "compressed with bzip2",
    b"\xfd7zXZ": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
}
_DTYPE_OF_DEFAULT: dict[type, DType] = {bool: torch.bool, int: torch.float32, float: torch.float32}


class _Piece(NamedTuple):
    """Some complete records of a file, and their cells by column."""

    layout: Layout
    mark: Mark
    text: bytes
    columns: list[pa.Array]

    def cells(self, name: str) -> pa.Array:
        return self.columns[self.layout.header.find(name)]

    def where(self, row: int) -> str:
        records = self.layout.syntax.filled_records(self.text, self.mark.line)
        return f"{self.layout.syntax.path}, line {next(itertools.islice(records, row, None)).line}"


class CsvReader(Reader):
    """CSV files. The first rows decide the types that `selection` leaves open."""

    def __init__(self, files: list[File], selection: Selection, options: CsvOptions) -> None:
        super().__init__(files, selection.label, options)
        self._selection, self._options = selection, options
        samples = filter(None, map(self._sample, files))
        if (sample := next(samples, None)) is None:
            raise InputError(f"{files[0].path} is empty: it has neither a header nor rows.")
        self._names = selection.names(sample.layout.header)
        if not len(sample.columns[0]):
            sample = next((other for other in samples if len(other.columns[0])), sample)
        if selection.columns is None:
            _check_named(sample)
        notation = self._notation(sample)
        self._columns = [self._column(name, sample, notation) for name in self._names]

    def chunks(self, file: File, mark: Mark) -> Iterator[Chunk]:
        if (sample := self._sample(file)) is None:
            return
        for name in self._names:
            sample.layout.header.find(name)
        notation = self._notation(sample)
        for piece in self._pieces(file, sample.layout, max(mark, sample.layout.start)):
            load = functools.partial(self._load, piece, notation)
            yield Chunk(piece.mark, len(piece.columns[0]), load)

    def _load(self, piece: _Piece, notation: Notation) -> np.ndarray:
        arrays = {}
        for column in self._columns:
            inferred = column.name not in self._selection.dtypes
            values = notation.parse(column, piece.cells(column.name), piece.where, inferred)
            arrays[column.name] = column.to_numpy(values, piece.where)
        return block_of(arrays)

    def _column(self, name: str, sample: _Piece, notation: Notation) -> Column:
        default = self._selection.defaults.get(name)
        dtype = (
            self._selection.dtypes.get(name)
            or notation.infer(name, sample.cells(name), sample.where, default is not None)
            or _DTYPE_OF_DEFAULT.get(type(default), str)
        )
        return self._selection.column(name, dtype)

    def _notation(self, sample: _Piece) -> Notation:
        options, dtypes = self._options, self._selection.dtypes
        decimal = options.decimal or {".": ",", ",": "."}.get(options.thousands or "")
        if decimal is None:
            cells = [sample.cells(n) for n in self._names if dtypes.get(n) not in (str, bytes)]
            decimal = find_decimal(cells, sample.layout.syntax.delimiter, sample.where)
        return Notation(decimal, options.thousands, options.na_values)

    def _sample(self, file: File) -> _Piece | None:
        """The first rows of `file`, or None if it has not even a header."""
        text = b""
        for block in self._utf8(file, 0):
            text += block
            if len(text) > MAX_RECORD_BYTES or (len(text) >= _SAMPLE_BYTES and _holds_a_row(text)):
                break
        else:
            text += b"\n"
        if (layout := find_layout(file.path, text, self._options)) is None:
            if len(text) > _SAMPLE_BYTES:
                raise _too_long(file, 1)
            return None
        _check_utf8(file, text[: layout.start.offset], 1)
        text = text[layout.start.offset :]
        return self._piece(
            file, layout, layout.start, text[: layout.syntax.complete(text, layout.start.line)]
        )

    def _pieces(self, file: File, layout: Layout, mark: Mark) -> Iterator[_Piece]:
        pending = b""
        for block in itertools.chain(self._utf8(file, mark.offset), [b"\n"]):
            pending += block
            size = layout.syntax.complete(pending, mark.line)
            if size:
                piece = self._piece(file, layout, mark, pending[:size])
                yield piece
                rows, lines = len(piece.columns[0]), count_lines(piece.text)
                mark = Mark(mark.row + rows, mark.offset + size, mark.line + lines)
                pending = pending[size:]
            elif len(pending) > MAX_RECORD_BYTES:
                raise _too_long(file, mark.line)
        if pending:
            raise unclosed_quote(file.path, mark.line)

    def _piece(self, file: File, layout: Layout, mark: Mark, text: bytes) -> _Piece:
        _check_utf8(file, text, mark.line)
        columns = layout.syntax.table(text, mark.line, len(layout.header.names))
        return _Piece(layout, mark, text, columns)

    def _utf8(self, file: File, offset: int) -> Iterator[bytes]:
        """The text from `offset` on, as UTF-8 without a byte-order mark."""
        compression = "GZIP" if file.head(2) == storage.GZIP_MAGIC else ""
        head = next(file.blocks(compression), b"") if compression else file.head(8)
        for magic, kind in _OTHER_FORMATS.items():
            if head.startswith(magic):
                raise InputError(f"{file.path} is {kind}. Save it as CSV, plain or with gzip.")
        marked = next((name for bom, name in _BOMS.items() if head.startswith(bom)), None)
        encoding = marked or codecs.lookup(self._options.encoding or "utf-8").name
        if not encoding.startswith("utf-8"):
            return storage.skip(_transcoded(file, file.blocks(compression), encoding), offset)
        if head[:4].count(0) > 1:
            raise InputError(
                f"{file.path} is not UTF-8 text. If it is UTF-16, pass encoding='utf-16-le' or "
                "'utf-16-be'."
            )
        return file.blocks(compression, offset + (len(codecs.BOM_UTF8) if marked else 0))


def _holds_a_row(text: bytes) -> bool:
    """Whether two lines end outside quotes, as a header and a row would."""
    return count_lines(b"".join(text.split(b'"')[::2])) > 1


def _check_named(sample: _Piece) -> None:
    """Refuses values without a name, except in the first column, where pandas puts its index."""
    header = sample.layout.header
    for number, (name, cells) in enumerate(zip(header.names, sample.columns, strict=True), 1):
        if number > 1 and not name and any(cells.to_pylist()):
            raise InputError(
                f"{header.place}: column {number} has values but no name. Name it, or choose the "
                "others with columns=[...]. If the header is further down, pass skip_lines=."
            )


def _transcoded(file: File, blocks: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    line = 1
    try:
        for text in codecs.iterdecode(blocks, encoding):
            yield text.encode()
            line += text.count("\n")
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line += error.object[: error.start].count(b"\n")
        raise _wrong_encoding(file, line, encoding) from None


def _check_utf8(file: File, text: bytes, line: int) -> None:
    try:
        text.decode()
    except UnicodeDecodeError as error:
        raise _wrong_encoding(file, line + count_lines(text[: error.start]), "UTF-8") from None


def _wrong_encoding(file: File, line: int, encoding: str) -> InputError:
    return InputError(
        f"{file.path}, line {line}: this is not {encoding} text. Pass the file's encoding, such "
        "as encoding='cp1252' for one that Excel saved in western Europe or America."
    )


def _too_long(file: File, line: int) -> InputError:
    return InputError(
        f"{file.path}, line {line}: this record is longer than the limit of "
        f"{MAX_RECORD_BYTES >> 20} MiB. Look for a quote that is never closed."
    )
