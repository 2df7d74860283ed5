"""Building, copying and cutting flat columns."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchest.core import native
from torchest.core.flat import FlatText, Ragged


def flat_bytes(items: Sequence[bytes]) -> FlatText:
    """`items` in one buffer."""
    return _consecutive(b"".join(items), np.fromiter(map(len, items), np.int64, len(items)))


def gathered(pieces: Sequence[FlatText]) -> FlatText:
    """The strings of `pieces`, as bytes that follow one another in a buffer of their own."""
    sizes = np.concatenate([(piece.stops - piece.starts).ravel() for piece in pieces])
    if loops := native.loops():
        return _consecutive(loops.gather(tuple(map(native.spans_of, pieces))), sizes)
    return _consecutive(b"".join([view for piece in pieces for view in _views(piece)]), sizes)


def _views(text: FlatText) -> list[memoryview]:
    data, starts, stops = text.data.data, text.starts.ravel().tolist(), text.stops.ravel().tolist()
    return [data[start:stop] for start, stop in zip(starts, stops, strict=True)]


def _consecutive(data: bytes, sizes: np.ndarray) -> FlatText:
    stops = sizes.cumsum()
    return FlatText(np.frombuffer(data, np.uint8), stops - sizes, stops, bytes)


def split(column: np.ndarray | FlatText | Ragged, bounds: Sequence[int]) -> list[Any]:
    """The rows between consecutive `bounds`. It is faster than slicing for each pair."""
    spans = itertools.pairwise(bounds)
    if isinstance(column, np.ndarray):
        return [column[a:b] for a, b in spans]
    if isinstance(column, FlatText):
        data, starts, stops = column.data, column.starts, column.stops
        return [FlatText(data, starts[a:b], stops[a:b], column.dtype) for a, b in spans]
    offsets = column.offsets
    own_offsets = [offsets[a : b + 1] - offsets[a] for a, b in spans]
    return list(map(Ragged, split(column.values, offsets.take(bounds).tolist()), own_offsets))


def is_utf8(text: FlatText) -> bool:
    """Whether each string is valid UTF-8. Together they must fill their buffer."""
    data = text.data.tobytes()
    if data.isascii():
        return True
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    first_bytes = text.data[text.starts[text.starts < text.stops]]
    return not (first_bytes & 0xC0 == 0x80).any()  # no string starts within a character
