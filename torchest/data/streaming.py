"""The pipeline of a `Dataset` that streams files, and its index for seeking in them."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchest.core import seeds
from torchest.core.errors import InputError
from torchest.data import streams
from torchest.data.formats.reader import Chunk, FilePosition, FormatReader
from torchest.data.pipeline import Pipeline
from torchest.data.source import ReadRequest
from torchest.data.stages import Arrangement, Batching, Repeat, Select, Shuffle

_KEPT_MARKS = 256  # enough chunks to reach back to the start of a large shuffle window


class SeekIndex:
    """The row counts of the files read so far, and the places of the latest chunks.

    It is only a cache, which lets a scan skip whole files and seek within one.
    """

    def __init__(self, reader: FormatReader) -> None:
        self._fingerprint = seeds.derive(repr((reader.files, reader.settings)))
        self.counts: dict[int, int] = {}
        self.marks = collections.deque[tuple[int, FilePosition]](maxlen=_KEPT_MARKS)

    def nearest(self, file: int, row: int) -> FilePosition:
        """The last known place in `file` that is not past `row`."""
        known = (mark for owner, mark in self.marks if owner == file and mark.row <= row)
        return max(known, default=FilePosition())

    def save(self) -> dict[str, Any]:
        """All of it, as values that a checkpoint can hold."""
        return {
            "stamp": self._fingerprint,
            "counts": [list(entry) for entry in self.counts.items()],
            "marks": [[file, *mark] for file, mark in self.marks],
        }

    def restore(self, saved: Any) -> None:
        """Loads what `save` returned, unless the files or the reader options have changed."""
        if isinstance(saved, dict) and saved.get("stamp") == self._fingerprint:
            self.counts.update(saved["counts"])
            self.marks.extend((file, FilePosition(*mark)) for file, *mark in saved["marks"])


class Scan(streams.Stream):
    """The rows of the files numbered `order`, one file after another. It holds one chunk."""

    def __init__(self, reader: FormatReader, index: SeekIndex, order: Sequence[int]) -> None:
        self._reader, self._index, self._order = reader, index, order
        self._place = 0  # of the current file, in `order`
        self._passed = 0  # the rows in the files before it
        self._chunks: Iterator[Chunk] | None = None
        self._chunk: Chunk | None = None
        self._rows: np.ndarray | None = None

    def blocks(self, start: int, stop: int) -> Iterator[np.ndarray]:
        while start < stop and (chunk := self._seek(start)):
            if self._rows is None:
                self._rows = chunk.load()
            first = self._passed + chunk.mark.row
            block = self._rows[start - first : stop - first]
            yield block
            start += len(block)

    def count(self, limit: int) -> int:
        return limit if limit == 0 or self._seek(limit - 1) else self._passed

    def _enter(self, place: int, passed: int) -> None:
        self._place, self._passed = place, passed
        self._chunks = self._chunk = self._rows = None

    def _seek(self, row: int) -> Chunk | None:
        """Moves to the chunk that holds `row`, or else to the end."""
        if row < self._passed + (self._chunk.mark.row if self._chunk else 0):
            self._enter(0, 0)
        while self._place < len(self._order):
            file = self._order[self._place]
            if chunk := self._seek_in(file, row - self._passed):
                return chunk
            self._enter(self._place + 1, self._passed + self._index.counts[file])
        return None

    def _seek_in(self, file: int, row: int) -> Chunk | None:
        """Moves on to the chunk of `file` that holds `row`, or else learns the file's row count."""
        if self._chunk and row < self._chunk.stop:
            return self._chunk
        if row >= self._index.counts.get(file, row + 1):
            return None
        mark = self._index.nearest(file, row)
        reached = self._chunk.stop if self._chunk else 0
        if self._chunks is None or mark.row > reached:
            self._chunks, reached = self._reader.chunks(self._reader.files[file], mark), mark.row
        self._chunk = self._rows = None
        for chunk in self._chunks:
            self._index.marks.append((file, chunk.mark))
            reached = chunk.stop
            if row < reached:
                self._chunk = chunk
                return chunk
        self._index.counts[file] = reached
        return None


@dataclass(frozen=True, eq=False)
class StreamingPipeline(Pipeline):
    """The rows of a reader's files, arranged by `stages`."""

    reader: FormatReader
    index: SeekIndex
    stages: tuple[Arrangement, ...] = ()

    @classmethod
    def of(cls, reader: FormatReader) -> "StreamingPipeline":
        """The rows that `reader` finds, in order."""
        return cls(reader, SeekIndex(reader))

    @property
    def endless(self) -> bool:  # type: ignore[override]
        for stage in reversed(self.stages):
            if stage == Repeat(None):
                return True
            if stage == Repeat(0) or (isinstance(stage, Select) and stage.limit is not None):
                return False
        return False

    @property
    def batched(self) -> bool:
        return self._batch_size is not None

    @property
    def _batch_size(self) -> int | None:
        return next((stage.size for stage in self.stages if isinstance(stage, Batching)), None)

    def state(self, position: int) -> Any:
        return self.index.save()

    def fingerprint(self) -> Any:
        sizes = [file.size for file in self.reader.files]
        return {"files": len(sizes), "bytes": sum(sizes), "batch_size": self._batch_size}

    def identity(self) -> str:
        return self.reader.identity

    def _arranged(self, stage: Arrangement) -> "StreamingPipeline":
        if isinstance(stage, Shuffle) and stage.buffer_size is None:
            raise InputError(
                "A dataset that is read from files cannot be shuffled whole. Give shuffle() a "
                "buffer_size, such as 100_000, or call cache() first if it fits in memory."
            )
        return dataclasses.replace(self, stages=(*self.stages, stage))

    def _choose(self, request: ReadRequest) -> Iterator[tuple[int, np.ndarray]]:
        self.index.restore(request.state)
        stream, batched = self._open(self.stages, request, lap=0), self.batched
        for position in request.positions:
            block = stream.read(position, position + 1)
            if not len(block):
                return
            yield position, block[0] if batched else block

    def _gather(self, rows: np.ndarray) -> Any:
        return self.reader.as_batch(rows)

    def _open(
        self, stages: Sequence[Arrangement], request: ReadRequest, lap: int
    ) -> streams.Stream:
        files = len(self.reader.files)
        if not stages:
            return Scan(self.reader, self.index, range(files))
        *earlier, stage = stages
        if isinstance(stage, Repeat):
            return streams.Repeated(
                lambda number: self._open(earlier, request, seeds.derive(lap, number)), stage.count
            )
        before = self._open(earlier, request, lap)
        if isinstance(stage, Select):
            return streams.Selected(before, stage)
        if isinstance(stage, Batching):
            return streams.Batched(before, stage)
        assert stage.buffer_size is not None
        key = seeds.derive(stage.key(request, lap), len(earlier))
        if not earlier:  # then no stage relies on the order of the files
            order = streams.permutation(files, key, "files").tolist()
            before = Scan(self.reader, self.index, order)
        return streams.Shuffled(before, stage.buffer_size, key)
