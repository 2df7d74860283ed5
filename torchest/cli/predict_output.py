"""Writing what `torchest predict` finds as JSON Lines, CSV or Parquet."""

import contextlib
import csv
import io
import json
import logging
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from types import SimpleNamespace
from typing import IO, Any, NamedTuple

import fsspec.compression
import fsspec.utils
import numpy as np

from torchest.cli.output import jsonable
from torchest.core import files, nest
from torchest.core.errors import ConfigError, import_extra
from torchest.core.nest import object_array

logger = logging.getLogger(__name__)

Columns = dict[str, Any]

FORMATS = ("csv", "tsv", "jsonl", "parquet")

_FORMAT_OF_SUFFIX = {"csv": "csv", "tsv": "tsv", "parquet": "parquet", "pq": "parquet"}
_NOT_WRITTEN = re.compile(
    r"xlsx?|ods|arrow|feather|orc|avro|tfrecords?|np[yz]|pt|pkl|pickle|h5|hdf5|db|sqlite|xml|"
    r"zip|tar|tgz|7z|zstd?|lz4|snappy|br"
)
_JSON_LITERAL = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?|true|false")
# Cells that a spreadsheet would evaluate as formulas. Signed numbers are excluded.
_FORMULA = re.compile(r"(?![+-][0-9]*[.,]?[0-9]+([eE][+-]?[0-9]+)?\Z)([\t\r]|\s*[=+@-])")


class Kept(NamedTuple):
    """A column that is copied from the input.

    Attributes:
        values: An Arrow array of the values as they are stored.
        numeric: Whether they are CSV cells that the model read as numbers or booleans.
    """

    values: Any
    numeric: bool


def count_rows(column: Any) -> int | None:
    """The rows of a kept column or a prediction, or None if it has none."""
    return len(column.values) if isinstance(column, Kept) else nest.leaf_rows(column)


