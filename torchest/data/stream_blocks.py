"""Blocks: how elements travel between the operations of a stream.

A block only points to its elements, which stay in the parts that they were read into. Shuffling,
selecting and batching therefore move integers, and a replica decodes no rows but its own.
"""

import abc
import functools
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from torchest.core import nest
from torchest.data.rows import collate, copied, split_rows

_serials = itertools.count()


class Piece(NamedTuple):
    """Some rows of a part."""

    part: Any
    rows: np.ndarray


class Part(abc.ABC):
    """Some elements in the form in which they were read. It never changes.

    Attributes:
        kind: Parts of one kind can be joined.
        row_bytes: About how large a row is, or None if decoding many at once gains nothing.
        pads: Whether a batch is padded to its longest row, and so must be decoded whole.
    """

    kind: Hashable
    row_bytes: int | None = None
    pads = False

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def join(self, pieces: Sequence[Piece], order: np.ndarray | None) -> "Part":
        """One part of the rows of `pieces`, which are of this kind.

        Its row `i` is row `order[i]` of the pieces laid end to end, or row `i` if `order` is None.
        """

    @abc.abstractmethod
    def batches(self, bounds: Sequence[int]) -> list[Any]:
        """The rows between consecutive `bounds`, as batches that the user may change in place."""

    def elements(self) -> list[Any]:
        """Each row alone, as a value that the user may change in place."""
        return split_rows(self.batches([0, len(self)])[0])

    def check(self) -> None:  # noqa: B027
        """Raises the `RecordError` that decoding the rows would raise."""

    def failures(self) -> dict[int, Exception]:
        """The error of each row that is, or holds, a `FailedElement`."""
        return {}


@dataclass(frozen=True)
class FailedElement:
    """Stands in for an element that could not be made. Using it raises the error."""

    error: Exception


class Block:
    """A sequence of elements. Element `i` is row `rows[i]` of the part `parts[owners[i]]`."""

    __slots__ = ("owners", "parts", "rows")

    def __init__(self, parts: dict[int, Part], owners: np.ndarray, rows: np.ndarray) -> None:
        self.parts, self.owners, self.rows = parts, owners, rows

    @classmethod
    def of(cls, part: Part) -> "Block":
        """All rows of `part`."""
        serial, size = next(_serials), len(part)
        return cls({serial: part}, np.full(size, serial), np.arange(size))

    @classmethod
    def holding(cls, elements: Sequence[Any]) -> "Block":
        """Python values, failures, or blocks that each stand for a batch."""
        return cls.of(Values(elements))

    @classmethod
    def concatenate(cls, blocks: Sequence["Block"]) -> "Block":
        """The elements of `blocks`, one block after another."""
        # The parts of an empty block may be of another kind, which would make the rest look mixed.
        blocks = [block for block in blocks if len(block)] or blocks[:1]
        if len(blocks) < 2:
            return blocks[0] if blocks else EMPTY
        parts: dict[int, Part] = {}
        for own in {id(block.parts): block.parts for block in blocks}.values():
            parts |= own
        owners = np.concatenate([block.owners for block in blocks])
        return cls(parts, owners, np.concatenate([block.rows for block in blocks]))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: slice | np.ndarray) -> "Block":
        return Block(self.parts, self.owners[index], self.rows[index])

    @property
    def pads(self) -> bool:
        """See `Part.pads`."""
        return any(part.pads for part in self.parts.values())

    @property
    def is_uniform(self) -> bool:
        """Whether all parts are of one kind, so that joining them takes no row apart."""
        first, *others = self.parts.values()
        return all(part.kind == first.kind for part in others)

    def with_failures(self, results: Sequence[Any]) -> "Block":
        """The same elements, except that a `FailedElement` among `results` replaces its own."""
        failed = [at for at, result in enumerate(results) if isinstance(result, FailedElement)]
        if not failed:
            return self
        places = np.arange(len(self))
        places[failed] = len(self) + np.arange(len(failed))
        return Block.concatenate([self, Block.holding([results[at] for at in failed])])[places]

    def compacted(self) -> "Block":
        """The same elements, without the memory of the others in their parts."""
        return Block.of(self.joined()) if len(self) else EMPTY

    def joined(self) -> Part:
        """The elements as one part."""
        pieces, order = self._pieces()
        if all(piece.part.kind == pieces[0].part.kind for piece in pieces[1:]):
            return pieces[0].part.join(pieces, order)
        items = [item for part, rows in pieces for item in _items(part, rows)]
        return Values(items if order is None else [items[at] for at in order.tolist()])

    def batch(self) -> Any:
        """The elements, stacked."""
        return self.joined().batches([0, len(self)])[0]

    def elements(self) -> list[Any]:
        """See `Part.elements`."""
        return self.joined().elements() if len(self) else []

    def items(self) -> Sequence[Any]:
        """Like `elements`, but failures and the blocks that stand for batches stay as they are."""
        if len(self) == 1:
            return _items(self.parts[int(self.owners[0])], self.rows)
        return _items(part := self.joined(), np.arange(len(part)))

    def failures(self) -> dict[int, Exception]:
        """See `Part.failures`."""
        found: dict[int, Exception] = {}
        for serial, part in self.parts.items():
            if errors := part.failures():
                failed = (self.owners == serial) & np.isin(self.rows, list(errors))
                found |= {at: errors[self.rows[at]] for at in np.flatnonzero(failed).tolist()}
        return dict(sorted(found.items()))

    def _pieces(self) -> tuple[list[Piece], np.ndarray | None]:
        """The rows of each part, and the `order` for `Part.join`."""
        if len(self.parts) == 1 or not len(self):
            return [Piece(next(iter(self.parts.values())), self.rows)], None
        owners, rows, order = self.owners, self.rows, None
        if (owners[1:] < owners[:-1]).any():
            by_owner = np.argsort(owners, kind="stable")
            owners, rows, order = owners[by_owner], rows[by_owner], np.empty_like(by_owner)
            order[by_owner] = np.arange(len(order))
        starts = [0, *(np.flatnonzero(owners[1:] != owners[:-1]) + 1).tolist(), len(rows)]
        spans = itertools.pairwise(starts)
        return [Piece(self.parts[int(owners[a])], rows[a:b]) for a, b in spans], order


