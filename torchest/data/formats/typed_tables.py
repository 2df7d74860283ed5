"""Tables that carry their own types. Arrow and pandas tables in memory are read here."""

from typing import Any

import numpy as np
import pyarrow as pa
import torch

from torchest.core.errors import ConfigTypeError, InputError
from torchest.core.flat import FlatText, Ragged
from torchest.core.nest import object_array
from torchest.data.features import DType
from torchest.data.formats.column import Column
from torchest.data.formats.column_options import ColumnOptions
from torchest.data.formats.header import Header
from torchest.data.formats.reader import batch_of
from torchest.data.formats.table_part import flat_column
from torchest.data.formats.table_reader import flattened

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
    where, arrays = "The table, row {} (counting from 0)".format, {}
    for name, values in stored.items():
        column = typed_column(name, values, options, "The table")
        arrays[name] = _objects(column.finish(values, where))
    return batch_of(arrays, options.label)


def _objects(values: pa.Array) -> np.ndarray:
    column = flat_column(values)
    if isinstance(column, Ragged):
        return object_array(column.to_objects())
    if isinstance(column, FlatText):
        encoded = flattened(values).dictionary_encode()  # so that equal cells share one object
        distinct = encoded.dictionary.to_numpy(zero_copy_only=False)
        return distinct[encoded.indices.to_numpy()].reshape(column.shape)
    return column


def typed_column(name: str, sample: pa.Array, options: ColumnOptions, place: str) -> Column:
    """The column that starts with `sample`."""
    dtype, shape = kind_of(pa.field(name, sample.type), place)
    return options.column(name, dtype or str, flattened(sample), shape)


def kind_of(field: pa.Field, place: str) -> tuple[DType | None, tuple[int, ...] | None]:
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
