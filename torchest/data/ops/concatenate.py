"""`Dataset.concatenate`."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from torchest.data.element_kinds import Joined
from torchest.data.stream import Blocks, Cursor, Mark, Pass, Stream


@dataclass(frozen=True, eq=False)
class Concatenated(Joined):
    """The elements of `streams`, one stream after another."""

    @classmethod
    def of(cls, first: Stream, second: Stream) -> "Concatenated":
        """Joins two streams. A loop that adds one at a time makes no deep nest."""
        return cls((*(first.streams if isinstance(first, cls) else [first]), second))

    @property
    def schema(self) -> Mapping[str, Hashable]:
        return self.streams[0].schema

    def blocks(self, pass_: Pass, mark: Mark) -> Blocks:
        (first, state), depth = mark or (0, None), self.depth
        for number in range(first, len(self.streams)):
            cursor = Cursor(self.streams[number], pass_.branch(depth, number), state)
            yield from (((number, start), block) for start, block in cursor.rest())
            state = None
