"""`Dataset.batch`."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchest.data.order import Order
from torchest.data.source import ReadRequest
from torchest.data.stream import Blocks, Cardinality, Cursor, Mark, Pass, State, Transformed
from torchest.data.stream_blocks import Block


def count_batches(rows: int, size: int, drop_remainder: bool) -> int:
    """How many batches `rows` rows make."""
    return rows // size if drop_remainder else -(-rows // size)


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
        count = count_batches(rows.length, size, drop_remainder)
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


@dataclass(frozen=True, eq=False)
class Batched(Transformed):
    """A stream whose elements are blocks of the rows before it. They are stacked when used."""

    size: int
    drop_remainder: bool
    batched = True

    def blocks(self, pass_: Pass, mark: Mark) -> Blocks:
        return ((state, Block.holding([rows])) for state, rows in self._rows(pass_, mark))

    def cardinality(self, count_files: bool = False) -> Cardinality:
        if (rows := self.before.cardinality(count_files)) is None or rows == math.inf:
            return rows
        return count_batches(int(rows), self.size, self.drop_remainder)

    def state_at(self, pass_: Pass, position: int) -> State:
        return 0, self.before.state_at(pass_, position * self.size)

    def fingerprint(self) -> dict[str, Any]:
        return self.before.fingerprint() | {"batch_size": self.size}

    def _rows(self, pass_: Pass, mark: Mark) -> Iterator[tuple[State, Block]]:
        before, fewest = Cursor(self.before, pass_, mark), self.size if self.drop_remainder else 1
        while True:
            state = before.state()
            if len(rows := before.read(self.size)) < fewest:
                return
            yield state, rows
