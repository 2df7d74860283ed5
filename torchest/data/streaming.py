"""The pipeline of a `Dataset` that is a stream: reading it by position, and saving its place."""

import collections
import contextlib
import dataclasses
import functools
import math
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import Any

from torchest.core import seeds
from torchest.core.checksums import batch_checksum
from torchest.core.errors import InputError
from torchest.data.decoding import Decoder, ElementGroup
from torchest.data.formats.reader import Chunk, FilePosition, FormatReader
from torchest.data.formats.shared_chunks import SharedChunks
from torchest.data.formats.storage import File
from torchest.data.ops.batch import Batched
from torchest.data.ops.generator import Generated
from torchest.data.ops.map import Maps
from torchest.data.order import Arrangement
from torchest.data.pipeline import MapTask, Pipeline
from torchest.data.read_ahead import ReadAhead
from torchest.data.rows import copied
from torchest.data.source import Batch, ReadRequest
from torchest.data.stream import Cursor, Pass, State, Stream
from torchest.data.workers import can_fork, load_ahead

STATE_VERSION = 2  # version 1 held row counts and offsets, without which a place is still found
MAX_DEPTH = 64

_KEPT_STATES = 256  # an asynchronous worker may be handed a batch that another has left undone


class SavedStates:
    """The latest states of a stream in one pass. Each serves every position from its own on."""

    def __init__(self) -> None:
        self._stamp: int | None = None
        self.states = collections.deque[tuple[int, State]](maxlen=_KEPT_STATES)

    def begin(self, stream: Stream, request: ReadRequest) -> None:
        """Forgets the states of any other pass, and takes that of `request` if it is of this."""
        stamp = seeds.derive(request.seed, request.epoch, *(op.describe() for op in stream.walk()))
        if stamp != self._stamp:
            self._stamp = stamp
            self.states.clear()
        saved = request.state if isinstance(request.state, dict) else {}
        if (saved.get("version"), saved.get("stamp")) == (STATE_VERSION, stamp):
            self.states.append((saved["position"], _nested(iter(saved["stream"]))))

    def nearest(self, position: int) -> tuple[int, State] | None:
        """The last state that is not past `position`, and its own position."""
        earlier = (own for own in self.states if own[0] <= position)
        return max(earlier, key=lambda own: own[0], default=None)

    def to_state(self, position: int) -> Any:
        """See `Source.state`. It also serves the batch before, which a resume reads to check it."""
        if (found := self.nearest(position - 1)) is None:
            return None
        at, state = found[0], list(_flattened(found[1]))
        return {"version": STATE_VERSION, "stamp": self._stamp, "position": at, "stream": state}


def _flattened(state: Any) -> Iterator[Any]:
    """The values in `state`, with `[n]` before the items of each sequence of length `n`.

    A state nests deeper with each operation, and a checkpoint's values may not.
    """
    if isinstance(state, list | tuple):
        yield [len(state)]
        for item in state:
            yield from _flattened(item)
    else:
        yield state


def _nested(values: Iterator[Any]) -> Any:
    """The reverse of `_flattened`."""
    value = next(values)
    return [_nested(values) for _ in range(value[0])] if isinstance(value, list) else value


