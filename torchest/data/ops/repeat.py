"""`Dataset.repeat`."""

import dataclasses
import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchest.core import seeds
from torchest.data.order import Order
from torchest.data.source import ReadRequest
from torchest.data.stream import Blocks, Cardinality, Cursor, Mark, Pass, State, Stream, Transformed


@dataclass(frozen=True)
class Repeat:
    """The arguments of `Dataset.repeat`."""

    count: int | None

    def of_order(self, before: Order) -> Order:
        """See `Arrangement`."""
        if before.length == 0 or self.count == 0:
            return _RepeatedOrder(0, 1, before)
        if before.length is None or self.count is None:
            return _RepeatedOrder(None, before.period, before)
        return _RepeatedOrder(before.length * self.count, before.period * self.count, before)

    def of_stream(self, before: Stream) -> Stream:
        """See `Arrangement`."""
        return Repeated(before, self.count)


@dataclass(frozen=True)
class _RepeatedOrder(Order):
    before: Order

    def resolve(self, indices: np.ndarray, request: ReadRequest) -> np.ndarray:
        return self.before.resolve(indices, request)


@dataclass(frozen=True, eq=False)
class Repeated(Transformed):
    """Laps of a stream. If there is no `count`, only a lap without elements ends them."""

    count: int | None

    def blocks(self, pass_: Pass, mark: Mark) -> Blocks:
        first, state = mark or (0, None)
        for number in itertools.count(first) if self.count is None else range(first, self.count):
            before = Cursor(self.before, _lap(pass_, number), state)
            is_empty, state = state is None, None
            for start, block in before.rest():
                yield (number, start), block
                is_empty = False
            if is_empty and self.count is None:
                return

    def cardinality(self, count_files: bool = False) -> Cardinality:
        lap = self.before.cardinality(count_files)
        if 0 in (lap, self.count):
            return 0
        return math.inf if self.count is None else lap and lap * self.count

    def state_at(self, pass_: Pass, position: int) -> State:
        if not position or any(stream.runs_user_code for stream in self.walk()):
            return position, None
        lap = _lap(pass_, 0)
        before = Cursor(self.before, lap, self.before.state_at(lap, position))
        if len(before.read(1)):  # then the files need not be counted to their end
            since, mark = before.state()
            return 0, (0, (since - 1, mark))
        if not (period := self.before.cardinality(count_files=True)):
            return position, None
        number, within = divmod(position, int(period))
        return 0, (number, self.before.state_at(_lap(pass_, number), within))

    def fingerprint(self) -> dict[str, Any]:
        return self.before.fingerprint()


def _lap(pass_: Pass, number: int) -> Pass:
    return dataclasses.replace(pass_, lap=seeds.derive(pass_.lap, number))
