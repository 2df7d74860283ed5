"""Reading an input in step with the other replicas."""

import copy
import itertools
import logging
from collections.abc import Iterator
from typing import Any

from torchest.cluster.collectives.group import Group
from torchest.core import nest
from torchest.core.checksums import batch_checksum
from torchest.core.errors import InputError
from torchest.data.batches import slice_batch
from torchest.data.source import Partition, ReadRequest
from torchest.distribute.input.replay import Replay
from torchest.distribute.input.replica_input import ReplicaInput
from torchest.state.input_state import InputState, ShardCursor
from torchest.step.local_batch import LocalBatch

logger = logging.getLogger(__name__)

_FIX = (
    "Without input_context, every replica must produce the same global batches, which torchest "
    "then splits. Seed any shuffling of your own, or shard the data yourself in an input_fn that "
    "takes input_context."
)


def different_lengths() -> InputError:
    """The error for global input that ended on some replicas only."""
    return InputError(f"The input ended sooner on some replicas than on others. {_FIX}")


class SyncInputIterator:
    """Reads `inputs` from `position` on. Every replica of `group` calls `next` equally often.

    `turn` deals a sharded input out to the replicas that share it, a batch to each. `since` is the
    pass with which an interrupted call began, and the number of steps that it has taken.

    Attributes:
        epoch: The current pass.
        template: A batch of no rows, once any replica has read one that had some.
    """

    def __init__(
        self,
        inputs: ReplicaInput,
        group: Group,
        position: InputState,
        turn: Partition | None = None,
        since: tuple[int, int] | None = None,
    ) -> None:
        self.epoch = position.epoch
        self.template: Any = None
        self._inputs, self._group, self._turn = inputs, group, turn or Partition()
        self._cursor = inputs.cursor_in(position, group.rank, group.size)
        self._since: tuple[int, int] | None = since or (self.epoch, 0)  # None once it has resumed
        self._batches: Iterator[LocalBatch] | None = None
        self._batch: LocalBatch | None = None
        self._peeked: LocalBatch | None = None
        self._request = ReadRequest()
        self._agreed = group.size == 1

    @property
    def is_mid_pass(self) -> bool:
        """Whether any of this pass has been used."""
        return bool(self._cursor.batch or self._cursor.done)

    def next(self) -> LocalBatch | None:
        """This replica's share of the next batch, or None if its pass is over."""
        if self._batches is not None:
            self._batch, self._peeked = self._peeked or next(self._batches, None), None
            return self._batch
        self._batches = self._open()
        self._batch = batch = next(self._batches, None)
        if batch is None and self._cursor.state is not None and not self.is_mid_pass:
            # It was saved at the end of a pass, and took that for the place to go on from.
            self._cursor, self._batches = ShardCursor(), None
            return self.next()
        if not self._agreed:
            self._agree(batch)
        return batch

    def advance(self) -> None:
        """Counts the batch that `next` returned last as used."""
        cursor, batch = self._cursor, self._batch
        while cursor.batch in cursor.done:
            cursor.done.remove(cursor.batch)
            cursor.batch += 1
        if batch is not None and batch.checksum is not None and self._turn.total == 1:
            cursor.probe = self.epoch, cursor.batch, batch.checksum
        cursor.batch, cursor.state = cursor.batch + 1, None

    def next_epoch(self) -> None:
        """Moves to the start of the next pass."""
        self.close()
        source = self._inputs.source  # streamed files would have to be read through for their probe
        probe = self._cursor.probe if source.is_replayed or source.length else None
        self.epoch, self._cursor = self.epoch + 1, ShardCursor(probe=probe)

    def position(self, is_mid_call: bool = False) -> InputState:
        """Where all replicas are. They must call this together.

        If `is_mid_call`, the place gets a probe even where that costs one more batch: read ahead
        now from an input with a `state_dict`, or read again from an indexed one when it resumes.
        """
        source, cursor = self._inputs.source, self._cursor
        own = self._inputs.stamped(cursor)
        if not (is_mid_call or source.is_replayed):
            own.probe = None
        if own.state is None and self._turn.total == 1 and not cursor.done:
            own.state = source.state(cursor.batch)
            if source.is_stateful:
                own.probe = None
                if is_mid_call and self._batches is not None and own.state is not None:
                    own.state = copy.deepcopy(own.state)  # reading on may change it in place
                    own.probe = self._peek()
                    cursor.state, cursor.probe = own.state, own.probe
        cursors = self._group.all_gather(own) if self._inputs.sharded else [own]
        return InputState(self.epoch, self._inputs.sharded, cursors)

    def close(self) -> None:
        """Lets go of the pass, and of any worker processes that it has."""
        self._batches = self._batch = self._peeked = None

    def _open(self) -> Iterator[LocalBatch]:
        since, self._since, cursor = self._since, None, self._cursor
        if since is None:
            return self._read(self.epoch, cursor.batch, cursor.state)
        judges = Group() if self._inputs.sharded else self._group
        replay = Replay(self._inputs, self._read, judges, since[0], self.epoch, cursor, since[1])
        if (batches := replay.resume()) is None:
            self._cursor = ShardCursor()
            return self._read(self.epoch, 0, None)
        return batches

    def _read(self, epoch: int, start: int, state: Any) -> Iterator[LocalBatch]:
        inputs, turn = self._inputs, self._turn
        rounds = itertools.filterfalse(set(self._cursor.done).__contains__, itertools.count(start))
        positions = (round * turn.total + turn.number for round in rounds)
        part = Partition() if inputs.sharded else Partition(self._group.rank, self._group.size)
        self._request = inputs.request(epoch, positions, part, state)
        return inputs.read(self._request)

    def _peek(self) -> tuple[int, int, tuple[int, int]] | None:
        """The probe of the next batch, which `next` still returns."""
        assert self._batches is not None
        try:
            batch = next(self._batches, None)
        except Exception as error:  # it must not cost the checkpoint
            self._batches = _raising(error)
            return None
        if batch is None:
            return None
        self._peeked = batch
        return batch.checksum and (self.epoch, batch.position, batch.checksum)

    def _agree(self, batch: LocalBatch | None) -> None:
        self._agreed, inputs = True, self._inputs
        empty = mark = None
        if batch is not None and batch.value is not None:
            empty = slice_batch(batch.value, 0, 0, batch.rows)
        if not inputs.sharded:
            mark = (
                inputs.source.fingerprint(),
                batch is None,
                batch_checksum(self._request.first_batch_probe),
            )
        elif batch is not None and batch.rows > 1 and not (batch.layout and batch.layout.is_guess):
            mark = batch_checksum(batch.value)  # type: ignore[assignment]
        marks, empties = zip(*self._group.all_gather((mark, empty)), strict=True)
        template = next((empty for empty in empties if empty is not None), None)
        self.template = nest.to_tensors(template, inputs.device)
        others = [rank for rank, other in enumerate(marks) if other != marks[0]]
        if others and not inputs.sharded:
            raise InputError(f"Ranks 0 and {others[0]} disagree on the first batch. {_FIX}")
        if inputs.sharded and not others and mark is not None and self._group.rank == 0:
            logger.warning(
                "The input_fn takes input_context, but every replica has the same first batch, so "
                "rows are used more than once. Shard by input_context.input_pipeline_id, or drop "
                "that argument and let torchest split the batches."
            )


def _raising(error: Exception) -> Iterator[LocalBatch]:
    raise error
    yield