@dataclass(frozen=True, eq=False)
class StreamingPipeline(Pipeline):
    """The elements of `stream`.

    Attributes:
        wants_batches: Whether single rows, which only reading can reveal, are an error.
    """

    stream: Stream
    wants_batches: bool = False
    _saved: SavedStates = field(default_factory=SavedStates, init=False)

    def __post_init__(self) -> None:
        if self.stream.depth > MAX_DEPTH:
            raise InputError(
                f"A dataset may have up to {MAX_DEPTH} operations in a chain. Join filters into "
                "one function, and give many files to one reader."
            )

    @functools.cached_property
    def length(self) -> int | None:  # type: ignore[override]
        count = self.stream.cardinality()
        return None if count is None or count == math.inf else int(count)

    @property
    def endless(self) -> bool:  # type: ignore[override]
        return self.stream.cardinality() == math.inf

    @property
    def is_indexed(self) -> bool:
        return False

    @functools.cached_property
    def batched(self) -> bool | None:
        return self.stream.batched

    @functools.cached_property
    def runs_user_code(self) -> bool:
        return bool(self.maps) or any(op.runs_user_code for op in self.stream.walk())

    def state(self, position: int) -> Any:
        return self._saved.to_state(position)

    def fingerprint(self) -> Any:
        return self.stream.fingerprint()

    def identity(self) -> str | None:
        return self.stream.identity()

    def opened(self, wants_batches: bool = False) -> Pipeline:
        return dataclasses.replace(self, wants_batches=wants_batches)  # with states of its own

    def arranged(self, arrangement: Arrangement) -> Pipeline:
        return dataclasses.replace(self, stream=arrangement.of_stream(self.stream))

    def in_batches(self, size: int, drop_remainder: bool) -> Pipeline:
        return dataclasses.replace(self, stream=Batched(self.stream, size, drop_remainder))

    def read(self, request: ReadRequest) -> Iterator[Batch]:
        if self.batched is None and self.maps:  # they must see whole elements, whatever those are
            return self._with(stream=self.as_stream(), maps=Maps()).read(request)
        ops = list(self.stream.walk())
        # A generator often carries state from pass to pass, which a forked copy would lose.
        may_move = can_fork() and not any(isinstance(op, Generated) for op in ops)
        if self.prefetch and may_move and any(op.runs_user_code for op in ops):
            return self._read_in_worker(request)
        return super().read(request)

    def _with(self, **changes: Any) -> "StreamingPipeline":
        """A changed pipeline that saves its states in this one."""
        other = dataclasses.replace(self, **changes)
        object.__setattr__(other, "_saved", self._saved)
        return other

    def _read_in_worker(self, request: ReadRequest) -> Iterator[Batch]:
        """Runs all of the pipeline in a forked process, which sends its states along."""
        self._saved.begin(self.stream, request)
        asked = collections.deque[int]()
        own = dataclasses.replace(request, positions=iter(asked.popleft, None))
        batches = self._with(prefetch=0).read(own)

        def load(position: int) -> Any:
            asked.append(position)
            is_first, batch = own.first_batch_probe is None, next(batches, None)
            probe = batch_checksum(own.first_batch_probe) if is_first else None
            return batch, self._saved.nearest(position), probe

        for batch, state, probe in load_ahead(load, request.positions, self.prefetch):
            if batch is None:
                return
            self._saved.states.append(state)
            if request.first_batch_probe is None:
                request.first_batch_probe = probe
            yield batch

    def _unmapped(self) -> Stream:
        return self.stream

    def _gather(self, rows: Any) -> Any:
        return rows

    def _row(self, rows: Any, place: int) -> Any:
        return copied(rows[place])

    def _plan(self, request: ReadRequest) -> Iterator[MapTask]:
        self._saved.begin(self.stream, request)
        decoder = Decoder(request.part, self.batched, bool(self.maps.of_rows))
        group, last = None, None
        with contextlib.ExitStack() as stack:
            for position in request.positions:
                decoder.is_eager &= last in (None, position - 1)
                if group is None or position < group.position:
                    stack.close()
                    groups = self._groups(request, position, decoder)
                    group = next(stack.enter_context(contextlib.closing(groups)), None)
                while group is not None and position >= group.position + len(group.items):
                    group = next(groups, None)
                if group is None:
                    return
                item = group.items[place := position - group.position]
                if request.first_batch_probe is None and request.part.total > 1:
                    request.first_batch_probe = decoder.probe(item)
                is_fresh = group.tasks is not None and decoder.is_eager
                yield group.tasks[place] if is_fresh else decoder.decode(position, [item])[0]  # type: ignore[index]
                last = position

    def _groups(
        self, request: ReadRequest, position: int, decoder: Decoder
    ) -> Generator[ElementGroup, None, None]:
        """The elements from `position` on. Files are read on another thread."""
        start = self._saved.nearest(position)
        pass_ = Pass(
            request.seed,
            request.epoch,
            wants_batches=self.wants_batches,
            logs=request.part.number == 0,
        )

        def produce(pass_: Pass) -> Iterator[ElementGroup]:
            at, state = start or (position, self.stream.state_at(pass_, position))
            (cursor := Cursor(self.stream, pass_, state)).skip(position - at)
            yield from decoder.groups(cursor, position)

        def produce_ahead(thread: ReadAhead[ElementGroup]) -> Generator[ElementGroup, None, None]:
            with contextlib.ExitStack() as stack:
                read = pass_.chunks
                if request.part.total > 1:
                    shared = SharedChunks(f"{seeds.derive(request.seed, request.epoch):x}")
                    read = stack.enter_context(contextlib.closing(shared)).chunks

                def chunks(reader: FormatReader, file: File, mark: FilePosition) -> Iterator[Chunk]:
                    for chunk in read(reader, file, mark):
                        thread.check_open()
                        yield chunk

                yield from produce(dataclasses.replace(pass_, call=thread.call, chunks=chunks))

        has_thread = any(op.reads_files for op in self.stream.walk())
        groups: Any = iter(ReadAhead(produce_ahead)) if has_thread else produce(pass_)
        with contextlib.closing(groups):
            for group in groups:
                self._saved.states.append((group.position, group.state))
                yield group
