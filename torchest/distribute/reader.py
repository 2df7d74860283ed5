"""Reading an input in step with the other replicas."""

import itertools
from collections.abc import Iterator
from typing import Any

from torchest.cluster.group import Group
from torchest.core import nest
from torchest.core.errors import InputError
from torchest.data.source import Part
from torchest.distribute.feed import Feed, Place, Position, Share, digest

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

    `turn` deals a sharded input out to the replicas that share it, a batch to each.

    Attributes:
        epoch: The current pass.
        template: A batch of no rows, once any replica has read one that had some.
    """

    def __init__(
        self, feed: Feed, group: Group, position: Position, turn: Part | None = None
    ) -> None:
        self.epoch = position.epoch
        self.template: Any = None
        self._feed, self._group, self._turn = feed, group, turn or Part()
        self._place = feed.place_in(position, group.rank, group.size)
        self._shares: Iterator[Share] | None = None
        self._agreed = group.size == 1

    @property
    def is_mid_pass(self) -> bool:
        """Whether any of this pass has been used."""
        return bool(self._place.batch or self._place.done)

    def next(self) -> Share | None:
        """This replica's share of the next batch, or None if its pass is over."""
        if self._shares is not None:
            return next(self._shares, None)
        feed, place, turn = self._feed, self._place, self._turn
        rounds = itertools.filterfalse(set(place.done).__contains__, itertools.count(place.batch))
        positions = (round * turn.total + turn.number for round in rounds)
        part = Part() if feed.sharded else Part(self._group.rank, self._group.size)
        request = feed.request(self.epoch, positions, part, place.state)
        self._shares = feed.read(request)
        share = next(self._shares, None)
        if share is None and place.state is not None and not self.is_mid_pass:
            # It was saved at the end of a pass, and took that for the place to go on from.
            self._place, self._shares = Place(), None
            return self.next()
        if not self._agreed:
            self._agree(share, request.witness)
        return share

    def advance(self) -> None:
        """Counts the batch that `next` returned last as used."""
        place = self._place
        while place.batch in place.done:
            place.done.remove(place.batch)
            place.batch += 1
        place.batch, place.state = place.batch + 1, None

    def next_epoch(self) -> None:
        """Moves to the start of the next pass."""
        self.close()
        self.epoch, self._place = self.epoch + 1, Place()

    def position(self) -> Position:
        """Where all replicas are. They must call this together."""
        source, place = self._feed.source, self._place
        state = place.state
        if state is None and self._turn.total == 1 and not place.done:
            state = source.state(place.batch)
        own = Place(place.batch, list(place.done), state, source.fingerprint())
        places = self._group.all_gather(own) if self._feed.sharded else [own]
        return Position(self.epoch, self._feed.sharded, places)

    def close(self) -> None:
        """Lets go of the pass, and of any worker processes that it has."""
        self._shares = None

    def _agree(self, share: Share | None, witness: Any) -> None:
        self._agreed = True
        mark = None
        if not self._feed.sharded:
            mark = (self._feed.source.fingerprint(), share is None, digest(witness))
        has_value = share is not None and share.value is not None
        empty = nest.slice_rows(share.value, 0, 0) if share and has_value else None
        marks, empties = zip(*self._group.all_gather((mark, empty)), strict=True)
        template = next((empty for empty in empties if empty is not None), None)
        self.template = nest.to_tensors(template, self._feed.device)
        if others := [rank for rank, other in enumerate(marks) if other != marks[0]]:
            raise InputError(f"Ranks 0 and {others[0]} disagree on the first batch. {_FIX}")
