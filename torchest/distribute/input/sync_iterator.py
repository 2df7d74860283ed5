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
from torchest.data.source import Part, Request
from torchest.distribute.input.replay import Replay
from torchest.distribute.input.replica_input import Feed, Share
from torchest.state.input_state import Place, Position

logger = logging.getLogger(__name__)

_FIX = (
    "Without input_context, every replica must produce the same global batches, which torchest "
    "then splits. Seed any shuffling of your own, or shard the data yourself in an input_fn that "
    "takes input_context."
)


def different_lengths() -> InputError:
    """The error for global input that ended on some replicas only."""
    return InputError(f"The input ended sooner on some replicas than on others. {_FIX}")


class Reader:
    """Reads `feed` from `position` on. Every replica of `group` calls `next` equally often.

    `turn` deals a sharded input out to the replicas that share it, a batch to each. `since` is the
    pass with which an interrupted call began, and the number of steps that it has taken.

    Attributes:
        epoch: The current pass.
        template: A batch of no rows, once any replica has read one that had some.
    """

    def __init__(
        self,
        feed: Feed,
        group: Group,
        position: Position,
        turn: Part | None = None,
        since: tuple[int, int] | None = None,
    ) -> None:
        self.epoch = position.epoch
        self.template: Any = None
        self._feed, self._group, self._turn = feed, group, turn or Part()
        self._place = feed.place_in(position, group.rank, group.size)
        self._since: tuple[int, int] | None = since or (self.epoch, 0)  # None once it has resumed
        self._shares: Iterator[Share] | None = None
        self._share: Share | None = None
        self._peeked: Share | None = None
        self._request = Request()
        self._agreed = group.size == 1

    @property
    def is_mid_pass(self) -> bool:
        """Whether any of this pass has been used."""
        return bool(self._place.batch or self._place.done)

    def next(self) -> Share | None:
        """This replica's share of the next batch, or None if its pass is over."""
        if self._shares is not None:
            self._share, self._peeked = self._peeked or next(self._shares, None), None
            return self._share
        self._shares = self._open()
        self._share = share = next(self._shares, None)
        if share is None and self._place.state is not None and not self.is_mid_pass:
            # It was saved at the end of a pass, and took that for the place to go on from.
            self._place, self._shares = Place(), None
            return self.next()
        if not self._agreed:
            self._agree(share)
        return share

    def advance(self) -> None:
        """Counts the batch that `next` returned last as used."""
        place, share = self._place, self._share
        while place.batch in place.done:
            place.done.remove(place.batch)
            place.batch += 1
        if share is not None and share.checksum is not None and self._turn.total == 1:
            place.probe = self.epoch, place.batch, share.checksum
        place.batch, place.state = place.batch + 1, None

    def next_epoch(self) -> None:
        """Moves to the start of the next pass."""
        self.close()
        source = self._feed.source  # streamed files would have to be read through for their probe
        probe = self._place.probe if source.is_replayed or source.length else None
        self.epoch, self._place = self.epoch + 1, Place(probe=probe)

    def position(self, is_mid_call: bool = False) -> Position:
        """Where all replicas are. They must call this together.

        If `is_mid_call`, the place gets a probe even where that costs one more batch: read ahead
        now from an input with a `state_dict`, or read again from an indexed one when it resumes.
        """
        source, place = self._feed.source, self._place
        own = self._feed.stamped(place)
        if not (is_mid_call or source.is_replayed):
            own.probe = None
        if own.state is None and self._turn.total == 1 and not place.done:
            own.state = source.state(place.batch)
            if source.is_stateful:
                own.probe = None
                if is_mid_call and self._shares is not None and own.state is not None:
                    own.state = copy.deepcopy(own.state)  # reading on may change it in place
                    own.probe = self._peek()
                    place.state, place.probe = own.state, own.probe
        places = self._group.all_gather(own) if self._feed.sharded else [own]
        return Position(self.epoch, self._feed.sharded, places)

    def close(self) -> None:
        """Lets go of the pass, and of any worker processes that it has."""
        self._shares = self._share = self._peeked = None

    def _open(self) -> Iterator[Share]:
        since, self._since, place = self._since, None, self._place
        if since is None:
            return self._read(self.epoch, place.batch, place.state)
        judges = Group() if self._feed.sharded else self._group
        replay = Replay(self._feed, self._read, judges, since[0], self.epoch, place, since[1])
        if (shares := replay.resume()) is None:
            self._place = Place()
            return self._read(self.epoch, 0, None)
        return shares

    def _read(self, epoch: int, start: int, state: Any) -> Iterator[Share]:
        feed, turn = self._feed, self._turn
        rounds = itertools.filterfalse(set(self._place.done).__contains__, itertools.count(start))
        positions = (round * turn.total + turn.number for round in rounds)
        part = Part() if feed.sharded else Part(self._group.rank, self._group.size)
        self._request = feed.request(epoch, positions, part, state)
        return feed.read(self._request)

    def _peek(self) -> tuple[int, int, tuple[int, int]] | None:
        """The probe of the next batch, which `next` still returns."""
        assert self._shares is not None
        try:
            share = next(self._shares, None)
        except Exception as error:  # it must not cost the checkpoint
            self._shares = _raising(error)
            return None
        if share is None:
            return None
        self._peeked = share
        return share.checksum and (self.epoch, share.position, share.checksum)

    def _agree(self, share: Share | None) -> None:
        self._agreed, feed = True, self._feed
        empty = mark = None
        if share is not None and share.value is not None:
            empty = slice_batch(share.value, 0, 0, share.rows)
        if not feed.sharded:
            mark = (feed.source.fingerprint(), share is None, batch_checksum(self._request.witness))
        elif share is not None and share.rows > 1 and not (share.layout and share.layout.is_guess):
            mark = batch_checksum(share.value)  # type: ignore[assignment]
        marks, empties = zip(*self._group.all_gather((mark, empty)), strict=True)
        template = next((empty for empty in empties if empty is not None), None)
        self.template = nest.to_tensors(template, feed.device)
        others = [rank for rank, other in enumerate(marks) if other != marks[0]]
        if others and not feed.sharded:
            raise InputError(f"Ranks 0 and {others[0]} disagree on the first batch. {_FIX}")
        if feed.sharded and not others and mark is not None and self._group.rank == 0:
            logger.warning(
                "The input_fn takes input_context, but every replica has the same first batch, so "
                "rows are used more than once. Shard by input_context.input_pipeline_id, or drop "
                "that argument and let torchest split the batches."
            )


def _raising(error: Exception) -> Iterator[Share]:
    raise error
    yield
