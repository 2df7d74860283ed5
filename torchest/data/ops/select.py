"""`Dataset.shard`, `take` and `skip`."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchest.data.order import Order
from torchest.data.source import ReadRequest
from torchest.data.stream import Blocks, Cardinality, Cursor, Mark, Pass, State, Stream, Transformed

_MOST = 2**16  # elements in a block


@dataclass(frozen=True)
class Select:
    """Every `step`th element from `start`, and at most `limit` of them."""

    start: int = 0
    step: int = 1
    limit: int | None = None

    def kept_of(self, length: int | None) -> int | None:
        """How many of `length` elements are selected. None stands for no end."""
        if length is None:
            return self.limit
        return len(range(self.start, length, self.step)[: self.limit])

    def of_order(self, before: Order) -> Order:
        """See `Arrangement`."""
        length = self.kept_of(before.length)
        period = before.period if length is None else max(length, 1)
        return _SelectedOrder(length, period, before, self)

    def of_stream(self, before: Stream) -> Stream:
        """See `Arrangement`."""
        return Selected(before, self)


@dataclass(frozen=True)
class _SelectedOrder(Order):
    before: Order
    select: Select

    def resolve(self, indices: np.ndarray, request: ReadRequest) -> np.ndarray:
        start, step = self.select.start, self.select.step
        if self.length is None:
            return self.before.resolve(start + indices * step, request)
        laps, within = np.divmod(indices, self.period)
        # A lap here may span several periods of an endless order before it.
        periods = -(-(start + (self.period - 1) * step + 1) // self.before.period)
        offsets = laps * periods * self.before.period
        return self.before.resolve(offsets + start + within * step, request)


@dataclass(frozen=True, eq=False)
class Selected(Transformed):
    """What a shard, a take or a skip leaves of a stream."""

    select: Select

    def blocks(self, pass_: Pass, mark: Mark) -> Blocks:
        taken, state = mark or self.state_at(pass_, 0)[1]
        before, step, limit = Cursor(self.before, pass_, state), self.select.step, self.select.limit
        while (wanted := _MOST if limit is None else limit - taken) > 0:
            own = taken, before.state()
            if not len(block := before.read_some(wanted * step)):
                return
            before.skip(-len(block) % step)
            kept = block if step == 1 else block[::step].compacted()
            yield own, kept
            taken += len(kept)

    def cardinality(self, count_files: bool = False) -> Cardinality:
        if (length := self.before.cardinality(count_files)) is None:
            return None
        kept = self.select.kept_of(None if length == math.inf else int(length))
        return math.inf if kept is None else kept

    def state_at(self, pass_: Pass, position: int) -> State:
        source = self.select.start + position * self.select.step
        return 0, (position, self.before.state_at(pass_, source))

    def fingerprint(self) -> dict[str, Any]:
        return self.before.fingerprint()
