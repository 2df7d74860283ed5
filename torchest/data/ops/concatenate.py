"""`Dataset.concatenate`."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torchest.data.element_kinds import batched_alike
from torchest.data.stream import Blocks, Cardinality, Cursor, Mark, Pass, Stream


@dataclass(frozen=True, eq=False)
class Concatenated(Stream):
    """The elements of `streams`, one stream after another."""

    streams: Sequence[Stream] = field(repr=False)

    @classmethod
    def of(cls, first: Stream, second: Stream) -> "Concatenated":
        """Joins two streams. A loop that adds one at a time makes no deep nest."""
        return cls((*(first.streams if isinstance(first, cls) else [first]), second))

    @property
    def inputs(self) -> Sequence[Stream]:
        return self.streams

    @property
    def batched(self) -> bool | None:
        return batched_alike(self.streams)

    @property
    def schema(self) -> Mapping[str, Hashable]:
        return self.streams[0].schema

    def blocks(self, pass_: Pass, mark: Mark) -> Blocks:
        (first, state), depth = mark or (0, None), self.depth
        for number in range(first, len(self.streams)):
            cursor = Cursor(self.streams[number], pass_.branch(depth, number), state)
            yield from (((number, start), block) for start, block in cursor.rest())
            state = None

    def cardinality(self, count_files: bool = False) -> Cardinality:
        lengths: list[Any] = [stream.cardinality(count_files) for stream in self.streams]
        return math.inf if math.inf in lengths else None if None in lengths else sum(lengths)
