"""Shuffling, repeating, selecting and batching elements whose number is not known beforehand.

A stream is asked for a range of its elements, and works out which range it needs of the stream
before it. Skipping and going back are therefore arithmetic, all the way down to the files.

Elements travel in blocks: one-dimensional arrays, of records for rows and of objects for batches.
"""

import abc
from collections.abc import Callable, Iterator

import numpy as np

from torchest.core import nest, seeds
from torchest.data.stages import Batching, Select


class Stream(abc.ABC):
    """A sequence that is read by index range. Reading in increasing order is fastest."""

    @abc.abstractmethod
    def blocks(self, start: int, stop: int) -> Iterator[np.ndarray]:
        """Those of the elements from `start` to `stop` that exist, in blocks that are not empty."""

    @abc.abstractmethod
    def count(self, limit: int) -> int:
        """The number of elements, or `limit` if there are more. It may have to read that far."""

    def read(self, start: int, stop: int) -> np.ndarray:
        """Those of the elements from `start` to `stop` that exist, in one block."""
        blocks = list(self.blocks(start, stop))
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks or [np.empty(0)])


def permutation(size: int, *key: int | str) -> np.ndarray:
    """The order of `size` things that belongs to `key`."""
    # NumPy guarantees the output of RandomState, unlike Generator, across versions.
    return np.random.RandomState(seeds.derive(*key) % 2**32).permutation(size)


class Shuffled(Stream):
    """Cuts a stream into windows of `size` elements, and shuffles each whole.

    A sliding buffer would mix a little further, but could only be resumed by replaying it.
    """

    def __init__(self, before: Stream, size: int, key: int) -> None:
        self._before, self._size, self._key = before, size, key
        self._number: int | None = None
        self._window: np.ndarray = np.empty(0)
        self._order: np.ndarray = np.arange(0)

    def blocks(self, start: int, stop: int) -> Iterator[np.ndarray]:
        while start < stop:
            number, within = divmod(start, self._size)
            if number != self._number:
                self._fill(number)
            places = self._order[within : within + stop - start]
            if not len(places):
                return
            yield self._window[places]
            start += len(places)

    def count(self, limit: int) -> int:
        return self._before.count(limit)

    def _fill(self, number: int) -> None:
        self._window = np.empty(0)  # free the old window before reading the next
        self._window = self._before.read(number * self._size, (number + 1) * self._size)
        self._order = permutation(len(self._window), self._key, number)
        self._number = number


class Repeated(Stream):
    """The streams `open_lap(0)`, `open_lap(1)` and so on, which are of equal length."""

    def __init__(self, open_lap: Callable[[int], Stream], laps: int | None) -> None:
        self._open_lap, self._laps = open_lap, laps
        self._number, self._lap = 0, open_lap(0)
        self._period: int | None = None

    def blocks(self, start: int, stop: int) -> Iterator[np.ndarray]:
        if self._period is None and self._laps != 0:
            for block in self._lap.blocks(start, stop):
                yield block
                start += len(block)
            if start < stop:
                self._period = self._lap.count(start)
        while self._period and start < stop:
            number, within = divmod(start, self._period)
            if self._laps is not None and number >= self._laps:
                return
            if number != self._number:
                self._number, self._lap = number, self._open_lap(number)
            size = min(stop - start, self._period - within)
            yield from self._lap.blocks(within, within + size)
            start += size

    def count(self, limit: int) -> int:
        period = self._lap.count(limit)
        return min(limit, period * (limit if self._laps is None else self._laps))


class Selected(Stream):
    """What a shard, a take or a skip leaves of a stream."""

    def __init__(self, before: Stream, stage: Select) -> None:
        self._before, self._stage = before, stage

    def blocks(self, start: int, stop: int) -> Iterator[np.ndarray]:
        places, passed = self._places(start, stop), 0
        if not places:
            return
        for block in self._before.blocks(places[0], places[-1] + 1):
            kept = block[-passed % places.step :: places.step]
            passed += len(block)
            if len(kept):
                yield kept if places.step == 1 else kept.copy()  # a view would hold the others

    def count(self, limit: int) -> int:
        places = self._places(0, limit)
        if not places:
            return 0
        return len(range(places[0], self._before.count(places[-1] + 1), places.step))

    def _places(self, start: int, stop: int) -> range:
        first, step, limit = self._stage.start, self._stage.step, self._stage.limit
        stop = stop if limit is None else min(stop, limit)
        return range(first + start * step, first + stop * step, step)


class Batched(Stream):
    """A stream whose elements are blocks of the rows before it."""

    def __init__(self, before: Stream, stage: Batching) -> None:
        self._before, self._size = before, stage.size
        self._fewest = stage.size if stage.drop_remainder else 1

    def blocks(self, start: int, stop: int) -> Iterator[np.ndarray]:
        for number in range(start, stop):
            rows = self._before.read(number * self._size, (number + 1) * self._size)
            if len(rows) < self._fewest:
                return
            yield nest.object_array([rows])

    def count(self, limit: int) -> int:
        whole, rest = divmod(self._before.count(limit * self._size), self._size)
        return whole + (rest >= self._fewest)
