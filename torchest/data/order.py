"""Orders: shuffling, repeating and selecting as arithmetic on indices, for data in memory.

Each order maps its own indices to those of the order before it, so any batch costs the same. A lap
is one repetition under a later `repeat`: element `i` of a lap has the index `lap * period + i`.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from torchest.data.source import ReadRequest
from torchest.data.stream import Stream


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


class Arrangement(Protocol):
    """An operation that never looks at the elements, and so works on orders and on streams."""

    def of_order(self, before: Order) -> Order:
        """`before`, followed by this operation."""

    def of_stream(self, before: Stream) -> Stream:
        """`before`, followed by this operation."""
