"""`tf.Example`: parsing a batch of them, and writing one.

An Example (field 1) holds a map (field 1) from a name (1) to a Feature (2). A Feature holds a list
of bytes (1), of floats (2) or of int64s (3), and the list's values are its field 1.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from torchest.core import protobuf
from torchest.core.errors import ConfigTypeError, InputError
from torchest.core.nest import object_array
from torchest.data.features import (
    DType,
    Feature,
    FixedLenFeature,
    FixedLenSequenceFeature,
    VarLenFeature,
    dtype_name,
    numpy_dtype,
)
from torchest.data.formats import rounding
from torchest.data.formats.protobuf_batch import Buffer, MalformedError, Spans, refuse
from torchest.data.formats.reader import RowLocator, batch_of

Spec = Mapping[str, FixedLenFeature | VarLenFeature | FixedLenSequenceFeature]

_BYTES, _FLOATS, _INTEGERS = 1, 2, 3
_LIST_NAMES = {_BYTES: "bytes", _FLOATS: "floats", _INTEGERS: "integers"}
_STORED_TYPES: dict[int, DType] = {_BYTES: bytes, _FLOATS: torch.float32, _INTEGERS: torch.int64}
_UNPACKED = {_BYTES: protobuf.BYTES, _FLOATS: protobuf.FIXED32, _INTEGERS: protobuf.VARINT}


def parse_example(serialized: Iterable[bytes], features: Spec) -> dict[str, Any]:
    """Parses a batch of serialized `tf.Example`s into a dict with the keys of `features`."""
    check_spec(features)
    several = isinstance(serialized, Iterable) and not isinstance(serialized, (bytes, str))
    records = list(serialized) if several else [None]
    if not all(isinstance(record, (bytes, bytearray)) for record in records):
        raise ConfigTypeError(
            f"parse_example takes a list of bytes, one for each example, not {serialized!r:.60}."
        )
    return batch_of(parse_columns(records, features, "Example {} of the batch".format), None)


def check_spec(features: Spec) -> None:
    """Refuses anything but a dict from names to features."""
    kinds = (FixedLenFeature, VarLenFeature, FixedLenSequenceFeature)
    entries = features.items() if isinstance(features, Mapping) else ()
    if not entries or not all(isinstance(k, str) and isinstance(v, kinds) for k, v in entries):
        raise ConfigTypeError(
            "features must be a dict from names to te.data.FixedLenFeature or VarLenFeature, but "
            f"is {features!r:.80}."
        )


def parse_columns(records: list[Any], features: Spec, where: RowLocator) -> dict[str, np.ndarray]:
    """An array for each of `features`."""
    with _examples(records, where) as examples:
        return {name: examples.column(name, feature) for name, feature in features.items()}


def infer_feature(records: list[Any], name: str, where: RowLocator) -> Feature | None:
    """The spec that reads `name` from `records` as it is stored, or None if they all lack it."""
    with _examples(records, where) as examples:
        return examples.feature(name)


@contextlib.contextmanager
def _examples(records: list[Any], where: RowLocator) -> Iterator["_Examples"]:
    sizes = np.fromiter(map(len, records), np.int64, len(records))
    stops = np.cumsum(sizes)
    try:
        yield _Examples(Buffer(b"".join(records)), stops - sizes, stops, where)
    except MalformedError as error:
        row = min(int(stops.searchsorted(error.offset, "right")), len(records) - 1)
        raise InputError(
            f"{where(row)}: this is not a tf.Example: {error}. Check what wrote it."
        ) from None


class _Examples:
    """A batch of examples, parsed down to the value list of each feature."""

    def __init__(
        self, buffer: Buffer, starts: np.ndarray, stops: np.ndarray, where: RowLocator
    ) -> None:
        self._buffer, self._rows, self._where = buffer, len(starts), where
        top = buffer.fields(starts, stops)
        self._sequences = top.numbered(2)  # only a SequenceExample has this field
        entries = buffer.inside(top.numbered(1)).numbered(1)
        parts = buffer.fields(entries.start, entries.stop)
        self._row_of_entry = entries.owner
        self._keys = parts.numbered(1).last()
        lists = buffer.inside(parts.numbered(2).last())
        list_tags = [number * 8 + protobuf.BYTES for number in _LIST_NAMES]
        self._lists = lists.pick(np.isin(lists.tag, list_tags)).last()
        self._list_of_entry = np.full(len(entries.owner), -1)
        self._list_of_entry[self._lists.owner] = np.arange(len(self._lists.owner))

    def column(self, name: str, feature: Any) -> np.ndarray:
        lists = self._lists_named(name)
        self._refuse_sequence(name, lists)
        values, counts = self._values(name, lists, feature.dtype)
        if isinstance(feature, VarLenFeature):
            items, ends = values.tolist(), np.cumsum(counts).tolist()
            return object_array([items[a:b] for a, b in zip([0, *ends], ends, strict=False)])
        present = np.zeros(self._rows, bool)
        present[lists.owner] = True
        size = math.prod(feature.shape)
        padded = isinstance(feature, FixedLenSequenceFeature)
        if not (feature.allow_missing if padded else feature.default_value is not None):
            fix = "allow_missing=True" if padded else "a default_value"
            self._refuse(~present, lambda _: f"feature {name!r} is missing. Give its spec {fix}.")
        self._refuse(
            present & (counts % size != 0 if padded else counts != size),
            lambda row: (
                f"feature {name!r} has {counts[row]} values, which do not fit the shape "
                f"{list(feature.shape)}. Correct the shape, or use a VarLenFeature."
            ),
        )
        width = int(counts.max(initial=0)) if padded else size
        dense = np.empty((self._rows, width), values.dtype)
        dense[:] = _filler(feature)
        dense[np.arange(width) < counts[:, None]] = values
        return dense.reshape(self._rows, *([width // size] * padded), *feature.shape)

    def feature(self, name: str) -> Feature | None:
        """How the examples hold `name`, if any of them does."""
        lists = self._lists_named(name)
        if not len(lists.owner):
            return None
        dtype = _STORED_TYPES[lists.tag[0] // 8]
        single = (self._values(name, lists, dtype)[1] == 1).all()
        return FixedLenFeature((), dtype) if single else VarLenFeature(dtype)

    def _refuse_sequence(self, name: str, lists: Spans) -> None:
        if not len(self._sequences.owner):
            return
        keys = self._buffer.inside(self._buffer.inside(self._sequences).numbered(1)).numbered(1)
        owners = np.setdiff1d(self._buffer.equal(keys, name.encode()).owner, lists.owner)
        if len(owners):
            raise InputError(
                f"{self._where(owners[0])}: this is a tf.SequenceExample, and {name!r} is one of "
                "its feature_lists, which are not read. Write it as a list in a tf.Example."
            )

    def _lists_named(self, name: str) -> Spans:
        """The list of each row that has one under `name`, owned by that row."""
        keys = self._buffer.equal(self._keys, name.encode())
        # The tag is no longer needed, so that field carries the entry's index.
        keys = keys._replace(owner=self._row_of_entry[keys.owner], tag=keys.owner).last()
        found = self._list_of_entry[keys.tag]
        return self._lists.pick(found[found >= 0])._replace(owner=keys.owner[found >= 0])

    def _values(self, name: str, lists: Spans, dtype: DType) -> tuple[np.ndarray, np.ndarray]:
        """The values of all `lists`, and how many each row has."""
        kind = _BYTES
        if isinstance(dtype, torch.dtype):
            kind = _FLOATS if dtype.is_floating_point else _INTEGERS
        held = np.full(self._rows, kind)
        held[lists.owner] = lists.tag // 8
        self._refuse(
            held != kind,
            lambda row: (
                f"feature {name!r} holds {_LIST_NAMES[held[row]]}, but its spec asks for "
                f"{dtype_name(dtype)}. Correct the spec's dtype."
            ),
        )
        spans = self._buffer.inside(lists)
        spans = spans.pick((spans.tag == 8 + protobuf.BYTES) | (spans.tag == 8 + _UNPACKED[kind]))
        if kind == _BYTES:
            values, counts = self._strings(name, spans, dtype), np.ones(len(spans.owner), np.int64)
        elif kind == _FLOATS:
            counts, left = np.divmod(spans.stop - spans.start, 4)
            refuse(left != 0, spans.start, "a list of floats ends within a value")
            values = self._buffer.joined(spans).view("<f4").astype(numpy_dtype(dtype))
        else:
            wide, counts = self._buffer.integers(spans)
            values = wide.astype(numpy_dtype(dtype))
            if (lost := np.flatnonzero(values != wide)).size:
                row = np.repeat(spans.owner, counts)[lost[0]]
                raise InputError(
                    f"{self._where(row)}: feature {name!r} holds {wide[lost[0]]}, which does not "
                    f"fit {dtype_name(dtype)}. Parse it as int64."
                )
        return values, np.bincount(spans.owner, counts, self._rows).astype(np.int64)

    def _strings(self, name: str, spans: Spans, dtype: DType) -> np.ndarray:
        data = self._buffer.data
        values = [data[a:b] for a, b in zip(spans.start.tolist(), spans.stop.tolist(), strict=True)]
        try:
            return object_array(values if dtype is bytes else list(map(bytes.decode, values)))
        except UnicodeDecodeError as error:
            raise InputError(
                f"{self._where(spans.owner[values.index(error.object)])}: feature {name!r} is not "
                "UTF-8 text. Parse it with the dtype bytes."
            ) from None

    def _refuse(self, wrong: np.ndarray, reason: Callable[[int], str]) -> None:
        if wrong.any():
            row = int(wrong.argmax())
            raise InputError(f"{self._where(row)}: {reason(row)}")


def _filler(feature: FixedLenFeature | FixedLenSequenceFeature) -> Any:
    """The default or padding value for rows without values."""
    default = feature.default_value
    if isinstance(feature.dtype, torch.dtype):
        return 0 if default is None else default
    values = default if isinstance(default, tuple) else [default or ""]
    encoded = [value.encode() if isinstance(value, str) else value for value in values]
    return object_array(encoded if feature.dtype is bytes else list(map(bytes.decode, encoded)))


def serialize_example(features: Mapping[str, Any]) -> bytes:
    """One serialized `tf.Example`.

    Each feature is a number, a string or bytes, or a list, an array or a tensor of one of those.
    Floats are stored as float32, and a whole number that would lose digits by that is an error.
    A feature that is None or an empty list is left out.
    """
    if not isinstance(features, Mapping) or not all(isinstance(name, str) for name in features):
        raise ConfigTypeError(f"An example is a dict by feature name, not {features!r:.80}.")
    entries = (
        protobuf.bytes_field(
            1, protobuf.bytes_field(1, name.encode()) + protobuf.bytes_field(2, feature)
        )
        for name, value in features.items()
        if (feature := _feature(name, value))
    )
    return protobuf.bytes_field(1, b"".join(entries))


def _feature(name: str, value: Any) -> bytes:
    plain = value.tolist() if hasattr(value, "tolist") else value
    values = [] if value is None else np.array(plain, object).ravel().tolist()
    values = [item.item() if isinstance(item, np.generic) else item for item in values]
    if not values:
        return b""
    if all(isinstance(item, (str, bytes)) for item in values):
        encoded = (item.encode() if isinstance(item, str) else item for item in values)
        return _list_field(_BYTES, *encoded)
    if all(isinstance(item, int) for item in values):
        if all(-(2**63) <= item < 2**63 for item in values):
            return _list_field(_INTEGERS, b"".join(map(protobuf.varint, values)))
    elif all(isinstance(item, (int, float)) for item in values):
        if any(abs(item) > rounding.FLOAT32_EXACT for item in values):
            _check_float32(name, values)
        return _list_field(_FLOATS, np.array(values, "<f4").tobytes())
    raise InputError(
        f"Feature {name!r} is {value!r:.60}, but an example holds only floats, 64-bit integers "
        "or strings, and one kind in each feature. Convert it."
    )


def _list_field(kind: int, *values: bytes) -> bytes:
    return protobuf.bytes_field(kind, b"".join([protobuf.bytes_field(1, item) for item in values]))


def _check_float32(name: str, values: list[float]) -> None:
    # A round figure such as 1e12 is a measurement, and its six digits survive.
    wide = np.array([v for v in values if not 1e6 < abs(v) == float(f"{abs(v):.6g}") < 1e38], float)
    if rounding.needs_float64(wide):
        raise InputError(
            f"Feature {name!r} is {values!r:.60}, which would change as float32, the only float "
            "in an example. Give an id as an int or as text, and a measurement as np.float32."
        )
