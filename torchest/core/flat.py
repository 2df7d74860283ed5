"""Text and ragged columns in flat buffers, and the dict that hides them from the user's code.

A Python object for each cell costs more than parsing and hashing it. So a batch keeps such columns
flat until someone looks one up, and feature columns read the buffers directly.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchest.core import native

_SHARED_FROM = 4096  # in a longer column, which may be kept for long, equal cells share an object


@dataclass(frozen=True, eq=False)
class FlatText:
    """An array of strings, each of which is a span of one buffer.

    Attributes:
        data: The buffer, as uint8.
        starts: Where each string starts, as int64 in the shape of the array.
        stops: Where each string ends.
        dtype: `str` for valid UTF-8, or `bytes`.
    """

    data: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    dtype: type[str] | type[bytes]

    @classmethod
    def of(cls, data: Any, offsets: np.ndarray, dtype: type[str] | type[bytes]) -> "FlatText":
        """The strings between consecutive `offsets` in the buffer `data`."""
        offsets = offsets.astype(np.int64, copy=False)
        return cls(np.frombuffer(data, np.uint8), offsets[:-1], offsets[1:], dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the array."""
        return self.starts.shape

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: Any) -> "FlatText":
        return FlatText(self.data, self.starts[index], self.stops[index], self.dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return FlatText, tuple(vars(self.trimmed()).values())

    def reshape(self, *shape: int) -> "FlatText":
        """The same strings in another shape."""
        return FlatText(
            self.data, self.starts.reshape(shape), self.stops.reshape(shape), self.dtype
        )

    def arrays(self) -> native.SpanArrays:
        """The form that the C extension reads."""
        own, int64 = np.ascontiguousarray, native.INT64
        return own(self.data), own(self.starts, int64), own(self.stops, int64)

    def trimmed(self) -> "FlatText":
        """The same strings, in a buffer that holds little else."""
        filled = self.starts < self.stops
        stop = int(self.stops.max(initial=0, where=filled))
        start = int(self.starts.min(initial=stop, where=filled))
        if stop - start > 2 * (self.stops - self.starts).sum() > 0:  # as in one column of a table
            own = gathered([self]).reshape(*self.shape)
            return FlatText(own.data, own.starts, own.stops, self.dtype)
        starts, stops = (self.starts - start) * filled, (self.stops - start) * filled
        return FlatText(self.data[start:stop], starts, stops, self.dtype)

    def to_objects(self) -> np.ndarray:
        """An array of `str` or `bytes` objects."""
        own = self.trimmed()
        data: Any = own.data.tobytes()
        is_ascii = self.dtype is str and data.isascii()  # then offsets count characters too
        data = data.decode() if is_ascii else data
        spans = zip(own.starts.ravel().tolist(), own.stops.ravel().tolist(), strict=True)
        cells = [data[start:stop] for start, stop in spans]
        if self.dtype is str and not is_ascii:
            cells = list(map(bytes.decode, cells))
        if len(cells) >= _SHARED_FROM:
            cells = list(map(dict[Any, Any]().setdefault, cells, cells))
        return np.fromiter(cells, object, len(cells)).reshape(self.shape)


def flat_bytes(items: Sequence[bytes]) -> FlatText:
    """`items` in one buffer."""
    return _consecutive(b"".join(items), np.fromiter(map(len, items), np.int64, len(items)))


def gathered(pieces: Sequence[FlatText]) -> FlatText:
    """The strings of `pieces`, as bytes that follow one another in a buffer of their own."""
    sizes = np.concatenate([(piece.stops - piece.starts).ravel() for piece in pieces])
    if loops := native.loops():
        return _consecutive(loops.gather(tuple(piece.arrays() for piece in pieces)), sizes)
    return _consecutive(b"".join([view for piece in pieces for view in _views(piece)]), sizes)


def _views(text: FlatText) -> list[memoryview]:
    data, starts, stops = text.data.data, text.starts.ravel().tolist(), text.stops.ravel().tolist()
    return [data[start:stop] for start, stop in zip(starts, stops, strict=True)]


def _consecutive(data: bytes, sizes: np.ndarray) -> FlatText:
    stops = sizes.cumsum()
    return FlatText(np.frombuffer(data, np.uint8), stops - sizes, stops, bytes)


@dataclass(frozen=True, eq=False)
class Ragged:
    """A list of values for each row. Row `i` has `values[offsets[i] : offsets[i + 1]]`."""

    values: np.ndarray | FlatText
    offsets: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray | FlatText, lengths: np.ndarray) -> "Ragged":
        """Rows of the given `lengths`."""
        return cls(values, np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]))

    @property
    def lengths(self) -> np.ndarray:
        """The number of values in each row."""
        return np.diff(self.offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, rows: slice) -> "Ragged":
        start, stop, _ = rows.indices(len(self))
        offsets = self.offsets[start : max(start, stop) + 1]
        return Ragged(self.values[offsets[0] : offsets[-1]], offsets - offsets[0])

    def to_objects(self) -> list[list[Any]]:
        """A list of Python values for each row."""
        values = self.values.to_objects() if isinstance(self.values, FlatText) else self.values
        items, offsets = values.tolist(), self.offsets.tolist()
        return [items[start:stop] for start, stop in itertools.pairwise(offsets)]


