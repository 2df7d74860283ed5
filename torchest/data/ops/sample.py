"""`Dataset.sample_from_datasets`."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from torchest.data.element_kinds import Joined
from torchest.data.ops.shuffle import Shuffle, generator
from torchest.data.stream import Blocks, Cardinality, Cursor, Mark, Pass
from torchest.data.stream_blocks import Block


@dataclass(frozen=True, eq=False)
class Sampled(Joined):
    """Takes each element from one of `streams`, drawn with the positive `weights`.

    Attributes:
        draws: Decides the seed of each pass, as it would for a shuffle.
    """

    weights: tuple[float, ...]
    draws: Shuffle
    stop_on_empty: bool

    def blocks(self, pass_: Pass, mark: Mark) -> Blocks:
        first, weights, states = mark or (0, self.weights, [None] * len(self.streams))
        depth, stride, weights = self.depth, self.stride, np.array(weights)
        inputs = enumerate(zip(self.streams, states, strict=True))
        cursors = [Cursor(stream, pass_.branch(depth, n), state) for n, (stream, state) in inputs]
        key = self.draws.key(pass_, pass_.lap)
        for turn in itertools.count(first):
            own = turn, weights.tolist(), [cursor.state() for cursor in cursors]
            chosen = generator(key, depth, turn).choice(
                len(cursors), stride, p=weights / weights.sum()
            )
            blocks, places, end = [], [], stride
            for number in np.unique(chosen).tolist():
                wanted = np.flatnonzero(chosen == number)
                blocks.append(block := cursors[number].read(len(wanted)))
                places.append(wanted[: len(block)])
                if len(block) < len(wanted):
                    weights[number], end = 0, min(end, wanted[len(block)])
            order = np.argsort(np.concatenate(places))
            if self.stop_on_empty and end < stride:
                weights[:], order = 0, order[:end]
            yield own, Block.concatenate(blocks)[order]
            if not weights.any():
                return

    def cardinality(self, count_files: bool = False) -> Cardinality:
        if not self.stop_on_empty:
            return super().cardinality(count_files)
        lengths = {stream.cardinality(count_files) for stream in self.streams}
        return math.inf if lengths == {math.inf} else None
