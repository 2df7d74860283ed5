"""One replica's view of an input. The Estimator and custom loops both read through it."""

import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchest.core import nest, seeds, side_streams
from torchest.core.errors import InputError
from torchest.data.batches import measure
from torchest.data.open_source import open_source
from torchest.data.source import Partition, ReadRequest
from torchest.data.streaming import StreamingPipeline
from torchest.state.input_state import InputState, ShardCursor
from torchest.step.local_batch import LocalBatch

logger = logging.getLogger(__name__)

_NEW_PASS = "To start a new pass over it, pass resume_input=False."


class ReplicaInput:
    """Reads what `make` returns.

    Args:
        make: Returns an iterable of batches. It is called again only if that is an iterator.
        seed: Decides the input's randomness. All replicas have the same.
        device: Where batches go. None leaves them where they are.
        sharded: Whether the batches are this replica's own, and not global ones.
        once: Whether `make` can only ever return the same object.
        allow_rows: Whether elements without a batch axis will do.
        trains: Whether the input is for training.
        side_stream: Whether batches go to a GPU on a stream of their own.

    Attributes:
        waited_secs: The time that `read` has taken to deliver its batches.
    """

    def __init__(
        self,
        make: Callable[[], Any],
        seed: int,
        device: torch.device | None,
        *,
        sharded: bool = False,
        once: bool = False,
        allow_rows: bool = False,
        trains: bool = False,
        side_stream: bool = False,
    ) -> None:
        self.seed, self.device, self.sharded = seed, device, sharded
        self.waited_secs = 0.0
        self._allow_rows, self._trains = sharded or allow_rows, trains
        uploads = side_stream and side_streams.has_streams(device)
        self._move: Callable[[Any, Any], Any] = side_streams.upload if uploads else nest.to_tensors
        seeds.seed_all(seeds.derive(seed, "input_fn"))
        self.source = open_source(
            make(), None if once else make, sharded=sharded, allow_rows=allow_rows
        )

    def request(
        self, epoch: int, positions: Iterator[int], part: Partition, state: Any = None
    ) -> ReadRequest:
        """The request for `positions` of the pass `epoch`."""
        seed = seeds.derive(self.seed, "epoch", epoch)
        return ReadRequest(seed, epoch, positions, part, state, trains=self._trains)

    def read(self, request: ReadRequest) -> Iterator[LocalBatch]:
        """Yields this replica's share of each batch of `request`."""
        is_whole, asked = request.part.total == 1, time.perf_counter()
        for position, value, whole_rows, loaded, checksum in self.source.read(request):
            rows, layout = nest.rows_if_ready(value, self.device), None
            if rows is None or loaded not in (None, rows):
                layout = measure(value, loaded, allow_rows=self._allow_rows)
                rows, value = layout.rows, self._move(value, self.device)
            if is_whole:
                whole_rows = None if self.sharded else rows
            self.waited_secs += time.perf_counter() - asked
            yield LocalBatch(position, value, rows, whole_rows, layout, checksum)
            asked = time.perf_counter()

    @property
    def is_global_stream(self) -> bool:
        """Whether one reader's state serves every reader, and every later position."""
        return not self.sharded and isinstance(self.source, StreamingPipeline)

    @functools.cached_property
    def identity(self) -> str | None:
        """See `Source.identity`."""
        return self.source.identity()

    def stamped(self, cursor: ShardCursor) -> ShardCursor:
        """A copy of `cursor` that records which input it is in."""
        return dataclasses.replace(
            cursor,
            done=list(cursor.done),
            fingerprint=self.source.fingerprint(),
            identity=self.identity,
        )

    def is_other_data(self, cursor: ShardCursor) -> bool:
        """Whether `cursor` is known to have been in other data."""
        return None not in (cursor.identity, self.identity) and cursor.identity != self.identity

    def cursor_in(self, position: InputState, shard: int, shards: int) -> ShardCursor:
        """Where this reader goes on from `position`. Refuses one that is not of this input."""
        count = shards if self.sharded else 1
        if position.sharded != self.sharded or len(position.cursors) != count:
            if not position.is_mid_pass:
                return ShardCursor()
            then = _describe(position.sharded, len(position.cursors))
            raise InputError(
                f"The checkpoint stopped in the middle of {then}, but this input is "
                f"{_describe(self.sharded, count)}. {_NEW_PASS}"
            )
        cursor, size = position.cursors[shard if self.sharded else 0], self.source.fingerprint()
        if not position.is_mid_pass:
            return (
                cursor
                if cursor.fingerprint == size and not self.is_other_data(cursor)
                else ShardCursor()
            )
        if cursor.fingerprint not in (None, size):
            raise InputError(
                f"The checkpoint stopped in the middle of an input of size {cursor.fingerprint}, "
                f"but this one has {size}. {_NEW_PASS}"
            )
        if not self.is_other_data(cursor):
            return cursor
        problem = "The checkpoint stopped in the middle of other data of the same size."
        if position.insisted:
            outcome = f"The first {cursor.batch} batches of this input are skipped, as you asked."
        elif isinstance(self.source, StreamingPipeline):
            raise InputError(
                f"{problem} Give it the files that it was reading. {_NEW_PASS} To keep the place "
                "all the same, pass resume_input=True."
            )
        else:  # a script that draws its data anew on each run must still be able to resume
            outcome = "This pass starts over. If the data is drawn or split at random, seed that."
        if self.sharded or shard == 0:
            logger.warning("%s %s", problem, outcome)
        return dataclasses.replace(cursor, probe=None) if position.insisted else ShardCursor()


def _describe(sharded: bool, shards: int) -> str:
    return f"{shards} shards by input_context" if sharded else "global batches"
