"""What the C extension needs to hash and cross many columns of flat text in one call.

A batch's column is so short that NumPy's calls cost more than its hashes. `columns` has the same
rules for every other input, and is the reference for these.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from torchest.core import native
from torchest.core.flat import FlatText, Ragged
from torchest.feature_column.columns import CategoricalColumn, CrossedColumn, HashedColumn
from torchest.feature_column.feature_types import FeatureType, kind_of
from torchest.feature_column.raw import RawBatch

if TYPE_CHECKING:
    from torchest.core.native._loops import TextBag, TextKey

_MOST_KEYS = 64  # see buckets.c
_DENSE, _RAGGED = FeatureType("text", False), FeatureType("text", True)


class TextBuckets:
    """Some columns, and the row of a table at which the ids of each begin."""

    def __init__(self, columns: Sequence[CategoricalColumn], first_rows: Sequence[int]) -> None:
        names = list(map(_hashed_names, columns))
        self._columns = list(zip(columns, names, first_rows, strict=True))
        self._names = list(dict.fromkeys(itertools.chain(*names)))

    def requests(self, raw: RawBatch) -> "list[TextBag | None]":
        """For each column, its argument to `bucket_text`, or None if that cannot find its ids."""
        if not (raw.has_flat and self._names and native.loops()):
            return [None] * len(self._columns)
        raw.column(self._names[0])
        found = map(_key, map(raw.features.get, self._names), itertools.repeat(raw.rows))
        keys = dict(zip(self._names, found, strict=True))
        requests: list[TextBag | None] = []
        for column, names, first_row in self._columns:
            if len(names) == 1:
                key = keys[names[0]]
                requests.append(key and ((key,), column.num_buckets, 0, first_row))
            else:
                requests.append(_crossed(column, keys, raw, first_row) if names else None)
        return requests


def table_rows(requests: Sequence[Any], rows: int, padding: int) -> tuple[np.ndarray, list[int]]:
    """The rows of the table that some `requests` find, side by side, and the width of each."""
    loops = native.loops()
    assert loops
    data, sizes = loops.bucket_text(tuple(requests), rows, padding)
    widths = memoryview(sizes).cast("q").tolist()
    return np.ndarray((rows, sum(widths)), native.INT64, data), widths


def _hashed_names(column: CategoricalColumn) -> Sequence[str]:
    """The features that `column` hashes, if that is all that it does."""
    if type(column) is HashedColumn and kind_of(column.dtype) == "text":
        return [column.key]
    keys = column.keys if type(column) is CrossedColumn else ()
    names = [key for key in keys if isinstance(key, str)]
    return names if 1 < len(names) == len(keys) <= _MOST_KEYS else []


def _key(value: Any, rows: int) -> "TextKey | None":
    if type(value) is FlatText:
        return (value.arrays(), None) if len(value.starts) == rows > 0 else None
    if type(value) is not Ragged or type(text := value.values) is not FlatText:
        return None
    if text.starts.ndim == 1 and len(value.offsets) - 1 == rows > 0:
        return text.arrays(), np.ascontiguousarray(value.offsets, native.INT64)
    return None


def _crossed(
    column: Any, keys: "Mapping[str, TextKey | None]", raw: RawBatch, first_row: int
) -> "TextBag | None":
    found = []
    for name in column.keys:
        if (key := keys[name]) is None:
            return None
        (_, starts, _), offsets = key
        has_values = starts.size if offsets is None else offsets[-1] > offsets[0]
        given = _DENSE if offsets is None else _RAGGED
        if has_values and raw.types.setdefault(name, given).kind != "text":
            return None
        found.append(key)
    ordered = tuple(map(found.__getitem__, column.order(raw.types)))
    return ordered, column.num_buckets, column.hash_key, first_row
