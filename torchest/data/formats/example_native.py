"""The parser of examples in C. It declines what is unusual or wrong, by returning None."""

import itertools
import math
import operator
from typing import Any, NamedTuple

import numpy as np
import torch

from torchest.core import native, protobuf
from torchest.core.flat import FlatText, Ragged
from torchest.core.nest import object_array
from torchest.core.spans import is_utf8
from torchest.data.features import FixedLenFeature, VarLenFeature, numpy_dtype
from torchest.data.formats.example_schema import (
    BYTES,
    FLOATS,
    AnyFeature,
    ParsedColumns,
    Spec,
    filler,
    list_kind,
    ragged_steps,
)
from torchest.data.formats.reader import FlatColumn

_Arrays = tuple[bytearray, bytearray, bytearray, bytearray]  # the vectors of a column in C
_INT64, _FLOAT32 = np.dtype(np.int64), np.dtype(np.float32)
_SIGNATURE = operator.attrgetter("signature")
_KEPT_PLANS = 64


class _DeclinedError(ValueError):
    """A value does not fit its dtype."""


class _Request(NamedTuple):
    """A column as the extension is asked for it. See `Column` in examples.c."""

    name: bytes
    kind: int
    listed: bool
    size: int
    fixed: bool
    fallback: bytes | None


class _NativeColumn:
    """Asks the extension for one feature, and reads its answer."""

    def __init__(self, name: str, feature: AnyFeature, listed: bool) -> None:
        self.name, self.listed, self._dtype = name, listed, feature.dtype
        kind = list_kind(feature.dtype)
        self._stored = None if kind == BYTES else _FLOAT32 if kind == FLOATS else _INT64
        self._wanted = numpy_dtype(feature.dtype)
        self._shape: tuple[int, ...] | None = None  # of a record's values
        size, fixed = 1, False
        fallback: bytes | None = b""
        if isinstance(feature, FixedLenFeature):
            self._shape, size, fixed = feature.shape, math.prod(feature.shape), True
            fallback = _default_list(feature)
        elif not isinstance(feature, VarLenFeature):
            self._shape, size, fixed = (-1, *feature.shape), math.prod(feature.shape), listed
            fallback = b"" if feature.allow_missing else None
        self._is_as_stored = self._wanted is self._stored and isinstance(feature, FixedLenFeature)
        self.request = _Request(name.encode(), kind, listed, size, fixed, fallback)

    def batch(self, arrays: _Arrays) -> FlatColumn:
        data, ends, cell_ends, row_ends = arrays
        values = self._text(data, ends) if self._stored is None else self._numbers(data)
        if not self.request.fixed:
            cells = Ragged(values, np.frombuffer(cell_ends, _INT64))
            return ragged_steps(cells, np.frombuffer(row_ends, _INT64)) if self.listed else cells
        if self.listed:
            return Ragged(values, np.frombuffer(row_ends, _INT64) * self.request.size)
        return values.reshape(-1, *self._shape) if self._shape else values

    def single(self, arrays: _Arrays) -> Any:
        """The value of the only record, as the user sees it."""
        data, ends, cell_ends, _ = arrays
        if self._stored is not None:
            if self._shape is not None:
                if self._is_as_stored:
                    return torch.from_numpy(np.ndarray(self._shape, self._stored, data))
                return torch.from_numpy(self._numbers(data).reshape(self._shape))
            items = self._numbers(data).tolist()
        else:
            convert: Any = bytearray.decode if self._dtype is str else bytes
            if self._shape == ():
                return convert(data)
            items = [convert(data)] if len(ends) == 16 else list(map(convert, _split(data, ends)))
            if self._shape is not None:
                return object_array(items).reshape(self._shape)
        return _split(items, cell_ends) if self.listed else items

    def _numbers(self, data: bytearray) -> np.ndarray:
        values = np.frombuffer(data, self._stored)
        if self._wanted is self._stored:
            return values
        converted = values.astype(self._wanted)
        if self._stored is _INT64 and (converted != values).any():
            raise _DeclinedError
        return converted

    def _text(self, data: bytearray, ends: bytearray) -> FlatText:
        text = FlatText.of(data, np.frombuffer(ends, _INT64), str if self._dtype is str else bytes)
        if self._dtype is str and not data.isascii() and not is_utf8(text):
            raise _DeclinedError
        return text


def _split(items: Any, ends: bytearray) -> list[Any]:
    return [items[start:stop] for start, stop in itertools.pairwise(memoryview(ends).cast("q"))]


def _default_list(feature: FixedLenFeature) -> bytes | None:
    """The default as a serialized value list, if there is one and such a list can hold it."""
    if feature.default_value is None:
        return None
    values = filler(feature)
    if isinstance(values, FlatText):
        items = FlatText(values.data, values.starts, values.stops, bytes).to_objects()
        return b"".join(protobuf.bytes_field(1, item) for item in items)
    if values.dtype.kind != "f":
        return protobuf.bytes_field(1, b"".join(map(protobuf.varint, values.tolist())))
    with np.errstate(over="ignore"):
        stored = values.astype(_FLOAT32)
    exact = np.array_equal(stored, values, equal_nan=True)
    return protobuf.bytes_field(1, stored.tobytes()) if exact else None


_Plan = tuple[list[_NativeColumn], tuple[_Request, ...]]
_plans: dict[tuple[Any, ...], _Plan] = {}


def _plan(features: Spec, lists: Spec) -> _Plan:
    """The columns of a spec. They are kept, since the same spec comes with every record."""
    signatures = map(_SIGNATURE, (*features.values(), *lists.values()))
    key = (len(features), *features, *lists, *signatures)
    if (plan := _plans.get(key)) is None:
        columns = [_NativeColumn(*entry, False) for entry in features.items()]
        columns += [_NativeColumn(*entry, True) for entry in lists.items()]
        if len(_plans) >= _KEPT_PLANS:
            _plans.clear()
        plan = _plans[key] = columns, tuple(column.request for column in columns)
    return plan


def _parse(spans: Any, features: Spec, feature_lists: Spec | None, read: Any) -> Any:
    if not (loops := native.loops()):
        return None
    columns, requests = _plan(features, feature_lists or {})
    if (found := loops.parse_examples(spans, requests, feature_lists is not None)) is None:
        return None
    parsed: tuple[dict[str, Any], dict[str, Any]] = {}, {}
    try:
        for column, arrays in zip(columns, found, strict=True):
            parsed[column.listed][column.name] = read(column, arrays)
    except (_DeclinedError, UnicodeDecodeError):
        return None
    return parsed


def parse(records: FlatText, features: Spec, feature_lists: Spec | None) -> ParsedColumns | None:
    """The columns of `records`, which are SequenceExamples unless `feature_lists` is None."""
    parsed = _parse(records.arrays(), features, feature_lists, _NativeColumn.batch)
    return parsed and ParsedColumns(*parsed)


def parse_single(
    record: bytes, features: Spec, feature_lists: Spec | None
) -> tuple[dict[str, Any], dict[str, Any]] | None:
    """The features and the feature lists of one record, as the user sees them."""
    spans = record, bytes(8), len(record).to_bytes(8, "little")
    return _parse(spans, features, feature_lists, _NativeColumn.single)
