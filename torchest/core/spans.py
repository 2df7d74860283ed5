"""Cutting and checking flat columns."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchest.core.flat import FlatText, Ragged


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
