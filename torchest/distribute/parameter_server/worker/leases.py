"""An asynchronous worker's input: it keeps one batch in hand, so that no ticket is wasted."""

import dataclasses
import itertools
from collections import deque
from collections.abc import Callable, Iterator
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
        batch: The batch in hand, if there is one.
        end: The first position that does not exist, once this worker has come to it.
    """

    def __init__(self, inputs: ReplicaInput, lease: Callable[[int], int | None]) -> None:
        self._inputs, self._lease = inputs, lease
        self._start_of_input = inputs.stamped(ShardCursor())
        self.start(0, ShardCursor())

    def start(self, epoch: int, cursor: ShardCursor) -> None:
        """Forgets all leases, and goes to `cursor` in the pass `epoch`."""
        self.epoch, self._cursor = epoch, cursor
        self.batch: LocalBatch | None = None
        self.end: int | None = None
        self._batches: Iterator[LocalBatch] | None = None
        self._spare: deque[int] = deque()
        self._asked: deque[int] = deque()

    @property
    def wants_lease(self) -> bool:
        """Whether it is worth asking for the next position ahead of time."""
        return not self._inputs.sharded and not self._spare and self.batch is not None

    def add_lease(self, position: int) -> None:
        """Takes a position that came along with another reply."""
        self._spare.append(position)

    def fill(self, leases_are_waiting: bool = False) -> None:
        """Gets a batch in hand, unless there is none left for this worker."""
        may_have_more = self.end is None or leases_are_waiting or self._spare
        if self.batch is not None or not may_have_more:
            return
        if self._batches is None:
            state = self._cursor.state
            request = self._inputs.request(self.epoch, self._positions(), Partition(), state)
            self._batches = self._inputs.read(request)
        self.batch = next(self._batches, None)
        if self.batch is not None:
            self._asked.popleft()
            return
        # With no position asked for in vain, the leases ran out and not the input.
        self.end = self._asked[0] if self._asked else 2**62
        self._batches = None
        self._asked.clear()

    def held(self) -> HeldBatch | None:
        """The batch in hand, as the dispatcher needs to know it."""
        if self.batch is None:
            return None
        if not self._inputs.sharded:
            return HeldBatch(self.batch.position)
        after = self.batch.position + 1
        state = self._inputs.source.state(after)
        cursor = dataclasses.replace(self._start_of_input, batch=after, state=state)
        return HeldBatch(self.batch.position, cursor)

    def stream_state(self, position: int) -> Any:
        """A state from which any worker reaches `position` of a global stream, or None."""
        return self._inputs.source.state(position) if self._inputs.is_global_stream else None

    def take(self) -> LocalBatch:
        """Hands the batch over."""
        batch, self.batch = self.batch, None
        assert batch is not None  # a ticket is claimed only with a batch in hand
        return batch

    def _positions(self) -> Iterator[int]:
        own = itertools.count(self._cursor.batch)
        for position in own if self._inputs.sharded else iter(self._next_lease, None):
            self._asked.append(position)
            yield position

    def _next_lease(self) -> int | None:
        return self._spare.popleft() if self._spare else self._lease(self.epoch)
