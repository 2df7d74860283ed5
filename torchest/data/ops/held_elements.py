"""The stream of `Dataset.from_tensors`, and of some results of `cache`."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torchest.data.rows import identity_of, spaced_rows
from torchest.data.stream import Blocks, Cardinality, Mark, Pass, Stream
from torchest.data.stream_blocks import Block


@dataclass(frozen=True, eq=False)
class HeldElements(Stream):
    """Elements in memory that are not stacked: they may differ in shape, or be batches."""

    elements: Sequence[Any] = field(repr=False)
    batched: bool | None = None

    def blocks(self, pass_: Pass, mark: Mark) -> Blocks:
        yield None, self._block

    def cardinality(self, count_files: bool = False) -> Cardinality:
        return len(self.elements)

    def identity(self) -> str:
        count = len(self.elements)
        return identity_of(count, [self.elements[number] for number in spaced_rows(count)[::8]])

    @functools.cached_property
    def _block(self) -> Block:
        return Block.holding(self.elements)
