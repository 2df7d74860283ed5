"""Streaming Parquet files, some pages at a time."""

import contextlib
import functools
import io
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch

from torchest.core.errors import InputError, RecordError
from torchest.data.formats import buffers, storage
from torchest.data.formats.column import Column
from torchest.data.formats.column_options import ColumnOptions
from torchest.data.formats.faults import Faults
from torchest.data.formats.header import Header
from torchest.data.formats.packed_text import PackedText
from torchest.data.formats.reader import FilePosition
from torchest.data.formats.storage import File
from torchest.data.formats.table_chunk import Stored, StoredRows
from torchest.data.formats.table_part import Finished, TableLayout, TablePart
from torchest.data.formats.table_reader import (
    RowCursor,
    Sample,
    TableReader,
    chunk_bytes,
    flattened,
)
from torchest.data.formats.typed_tables import kind_of, typed_column

_MOST_ROWS = 16_384  # per chunk: a well-compressed file may hold many rows in few bytes
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
_is = pa.types


class ParquetReader(TableReader):
    """Parquet files."""

    def __init__(self, files: list[File], options: ColumnOptions) -> None:
        self._types: dict[str, tuple[pa.DataType, str]] = {}  # in the file that decided
        super().__init__(files, options)

    def recipe(self) -> str:
        """See `SharingReader`."""
        types = {name: str(stored) for name, (stored, _) in self._types.items()}
        return ascii((self._columns, types, sorted(self._options.dtypes), pa.__version__))

    def to_buffers(self, part: TablePart) -> Sequence[Any]:
        """See `SharingReader`."""
        return part.to_buffers()

    def from_buffers(self, buffers: Sequence[Any]) -> TablePart:
        """See `SharingReader`."""
        return TablePart.from_buffers(self.layout, buffers)

    def _sample(self, file: File) -> Sample:
        with file.open() as stream:
            parquet = _Source(file, stream).parquet()
            schema, rows = parquet.schema_arrow, parquet.metadata.num_rows
        index = (schema.pandas_metadata or {}).get("index_columns", ())
        # pandas stores a shuffled frame's nameless index as a column, which is no feature.
        names = ["" if n in index and n.startswith("__index_level_") else n for n in schema.names]
        header = Header(names, file.path)
        return Sample(
            header, rows > 0, functools.partial(self._infer_columns, file, header, schema)
        )

    def _infer_columns(
        self, file: File, header: Header, schema: pa.Schema, names: list[str]
    ) -> list[Column]:
        fields = {name: schema.field(header.find(name)) for name in names}
        numbers = [
            name
            for name, field in fields.items()
            if self._options.needs_sample(name, kind_of(field, file.path)[0] or str)
        ]
        first: dict[str, pa.Array] = {}
        for rows in self._rows(file, FilePosition(), numbers) if numbers else ():
            with contextlib.suppress(RecordError):
                first, _ = rows.load(numbers)
                break
        self._types.update((name, (field.type, file.path)) for name, field in fields.items())
        return [
            typed_column(name, first.get(name, pa.nulls(0, field.type)), self._options, file.path)
            for name, field in fields.items()
        ]

    def _rows(self, file: File, mark: FilePosition, names: Sequence[str]) -> Iterator[StoredRows]:
        with file.open() as stream:
            source, stop = _Source(file, stream), 0
            parquet = source.parquet()
            header = Header(parquet.schema_arrow.names, file.path)
            found = {n: header.names[at] for n, at in self._locate(file, header, names).items()}
            conform = functools.partial(self._conform, file) if names is self._names else None
            for number in range(parquet.num_row_groups):
                group = parquet.metadata.row_group(number)
                start, stop = stop, stop + group.num_rows
                if stop <= mark.row:
                    continue
                fitting = chunk_bytes(len(names)) * group.num_rows // max(group.total_byte_size, 1)
                size = max(1, min(fitting, _MOST_ROWS))
                batches = parquet.iter_batches(size, [number], [*found.values()], use_threads=False)
                rows = _RowGroup(source, RowCursor(map(pa.table, batches), start), found, conform)
                for first in range(start, stop, size):
                    count = min(size, stop - first)
                    load = functools.partial(rows.load, first, count)
                    where = functools.partial(_place, file, first)
                    finished = functools.partial(_finished, load)
                    yield StoredRows(FilePosition(first), count, load, where, finished=finished)

    def _conform(self, file: File, name: str, values: pa.Array) -> pa.Array:
        """Refuses values that are of another kind than those that decided the column's type."""
        expected, decided_by = self._types.get(name, (values.type, ""))
        if values.type == expected:
            return values
        dtype, shape = kind_of(pa.field(name, values.type), file.path)
        first_dtype, first_shape = kind_of(pa.field(name, expected), decided_by)
        alike = isinstance(dtype, torch.dtype) == isinstance(first_dtype, torch.dtype)
        fits = alike or dtype is None or name in self._options.dtypes
        if first_dtype == torch.bool and alike and name not in self._options.dtypes:
            fits = set(flattened(values).unique().to_pylist()) <= {0, 1, None}
        if _is.is_temporal(expected) and _is.is_temporal(values.type):
            # The text of a time depends on its unit and its zone, so the first file's are kept.
            if (converted := _same_times(values, expected)) is not None:
                return converted
            fits = not _is.is_duration(expected)  # whose text is a bare count of units
        if not fits or (shape == ()) != (first_shape == ()):
            raise InputError(
                f"{file.path}: column {name!r} is of type {values.type}, unlike in {decided_by}. "
                f"Write the files alike, or convert the column with dtypes={{{name!r}: ...}}."
            )
        return values


