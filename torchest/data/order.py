"""Shuffling, repeating and selecting as arithmetic on indices, so that any batch costs the same.

Each order maps its own indices to those of the order before it. A lap is one repetition under
a later `repeat`: element `i` of a lap has the index `lap * period + i`.
"""

import itertools
import math
from dataclasses import dataclass, field

import numpy as np

from torchest.core import seeds
from torchest.core.errors import InputError
from torchest.data.source import ReadRequest
from torchest.data.stages import Repeat, Select, Shuffle


@dataclass(frozen=True)
class Order:
    """The elements 0 to `length` in their given order, and the base of all other orders.

    Attributes:
        length: The elements in one lap, or None if it never ends.
        period: How far apart laps start. For an endless order, a point where it starts over.
    """

    length: int | None
    period: int

    @staticmethod
    def of(length: int) -> "Order":
        """`length` elements in their given order."""
        return Order(length, max(length, 1))

    def resolve(self, indices: np.ndarray, request: ReadRequest) -> np.ndarray:
        """The indices, laps included, of the elements that stand at `indices`."""
        return indices

    def then(self, stage: Shuffle | Repeat | Select) -> "Order":
        """This order followed by `stage`."""
        if isinstance(stage, Shuffle):
            window = stage.buffer_size if self.length is None else self.length
            if window is None:
                raise InputError(
                    "An endless dataset cannot be shuffled whole. Call shuffle() before repeat()."
                )
            window = max(window, 1)
            return _ShuffledOrder(self.length, math.lcm(self.period, window), self, stage, window)
        if isinstance(stage, Repeat):
            if self.length == 0 or stage.count == 0:
                return _RepeatedOrder(0, 1, self)
            if self.length is None or stage.count is None:
                return _RepeatedOrder(None, self.period, self)
            return _RepeatedOrder(self.length * stage.count, self.period * stage.count, self)
        length = stage.limit
        if self.length is not None:
            length = len(range(stage.start, self.length, stage.step)[: stage.limit])
        period = self.period if length is None else max(length, 1)
        return _SelectedOrder(length, period, self, stage)


@dataclass(frozen=True)
class _RepeatedOrder(Order):
    before: Order

    def resolve(self, indices: np.ndarray, request: ReadRequest) -> np.ndarray:
        return self.before.resolve(indices, request)


@dataclass(frozen=True)
class _SelectedOrder(Order):
    before: Order
    stage: Select

    def resolve(self, indices: np.ndarray, request: ReadRequest) -> np.ndarray:
        start, step = self.stage.start, self.stage.step
        if self.length is None:
            return self.before.resolve(start + indices * step, request)
        laps, within = np.divmod(indices, self.period)
        # A lap here may span several periods of an endless order before it.
        periods = -(-(start + (self.period - 1) * step + 1) // self.before.period)
        offsets = laps * periods * self.before.period
        return self.before.resolve(offsets + start + within * step, request)


@dataclass(frozen=True)
class _ShuffledOrder(Order):
    before: Order
    stage: Shuffle
    window: int
    _recent: dict[int, np.ndarray] = field(default_factory=dict, compare=False)
    _generator: np.random.RandomState = field(default_factory=np.random.RandomState, compare=False)

    def resolve(self, indices: np.ndarray, request: ReadRequest) -> np.ndarray:
        laps, within = np.divmod(indices, self.window)
        shuffled = laps * self.window
        for lap in np.unique(laps).tolist():
            here = laps == lap
            shuffled[here] += self._permutation(self.stage.key(request, lap))[within[here]]
        return self.before.resolve(shuffled, request)

    def _permutation(self, key: int) -> np.ndarray:
        if key not in self._recent:
            if len(self._recent) > 1:
                del self._recent[next(iter(self._recent))]
            # NumPy guarantees the output of RandomState, unlike Generator, across versions.
            self._generator.seed(seeds.derive(key, self.window) % 2**32)
            self._recent[key] = self._generator.permutation(self.window)
        return self._recent[key]


@dataclass(frozen=True)
class Batches:
    """An order of rows cut into batches, and then an order of those batches."""

    rows: Order
    size: int
    count: int | None
    order: Order

    @classmethod
    def of(cls, rows: Order, size: int, drop_remainder: bool) -> "Batches":
        """Cuts `rows` into batches of `size`."""
        if rows.length is None:
            return cls(rows, size, None, Order(None, rows.period))
        count = rows.length // size if drop_remainder else -(-rows.length // size)
        return cls(rows, size, count, Order.of(count))

    def resolve(self, start: int, stop: int, request: ReadRequest, size: int) -> list[np.ndarray]:
        """Which of the source's `size` rows are in each batch from position `start` to `stop`."""
        batches = self.order.resolve(np.arange(start, stop), request)
        if self.rows.length is None or self.count is None:
            firsts, sizes = batches * self.size, np.full(len(batches), self.size)
        else:
            laps, within = np.divmod(batches, self.count)
            firsts = laps * self.rows.period + within * self.size
            sizes = np.minimum(self.size, self.rows.length - within * self.size)
        ends = np.cumsum(sizes)
        places = np.arange(ends[-1]) + np.repeat(firsts - (ends - sizes), sizes)
        rows = self.rows.resolve(places, request) % size
        return [rows[start:end] for start, end in itertools.pairwise([0, *ends.tolist()])]
