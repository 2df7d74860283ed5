"""Turning a stream's elements into one replica's rows. Many batches are decoded at once."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torchest.core import nest
from torchest.core.errors import RecordError
from torchest.data.batches import share_of
from torchest.data.pipeline import MapTask
from torchest.data.rows import spaced_rows
from torchest.data.source import Partition
from torchest.data.stream import Cursor, State
from torchest.data.stream_blocks import Block, FailedElement, element_of

# Decoding costs a few calls for each column of each part, however many rows it is given.
_GROUP_BYTES = 2 << 20
_GROUP_BYTES_PER_PART = 128 << 10
_MOST_ELEMENTS = 128


class ElementGroup(NamedTuple):
    """Consecutive elements of a stream.

    Attributes:
        position: That of the first.
        state: The stream's state before the first.
        items: The elements, as `Block.items` gives them.
        tasks: The task of each, if they have been decoded already.
    """

    position: int
    state: State
    items: Sequence[Any]
    tasks: Sequence[MapTask] | None


@dataclass
class Decoder:
    """Decodes `part` of each element.

    Attributes:
        batched: See `Stream.batched`.
        as_rows: Whether a task holds a list of rows, for maps, and not a batch.
        is_eager: Whether to decode ahead. It is false for a worker that gets only some batches.
    """

    part: Partition
    batched: bool | None
    as_rows: bool
    is_eager: bool = True

    def groups(self, cursor: Cursor, position: int) -> Iterator[ElementGroup]:
        """The rest of `cursor`, which is at `position`. Groups start small, to start soon."""
        most = 1
        while True:
            state = cursor.state()
            if not (items := self._read(cursor, most)):
                return
            tasks = None
            if self.is_eager:
                with contextlib.suppress(Exception):  # it is raised again when its batch is due
                    tasks = self.decode(position, items)
            yield ElementGroup(position, state, items, tasks)
            position, most = position + len(items), min(2 * most, _MOST_ELEMENTS)

    def decode(self, position: int, items: Sequence[Any]) -> list[MapTask]:
        """The tasks of `items`, the first of which is at `position`."""
        if len(items) > 1 and all(isinstance(item, Block) for item in items):
            shares = Block.concatenate([self._share(item) for item in items])
            if shares.is_uniform and not shares.pads:
                return self._decode_together(position, items, shares)
        return [self._decode_one(own, item) for own, item in enumerate(items, position)]

    def probe(self, item: Any) -> Any:
        """See `ReadRequest.first_batch_probe`."""
        if isinstance(item, Block):
            return len(item), item[spaced_rows(len(item))].elements()
        return element_of(item)

    def _read(self, cursor: Cursor, most: int) -> list[Any]:
        items, size = list(_items(cursor.read_some(most))), 0
        while items and len(items) < most and isinstance(rows := items[-1], Block):
            if (row_bytes := next(iter(rows.parts.values())).row_bytes) is None:
                break
            size += row_bytes * len(rows) // self.part.total
            if size >= max(_GROUP_BYTES, _GROUP_BYTES_PER_PART * len(rows.parts)):
                break
            try:
                block = cursor.read_some(1)
            except Exception:  # the cursor raises it again for the next group
                break
            if not len(block):
                break
            items += _items(block)
        return items

    def _share(self, rows: Block) -> Block:
        return rows[slice(*self.part.bounds(len(rows)))]

    def _decode_together(
        self, position: int, items: Sequence[Block], shares: Block
    ) -> list[MapTask]:
        spans = [self.part.bounds(len(rows)) for rows in items]
        bounds = [0, *itertools.accumulate(last - first for first, last in spans)]
        if self.as_rows:
            elements = shares.elements()
            values = [elements[start:stop] for start, stop in itertools.pairwise(bounds)]
        else:
            values = shares.joined().batches(bounds)
        parts = enumerate(zip(values, spans, items, strict=True), position)
        return [MapTask(at, own, a, b - a, len(rows)) for at, (own, (a, b), rows) in parts]

    def _decode_one(self, position: int, item: Any) -> MapTask:
        if isinstance(item, Block) and (self.as_rows or not item.pads):
            return self._decode_together(position, [item], self._share(item))[0]
        value = element_of(item)
        if self.batched is False:
            return MapTask(position, [value])
        if self.part.total == 1:
            return MapTask(position, value)
        own, first, last, rows = share_of(nest.as_batch(value), self.part)
        return MapTask(position, own, first, last - first, rows)


def _items(block: Block) -> Sequence[Any]:
    """`block.items()`, with a failure for each row that cannot be decoded."""
    try:
        return block.items() if len(block) else []
    except RecordError as error:
        if len(block) == 1:
            return [FailedElement(error)]
        return [item for at in range(len(block)) for item in _items(block[at : at + 1])]
