"""Hashing and crossing many columns of flat text in one call of the C extension.

A batch's column is so short that NumPy's calls cost more than its hashes. `columns` has the same
rules for every other input, and is the reference for these.
"""

import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from torchest.core import native
from torchest.core.flat import FlatText, Ragged
from torchest.feature_column.columns import CategoricalColumn, CrossedColumn, HashedColumn, Ids
from torchest.feature_column.feature_types import FeatureType, kind_of
from torchest.feature_column.raw import RawBatch

if TYPE_CHECKING:
    from torchest.core.native._loops import TextBag, TextKey

_MOST_KEYS = 64  # see buckets.c
_DENSE, _RAGGED = FeatureType("text", False), FeatureType("text", True)


class TextBuckets:
    """Finds the ids of `columns`."""

    def __init__(self, columns: Sequence[CategoricalColumn]) -> None:
        self._columns = columns
        self._names = list(map(_hashed_names, columns))
        self._all_names = list(dict.fromkeys(itertools.chain(*self._names)))

    def groups(self, raw: RawBatch) -> Iterator[tuple[Ids, list[int]]]:
        """Ids, and the width of each column in them. Neighbours that hash flat text share theirs."""
        loops = native.loops() if raw.has_flat and self._all_names else None
        bags = self._bags(raw) if loops else [None] * len(self._columns)
        in_c = map(operator.truth, bags)
        triples = zip(in_c, bags, self._columns, strict=True)
        for together, group in itertools.groupby(triples, operator.itemgetter(0)):
            if loops and together:
                data, sizes = loops.bucket_text(tuple(map(operator.itemgetter(1), group)), raw.rows)
                widths = memoryview(sizes).cast("q").tolist()
                ids: np.ndarray = np.ndarray((raw.rows, sum(widths)), np.int64, data)
                yield Ids(ids, ids >= 0), widths
            else:
                found = (column.ids(raw) for _, _, column in group)
                yield from ((own, [own.ids.shape[1]]) for own in found)

    def _bags(self, raw: RawBatch) -> "list[TextBag | None]":
        """For each column, what the extension needs to find its ids, if it can."""
        raw.column(self._all_names[0])
        values, rows = map(raw.features.get, self._all_names), raw.rows
        keys = dict(zip(self._all_names, map(_key, values, itertools.repeat(rows)), strict=True))
        bags: list[TextBag | None] = []
        for column, names in zip(self._columns, self._names, strict=True):
            if len(names) == 1:
                bags.append((key := keys[names[0]]) and ((key,), column.num_buckets, 0))
            else:
                bags.append(_crossed(column, keys, raw) if names else None)
        return bags


def _hashed_names(column: CategoricalColumn) -> Sequence[str]:
    """The features that `column` hashes, if that is all that it does."""
    if type(column) is HashedColumn and kind_of(column.dtype) == "text":
        return [column.key]
    keys = column.keys if type(column) is CrossedColumn else ()
    names = [key for key in keys if isinstance(key, str)]
    return names if 1 < len(names) == len(keys) <= _MOST_KEYS else []


def _key(value: Any, rows: int) -> "TextKey | None":
    if type(value) is FlatText:
        return (native.spans_of(value), None) if len(value.starts) == rows > 0 else None
    if type(value) is not Ragged or type(text := value.values) is not FlatText:
        return None
    if text.starts.ndim == 1 and len(value.offsets) - 1 == rows > 0:
        return native.spans_of(text), np.ascontiguousarray(value.offsets, native.INT64)
    return None


def _crossed(column: Any, keys: "Mapping[str, TextKey | None]", raw: RawBatch) -> "TextBag | None":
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
    return ordered, column.num_buckets, column.hash_key
