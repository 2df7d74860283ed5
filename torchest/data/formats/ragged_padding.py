"""Padding ragged rows to one width, while text stays flat."""

from typing import TypeVar

import numpy as np

from torchest.core.flat import FlatText, Ragged

_Values = TypeVar("_Values", bound=np.ndarray | FlatText)


def padded(rows: Ragged, item: _Values, width: int | None = None) -> _Values:
    """`rows` as `[rows, width]`, filled up with repeats of `item`. The longest sets the default."""
    lengths, values = rows.lengths, rows.values
    places = np.arange(lengths.max(initial=0) if width is None else width)
    index = np.where(
        places < lengths[:, None], rows.offsets[:-1, None] + places, places % len(item) - len(item)
    )
    if isinstance(item, np.ndarray):
        return np.concatenate([values, item])[index]
    assert isinstance(values, FlatText)
    assert isinstance(item, FlatText)
    values = values.trimmed() if len(item.data) else values
    end = len(values.data)
    data = np.concatenate([values.data, item.data]) if len(item.data) else values.data
    starts = np.concatenate([values.starts, item.starts + end])[index]
    stops = np.concatenate([values.stops, item.stops + end])[index]
    return FlatText(data, starts, stops, values.dtype)  # type: ignore[return-value]
