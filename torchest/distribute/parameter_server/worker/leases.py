"""An asynchronous worker's input: it keeps batches in hand, so that no ticket is wasted."""

import dataclasses
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torchest.data.source import Partition
from torchest.distribute.input.replica_input import ReplicaInput
from torchest.distribute.parameter_server.server.dispatcher import HeldBatch
from torchest.state.input_state import ShardCursor
from torchest.step.local_batch import LocalBatch


class LeasedReader:
    """Reads this worker's own shard, or the global batches that `lease(epoch)` gives it.

    Attributes:
        epoch: The pass that is being read.
        batches: The batches in hand, in the order that they will be taken.
        end: The first position that does not exist, once this worker has come to it.
    """

    def __init__(self, inputs: ReplicaInput, lease: Callable[[int], int | None]) -> None:
        self._inputs, self._lease = inputs, lease
        self._start_of_input = inputs.stamped(ShardCursor())
        self.start(0, ShardCursor())

    def start(self, epoch: int, cursor: ShardCursor) -> None:
        """Forgets all leases, and goes to `cursor` in the pass `epoch`."""
        self.epoch, self._cursor = epoch, cursor
        self.batches: list[LocalBatch] = []
        self._held: list[HeldBatch] = []
        self.end: int | None = None
        self._reading: Iterator[LocalBatch] | None = None
        self._spare: deque[int] = deque()
        self._asked: deque[int] = deque()

    def missing_leases(self, count: int) -> int:
        """How many positions to ask for ahead of time, in order to read `count` more batches."""
        return 0 if self._inputs.sharded or not self.batches else max(0, count - len(self._spare))

    def add_leases(self, positions: Iterable[int]) -> None:
        """Takes positions that came along with another reply."""
        self._spare.extend(p for p in positions if self.end is None or p < self.end)

    def fill(self, count: int = 1, leases_are_waiting: bool = False) -> None:
        """Gets `count` batches in hand, or as many as are left for this worker."""
        while len(self.batches) < count and (self.end is None or leases_are_waiting or self._spare):
            if not self._read():
                return

    def held(self, start: int = 0) -> list[HeldBatch]:
        """The batches in hand from `start` on, as the dispatcher needs to know them."""
        return self._held[start:]

    def stream_state(self, position: int) -> Any:
        """A state from which any worker reaches `position` of a global stream, or None."""
        return self._inputs.source.state(position) if self._inputs.is_global_stream else None

    def take(self) -> LocalBatch:
        """Hands the first batch over."""
        del self._held[0]
        return self.batches.pop(0)

    def _read(self) -> bool:
        if self._reading is None:
            state = self._cursor.state
            request = self._inputs.request(self.epoch, self._positions(), Partition(), state)
            self._reading = self._inputs.read(request)
        if (batch := next(self._reading, None)) is None:
            # With no position asked for in vain, the leases ran out and not the input.
            self.end = end = self._asked[0] if self._asked else 2**62
            self._reading, self._spare = None, deque(p for p in self._spare if p < end)
            self._asked.clear()
            return False
        self._asked.popleft()
        cursor, after = None, batch.position + 1
        if self._inputs.sharded:
            state = self._inputs.source.state(after)
            cursor = dataclasses.replace(self._start_of_input, batch=after, state=state)
        self.batches.append(batch)
        self._held.append(HeldBatch(batch.position, cursor))
        return True

    def _positions(self) -> Iterator[int]:
        own = itertools.count(self._cursor.batch)
        for position in own if self._inputs.sharded else iter(self._next_lease, None):
            self._asked.append(position)
            yield position

    def _next_lease(self) -> int | None:
        return self._spare.popleft() if self._spare else self._lease(self.epoch)
