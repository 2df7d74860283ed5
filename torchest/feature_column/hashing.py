"""TensorFlow's hashes, bit for bit."""

from collections.abc import Sequence

import numpy as np
from farmhash import Fingerprint64

from torchest.core import native
from torchest.core.flat import FlatText

DEFAULT_CROSS_KEY = 0xDECAFCAFFE
_MULTIPLIER = np.uint64(0xC6A4A7935BD1E995)
_SHIFT = np.uint64(47)


def fingerprints(values: np.ndarray | FlatText) -> np.ndarray:
    """FarmHash's 64-bit fingerprint of each string. Integers are hashed as decimal text."""
    loops = native.loops()
    if isinstance(values, FlatText):
        if loops:
            return _shaped(loops.fingerprint_text(values.arrays()), values.shape)
        values = values.to_objects()
    if loops and values.dtype == np.int64:
        return _shaped(loops.fingerprint_integers(np.ascontiguousarray(values)), values.shape)
    items = values.ravel().tolist()
    if values.dtype != object:
        items = list(map(str, items))
    try:
        hashes = np.fromiter(map(Fingerprint64, items), np.uint64, len(items))
    except UnicodeEncodeError:  # bytes that were not UTF-8, and were escaped when they were read
        hashes = np.array([Fingerprint64(as_bytes(item)) for item in items], np.uint64)
    return hashes.reshape(values.shape)


def _shaped(hashes: bytearray, shape: tuple[int, ...]) -> np.ndarray:
    return np.ndarray(shape, np.uint64, hashes)


def as_text(value: str | bytes) -> str:
    """Any bytes as a string, such that `as_bytes` gives them back."""
    return value.decode("utf-8", "surrogateescape") if isinstance(value, bytes) else str(value)


def as_bytes(text: str) -> bytes:
    """The bytes that `text` stands for."""
    return text.encode("utf-8", "surrogateescape")


def bucket(hashes: np.ndarray, num_buckets: int) -> np.ndarray:
    """The id of each unsigned hash."""
    return (hashes % np.uint64(num_buckets)).view(np.int64)


def cross(parts: Sequence[np.ndarray], key: int) -> np.ndarray:
    """A hash for each choice of one value from every `[rows, n]` part. The last varies fastest."""
    rows = len(parts[0])
    hashes = np.full((rows, 1), key, np.uint64)
    for part in parts:
        pairs = _join(hashes[:, :, None], part[:, None, :])
        hashes = pairs.reshape(rows, pairs.shape[1] * pairs.shape[2])
    return hashes


def _join(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    joined = (left ^ _MULTIPLIER) ^ (_mix(right * _MULTIPLIER) * _MULTIPLIER)
    return _mix(_mix(joined * _MULTIPLIER) * _MULTIPLIER)


def _mix(values: np.ndarray) -> np.ndarray:
    return values ^ (values >> _SHIFT)