def _items(part: Part, rows: np.ndarray) -> list[Any]:
    if isinstance(part, Values):
        return [part.items[row] for row in rows.tolist()]
    if not (errors := part.failures()):
        return part.join([Piece(part, rows)], None).elements()
    good = iter(part.join([Piece(part, rows[~np.isin(rows, list(errors))])], None).elements())
    return [FailedElement(errors[row]) if row in errors else next(good) for row in rows.tolist()]


def element_of(item: Any) -> Any:
    """The value that an item of a block stands for."""
    if isinstance(item, FailedElement):
        raise item.error
    return item.batch() if isinstance(item, Block) else copied(item)


class Values(Part):
    """Elements that are Python values. See `Block.holding`."""

    kind = "values"

    def __init__(self, items: Sequence[Any]) -> None:
        self.items = items

    def __len__(self) -> int:
        return len(self.items)

    def join(self, pieces: Sequence[Piece], order: np.ndarray | None) -> Part:
        items = [part.items[row] for part, rows in pieces for row in rows.tolist()]
        return Values(items if order is None else [items[at] for at in order.tolist()])

    def batches(self, bounds: Sequence[int]) -> list[Any]:
        spans = (self.items[start:stop] for start, stop in itertools.pairwise(bounds))
        return [collate(list(map(element_of, items))) if items else None for items in spans]

    def elements(self) -> list[Any]:
        return list(map(element_of, self.items))

    def failures(self) -> dict[int, Exception]:
        return self._failures

    @functools.cached_property
    def _failures(self) -> dict[int, Exception]:
        found = {}
        for row, item in enumerate(self.items):
            if isinstance(item, FailedElement):
                found[row] = item.error
            elif isinstance(item, Block) and (errors := item.failures()):
                found[row] = next(iter(errors.values()))
        return found


class Stacked(Part):
    """Rows of a batch that is in memory: those at `indices`, or all of them."""

    def __init__(self, batch: Any, indices: np.ndarray | None = None) -> None:
        self._batch = batch
        self._indices = np.arange(nest.count_rows(batch)) if indices is None else indices

    @functools.cached_property
    def kind(self) -> Hashable:  # type: ignore[override]
        return nest.row_layout(self._batch)

    def __len__(self) -> int:
        return len(self._indices)

    def join(self, pieces: Sequence[Piece], order: np.ndarray | None) -> Part:
        chosen = [(part._batch, part._indices[rows]) for part, rows in pieces]  # noqa: SLF001
        if all(batch is self._batch for batch, _ in chosen):
            indices = np.concatenate([indices for _, indices in chosen])
            return Stacked(self._batch, indices if order is None else indices[order])
        return Stacked(nest.concatenate([nest.take_rows(*own) for own in chosen]), order)

    def batches(self, bounds: Sequence[int]) -> list[Any]:
        spans = itertools.pairwise(bounds)
        return [nest.take_rows(self._batch, self._indices[start:stop]) for start, stop in spans]


EMPTY = Block.holding([])