FLAT = (FlatText, Ragged)


def to_objects(leaf: Any) -> Any:
    """`leaf` as the user sees it."""
    return leaf.to_objects() if isinstance(leaf, FLAT) else leaf


class LazyDict(dict[Any, Any]):
    """A dict whose flat columns turn into Python objects when they are first looked up."""

    def __getitem__(self, key: Any) -> Any:
        if isinstance(value := super().__getitem__(key), FLAT):
            self[key] = value = value.to_objects()
        return value

    def __iter__(self) -> Iterator[Any]:
        # With this method overridden, `dict(x)` and `**x` look up each key, and copy no storage.
        return super().__iter__()

    def __eq__(self, other: object) -> bool:
        return dict(self) == (dict(other) if isinstance(other, LazyDict) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __or__(self, other: Any) -> Any:
        return LazyDict(stored(self) | stored(other)) if isinstance(other, dict) else NotImplemented

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return LazyDict, (stored(self),)

    def copy(self) -> "LazyDict":
        """A shallow copy, whose columns stay flat."""
        return LazyDict(stored(self))

    def get(self, key: Any, default: Any = None) -> Any:
        """See `dict.get`."""
        return self[key] if key in self else default  # noqa: SIM401

    def setdefault(self, key: Any, default: Any = None) -> Any:
        """See `dict.setdefault`."""
        super().setdefault(key, default)
        return self[key]

    def pop(self, key: Any, *default: Any) -> Any:
        """See `dict.pop`."""
        return to_objects(super().pop(key, *default))

    def popitem(self) -> tuple[Any, Any]:
        """See `dict.popitem`."""
        key, value = super().popitem()
        return key, to_objects(value)

    def items(self) -> Any:
        """See `dict.items`."""
        self._look_up(list(self))
        return super().items()

    def values(self) -> Any:
        """See `dict.values`."""
        self._look_up(list(self))
        return super().values()

    def _look_up(self, keys: Sequence[Any]) -> None:
        for key in keys:
            self[key]


def stored(mapping: Mapping[Any, Any]) -> dict[Any, Any]:
    """The items of `mapping`, with flat columns left flat. They must not reach the user's code."""
    return dict(dict.items(mapping)) if isinstance(mapping, LazyDict) else dict(mapping)


def hiding_flat(items: dict[Any, Any]) -> dict[Any, Any]:
    """The reverse of `stored`: `items` itself, unless it has flat columns."""
    return LazyDict(items) if any(isinstance(item, FLAT) for item in items.values()) else items
