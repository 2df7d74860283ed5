"""`IdIndex`: a hash map from ids to row numbers, in 6 to 9 bytes for each id.

It is open addressing with linear probing. A slot holds only a row's number, and the id is read from
that row. The NumPy code here is the twin of `native/ids.c`.
"""

import numpy as np

from torchest.core import native

MAX_ROWS = 1_900_000_000  # so that the slots can be numbered in 32 bits
_EMPTY, _DELETED, _FIRST_ROW = 0, 1, 2
_BUILT_LOAD, _MAX_LOAD = 0.45, 0.7
_BATCH = 2**18


def scramble(ids: np.ndarray) -> np.ndarray:
    """A uint64 for each int64, of which any bits are evenly spread. Checkpoints depend on it."""
    mixed = ids.view(np.uint64)
    mixed = (mixed ^ mixed >> 30) * np.uint64(0xBF58476D1CE4E5B9)  # the finalizer of SplitMix64
    mixed = (mixed ^ mixed >> 27) * np.uint64(0x94D049BB133111EB)
    return mixed ^ mixed >> 31


def owners(ids: np.ndarray, processes: int) -> np.ndarray:
    """Which of `processes` holds each id."""
    return (scramble(ids).astype(np.uint16) * np.int64(processes)) >> 16


class IdIndex:
    """In each call, `held` is the id of each row. All arrays are flat, contiguous int64."""

    def __init__(self) -> None:
        self.rebuild(np.empty(0, np.int64))

    @property
    def nbytes(self) -> int:
        """Its memory."""
        return len(self._bytes)

    def find(self, held: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """The row of each of `ids`, or -1."""
        places = self._probe(held, ids)
        return np.where(places < 0, places, self._slots.take(places) - np.int64(_FIRST_ROW))

    def add(self, held: np.ndarray, count: int) -> None:
        """Enters the last `count` rows."""
        self._used += count
        if self._used > _MAX_LOAD * len(self._slots):
            self.rebuild(held)
        else:
            self._place(held[len(held) - count :], len(held) - count)

    def remove(self, held: np.ndarray, gone: np.ndarray, moved: np.ndarray, to: np.ndarray) -> None:
        """Deletes the rows `gone`, and renumbers the rows `moved`. `held` is as it was before."""
        self._slots[self._probe(held, held[gone])] = _DELETED
        self._slots[self._probe(held, held[moved])] = to + _FIRST_ROW

    def rebuild(self, held: np.ndarray) -> None:
        """Enters all rows afresh."""
        self._bytes = bytearray()  # or a large table would hold two sets of slots
        self._bytes = bytearray(4 * (int(len(held) / _BUILT_LOAD) + 64))
        self._used = len(held)  # the slots that are not empty, at most
        for first in range(0, len(held), _BATCH):
            self._place(held[first : first + _BATCH], first)

    @property
    def _slots(self) -> np.ndarray:
        return np.frombuffer(self._bytes, np.uint32)

    def _homes(self, ids: np.ndarray) -> np.ndarray:
        return ((scramble(ids) >> 32) * np.uint64(len(self._slots)) >> 32).view(np.int64)

    def _probe(self, held: np.ndarray, ids: np.ndarray) -> np.ndarray:
        if (loops := native.loops()) is not None:
            return np.frombuffer(loops.probe_ids(self._bytes, held, ids), np.int64)
        slots, places = self._slots, np.full(len(ids), -1)
        sought, at = np.arange(len(ids)), self._homes(ids)
        while len(sought):
            found = slots[at].astype(np.int64)
            matches = found >= _FIRST_ROW
            matches[matches] = held[found[matches] - _FIRST_ROW] == ids[sought[matches]]
            places[sought[matches]] = at[matches]
            goes_on = ~matches & (found != _EMPTY)
            sought, at = sought[goes_on], (at[goes_on] + 1) % len(slots)
        return places

    def _place(self, ids: np.ndarray, first_row: int) -> None:
        if (loops := native.loops()) is not None:
            loops.place_ids(self._bytes, ids, first_row)
            return
        slots, at = self._slots, self._homes(ids)
        waiting = np.arange(len(ids)) + first_row + _FIRST_ROW
        while len(waiting):
            is_free = slots[at] < _FIRST_ROW
            slots[at[is_free]] = waiting[is_free]  # of several for one slot, any one gets it
            lost = slots[at] != waiting
            waiting, at = waiting[lost], (at[lost] + 1) % len(slots)
