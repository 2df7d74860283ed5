"""Streams: sequences that are read in order, and whose readers can save and restore their place.

An operation is one generator, `Stream.blocks`. With each block it yields a mark: a few plain values
from which it can make that block, and all later ones, again. A `Cursor` reads such a generator, and
its state is the latest mark and the number of elements since. Marks hold the states of the cursors
before them and never an element, so a state is small and restoring it costs the same anywhere.
"""

import abc
import dataclasses
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from torchest.core import progress, seeds
from torchest.data.formats.reader import Chunk, FilePosition, FormatReader
from torchest.data.formats.storage import File
from torchest.data.stream_blocks import EMPTY, Block

Mark = Any  # None stands for the start of a stream
State = Sequence[Any]  # the elements since a mark, and the mark
Cardinality = int | float | None  # `math.inf` for an endless stream, and None if it is not known


class Deferred(NamedTuple):
    """A block that is loaded only if it is not skipped."""

    size: int
    load: Callable[[], Block]


Blocks = Iterator[tuple[Mark, Block | Deferred]]  # a block whose mark is None continues the last


@dataclass(frozen=True)
class Pass:
    """What all operations share in one pass over a stream.

    Attributes:
        seed: Decides the pass's randomness.
        epoch: The number of the pass, for operations that have a seed of their own.
        lap: Tells the repetitions under a later `repeat` apart. It is 0 if there is none.
        tolerant: Whether a bad record becomes a `FailedElement`, for a later `ignore_errors`.
        wants_batches: Whether single rows are an error here.
        logs: Whether this replica speaks for all of them.
        call: Runs the user's code on the thread that asked for the batches.
        chunks: Reads a file, perhaps together with the other replicas on this machine.
    """

    seed: int = 0
    epoch: int = 0
    lap: int = 0
    tolerant: bool = False
    wants_batches: bool = False
    logs: bool = True
    call: Callable[[Callable[[], Any]], Any] = lambda fn: fn()
    chunks: Callable[[FormatReader, File, FilePosition], Iterator[Chunk]] = (
        lambda reader, file, mark: reader.chunks(file, mark)
    )

    def key(self, *parts: int | str) -> int:
        """A seed for this pass, this lap and `parts`."""
        return seeds.derive(self.seed, self.lap, *parts)

    def branch(self, *parts: int | str) -> "Pass":
        """The pass of one of several inputs, each of which has randomness of its own."""
        return dataclasses.replace(self, seed=self.key(*parts))


class Stream(abc.ABC):
    """The description of a sequence. It holds no place in it.

    Attributes:
        runs_user_code: Whether this operation calls a function of the user's.
        reads_files: Whether this operation reads files, or may.
        may_be_large: Whether this operation brings in elements that are not in memory.
    """

    runs_user_code = False
    reads_files = False
    may_be_large = False

    @abc.abstractmethod
    def blocks(self, pass_: Pass, mark: Mark) -> Blocks:
        """The elements from `mark` on."""

    @property
    @abc.abstractmethod
    def batched(self) -> bool | None:
        """Whether the elements are batches, or None if only the user's code can tell."""

    @property
    def inputs(self) -> Sequence["Stream"]:
        """The streams that this one is made of."""
        return ()

    @property
    def depth(self) -> int:
        """The number of operations before this one. Seeds depend on it."""
        return max((stream.depth + 1 for stream in self.inputs), default=0)

    @property
    def stride(self) -> int:
        """How many elements an operation should hold at once."""
        return {False: 128, None: 16, True: 1}[self.batched]

    @property
    def schema(self) -> Mapping[str, Hashable]:
        """The type of each column that a reader has inferred, if the elements are still its own."""
        return {}

    def cardinality(self, count_files: bool = False) -> Cardinality:
        """The number of elements. With `count_files`, it reads through files to learn it."""
        return None

    def state_at(self, pass_: Pass, position: int) -> State:
        """The state of a cursor at `position`, found with as little reading as possible."""
        return position, None

    def with_files_in(self, order: Callable[[int], np.ndarray]) -> "Stream":
        """A reader's stream with its files in `order(count)`, if that keeps the same elements."""
        return self

    def describe(self) -> str:
        """The operation and those of its arguments that decide the elements."""
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        values = (getattr(self, field.name) for field in fields if field.repr)
        kept = (repr(value) for value in values if not isinstance(value, Stream))
        return f"{type(self).__name__}({', '.join(kept)})"

    def fingerprint(self) -> dict[str, Any]:
        """See `Source.fingerprint`."""
        return {self.describe(): [stream.fingerprint() for stream in self.inputs]}

    def identity(self) -> str | None:
        """See `Source.identity`."""
        return "+".join(filter(None, (stream.identity() for stream in self.inputs))) or None

    def walk(self) -> Iterator["Stream"]:
        """This operation and all those before it."""
        yield self
        for stream in self.inputs:
            yield from stream.walk()


