"""Finding flat text in a vocabulary, without a Python object for each value."""

from collections.abc import Mapping

import numpy as np

from torchest.core.flat import FlatText
from torchest.core.spans import flat_bytes, gathered
from torchest.feature_column.hashing import fingerprints


class FlatVocabulary:
    """The words that are valid Unicode, sorted by fingerprint."""

    def __init__(self, ids: Mapping[str, int]) -> None:
        encoded = [word.encode(errors="ignore") for word in ids]
        words = flat_bytes(encoded)
        hashes = fingerprints(words)
        order = hashes.argsort()
        self._words, self._hashes = words[order], hashes[order]
        self._ids = np.array([ids.get(word.decode(), -1) for word in encoded], np.int64)[order]

    def find(self, text: FlatText, hashes: np.ndarray) -> np.ndarray:
        """The id of each string, given its fingerprint. Where it is -1, ask the real vocabulary."""
        places = self._hashes[:-1].searchsorted(hashes)
        alike = self._hashes[places] == hashes
        given, known = gathered([text[alike]]), gathered([self._words[places[alike]]])
        # Two words can share a fingerprint.
        same = np.array_equal(given.stops, known.stops) and np.array_equal(given.data, known.data)
        return np.where(alike & same, self._ids[places], -1)