class PredictionWriter:
    """Standard output, or a file whose name gives its format and its compression."""

    def __init__(self, path: str | None, form: str | None, escape_formulas: bool) -> None:
        name = files.split(path or "")[1].lower()
        self._path, self._escape_formulas, self._escaped = path, escape_formulas, 0
        self._header: tuple[str, ...] | None = None
        self._compression = None if name.endswith(".zip") else fsspec.utils.infer_compression(name)
        suffix = os.path.splitext(os.path.splitext(name)[0] if self._compression else name)[1][1:]
        if form is None and _NOT_WRITTEN.fullmatch(suffix):
            raise ConfigError(
                f"{path}: .{suffix} files are not written. End the name in .csv, .tsv, .jsonl or "
                ".parquet, with .gz, .bz2 or .xz after it if you like, or give --format."
            )
        self._format = form or _FORMAT_OF_SUFFIX.get(suffix, "jsonl")
        self._delimiter = "\t" if self._format == "tsv" else ","
        if self._format == "parquet" and path is None:
            raise ConfigError("Parquet is not written to standard output. Give --output.")

    @property
    def is_file(self) -> bool:
        """Whether the output is an ordinary file or an object, and no pipe or terminal."""
        if self._path is None:
            return False
        fs, inner = files.locate(self._path)
        if fs.isdir(inner):
            raise ConfigError(f"--output must name a file, but {self._path} is a folder.")
        return not (files.is_local(self._path) and os.path.exists(inner)) or os.path.isfile(inner)

    def write(self, tables: Iterable[Columns]) -> None:
        """Writes batches of rows. A file appears only if all of them were written."""
        self._write(self._path, self._compression, tables)
        self._warn_of_escapes()

    def write_part(self, path: str, tables: Iterable[Columns], first_part: str | None) -> None:
        """Writes one part of the output. Compressed streams can be put end to end."""
        if first_part is not None and self._format in ("csv", "tsv") and self._header is None:
            with fsspec.open(
                first_part, "rt", self._compression, "utf-8", "surrogateescape", newline=""
            ) as file:
                self._header = tuple(next(csv.reader(file, delimiter=self._delimiter)))
        self._write(path, None if self._format == "parquet" else self._compression, tables)

    def join(self, parts: Sequence[str]) -> None:
        """Makes the output of `parts`. It appears only if all of it was written."""
        assert self._path is not None
        if not parts:
            self._write(self._path, self._compression, [])
        elif self._format == "parquet":
            with _created(self._path, self._compression) as file:
                _write_row_groups(file, _stored_row_groups(parts))
        else:
            with _created(self._path, None) as file:
                for part in parts:
                    with files.open_file(part) as source:
                        shutil.copyfileobj(source, file)
        self._warn_of_escapes()

    def _write(self, path: str | None, compression: str | None, tables: Iterable[Columns]) -> None:
        with contextlib.ExitStack() as stack:
            stream: IO[str] = sys.stdout
            if path is not None:
                file = stack.enter_context(_created(path, compression))
                if self._format == "parquet":
                    _write_row_groups(file, map(_as_arrow, _row_groups(tables)))
                    return
                text = io.TextIOWrapper(file, "utf-8", "surrogateescape", newline="")
                stream = stack.enter_context(text)
            (_write_json_lines if self._format == "jsonl" else self._write_csv)(stream, tables)

    def _warn_of_escapes(self) -> None:
        if self._escaped:
            logger.warning(
                "%d cells start like a formula, and were written with ' in front so that a "
                "spreadsheet shows them as text. Give --raw-cells to leave them as they are.",
                self._escaped,
            )

    def _write_csv(self, stream: IO[str], tables: Iterable[Columns]) -> None:
        # The writer quotes a cell with a carriage return only if its own line end has one.
        lines = SimpleNamespace(write=lambda line: stream.write(line.removesuffix("\r\n") + "\n"))
        writer = csv.writer(lines, delimiter=self._delimiter)
        for table in tables:
            parts = [part for item in table.items() for part in self._flatten_column(*item)]
            names, cells = zip(*parts, strict=True)
            if self._header is None:
                if len(set(names)) < len(names):
                    raise ConfigError("Two CSV columns would share a name. Use --format jsonl.")
                self._header = tuple(map(self._cell, names))
                writer.writerow(self._header)
            if [name.lstrip("'") for name in names] != [name.lstrip("'") for name in self._header]:
                raise ConfigError(
                    "The predictions' widths differ between batches. Use --format jsonl."
                )
            writer.writerows(zip(*cells, strict=True))

    def _flatten_column(self, name: str, column: Any) -> Iterator[tuple[str, Iterable[str]]]:
        """A CSV column for each value in a row of `column`. A ragged row is one cell, of JSON."""
        if isinstance(column, Kept):
            column = _kept_array(column.values)
        array = object_array(column) if isinstance(column, list) else column
        flat = array.reshape(len(column), -1)
        for place, values in enumerate(flat.T):
            cells = map(self._cell, values) if flat.dtype.kind in "OSU" else values.astype(str)
            yield name if flat.shape[1] == 1 else f"{name}_{place}", cells

    def _cell(self, value: Any) -> str:
        if value is None:
            return ""
        if not isinstance(text := jsonable(value), str) or isinstance(value, Decimal):
            return _json(value)
        if self._escape_formulas and _FORMULA.match(text):
            self._escaped += 1
            return "'" + text
        return text


def _kept_array(values: Any) -> np.ndarray:
    """An Arrow array's values, with no number rounded and None for a missing one."""
    import pyarrow as pa

    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if pa.types.is_temporal(values.type):
        values = values.cast(pa.string())
    if pa.types.is_primitive(values.type) and not values.null_count:
        return values.to_numpy(zero_copy_only=False)
    fixed = pa.types.is_fixed_size_list(values.type) and not values.null_count
    return np.array(values.to_pylist(), object) if fixed else object_array(values.to_pylist())


def _json(value: Any) -> str:
    """JSON in which a decimal keeps every digit."""
    if isinstance(value, list) and not all(isinstance(item, (float, int, str)) for item in value):
        return f"[{', '.join(map(_json, value))}]"
    return f"{value:f}" if isinstance(value, Decimal) else json.dumps(jsonable(value))


def _json_number(cell: str | None) -> str:
    """A CSV cell that was read as a number, spelled as it was."""
    if not cell:
        return "null"
    return cell.lower() if _JSON_LITERAL.fullmatch(cell.lower()) else json.dumps(cell)


