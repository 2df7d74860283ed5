"""Tables that carry their own types: Parquet files, and Arrow and pandas tables in memory."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from torchest.core.errors import ConfigTypeError, InputError
from torchest.data.features import DType
from torchest.data.formats import storage
from torchest.data.formats.columns import Column, Header, Selection
from torchest.data.formats.reader import Chunk, Mark, Reader, batch_of, block_of
from torchest.data.formats.storage import File

_MOST_ROWS = 16_384  # in a chunk; a well-packed file's bytes say little about its rows' size
_is = pa.types


def read_table(table: Any, selection: Selection) -> Any:
    """All rows of an Arrow table, as one batch."""
    if not (hasattr(table, "__arrow_c_stream__") or isinstance(table, pa.RecordBatch)):
        raise ConfigTypeError(f"from_arrow takes an Arrow table, not a {type(table).__name__}.")
    table = pa.table(table)
    header = Header(table.column_names, "The table")
    arrays = {
        column.name: column.to_numpy(
            table.column(header.find(column.name)).combine_chunks(),
            lambda row: f"The table, row {row} (counting from 0)",
        )
        for column in _columns(table.schema, header, selection)
    }
    return batch_of(arrays, selection.label)


def frame_to_table(frame: Any, selection: Selection) -> pa.Table:
    """The selected columns of a pandas frame, without its index."""
    if not hasattr(frame, "iloc") or not hasattr(frame, "columns"):
        raise ConfigTypeError(f"from_pandas takes a DataFrame, not a {type(frame).__name__}.")
    header = Header([str(name) for name in frame.columns], "The table")
    arrays = {}
    for name in dict.fromkeys([*selection.names(header), *selection.dtypes, *selection.defaults]):
        try:
            arrays[name] = pa.array(frame.iloc[:, header.find(name)], from_pandas=True)
        except pa.ArrowException as error:
            raise InputError(
                f"Column {name!r} has no single type ({error}). Convert it with astype(), or "
                "leave it out with columns=[...]."
            ) from None
    return pa.table(arrays)


class ParquetReader(Reader):
    """Parquet files. The first one's schema decides the types."""

    def __init__(self, files: list[File], selection: Selection) -> None:
        super().__init__(files, selection.label)
        with _opened(files[0]) as parquet:
            schema = parquet.schema_arrow
        index = (schema.pandas_metadata or {}).get("index_columns", ())
        # pandas stores a shuffled frame's nameless index as a column, which is no feature.
        names = ["" if n in index and n.startswith("__index_level_") else n for n in schema.names]
        self._columns = _columns(schema, Header(names, files[0].path), selection)
        self._declared = set(selection.dtypes)

    def chunks(self, file: File, mark: Mark) -> Iterator[Chunk]:
        # The footer holds the row counts, so starting from the top costs nothing.
        with _opened(file) as parquet:
            names, row = self._stored_names(file, parquet.schema_arrow), 0
            for number in range(parquet.num_row_groups):
                group = parquet.metadata.row_group(number)
                fitting = storage.BLOCK_BYTES * group.num_rows // max(group.total_byte_size, 1)
                size = max(1, min(fitting, _MOST_ROWS))
                batches = parquet.iter_batches(size, [number], names, use_threads=False)
                cursor = _Cursor(batches, row)
                for first in range(row, row + group.num_rows, size):
                    stop = min(first + size, row + group.num_rows)
                    load = functools.partial(self._load, file, names, cursor, first, stop)
                    yield Chunk(Mark(first), stop - first, load)
                row += group.num_rows

    def _stored_names(self, file: File, schema: pa.Schema) -> list[str]:
        header = Header(schema.names, file.path)
        fields = [schema.field(header.find(column.name)) for column in self._columns]
        for column, field in zip(self._columns, fields, strict=True):
            dtype, shape = _kind(field, file.path)
            alike = isinstance(dtype, torch.dtype) == isinstance(column.dtype, torch.dtype)
            cast = alike or dtype is None or column.name in self._declared
            if not cast or (shape == ()) != (column.shape == ()):
                raise InputError(
                    f"{file.path}: column {column.name!r} is of type {field.type}, unlike in "
                    f"{self.files[0].path}. Write the files alike, or convert the column with "
                    f"dtypes={{{column.name!r}: ...}}."
                )
        return [field.name for field in fields]

    def _load(
        self, file: File, names: list[str], cursor: "_Cursor", first: int, stop: int
    ) -> np.ndarray:
        def where(row: int) -> str:
            return f"{file.path}, row {first + row} (counting from 0)"

        with _explained(where(0)):
            table = cursor.read(first, stop)
        return block_of(
            {
                column.name: column.to_numpy(table.column(name).combine_chunks(), where)
                for column, name in zip(self._columns, names, strict=True)
            }
        )


class _Cursor:
    """Hands out rising ranges of rows from record batches, whatever their sizes are."""

    def __init__(self, batches: Iterator[pa.RecordBatch], row: int) -> None:
        self._batches, self._row = batches, row
        self._held: list[pa.RecordBatch] = []

    def read(self, start: int, stop: int) -> pa.Table:
        while True:
            while self._held and self._row + len(self._held[0]) <= start:
                self._row += len(self._held.pop(0))
            if self._row + sum(map(len, self._held)) >= stop:
                return pa.Table.from_batches(self._held).slice(start - self._row, stop - start)
            if (batch := next(self._batches, None)) is None:
                raise OSError("it holds fewer rows than its footer says")
            self._held.append(batch)


@contextlib.contextmanager
def _opened(file: File) -> Iterator[pq.ParquetFile]:
    with file.open() as stream:
        with _explained(file.path):
            parquet = pq.ParquetFile(
                stream,
                buffer_size=storage.BLOCK_BYTES // 16,  # or a whole row group is read at once
                pre_buffer=False,
                page_checksum_verification=True,
            )
        yield parquet


@contextlib.contextmanager
def _explained(place: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(
            f"{place}: this cannot be read as Parquet ({error}). The file is corrupt, cut short "
            "or of another format."
        ) from error


def _columns(schema: pa.Schema, header: Header, selection: Selection) -> list[Column]:
    columns = []
    for name in selection.names(header):
        dtype, shape = _kind(schema.field(header.find(name)), header.place)
        columns.append(selection.column(name, dtype or str, shape))
    return columns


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
