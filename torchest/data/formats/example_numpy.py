"""The parser of examples in NumPy. It takes any valid encoding, and explains what is wrong."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from torchest.core import protobuf
from torchest.core.errors import RecordError
from torchest.core.flat import FlatText, Ragged, gathered
from torchest.core.spans import is_utf8
from torchest.data.features import (
    DType,
    Feature,
    FixedLenFeature,
    FixedLenSequenceFeature,
    VarLenFeature,
    dtype_name,
    numpy_dtype,
)
from torchest.data.formats.example_schema import (
    BYTES,
    FLOATS,
    INTEGERS,
    AnyFeature,
    ParsedColumns,
    Spec,
    filler,
    list_kind,
    ragged_steps,
)
from torchest.data.formats.protobuf_batch import Buffer, MalformedError, Spans, refuse
from torchest.data.formats.ragged_padding import padded
from torchest.data.formats.reader import FlatColumn, RowLocator

_LIST_NAMES = {BYTES: "bytes", FLOATS: "floats", INTEGERS: "integers"}
_LIST_TAGS = [number * 8 + protobuf.BYTES for number in _LIST_NAMES]
_STORED_TYPES: dict[int, DType] = {BYTES: bytes, FLOATS: torch.float32, INTEGERS: torch.int64}
_UNPACKED = {BYTES: protobuf.BYTES, FLOATS: protobuf.FIXED32, INTEGERS: protobuf.VARINT}


def parse(
    records: FlatText, features: Spec, feature_lists: Spec | None, where: RowLocator
) -> ParsedColumns:
    """The columns of `records`, which are SequenceExamples unless `feature_lists` is None."""
    with _examples(records, where, feature_lists is not None) as examples:
        return ParsedColumns(
            {name: examples.column(name, feature) for name, feature in features.items()},
            {name: examples.steps(name, own) for name, own in (feature_lists or {}).items()},
        )


def infer_feature(records: FlatText, name: str, where: RowLocator) -> Feature | None:
    """The spec that reads `name` from `records` as it is stored, or None if they all lack it."""
    with _examples(records, where, False) as examples:
        cells = examples.cells(name)
        if not len(cells.lists.owner):
            return None
        dtype = _STORED_TYPES[cells.lists.tag[0] // 8]
        single = (cells.values(dtype).lengths == 1).all()
        return FixedLenFeature((), dtype) if single else VarLenFeature(dtype)


@contextlib.contextmanager
def _examples(records: FlatText, where: RowLocator, sequences: bool) -> Iterator["_Examples"]:
    records = gathered([records])
    try:
        yield _Examples(records, where, sequences)
    except MalformedError as error:
        row = min(int(records.stops.searchsorted(error.offset, "right")), len(records) - 1)
        raise RecordError(
            f"{where(row)}: this is not a tf.{'Sequence' * sequences}Example: {error}. Check what "
            "wrote it."
        ) from None


class _Map:
    """The entries of one map in every record."""

    def __init__(self, buffer: Buffer, maps: Spans) -> None:
        entries = buffer.inside(maps).numbered(1)
        parts = buffer.fields(entries.start, entries.stop)
        self._buffer, self._row_of_entry = buffer, entries.owner
        self._keys = parts.numbered(1).last()
        self.contents = parts.numbered(2).last()  # each is owned by its entry

    def named(self, name: str, contents: Spans) -> Spans:
        """Those of `contents` whose entry is its row's last under `name`, owned by that row."""
        keys = self._buffer.equal(self._keys, name.encode())
        # The tag is no longer needed, so that field carries the entry's index.
        keys = keys._replace(owner=self._row_of_entry[keys.owner], tag=keys.owner).last()
        found = contents.owner.searchsorted(keys.tag)
        held = found < len(contents.owner)
        held[held] = contents.owner[found[held]] == keys.tag[held]
        return contents.pick(found[held])._replace(owner=keys.owner[held])


