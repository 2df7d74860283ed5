"""Finding flat text in a vocabulary, without a Python object for each value."""

from collections.abc import Mapping

import numpy as np

from torchest.core.flat import FlatText, flat_bytes, gathered
from torchest.feature_column.hashing import as_bytes, as_text, fingerprints

_SPACES = [char.encode() for char in map(chr, range(0x3001)) if char.isspace()]
_STARTS_SPACE = np.isin(np.arange(256), [space[0] for space in _SPACES])
_ENDS_SPACE = np.isin(np.arange(256), [space[-1] for space in _SPACES])


class FlatVocabulary:
    """Words, sorted by fingerprint."""

    def __init__(self, ids: Mapping[str, int]) -> None:
        encoded = list(map(_encoded, ids))
        words = flat_bytes(encoded)
        hashes = fingerprints(words)
        order = hashes.argsort()
        self._words, self._hashes = words[order], hashes[order]
        self._ids = np.array([ids.get(as_text(word), -1) for word in encoded], np.int64)[order]
        self._has_spaces = any(word != word.strip() for word in ids)

    def find(self, text: FlatText, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The id of each string or -1, given its fingerprint, and which need a closer look.

        Those are the ones that share a word's fingerprint, or may be a word but for spaces.
        """
        places = self._hashes[:-1].searchsorted(hashes)
        alike = self._hashes[places] == hashes
        given, known = gathered([text[alike]]), gathered([self._words[places[alike]]])
        same = np.array_equal(given.stops, known.stops) and np.array_equal(given.data, known.data)
        ids = np.where(alike & same, self._ids[places], -1)
        return ids, (ids < 0) & (alike | self._has_spaces | _may_have_spaces(text))


def _encoded(word: str) -> bytes:
    try:
        return as_bytes(word)
    except UnicodeEncodeError:  # no bytes stand for it
        return word.encode(errors="ignore")


def _may_have_spaces(text: FlatText) -> np.ndarray:
    filled = text.starts < text.stops
    if not filled.any():
        return filled
    first, last = (text.data.take(at, mode="clip") for at in (text.starts, text.stops - 1))
    return filled & (_STARTS_SPACE[first] | _ENDS_SPACE[last])
