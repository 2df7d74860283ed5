"""NumPy views of the buffers of Arrow's text arrays, for checks that need no call per cell."""

import numpy as np
import pyarrow as pa


def text_buffers(text: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The offsets of a string or binary array, and all the bytes they point into."""
    if not len(text):
        return np.zeros(1, np.int64), np.zeros(0, np.uint8)
    _, offsets, data = text.buffers()
    width = 8 if isinstance(text, (pa.LargeStringArray, pa.LargeBinaryArray)) else 4
    bounds = np.frombuffer(offsets, f"i{width}", len(text) + 1, width * text.offset)
    return bounds, np.frombuffer(data or b"", np.uint8)


def text_bytes(text: pa.Array) -> np.ndarray:
    """The bytes of all the cells of such an array, end to end."""
    offsets, data = text_buffers(text)
    return data[offsets[0] : offsets[-1]]


def least_byte(text: pa.Array) -> int:
    """The least of `text_bytes` as a signed number, which is negative unless all are ASCII."""
    return int(np.minimum.reduce(text_bytes(text).view(np.int8), initial=127))


def is_utf8(text: pa.Array) -> bool:
    """Whether each cell of such an array can be decoded."""
    if least_byte(text) >= 0:
        return True
    try:
        text.cast(pa.large_binary()).cast(pa.large_string())
    except pa.ArrowInvalid:
        return False
    return True


def with_nulls(text: pa.Array, present: np.ndarray | None) -> pa.Array:
    """A large array's cells, without a copy. They are null exactly where `present` is False."""
    offsets, data = map(pa.py_buffer, text_buffers(text))
    valid = None if present is None else pa.py_buffer(np.packbits(present, bitorder="little"))
    return pa.Array.from_buffers(text.type, len(text), [valid, offsets, data])


def nulls_as_empty(text: pa.Array) -> pa.Array | None:
    """The same cells without a copy and with "" for a null, or None if a null hides some bytes."""
    offsets, _ = text_buffers(text)
    sizes = offsets[1:] - offsets[:-1]
    return None if (sizes * np.asarray(text.is_null())).any() else with_nulls(text, None)
