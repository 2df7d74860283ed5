"""Files of named columns: deciding the columns once, and finding them in each file."""

import abc
import itertools
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa
import torch

from torchest.core.errors import InputError
from torchest.data.formats import storage
from torchest.data.formats.column import Column
from torchest.data.formats.column_options import ColumnOptions
from torchest.data.formats.header import Header
from torchest.data.formats.reader import Chunk, FilePosition, FormatReader
from torchest.data.formats.storage import File
from torchest.data.formats.table_chunk import StoredRows, TableChunk
from torchest.data.formats.table_part import TableLayout


class Sample(NamedTuple):
    """The start of a file. `columns(names)` infers the types of those columns."""

    header: Header
    has_rows: bool
    columns: Callable[[list[str]], list[Column]]


def flattened(values: pa.Array) -> pa.Array:
    """The single values in a column that may hold lists."""
    while pa.types.is_nested(values.type):
        values = values.flatten()
    return values


class RowCursor:
    """Reads increasing ranges of rows from a series of tables of any sizes."""

    def __init__(self, tables: Iterator[pa.Table], row: int = 0) -> None:
        self._tables, self._held, self._end = tables, pa.table({}), row

    def read(self, start: int, stop: int) -> pa.Table:
        """The rows from `start` to `stop`, or fewer if the tables end."""
        while True:
            self._held = self._held[max(0, len(self._held) - (self._end - start)) :]
            if self._end >= stop or (table := next(self._tables, None)) is None:
                return self._held[: stop - start]
            parts = [self._held, table] if self._held else [table]
            self._held = pa.concat_tables(parts, promote_options="permissive")
            self._end += len(table)


def chunk_bytes(columns: int) -> int:
    """The size of a chunk. Each costs a few calls per column, so wide tables get larger ones."""
    return storage.BLOCK_BYTES * min(max(columns // 256, 1), 64)


class TableReader(FormatReader):
    """Files of named columns. The first file with rows in a column decides its type."""

    def __init__(self, files: list[File], options: ColumnOptions, settings: object = None) -> None:
        super().__init__(files, options.label, settings)
        self._options = options
        samples = filter(None, map(self._sample, files))
        if (first := next(samples, None)) is None:
            raise self._empty()
        named, folders = options.named(), files[0].partition()
        keys = [*files[0].partition(found_only=True), *(name for name in named if name in folders)]
        keys = [key for key in dict.fromkeys(keys) if key not in first.header]
        later = [name for name in options.defaults if name not in first.header and name not in keys]
        offered = Header([*first.header.names, *keys, *later], first.header.place)
        self._names = options.names(offered)

        columns = {key: self._partition_column(key) for key in keys}
        pending = [name for name in dict.fromkeys([*self._names, *later]) if name not in columns]
        for sample in itertools.chain([first], samples):
            found = sample.header.locate(pending, files[0])
            columns.update((column.name, column) for column in sample.columns(list(found)))
            if not (pending := [n for n in pending if n not in found or not sample.has_rows]):
                break
        if absent := [name for name in pending if name not in columns]:
            raise first.header.missing(absent[0])
        self._columns = [columns[name] for name in self._names]
        self.layout = TableLayout(self._columns, self.label)

    @abc.abstractmethod
    def _sample(self, file: File) -> Sample | None:
        """The start of `file`, or None if it has not even a header."""

    @abc.abstractmethod
    def _rows(self, file: File, mark: FilePosition, names: Sequence[str]) -> Iterator[StoredRows]:
        """The columns `names` in the rest of `file`, from `mark` or from some earlier row."""

    def _empty(self) -> InputError:
        """The error for files of which none has a sample."""
        return InputError(f"{self.files[0].path} is empty: it has neither a header nor rows.")

    @property
    def schema(self) -> Mapping[str, Hashable]:
        return {column.name: column.delivered for column in self._columns}

    def chunks(self, file: File, mark: FilePosition) -> Iterator[Chunk]:
        for rows in self._rows(file, mark, self._names):
            yield Chunk(rows.mark, rows.size, TableChunk(file, rows, self.layout).load)

    def stored(self, names: Sequence[str]) -> RowCursor:
        """The columns `names` as the files hold them, with no type or default applied."""

        def tables(file: File) -> Iterator[pa.Table]:
            folders = file.partition()
            for rows in self._rows(file, FilePosition(), names):
                constants = {name: pa.repeat(folders.get(name), rows.size) for name in names}
                columns, faults = rows.load(names)
                faults.span(0, rows.size)
                yield pa.table(constants | columns)

        return RowCursor(itertools.chain.from_iterable(map(tables, self.files)))

    def _locate(self, file: File, header: Header, names: Sequence[str]) -> dict[str, int]:
        """Where `names` are in `header`. A folder's name or a default must supply the others."""
        found, folders = header.locate(names, self.files[0]), file.partition()
        for name in names:
            if name not in found and name not in folders and name not in self._options.defaults:
                fix = f"If only some files have it, pass defaults={{{name!r}: ...}}."
                raise InputError(f"{header.missing(name)} {fix if self.files[1:] else ''}".strip())
        return found

    def _partition_column(self, key: str) -> Column:
        """int64 if every folder's value is an integer without leading zeros, otherwise text."""
        values = {file.partition().get(key) for file in self.files}
        if isinstance(self._options.defaults.get(key), int):
            values.discard(None)
        integers = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", value or "") for value in values)
        return self._options.column(key, torch.int64 if integers else str)
