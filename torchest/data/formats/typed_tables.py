"""Tables that carry their own types: Parquet files, and Arrow and pandas tables in memory."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch

from torchest.core.errors import ConfigTypeError, InputError
from torchest.data.features import DType
from torchest.data.formats import storage
from torchest.data.formats.column_options import Column, ColumnOptions
from torchest.data.formats.header import Header
from torchest.data.formats.reader import FilePosition, batch_of
from torchest.data.formats.storage import File
from torchest.data.formats.table_reader import (
    RowCursor,
    Sample,
    StoredRows,
    TableReader,
    chunk_bytes,
)

_MOST_ROWS = 16_384  # per chunk: a well-compressed file may hold many rows in few bytes
_is = pa.types


def read_table(table: Any, options: ColumnOptions) -> Any:
    """All rows of an Arrow table, as one batch."""
    if not (hasattr(table, "__arrow_c_stream__") or isinstance(table, pa.RecordBatch)):
        raise ConfigTypeError(f"from_arrow takes an Arrow table, not a {type(table).__name__}.")
    table = pa.table(table)
    places = _select(Header(table.column_names, "The table"), options)
    return _batch({n: table.column(at).combine_chunks() for n, at in places.items()}, options)


def read_frame(frame: Any, options: ColumnOptions) -> Any:
    """All rows of a pandas frame, without its index, as one batch."""
    if not hasattr(frame, "iloc") or not hasattr(frame, "columns"):
        raise ConfigTypeError(f"from_pandas takes a DataFrame, not a {type(frame).__name__}.")
    arrays = {}
    for name, at in _select(Header(list(map(str, frame.columns)), "The frame"), options).items():
        try:
            values = pa.array(frame.iloc[:, at], from_pandas=True)
        except (pa.ArrowException, OverflowError) as error:
            raise InputError(
                f"Column {name!r} has no single type ({error}). Convert it with astype(), or "
                "leave it out with columns=[...]."
            ) from None
        arrays[name] = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
    return _batch(arrays, options)


def _select(header: Header, options: ColumnOptions) -> dict[str, int]:
    names = options.names(header)
    places = header.locate(names, (header.place, *header.names, *names))
    if absent := [name for name in names if name not in places]:
        raise header.missing(absent[0])
    return places


def _batch(stored: dict[str, pa.Array], options: ColumnOptions) -> Any:
    arrays = {
        name: _column(name, values, options, "The table").to_numpy(
            values, "The table, row {} (counting from 0)".format
        )
        for name, values in stored.items()
    }
    return batch_of(arrays, options.label)


class ParquetReader(TableReader):
    """Parquet files."""

    def __init__(self, files: list[File], options: ColumnOptions) -> None:
        self._types: dict[str, tuple[pa.DataType, str]] = {}  # in the file that decided
        super().__init__(files, options)

    def _sample(self, file: File) -> Sample:
        with _opened(file) as parquet:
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
            if self._options.needs_sample(name, _kind(field, file.path)[0] or str)
        ]
        chunks = (rows.load() for rows in self._rows(file, FilePosition(), numbers))
        first = next(chunks, {}) if numbers else {}
        self._types.update((name, (field.type, file.path)) for name, field in fields.items())
        return [
            _column(name, first.get(name, pa.nulls(0, field.type)), self._options, file.path)
            for name, field in fields.items()
        ]

    def _rows(self, file: File, mark: FilePosition, names: Sequence[str]) -> Iterator[StoredRows]:
        # The footer holds the row counts, so starting from the top costs nothing.
        with _opened(file) as parquet:
            header, row = Header(parquet.schema_arrow.names, file.path), 0
            found = {n: header.names[at] for n, at in self._locate(file, header, names).items()}
            parse = functools.partial(self._conform, file)
            for number in range(parquet.num_row_groups):
                group = parquet.metadata.row_group(number)
                fitting = chunk_bytes(len(names)) * group.num_rows // max(group.total_byte_size, 1)
                size = max(1, min(fitting, _MOST_ROWS))
                batches = parquet.iter_batches(size, [number], [*found.values()], use_threads=False)
                cursor = RowCursor(map(pa.table, batches), row)
                for first in range(row, row + group.num_rows, size):
                    stop = min(first + size, row + group.num_rows)
                    load = functools.partial(_load, file, found, cursor, first, stop)
                    where = functools.partial(_place, file, first)
                    yield StoredRows(FilePosition(first), stop - first, load, parse, where)
                row += group.num_rows

    def _conform(self, file: File, column: Column, values: pa.Array) -> pa.Array:
        """Refuses values that are of another kind than those that decided the column's type."""
        expected, decided_by = self._types.get(column.name, (values.type, ""))
        if values.type == expected:
            return values
        dtype, shape = _kind(pa.field(column.name, values.type), file.path)
        first_dtype = _kind(pa.field(column.name, expected), decided_by)[0] or str
        alike = isinstance(dtype, torch.dtype) == isinstance(first_dtype, torch.dtype)
        fits = alike or dtype is None or column.name in self._options.dtypes
        if first_dtype == torch.bool and alike and column.name not in self._options.dtypes:
            fits = set(_flattened(values).unique().to_pylist()) <= {0, 1, None}
        if _is.is_temporal(expected) and _is.is_temporal(values.type):
            # The text of a time depends on its unit and its zone, so the first file's are kept.
            if (converted := _same_times(values, expected)) is not None:
                return converted
            fits = not _is.is_duration(expected)  # whose text is a bare count of units
        if not fits or (shape == ()) != (column.shape == ()):
            raise InputError(
                f"{file.path}: column {column.name!r} is of type {values.type}, unlike in "
                f"{decided_by}. Write the files alike, or convert the column with "
                f"dtypes={{{column.name!r}: ...}}."
            )
        return values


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


