"""Streaming the lines of text files."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from torchest.core.checks import check_choice
from torchest.core.errors import RecordError
from torchest.core.flat import FlatText, gathered
from torchest.core.spans import split
from torchest.data.formats.faults import Faults
from torchest.data.formats.lines import Lines, read_lines, split_lines
from torchest.data.formats.once import warn_once
from torchest.data.formats.reader import Chunk, FilePosition, FormatReader
from torchest.data.formats.storage import File
from torchest.data.formats.text_file import TextFile, check_encoding, is_utf8
from torchest.data.stream_blocks import Part, Piece


class TextPart(Part):
    """Lines of valid UTF-8."""

    kind = "lines"

    def __init__(self, lines: FlatText) -> None:
        self.lines = dataclasses.replace(lines, dtype=str)
        self.row_bytes = 64 + int((lines.stops - lines.starts).sum()) // max(len(lines), 1)

    def __len__(self) -> int:
        return len(self.lines)

    def join(self, pieces: Sequence[Piece], order: np.ndarray | None) -> Part:
        lines = gathered([part.lines[rows] for part, rows in pieces])
        return TextPart(lines if order is None else lines[order])

    def batches(self, bounds: Sequence[int]) -> list[Any]:
        return split(self.lines.to_objects(), bounds)

    def elements(self) -> list[Any]:
        return self.lines.to_objects().tolist()


class TextLinesReader(FormatReader):
    """Text files, each line of which is an element."""

    def __init__(self, files: list[File], compression: str | None, encoding: str | None) -> None:
        if compression is not None:
            check_choice("compression_type", compression, ("", "GZIP", "ZLIB"))
        check_encoding(encoding)
        super().__init__(files, None, (compression, encoding))
        self._compression, self._encoding = compression, encoding

    def chunks(self, file: File, mark: FilePosition) -> Iterator[Chunk]:
        text = TextFile(file, "text", self._encoding, self._compression)
        for lines in read_lines(text, mark.offset, mark.line):
            own = FilePosition(lines.first - 1, lines.offset, lines.first)
            yield Chunk(own, len(lines.spans), _Block(text, lines, self.files[0]).load)


@dataclasses.dataclass
class _Block:
    """Lines that are checked when they are first loaded. One warning serves all of `source`."""

    file: TextFile
    lines: Lines
    source: File

    def load(self, start: int, stop: int) -> Part:
        self._faults.span(start, stop)
        return TextPart(self._without_returns[start:stop])

    @functools.cached_property
    def _faults(self) -> Faults:
        if self.lines.fault:
            raise RecordError(self.lines.fault)
        faults = Faults()
        if not is_utf8(self.lines.text):
            for row, line in enumerate(self.lines.text.split(b"\n")):
                if not is_utf8(line):
                    faults.add(row, self.file.invalid(self.lines.first + row))
        return faults

    @functools.cached_property
    def _without_returns(self) -> FlatText:
        """TensorFlow drops every carriage return, wherever in a line it stands."""
        if b"\r" not in (text := self.lines.text):
            return self.lines.spans
        if (at := (text := text.replace(b"\r\n", b"\n")).find(b"\r")) >= 0:
            line = self.lines.first + text.count(b"\n", 0, at)
            warn_once(
                ("returns", self.source),
                f"{self.file.file.path}, line {line}: a carriage return within this line is "
                "dropped, as in tf.data. If it should end the line, save the file with line feeds.",
            )
        return split_lines(text.replace(b"\r", b""))
