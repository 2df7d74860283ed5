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
from torchest.data.source import Partition
from torchest.distribute.input.replica_input import ReplicaInput
from torchest.state.input_state import ShardCursor
from torchest.step.local_batch import LocalBatch

logger = logging.getLogger(__name__)

MAX_REPLAYED_BATCHES = 10_000  # in earlier passes, which an unseeded input replays in vain

ReadFrom = Callable[[int, int, Any], Iterator[LocalBatch]]  # by epoch, position and saved state


@dataclass
class Replay:
    """Finds `cursor` in the pass `epoch`, in a call that began with the pass `first_epoch`.

    The replicas of `group` read the same batches and call it together. The first one judges.

    Attributes:
        steps: The batches that the call has used so far.
    """

    inputs: ReplicaInput
    read: ReadFrom
    group: Group
    first_epoch: int
    epoch: int
    cursor: ShardCursor
    steps: int

    def resume(self) -> Iterator[LocalBatch] | None:
        """The batches from the place on, or None if the pass must start over."""
        cursor, probe = self.cursor, self.cursor.probe
        if probe is not None and probe[0] < self.first_epoch:
            probe = None  # an earlier call read that pass, perhaps of another input
        passes = range(self.first_epoch, self.epoch if probe is None else probe[0])
        self.inputs.source.skip_passes(
            self.inputs.request(n, iter(()), Partition()) for n in passes
        )
        if probe is None:
            return self.read(self.epoch, cursor.batch, cursor.state)
        epoch, position, wanted = probe
        found = []
        for batches in self._attempts(epoch, position):
            batch = next(batches, None)
            found.append(self.group.broadcast(batch and batch.checksum))
            is_comparable = found[-1] is None or found[-1][0] == wanted[0]
            if found[-1] == wanted or not is_comparable:  # as on another number of replicas
                return self._rest(batch, batches)
        return self._give_up(is_repeatable=found[-1] == found[-2], has_batch=found[-1] is not None)

    def _attempts(self, epoch: int, position: int) -> Iterator[Iterator[LocalBatch]]:
        """Two ways to read the probed batch: the quick one, and then the most thorough."""
        source = self.inputs.source
        yield (batches := self.read(epoch, position, self.cursor.state))
        if source.is_stateful:  # its state may be incomplete, as without a shuffle buffer
            source.forget_state()
        elif source.is_replayed and epoch > self.first_epoch and self.steps <= MAX_REPLAYED_BATCHES:
            logger.info("Replaying the earlier passes, since the input keeps state between them.")
            _exhaust(batches)  # which stands for the call's first pass
            for earlier in range(self.first_epoch + 1, epoch):
                _exhaust(self.read(earlier, 0, None))
        del batches
        yield self.read(epoch, position, None if source.is_stateful else self.cursor.state)

    def _rest(
        self, probed: LocalBatch | None, batches: Iterator[LocalBatch]
    ) -> Iterator[LocalBatch]:
        assert self.cursor.probe is not None
        epoch, position, _ = self.cursor.probe
        if epoch < self.epoch:
            _exhaust(batches)
            return self.read(self.epoch, self.cursor.batch, None)
        is_unused = probed is not None and position == self.cursor.batch
        return itertools.chain([probed], batches) if is_unused else batches  # type: ignore[list-item]

    def _give_up(self, is_repeatable: bool, has_batch: bool) -> Iterator[LocalBatch] | None:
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
        return None if starts_over else self.read(self.epoch, self.cursor.batch, self.cursor.state)


def _exhaust(batches: Iterator[LocalBatch]) -> None:
    collections.deque(batches, maxlen=0)
