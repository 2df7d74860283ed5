"""The rows of a reader's files as one stream, and what has been learned about where they lie."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from torchest.data.formats.reader import Chunk, FilePosition, FormatReader
from torchest.data.streams import Stream

_KEPT_MARKS = 256  # enough chunks to reach back to the start of a large shuffle window


class SeekIndex:
    """The row counts of the files read so far, and the places of the latest chunks.

    They only save time: they let a scan pass over whole files, and seek within one.
    """

    def __init__(self, reader: FormatReader) -> None:
        self._stamp = reader.stamp()
        self.counts: dict[int, int] = {}
        self.marks: collections.deque[tuple[int, FilePosition]] = collections.deque(
            maxlen=_KEPT_MARKS
        )

    def nearest(self, file: int, row: int) -> FilePosition:
        """The last known place in `file` that is not past `row`."""
        known = (mark for owner, mark in self.marks if owner == file and mark.row <= row)
        return max(known, default=FilePosition())

    def save(self) -> dict[str, Any]:
        """All of it, as values that a checkpoint can hold."""
        return {
            "stamp": self._stamp,
            "counts": [list(entry) for entry in self.counts.items()],
            "marks": [[file, *mark] for file, mark in self.marks],
        }

    def restore(self, saved: Any) -> None:
        """Takes over what `save` returned, provided that it is about these very files."""
        if isinstance(saved, dict) and saved.get("stamp") == self._stamp:
            self.counts.update(saved["counts"])
            self.marks.extend((file, FilePosition(*mark)) for file, *mark in saved["marks"])


class Scan(Stream):
    """The rows of the files numbered `order`, one file after another. It holds one chunk."""

    def __init__(self, reader: FormatReader, landmarks: SeekIndex, order: Sequence[int]) -> None:
        self._reader, self._landmarks, self._order = reader, landmarks, order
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
            self._enter(self._place + 1, self._passed + self._landmarks.counts[file])
        return None

    def _seek_in(self, file: int, row: int) -> Chunk | None:
        """Moves on to the chunk of `file` that holds `row`, or else learns the file's row count."""
        if self._chunk and row < self._chunk.stop:
            return self._chunk
        if row >= self._landmarks.counts.get(file, row + 1):
            return None
        mark = self._landmarks.nearest(file, row)
        reached = self._chunk.stop if self._chunk else 0
        if self._chunks is None or mark.row > reached:
            self._chunks, reached = self._reader.chunks(self._reader.files[file], mark), mark.row
        self._chunk = self._rows = None
        for chunk in self._chunks:
            self._landmarks.marks.append((file, chunk.mark))
            reached = chunk.stop
            if row < reached:
                self._chunk = chunk
                return chunk
        self._landmarks.counts[file] = reached
        return None
