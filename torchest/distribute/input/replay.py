"""Returning to a saved place in an input that runs the user's code, and checking that it worked.

A checkpoint holds a probe: the checksum of the last batch that was used or, for an input with a
`state_dict`, of the next one. The probed batch is read again. If it differs, the input keeps state
that the checkpoint lacks, and longer replays are tried, since they build that state up again.
"""

import collections
import itertools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torchest.cluster.collectives.group import Group
from torchest.data.source import Part
from torchest.distribute.input.replica_input import Feed, Share
from torchest.state.input_state import Place

logger = logging.getLogger(__name__)

MAX_REPLAYED_BATCHES = 10_000  # in earlier passes, which an unseeded input replays in vain

ReadFrom = Callable[[int, int, Any], Iterator[Share]]  # by epoch, position and saved state


@dataclass
class Replay:
    """Finds `place` in the pass `epoch`, in a call that began with the pass `first_epoch`.

    The replicas of `group` read the same batches and call it together. The first one judges.

    Attributes:
        steps: The batches that the call has used so far.
    """

    feed: Feed
    read: ReadFrom
    group: Group
    first_epoch: int
    epoch: int
    place: Place
    steps: int

    def resume(self) -> Iterator[Share] | None:
        """The batches from the place on, or None if the pass must start over."""
        place, probe = self.place, self.place.probe
        if probe is not None and probe[0] < self.first_epoch:
            probe = None  # an earlier call read that pass, perhaps of another input
        passes = range(self.first_epoch, self.epoch if probe is None else probe[0])
        self.feed.source.skip_passes(self.feed.request(n, iter(()), Part()) for n in passes)
        if probe is None:
            return self.read(self.epoch, place.batch, place.state)
        epoch, position, wanted = probe
        found = []
        for shares in self._attempts(epoch, position):
            share = next(shares, None)
            found.append(self.group.broadcast(share and share.checksum))
            is_comparable = found[-1] is None or found[-1][0] == wanted[0]
            if found[-1] == wanted or not is_comparable:  # as on another number of replicas
                return self._rest(share, shares)
        return self._give_up(is_repeatable=found[-1] == found[-2], has_batch=found[-1] is not None)

    def _attempts(self, epoch: int, position: int) -> Iterator[Iterator[Share]]:
        """Two ways to read the probed batch: the quick one, and then the most thorough."""
        source = self.feed.source
        yield (shares := self.read(epoch, position, self.place.state))
        if source.is_stateful:  # its state may be incomplete, as without a shuffle buffer
            source.forget_state()
        elif source.is_replayed and epoch > self.first_epoch and self.steps <= MAX_REPLAYED_BATCHES:
            logger.info("Replaying the earlier passes, since the input keeps state between them.")
            _exhaust(shares)  # which stands for the call's first pass
            for earlier in range(self.first_epoch + 1, epoch):
                _exhaust(self.read(earlier, 0, None))
        del shares
        yield self.read(epoch, position, None if source.is_stateful else self.place.state)

    def _rest(self, probed: Share | None, shares: Iterator[Share]) -> Iterator[Share]:
        assert self.place.probe is not None
        epoch, position, _ = self.place.probe
        if epoch < self.epoch:
            _exhaust(shares)
            return self.read(self.epoch, self.place.batch, None)
        is_unused = probed is not None and position == self.place.batch
        return itertools.chain([probed], shares) if is_unused else shares  # type: ignore[list-item]

    def _give_up(self, is_repeatable: bool, has_batch: bool) -> Iterator[Share] | None:
        starts_over = is_repeatable or not has_batch
        if self.group.rank == 0 and starts_over:
            logger.warning(
                "The input is not the one that the checkpoint was reading: it has another batch "
                "at the saved place. This pass starts from its beginning, so the run is not the "
                "same as an uninterrupted one. If the data is drawn at random, seed that."
            )
        elif self.group.rank == 0:
            logger.warning(
                "The input has another batch at the checkpoint's place, so this resumed run is not "
                "the same as an uninterrupted one, and may skip or repeat rows. The input keeps "
                "state or randomness of its own. Draw from the global generators of torch, NumPy "
                "or Python, or seed your own generator in set_epoch."
            )
        return None if starts_over else self.read(self.epoch, self.place.batch, self.place.state)


def _exhaust(shares: Iterator[Share]) -> None:
    collections.deque(shares, maxlen=0)