@dataclass(frozen=True, eq=False)
class Transformed(Stream):
    """A stream that is made of one other. Unless it says otherwise, it keeps the elements' kind.

    Attributes:
        is_elementwise: Whether it treats each element alone, so that their order does not matter.
    """

    before: Stream

    is_elementwise = False

    @property
    def batched(self) -> bool | None:
        return self.before.batched

    @property
    def inputs(self) -> Sequence[Stream]:
        return (self.before,)

    @property
    def schema(self) -> Mapping[str, Hashable]:
        return self.before.schema

    def cardinality(self, count_files: bool = False) -> Cardinality:
        return math.inf if self.before.cardinality() == math.inf else None

    def with_files_in(self, order: Callable[[int], np.ndarray]) -> Stream:
        if not self.is_elementwise:
            return self
        return dataclasses.replace(self, before=self.before.with_files_in(order))


class Cursor:
    """Reads a stream from `state` on. It does nothing until it is asked for an element."""

    def __init__(self, stream: Stream, pass_: Pass, state: State | None = None) -> None:
        if pass_.wants_batches and stream.batched is not None:
            pass_ = dataclasses.replace(pass_, wants_batches=False)
        self._owed: int = state[0] if state else 0  # the elements that are still to be skipped
        self._mark: Mark = state[1] if state else None
        self._blocks = stream.blocks(pass_, self._mark)
        self._block, self._used = EMPTY, 0
        self._passed = 0  # the elements between the mark and the current block
        self._error: Exception | None = None

    @property
    def buffered(self) -> int:
        """How many elements can be read with no further work."""
        return len(self._block) - self._used

    def state(self) -> State:
        """What makes a new cursor go on from here."""
        return self._passed + self._used + self._owed, self._mark

    def skip(self, count: int) -> None:
        """Leaves out the next `count` elements."""
        at_hand = min(count, self.buffered)
        self._used, self._owed = self._used + at_hand, self._owed + count - at_hand

    def read_some(self, most: int) -> Block:
        """Up to `most` elements of the current block. It is empty only at the end."""
        if not self.buffered:
            self._advance()
        block = self._block[self._used : self._used + most]
        self._used += len(block)
        return block

    def read(self, count: int) -> Block:
        """`count` elements, or fewer at the end."""
        blocks: list[Block] = []
        self._read_into(blocks, count)
        return Block.concatenate(blocks)

    def read_ahead(self, count: int) -> Block:
        """Like `read`, but an error that follows some elements is kept for the next call."""
        blocks: list[Block] = []
        try:
            self._read_into(blocks, count)
        except Exception:
            if not blocks:
                raise
        return Block.concatenate(blocks)

    def rest(self, count: int | None = None) -> Iterator[tuple[State, Block]]:
        """The remaining elements, `count` at a time or as they come, each with the state before."""
        while count is not None or self.buffered or self._advance():
            state = self.state()
            block = self.read_some(self.buffered) if count is None else self.read_ahead(count)
            if not len(block):
                return
            yield state, block

    def _read_into(self, blocks: list[Block], count: int) -> None:
        while count and len(block := self.read_some(count)):
            blocks.append(block)
            count -= len(block)

    def _advance(self) -> bool:
        """Moves to the next block that has an element to read, and says whether there is one."""
        if self._error is not None:
            raise self._error
        self._passed += self._used
        self._block, self._used = EMPTY, 0
        try:
            for mark, block in self._blocks:
                if mark is not None:
                    self._mark, self._passed = mark, 0
                size = block.size if isinstance(block, Deferred) else len(block)
                if self._owed < size:
                    self._block = block.load() if isinstance(block, Deferred) else block
                    self._used, self._owed = self._owed, 0
                    return True
                if size:
                    progress.tick()  # the way to a saved place may be long
                self._passed, self._owed = self._passed + size, self._owed - size
        except Exception as error:
            self._error = error
            raise
        return False