class _Source(io.RawIOBase):
    """An open file that notes its own errors, since Arrow raises `OSError` for damage too."""

    def __init__(self, file: File, stream: IO[bytes]) -> None:
        self.file, self._stream = file, stream
        self._failure: Exception | None = None

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> Any:
        return self._noting(self._stream.read, size)

    def seek(self, offset: int, whence: int = 0) -> Any:
        return self._noting(self._stream.seek, offset, whence)

    def tell(self) -> int:
        return self._stream.tell()

    def parquet(self) -> pq.ParquetFile:
        with self.decoding(self.file.path):
            return pq.ParquetFile(
                self,
                buffer_size=storage.BLOCK_BYTES // 16,  # or a whole row group is read at once
                pre_buffer=False,
                page_checksum_verification=True,
            )

    @contextlib.contextmanager
    def decoding(self, place: str) -> Iterator[None]:
        """Turns Arrow's errors into a `RecordError` if the content of the file is at fault."""
        try:
            yield
        except MemoryError:
            raise
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            if self._failure:
                raise self._failure from None
            self.file.check_unchanged()
            kind = InputError if isinstance(error, NotImplementedError) else RecordError
            raise kind(
                f"{place}: this cannot be read as Parquet ({error}). The file is corrupt, cut "
                "short or of another format."
            ) from error

    def _noting(self, method: Callable[..., Any], *arguments: int) -> Any:
        try:
            return method(*arguments)
        except Exception as error:
            self._failure = error
            raise


class _RowGroup:
    """Decodes the chunks of a row group in order. A damaged page spoils all later ones."""

    def __init__(
        self,
        source: _Source,
        cursor: RowCursor,
        stored_names: dict[str, str],
        conform: Callable[[str, pa.Array], pa.Array] | None,
    ) -> None:
        self._source, self._cursor = source, cursor
        self._stored_names, self._conform = stored_names, conform
        self._first: int | None = None  # of the chunk in `_columns`
        self._columns: dict[str, pa.Array] = {}
        self._damage = ""

    def load(self, first: int, count: int, names: Sequence[str]) -> Stored:
        """The chunk of `count` rows that starts at row `first` of the file."""
        if self._damage:
            raise RecordError(self._damage)
        if self._first != first and self._stored_names:
            try:
                self._first, self._columns = first, self._decode(first, count)
            except RecordError as error:
                self._damage = str(error)
                raise
        return {name: self._columns[name] for name in names if name in self._columns}, Faults()

    def _decode(self, first: int, count: int) -> dict[str, pa.Array]:
        with self._source.decoding(_place(self._source.file, first, 0)):
            if len(table := self._cursor.read(first, first + count)) < count:
                raise OSError("it holds fewer rows than its footer says")
        columns = {}
        for name, stored in self._stored_names.items():
            pieces = table.column(stored)
            values = pieces.chunk(0) if pieces.num_chunks == 1 else pieces.combine_chunks()
            columns[name] = self._conform(name, values) if self._conform else values
        return columns


def _finished(load: Callable[[Sequence[str]], Stored], layout: TableLayout) -> Finished:
    """The text, if it is stored as it is delivered. Parquet's nulls hide no bytes."""
    stored, _ = load([column.name for column in layout.texts])
    for column in layout.texts:
        values = stored.get(column.name)
        if values is None or values.type not in _TEXT_TYPES:
            return Finished()
        if values.null_count and column.default not in ("", b""):
            return Finished()
        if column.dtype is str and not buffers.is_utf8(values):
            return Finished()
    return Finished(text=PackedText.of(list(stored.values())) if stored else None)


def _same_times(values: pa.Array, target: pa.DataType) -> pa.Array | None:
    """Timestamps or durations in another unit or zone, or None if that would change them."""
    kinds = (values.type, target)
    instants = all(map(_is.is_timestamp, kinds)) and bool(values.type.tz) == bool(target.tz)
    if instants or all(map(_is.is_duration, kinds)):
        with contextlib.suppress(pa.ArrowInvalid):
            return values.cast(target)
    return None


def _place(file: File, first: int, row: int) -> str:
    return f"{file.path}, row {first + row} (counting from 0)"