def _json_values(column: Any) -> Iterable[str]:
    if not isinstance(column, Kept):
        return map(json.dumps, jsonable(column))
    return map(_json_number if column.numeric else _json, _kept_array(column.values).tolist())


def _write_json_lines(stream: IO[str], tables: Iterable[Columns]) -> None:
    for table in tables:
        keys = [f"{json.dumps(name)}: " for name in table]
        for row in zip(*map(_json_values, table.values()), strict=True):
            stream.write("{" + ", ".join(map(str.__add__, keys, row)) + "}\n")


def _as_arrow(group: list[Columns]) -> Any:
    pa = import_extra("pyarrow", "data")

    def array(column: Any) -> Any:
        if isinstance(column, Kept):
            return column.values
        if isinstance(column, list) or column.ndim == 1:
            return pa.array(column)
        offsets = np.arange(len(column) + 1) * column.shape[1]
        return pa.ListArray.from_arrays(offsets, array(column.reshape(-1, *column.shape[2:])))

    parts = [pa.table({name: array(v) for name, v in one.items()}) for one in group]
    return pa.concat_tables(parts, promote_options="permissive")


def _stored_row_groups(parts: Sequence[str]) -> Iterator[Any]:
    pa, pq = import_extra("pyarrow", "data"), import_extra("pyarrow.parquet", "data")
    schemas = []
    for part in parts:
        with files.open_file(part) as file:
            schemas.append(pq.read_schema(file))
    schema = pa.unify_schemas(schemas, promote_options="permissive")
    for part in parts:
        with files.open_file(part) as file:
            stored = pq.ParquetFile(file)
            yield from (stored.read_row_group(n).cast(schema) for n in range(stored.num_row_groups))


def _write_row_groups(file: IO[bytes], groups: Iterable[Any]) -> None:
    pa, pq = import_extra("pyarrow", "data"), import_extra("pyarrow.parquet", "data")
    with contextlib.ExitStack() as stack:
        writer = None
        try:
            for table in groups:
                writer = writer or stack.enter_context(pq.ParquetWriter(file, table.schema))
                writer.write_table(table.cast(writer.schema))
        except pa.ArrowException as error:
            raise ConfigError(
                f"A column does not keep to one Parquet type ({error}). Use --format jsonl."
            ) from None
        if writer is None:
            pq.write_table(pa.table({}), file)


def _row_groups(tables: Iterable[Columns], values: int = 1 << 20) -> Iterator[list[Columns]]:
    """Enough batches at a time to hold about `values` values."""
    group, held = [], 0
    for table in tables:
        group.append(table)
        held += sum(getattr(c, "size", 0) or count_rows(c) or 0 for c in table.values())
        if held >= values:
            yield group
            group, held = [], 0
    if group:
        yield group


@contextlib.contextmanager
def _created(path: str, compression: str | None) -> Iterator[IO[bytes]]:
    """A file that appears only if all of it was written."""
    (fs, inner), compress = files.locate(path), fsspec.compression.compr[compression]
    try:
        files.make_folder(files.split(path)[0])
        opened = _local_file(inner) if files.is_local(path) else _remote_file(fs, inner)
        with opened as file, compress(file, mode="w") as stream:
            yield stream
    except OSError as error:
        raise ConfigError(f"Could not write {path}: {error.strerror or error}.") from error


@contextlib.contextmanager
def _local_file(path: str) -> Iterator[IO[bytes]]:
    """Writes beside `path` and renames. fsspec's move from /tmp would not be atomic."""
    if os.path.exists(path) and not os.path.isfile(path):  # a rename would replace a pipe
        with open(path, "wb") as file:
            yield file
        return
    folder, name = os.path.split(target := os.path.realpath(path))  # a link stays a link
    with tempfile.TemporaryDirectory(prefix=".predict-", dir=folder) as scratch:
        with open(os.path.join(scratch, name), "wb") as file:
            yield file
        os.replace(file.name, target)


@contextlib.contextmanager
def _remote_file(fs: Any, path: str) -> Iterator[IO[bytes]]:
    file = fs.open(path, "wb", autocommit=False)
    try:
        with file:
            yield file
        file.commit()
    except BaseException:
        file.discard()
        raise
