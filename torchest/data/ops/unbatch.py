"""`Dataset.unbatch`."""

from dataclasses import dataclass
from typing import Any

from torchest.core import nest
from torchest.data.stream import Blocks, Cursor, Mark, Pass, Transformed
from torchest.data.stream_blocks import Block, FailedElement, Stacked


@dataclass(frozen=True, eq=False)
class Unbatched(Transformed):
    """The rows of the elements before it: what each holds along its first axis."""

    batched = False

    def blocks(self, pass_: Pass, mark: Mark) -> Blocks:
        for start, block in Cursor(self.before, pass_, mark).rest(self.before.stride):
            for number, item in enumerate(block.items()):
                yield None if number else start, _rows(item)


def _rows(item: Any) -> Block:
    if isinstance(item, Block):
        return item
    if isinstance(item, FailedElement):
        return Block.holding([item])
    return Block.of(Stacked(nest.to_tensors(item)))
