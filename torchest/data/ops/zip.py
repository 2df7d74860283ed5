"""`Dataset.zip`."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from torchest.core import nest
from torchest.data.stream import Blocks, Cardinality, Cursor, Mark, Pass, State, Stream
from torchest.data.stream_blocks import Block, Part, Piece


@dataclass(frozen=True, eq=False)
class Zipped(Stream):
    """The elements of `streams`, which is a nest of tuples and dicts, in that structure."""

    streams: Any = field(repr=False)

    @property
    def inputs(self) -> Sequence[Stream]:
        return nest.leaves(self.streams)

    @property
    def batched(self) -> bool | None:
        kinds = {stream.batched for stream in self.inputs}
        return kinds.pop() if len(kinds) == 1 else None

    def blocks(self, pass_: Pass, mark: Mark) -> Blocks:
        inputs = zip(self.inputs, self._passes(pass_), mark or itertools.repeat(None), strict=False)
        cursors = [Cursor(*own) for own in inputs]
        while True:
            states, size = [cursor.state() for cursor in cursors], 1
            if all(cursor.buffered for cursor in cursors):
                size = min(cursor.buffered for cursor in cursors)
            blocks = list(itertools.takewhile(len, (cursor.read(size) for cursor in cursors)))
            if len(blocks) < len(cursors):
                return
            yield states, Block.of(_Tuples(self.streams, blocks))

    def cardinality(self, count_files: bool = False) -> Cardinality:
        lengths: list[Any] = [stream.cardinality(count_files) for stream in self.inputs]
        return None if None in lengths else min(lengths)

    def state_at(self, pass_: Pass, position: int) -> State:
        inputs = zip(self.inputs, self._passes(pass_), strict=False)
        return 0, [stream.state_at(own, position) for stream, own in inputs]

    def _passes(self, pass_: Pass) -> list[Pass]:
        pass_ = dataclasses.replace(pass_, wants_batches=False)  # a counter may stand beside them
        return [pass_.branch(self.depth, number) for number in range(len(self.inputs))]


class _Tuples(Part):
    """Blocks of equal length, side by side."""

    def __init__(self, structure: Any, blocks: Sequence[Block]) -> None:
        self._structure, self.blocks = structure, blocks
        self.kind = "zip", tuple(path for path, _ in nest.named_leaves(structure))
        self.pads = any(block.pads for block in blocks)

    def __len__(self) -> int:
        return len(self.blocks[0])

    def join(self, pieces: Sequence[Piece], order: np.ndarray | None) -> Part:
        by_input = zip(*([own[rows] for own in part.blocks] for part, rows in pieces), strict=True)
        blocks = (Block.concatenate(own) for own in by_input)
        ordered = [block if order is None else block[order] for block in blocks]
        return _Tuples(self._structure, [own.compacted() if len(own) else own for own in ordered])

    def batches(self, bounds: Sequence[int]) -> list[Any]:
        return self._assembled([block.joined().batches(bounds) for block in self.blocks])

    def elements(self) -> list[Any]:
        return self._assembled([block.elements() for block in self.blocks])

    def failures(self) -> dict[int, Exception]:
        return {row: error for block in self.blocks for row, error in block.failures().items()}

    def _assembled(self, by_input: Sequence[Sequence[Any]]) -> list[Any]:
        values = itertools.chain.from_iterable(zip(*by_input, strict=True))
        return [nest.map_leaves(lambda _: next(values), self._structure) for _ in by_input[0]]
