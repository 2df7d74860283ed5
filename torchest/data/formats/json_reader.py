"""Streaming JSON Lines files."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from torchest.core.errors import InputError, RecordError
from torchest.data.formats.column import Column
from torchest.data.formats.column_options import ColumnOptions
from torchest.data.formats.faults import Faults
from torchest.data.formats.header import Header
from torchest.data.formats.json_fields import JsonField, Kind, Literal, UnfitError
from torchest.data.formats.json_rows import JsonBlock, Repeating
from torchest.data.formats.lines import read_lines
from torchest.data.formats.once import warn_once
from torchest.data.formats.reader import FilePosition
from torchest.data.formats.storage import File
from torchest.data.formats.table_chunk import Stored, StoredRows
from torchest.data.formats.table_reader import Sample, TableReader
from torchest.data.formats.text_file import TextFile, check_encoding

_SAMPLE_BYTES = 1 << 19  # the blocks that hold this much of a file decide its columns


class JsonLinesReader(TableReader):
    """Files with a JSON object on each line. The first rows decide the keys and their types."""

    def __init__(self, files: list[File], options: ColumnOptions, encoding: str | None) -> None:
        check_encoding(encoding)
        self._encoding = encoding
        self._fields: dict[str, JsonField] = {}
        self._header: Header | None = None  # the keys in the first rows
        self._first_fault: RecordError | None = None
        self._reads_all_keys = options.columns is None  # until one that is left out is reported
        super().__init__(files, options, encoding)

    def _blocks(self, file: File, mark: FilePosition) -> Iterator[tuple[FilePosition, JsonBlock]]:
        text, row = TextFile(file, "JSON Lines", self._encoding), mark.row
        for lines in read_lines(text, mark.offset, mark.line):
            if (block := JsonBlock(text, lines)).size:
                yield FilePosition(row, lines.offset, lines.first), block
                row += block.size

    def _sample(self, file: File) -> Sample | None:
        rows, options = [], self._options
        for mark, block in self._blocks(file, FilePosition()):
            for row in block.objects():
                if isinstance(row, RecordError):
                    self._first_fault = self._first_fault or row
                else:
                    rows.append(row)
            if mark.offset + len(block.lines.text) >= _SAMPLE_BYTES and (rows or mark.row):
                break
        if not rows:
            return None
        header = Header([*dict.fromkeys(itertools.chain.from_iterable(rows))], file.path)
        declared = [name for name in options.defaults if name in options.dtypes]
        rare = [name for name in declared if name not in header and name not in file.partition()]
        header = Header([*header.names, *rare], file.path)
        self._header = self._header or header
        return Sample(header, True, functools.partial(self._infer_columns, header, rows))

    def _empty(self) -> InputError:
        return self._first_fault or InputError(f"{self.files[0].path} is empty: it has no rows.")

    def _infer_columns(
        self, header: Header, rows: list[dict[str, Any]], names: list[str]
    ) -> list[Column]:
        keys = {name: header.names[header.find(name)] for name in names}
        values = {name: [row.get(key) for row in rows] for name, key in keys.items()}
        kinds, bad = {name: Kind.of(own) for name, own in values.items()}, set()
        for name, kind in kinds.items():
            kind.check(name, header.place)
            if name not in self._options.dtypes:
                bad |= kind.strays(values[name])
        for name, kind in kinds.items():
            left_out = bad | kind.strays(values[name])
            good = [own for at, own in enumerate(values[name]) if at not in left_out]
            self._fields[name] = JsonField.infer(name, keys[name], kind, good, self._options)
        return [self._fields[name].column for name in names]

    def _rows(self, file: File, mark: FilePosition, names: Sequence[str]) -> Iterator[StoredRows]:
        for own, block in self._blocks(file, mark):
            load = functools.partial(self._as_written, file, block)
            if names is self._names:
                load = functools.partial(self._parse, file, block, not own.row)
            yield StoredRows(own, block.size, load, block.where)

    def _parse(self, file: File, block: JsonBlock, is_first: bool, names: Sequence[str]) -> Stored:
        fields = {name: self._fields[name] for name in names if name in self._fields}
        regular = block.regular_columns(fields, other_keys=False) if self._reads_all_keys else None
        if regular is None:
            self._report_other_key(block, {field.key for field in fields.values()})
            regular = block.regular_columns(fields, other_keys=True)
        columns, faults = (regular, Faults()) if regular else _parse_each(block, fields)
        for name, values in list(columns.items()):
            if values.null_count < len(values) or not len(values):
                continue
            if name in file.partition():
                del columns[name]
            elif is_first and name not in self._options.defaults:
                warn_once(
                    ("no values", name, self.files[0]),
                    f"{file.path}: none of the first {len(values):,} rows has a value for "
                    f"{fields[name].key!r}. If that is right, pass defaults={{{name!r}: ...}}.",
                )
        return columns, faults

    def _report_other_key(self, block: JsonBlock, keys: set[str]) -> None:
        for at, row in enumerate(block.objects() if self._reads_all_keys else ()):
            if isinstance(row, dict) and (others := [key for key in row if key not in keys]):
                self._reads_all_keys = False
                warn_once(
                    ("keys", self.files[0]),
                    f"{block.where(at)}: the key {others[0]!r:.60} is left out, as is any other "
                    "that the first rows lack. To read it, name it in both dtypes= and defaults=. "
                    "If it is not needed, choose the others with columns=[...].",
                )
                return

    def _as_written(self, file: File, block: JsonBlock, names: Sequence[str]) -> Stored:
        """The columns `names`, each in the type that its values in this block need."""
        rows, header = [], self._header or Header([], file.path)
        for row in block.objects():
            if isinstance(row, RecordError):
                raise row
            rows.append(row)
        return {
            name: _array([row.get(header.names[at]) for row in rows], name, file)
            for name, at in self._locate(file, header, names).items()
        }, Faults()


def _parse_each(block: JsonBlock, fields: dict[str, JsonField]) -> Stored:
    rows, faults = [], Faults()
    for at, row in enumerate(block.objects()):
        try:
            rows.append(_converted(row, fields, functools.partial(block.where, at)))
        except RecordError as error:
            faults.add(at, str(error))
    by_column = zip(*rows, strict=True) if rows else [()] * len(fields)
    columns = zip(fields.items(), by_column, strict=True)
    return {name: pa.array(own, field.stored_type) for (name, field), own in columns}, faults


def _converted(
    row: dict[str, Any] | RecordError, fields: dict[str, JsonField], where: Callable[[], str]
) -> list[Any]:
    if isinstance(row, RecordError):
        raise row
    values = []
    for field in fields.values():
        if isinstance(row, Repeating) and field.key in row.repeated:
            raise RecordError(f"{where()}: this object has the key {field.key!r} twice. Keep one.")
        try:
            values.append(field.convert(value := row.get(field.key)))
        except UnfitError as error:
            raise field.column.bad_cell(where(), value, str(error)) from None
    return values


def _array(values: list[Any], name: str, file: File) -> pa.Array:
    try:
        return pa.array(_plain(values))
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        if {int, type(None)}.issuperset(map(type, values)):
            with contextlib.suppress(pa.ArrowException):
                return pa.array(values, pa.decimal128(38))
        raise InputError(
            f"{file.path}: the values of {name!r} have no single type ({error}). Write them alike."
        ) from None


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, dict):
        return {key: _plain(own) for key, own in value.items()}
    return float(value) if isinstance(value, Literal) else value
