"""Reading an input in step with the other replicas."""

import copy
import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torchest.cluster.collectives.group import DetachedGroup, Group
from torchest.core import nest, progress
from torchest.core.checksums import batch_checksum
from torchest.core.errors import InputError, MismatchError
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


class InputHandover(NamedTuple):
    """How a replica that joins a running job gets to its place in the input.

    Attributes:
        start: The position to open the input at.
        epoch: The pass to read on to from there.
        batch: The batch to read on to.
        since: See `SyncInputIterator`.
    """

    start: InputState
    epoch: int
    batch: int
    since: tuple[int, int]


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
        self._cursor = copy.deepcopy(inputs.cursor_in(position, group.rank, group.size))
        self._first_epoch, self._steps = since or (self.epoch, 0)
        self._since: tuple[int, int] | None = since or (self.epoch, 0)  # None once it has resumed
        self._batches: Iterator[LocalBatch] | None = None
        self._batch: LocalBatch | None = None
        self._peeked: LocalBatch | None = None
        self._request = ReadRequest()
        self._agreed = group.size == 1
        self._source: int | None = None  # after a fault, the rank whose input is the job's
        self._is_guest = False

    @classmethod
    def taking_over(
        cls, inputs: ReplicaInput, group: Group, handover: InputHandover
    ) -> "SyncInputIterator":
        """The iterator of a replica that joins a running job. It calls no collective."""
        reader = cls(inputs, DetachedGroup(group), handover.start, since=handover.since)
        reader._agreed = True
        while (reader.epoch, reader._cursor.batch) < (handover.epoch, handover.batch):
            if reader.next() is None and reader.epoch < handover.epoch:
                reader.next_epoch()
            else:
                reader.advance()
            progress.tick()
        return reader

    def hand_over(self, last_gathered: InputState) -> InputHandover:
        """How another replica gets to where this one is. It calls no collective.

        Only its own reader knows the state of a shard, and the user's `state_dict` may be a batch
        ahead. Such input is read again from the last position that all replicas know.
        """
        inputs, source, cursor = self._inputs, self._inputs.source, self._cursor
        start, since = last_gathered, (self._first_epoch, self._steps)
        if inputs.sharded and source.is_indexed:
            cursors = [ShardCursor(cursor.batch, list(cursor.done))] * self._group.size
            start = InputState(self.epoch, True, cursors)
        elif not (inputs.sharded or source.is_stateful):
            own = inputs.stamped(cursor)
            own.state = cursor.state or (None if cursor.done else source.state(cursor.batch))
            if own.probe is not None and own.probe[2][0] > 1:  # it is of this replica's rows
                own.probe = None
            start = InputState(self.epoch, False, [own], last_gathered.insisted)
        return InputHandover(start, self.epoch, cursor.batch, since)

    def detach(self, group: Group) -> None:
        """Leaves the group for a stand-in. A batch that was not used is returned again."""
        self._group, self._peeked, self._batch = group, self._peeked or self._batch, None

    def join(self, group: Group, source: int | None, is_guest: bool) -> None:
        """Reads on in `group`. A guest whose next batch is not that of `source` is refused."""
        self._group, self._source, self._is_guest = group, source, is_guest
        self._agreed = group.size == 1

    @property
    def is_mid_pass(self) -> bool:
        """Whether any of this pass has been used."""
        return bool(self._cursor.batch or self._cursor.done)

    def next(self) -> LocalBatch | None:
        """This replica's share of the next batch, or None if its pass is over."""
        is_first = self._batches is None
        self._batches = self._batches or self._open()
        self._batch = batch = self._peeked or next(self._batches, None)
        self._peeked = None
        if is_first and batch is None and self._cursor.state is not None and not self.is_mid_pass:
            # It was saved at the end of a pass, and took that for the place to go on from.
            self._cursor, self._batches = ShardCursor(), None
            return self.next()
        if not self._agreed:
            self._agree(batch, is_first)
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
        self._batch, self._steps = None, self._steps + 1

    def next_epoch(self) -> None:
        """Moves to the start of the next pass."""
        self.close()
        source = self._inputs.source  # streamed files would have to be read through for their probe
        probe = self._cursor.probe if source.is_replayed or source.is_indexed else None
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
        judges = Group() if self._inputs.sharded or self._source is not None else self._group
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

    def _agree(self, batch: LocalBatch | None, is_first: bool) -> None:
        """Checks that the replicas read one input, or different shards, and finds a `template`."""
        inputs, empty = self._inputs, None
        mark: Any = None
        if batch is not None and batch.value is not None:
            empty = slice_batch(batch.value, 0, 0, batch.rows)
        if not inputs.sharded:
            mark = {"size": inputs.source.fingerprint(), "end": batch is None}
            if is_first and (self._source is None or not self._cursor.probe):
                mark["first batch"] = batch_checksum(self._request.first_batch_probe)
            if self._source is not None:
                mark["data"] = inputs.identity
                if batch is not None and batch.checksum is not None and batch.checksum[0] == 1:
                    mark["next batch"] = batch.checksum
        elif batch is not None and batch.rows > 1 and not (batch.layout and batch.layout.is_guess):
            mark = batch_checksum(batch.value)
        marks, empties = zip(*self._group.all_gather((mark, empty)), strict=True)
        template = next((empty for empty in empties if empty is not None), None)
        self.template = nest.to_tensors(template, inputs.device)
        self._agreed = True
        is_first_chief = self._group.rank == 0 and self._source is None
        if not inputs.sharded:
            self._compare(marks)
        elif mark is not None and marks.count(mark) == len(marks) and is_first_chief:
            logger.warning(
                "The input_fn takes input_context, but every replica has the same first batch, so "
                "rows are used more than once. Shard by input_context.input_pipeline_id, or drop "
                "that argument and let torchest split the batches."
            )

    def _compare(self, marks: Sequence[dict[str, Any]]) -> None:
        source, own = self._source or 0, self._group.rank
        for rank, mark in enumerate(marks):
            differing = [key for key in mark if marks[source].get(key, mark[key]) != mark[key]]
            if differing and self._source is None:
                raise InputError(f"Ranks 0 and {rank} disagree on the first batch. {_FIX}")
            if differing and rank == own:
                kind = MismatchError if self._is_guest else InputError
                raise kind(
                    f"Its input differs from the running job's in the {differing[0]}. {_FIX}"
                )


def _raising(error: Exception) -> Iterator[LocalBatch]:
    raise error
    yield
