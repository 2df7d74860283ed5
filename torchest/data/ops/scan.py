"""The stream of a reader's files."""

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from torchest.core import seeds
from torchest.core.errors import RecordError
from torchest.data.formats.reader import Chunk, FilePosition, FormatReader
from torchest.data.ops.held_elements import HeldElements
from torchest.data.ops.interleave import interleaved
from torchest.data.stream import Blocks, Cardinality, Deferred, Mark, Pass, Stream
from torchest.data.stream_blocks import Block, FailedElement


@dataclass(frozen=True, eq=False)
class Scan(Stream):
    """The rows of the files numbered `order`, of which `cycle_length` are open at once."""

    reader: FormatReader = field(repr=False)
    order: Sequence[int] = field(repr=False)
    cycle_length: int = 1

    reads_files = may_be_large = True
    batched = False

    @property
    def schema(self) -> Mapping[str, Hashable]:
        return self.reader.schema

    def blocks(self, pass_: Pass, mark: Mark) -> Blocks:
        if self.cycle_length == 1:
            return self._in_turn(pass_, mark)

        def open_file(number: Block, _: int) -> tuple[Stream, Pass]:
            return Scan(self.reader, number.items()), pass_

        return interleaved(HeldElements(self.order), open_file, self.cycle_length, 1, pass_, mark)

    def cardinality(self, count_files: bool = False) -> Cardinality:
        if not count_files:
            return None
        files = (self.reader.files[number] for number in self.order)
        return sum(c.size for file in files for c in self.reader.chunks(file, FilePosition()))

    def with_files_in(self, order: Callable[[int], np.ndarray]) -> Stream:
        return dataclasses.replace(self, order=order(len(self.order)).tolist())

    def fingerprint(self) -> dict[str, Any]:
        sizes = [file.size for file in self.reader.files]
        cycle = {"cycle_length": self.cycle_length} if self.cycle_length > 1 else {}
        return {"files": len(sizes), "bytes": sum(sizes), "batch_size": None, **cycle}

    def identity(self) -> str:
        return self.reader.identity

    def _in_turn(self, pass_: Pass, mark: Mark) -> Blocks:
        first, saved_stamp, *saved = mark or (0, None)
        for place in range(first, len(self.order)):
            file = self.reader.files[self.order[place]]
            stamp = seeds.derive(repr((file, self.reader.settings)))
            start = FilePosition(*saved) if place == first else FilePosition()
            # In a file that was copied or is read with other options, only the row still holds.
            chunks = pass_.chunks(
                self.reader, file, start if stamp == saved_stamp else FilePosition()
            )
            try:
                for chunk in chunks:
                    if (skipped := max(start.row - chunk.mark.row, 0)) < chunk.size:
                        own = None if skipped else (place, stamp, *chunk.mark)
                        for block in _blocks(chunk, skipped, pass_.tolerant):
                            yield own, block
                            own = None
            except RecordError as error:
                if not pass_.tolerant:
                    raise
                lost = RecordError(f"{error} The rest of this file is skipped.")
                yield None, Block.holding([FailedElement(lost)])


def _blocks(chunk: Chunk, start: int, tolerant: bool) -> Iterator[Block | Deferred]:
    if tolerant:
        return _salvaged(chunk, start, chunk.size)
    return iter([Deferred(chunk.size - start, lambda: Block.of(chunk.load(start, chunk.size)))])


def _salvaged(chunk: Chunk, start: int, stop: int) -> Iterator[Block]:
    """The rows from `start` to `stop`, with a failure for each bad one, found by bisection."""
    try:
        (part := chunk.load(start, stop)).check()
    except RecordError as error:
        failure = FailedElement(error.with_traceback(None))
    else:
        yield Block.of(part)
        return
    if stop - start == 1:
        yield Block.holding([failure])
        return
    middle = (start + stop) // 2
    yield from _salvaged(chunk, start, middle)
    yield from _salvaged(chunk, middle, stop)
