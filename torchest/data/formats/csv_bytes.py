"""The two loops over the bytes of CSV text without quotes, each in C and in NumPy."""

from collections.abc import Iterator

import numpy as np

from torchest.core import native

_PIECE_BYTES = 1 << 16  # NumPy's temporary arrays for this much text stay in the cache
_EACH_BYTE = 0x0101010101010101
_u64 = np.uint64


def cell_marks(text: bytes, delimiter: int) -> tuple[np.ndarray, int]:
    """-1 and then the offset of each delimiter and line feed, and the number of line feeds."""
    if loops := native.loops():
        marks, lines = loops.cell_marks(text, delimiter)
        return np.frombuffer(marks, np.int32), lines
    data, found, lines = np.frombuffer(text, np.uint8), [np.array([-1], np.int32)], 0
    for start in range(0, len(data), _PIECE_BYTES):
        piece = data[start : start + _PIECE_BYTES]
        lines += int(np.count_nonzero(ends := piece == ord("\n")))
        ends |= piece == delimiter
        found.append(np.add(ends.nonzero()[0], start, dtype=np.int32, casting="unsafe"))
    return np.concatenate(found), lines


def plain_integers(
    data: np.ndarray, starts: np.ndarray, stops: np.ndarray
) -> Iterator[tuple[int, np.ndarray]]:
    """The place and the values of each column that has only plain cells.

    A plain cell is empty, which gives 0, or is up to eight characters of an integer with no leading
    zero. `starts` and `stops` are int32, in the shape `[rows, columns]`.
    """
    rows, width = starts.shape
    if loops := native.loops():
        spans = np.ascontiguousarray(starts), np.ascontiguousarray(stops)
        found, flags = loops.cell_integers(data, *spans, width)
        columns = np.frombuffer(found, np.int32).reshape(width, rows)
        yield from ((at, columns[at]) for at in range(width) if flags[at])
        return
    padded = np.append(data, np.zeros(8, np.uint8))
    words = np.ndarray(len(data) + 1, "<u8", padded, strides=(1,))  # one at every byte
    sizes = np.subtract(stops.T, starts.T, order="C")
    # A first cell that is too long or has a point saves the work on its column.
    hopeful = np.flatnonzero(_integers(words[starts[:1].T], sizes[:, :1])[1])
    step = max(_PIECE_BYTES // 4 // max(rows, 1), 1)
    for some in np.split(hopeful, range(step, len(hopeful), step)):
        first_bytes = words[starts.T[some].astype(np.intp, order="C")]
        for at, values, is_plain in zip(some, *_integers(first_bytes, sizes[some]), strict=True):
            if is_plain:
                yield int(at), values


def _integers(words: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The value of each cell, given its first eight bytes, and which columns are all plain."""
    are_plain, digits = sizes.max(axis=1, initial=0) <= 8, sizes.astype(np.uint8)
    are_several, first = digits > 1, words.astype(np.uint8)
    if has_signs := (negative := (first == ord("-")) & are_several).any():
        words >>= negative * np.uint8(8)
        digits, first = digits - negative, words.astype(np.uint8)
    are_plain &= ~((first == ord("0")) & are_several).any(axis=1)
    words ^= _u64(ord("0") * _EACH_BYTE)
    words <<= 64 - 8 * digits  # which drops what follows the digits, and leaves zeros before them
    are_plain &= words.view(np.uint8).max(axis=1, initial=0) <= 9
    # Each step adds up neighbours, which gives numbers of two, four and then eight digits.
    for bits, mask in ((8, 0x00FF00FF00FF00FF), (16, 0x0000FFFF0000FFFF), (32, 0xFFFFFFFF)):
        words *= _u64((10 ** (bits // 8) << bits) + 1)
        words >>= _u64(bits)
        words &= _u64(mask)
    values = words.astype(np.int32)
    return np.where(negative, -values, values) if has_signs else values, are_plain