class _Examples:
    """A batch of examples, parsed down to the value list of each feature."""

    def __init__(self, records: FlatText, where: RowLocator, sequences: bool) -> None:
        self._buffer = buffer = Buffer(records.data.tobytes())
        self._rows, self._where, self._sequences = len(records), where, sequences
        top = buffer.fields(records.starts, records.stops)
        self._features = _Map(buffer, top.numbered(1))
        self._lists = _value_lists(buffer, self._features.contents)
        self._feature_lists = _Map(buffer, top.numbered(2))

    def cells(self, name: str) -> "_Cells":
        lists = self._features.named(name, self._lists)
        return _Cells(self._buffer, lists, self._rows, f"feature {name!r}", self._where)

    def column(self, name: str, feature: AnyFeature) -> FlatColumn:
        cells = self.cells(name)
        if not self._sequences and len(self._feature_lists.contents.owner):
            self._refuse_feature_list(name, cells)
        values = cells.values(feature.dtype)
        if isinstance(feature, VarLenFeature):
            return values
        size, counts = math.prod(feature.shape), values.lengths
        if isinstance(feature, FixedLenSequenceFeature):
            cells.require(not feature.allow_missing, "allow_missing=True")
            cells.refuse_shape(counts % size != 0, counts, feature)
            return values
        cells.require(feature.default_value is None, "a default_value")
        cells.refuse_shape(cells.present & (counts != size), counts, feature)
        return padded(values, filler(feature), size).reshape(self._rows, *feature.shape)

    def steps(self, name: str, feature: Any) -> Ragged:
        """The feature list `name` of each row."""
        found, what = self._feature_list(name), f"feature list {name!r}"
        steps = self._buffer.inside(found).numbered(1)
        offsets = steps.owner.searchsorted(np.arange(self._rows + 1))

        def where(step: int) -> str:
            row = steps.owner[step]
            return f"{self._where(row)}, step {step - offsets[row]}"

        lists = _value_lists(self._buffer, steps._replace(owner=np.arange(len(steps.owner))))
        cells = _Cells(self._buffer, lists, len(steps.owner), what, where)
        values = cells.values(feature.dtype)
        if isinstance(feature, VarLenFeature):
            return ragged_steps(values, offsets)
        rows = _Cells(self._buffer, found, self._rows, what, self._where)
        rows.require(not feature.allow_missing, "allow_missing=True")
        size = math.prod(feature.shape)
        cells.refuse_shape(values.lengths != size, values.lengths, feature)
        return Ragged(values.values, offsets * size)

    def _feature_list(self, name: str) -> Spans:
        return self._feature_lists.named(name, self._feature_lists.contents)

    def _refuse_feature_list(self, name: str, cells: "_Cells") -> None:
        if len(rows := np.setdiff1d(self._feature_list(name).owner, cells.lists.owner)):
            raise RecordError(
                f"{self._where(rows[0])}: this is a tf.SequenceExample, and {name!r} is one of "
                "its feature_lists. Read those with te.data.parse_sequence_example."
            )


def _value_lists(buffer: Buffer, features: Spans) -> Spans:
    lists = buffer.inside(features)
    return lists.pick(np.isin(lists.tag, _LIST_TAGS)).last()


class _Cells:
    """One feature in `count` records, or steps. Each of `lists` is owned by its cell."""

    def __init__(
        self, buffer: Buffer, lists: Spans, count: int, what: str, where: RowLocator
    ) -> None:
        self._buffer, self.lists, self._what, self._where = buffer, lists, what, where
        self.present = np.zeros(count, bool)
        self.present[lists.owner] = True

    def values(self, dtype: DType) -> Ragged:
        """The values of each cell."""
        kind, held = list_kind(dtype), self.lists.tag // 8
        self._refuse(
            self.lists.owner[held != kind],
            lambda _: (
                f"holds {_LIST_NAMES[held[held != kind][0]]}, but its spec asks for "
                f"{dtype_name(dtype)}. Correct the spec's dtype."
            ),
        )
        spans = self._buffer.inside(self.lists)
        spans = spans.pick((spans.tag == 8 + protobuf.BYTES) | (spans.tag == 8 + _UNPACKED[kind]))
        read = {BYTES: self._strings, FLOATS: self._floats, INTEGERS: self._integers}[kind]
        values, counts = read(spans, dtype)
        lengths = np.bincount(spans.owner, counts, len(self.present))
        return Ragged.of(values, lengths.astype(np.int64))

    def require(self, required: bool, fix: str) -> None:
        if required:
            self._refuse(
                np.flatnonzero(~self.present), lambda _: f"is missing. Give its spec {fix}."
            )

    def refuse_shape(self, wrong: np.ndarray, counts: np.ndarray, feature: Any) -> None:
        self._refuse(
            np.flatnonzero(wrong),
            lambda cell: (
                f"has {counts[cell]} values, which do not fit the shape {list(feature.shape)}. "
                "Correct the shape, or use a VarLenFeature."
            ),
        )

    def _floats(self, spans: Spans, dtype: DType) -> tuple[Any, Any]:
        counts, left = np.divmod(spans.stop - spans.start, 4)
        refuse(left != 0, spans.start, "a list of floats ends within a value")
        return self._buffer.joined(spans).view("<f4").astype(numpy_dtype(dtype)), counts

    def _integers(self, spans: Spans, dtype: DType) -> tuple[Any, Any]:
        wide, counts = self._buffer.integers(spans)
        values = wide.astype(numpy_dtype(dtype))
        if (lost := values != wide).any():
            self._refuse(
                np.repeat(spans.owner, counts)[lost],
                lambda _: (
                    f"holds {wide[lost][0]}, which does not fit {dtype_name(dtype)}. Parse it as "
                    "int64."
                ),
            )
        return values, counts

    def _strings(self, spans: Spans, dtype: Any) -> tuple[Any, Any]:
        offsets = np.concatenate([[0], np.cumsum(spans.stop - spans.start)])
        text = FlatText.of(self._buffer.joined(spans), offsets, bytes)
        if dtype is str and not is_utf8(text):
            wrong = [item.decode(errors="ignore").encode() != item for item in text.to_objects()]
            self._refuse(
                spans.owner[wrong], lambda _: "is not UTF-8 text. Parse it with the dtype bytes."
            )
        return FlatText.of(text.data, offsets, dtype), None

    def _refuse(self, cells: np.ndarray, reason: Callable[[int], str]) -> None:
        if len(cells):
            cell = int(cells[0])
            raise RecordError(f"{self._where(cell)}: {self._what} {reason(cell)}")