def _load(
    file: File, stored_names: dict[str, str], cursor: RowCursor, first: int, stop: int
) -> dict[str, pa.Array]:
    if not stored_names:
        return {}
    with _as_input_error(_place(file, first, 0)):
        if len(table := cursor.read(first, stop)) < stop - first:
            raise OSError("it holds fewer rows than its footer says")
    return {name: table.column(stored).combine_chunks() for name, stored in stored_names.items()}


@contextlib.contextmanager
def _opened(file: File) -> Iterator[pq.ParquetFile]:
    with file.open() as stream:
        with _as_input_error(file.path):
            parquet = pq.ParquetFile(
                stream,
                buffer_size=storage.BLOCK_BYTES // 16,  # or a whole row group is read at once
                pre_buffer=False,
                page_checksum_verification=True,
            )
        yield parquet


@contextlib.contextmanager
def _as_input_error(place: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(
            f"{place}: this cannot be read as Parquet ({error}). The file is corrupt, cut short "
            "or of another format."
        ) from error


def _column(name: str, sample: pa.Array, options: ColumnOptions, place: str) -> Column:
    dtype, shape = _kind(pa.field(name, sample.type), place)
    return options.column(name, dtype or str, _flattened(sample), shape)


def _flattened(values: pa.Array) -> pa.Array:
    while _is.is_nested(values.type):
        values = values.flatten()
    return values


def _kind(field: pa.Field, place: str) -> tuple[DType | None, tuple[int, ...] | None]:
    """The dtype and the shape that a field's values get. A field of nulls has no dtype."""
    stored = field.type
    shape: tuple[int, ...] | None = ()
    if _is.is_list(stored) or _is.is_large_list(stored):
        stored, shape = stored.value_type, None
    while shape is not None and _is.is_fixed_size_list(stored):
        stored, shape = stored.value_type, (*shape, stored.list_size)
    if _is.is_dictionary(stored):
        stored = stored.value_type
    if _is.is_null(stored):
        return None, shape
    if _is.is_boolean(stored):
        return torch.bool, shape
    if _is.is_integer(stored):
        return torch.int64, shape
    if _is.is_floating(stored) or _is.is_decimal(stored):
        return torch.float32, shape
    if not _is.is_nested(stored):
        if "binary" in str(stored):
            return bytes, shape
        if "string" in str(stored) or _is.is_temporal(stored):
            return str, shape
    raise InputError(
        f"{place}: column {field.name!r} is of type {field.type}, which a batch cannot hold. "
        "Flatten it, or leave it out with columns=[...]."
    )
