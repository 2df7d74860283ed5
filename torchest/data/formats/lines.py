"""Cutting a text file into blocks of whole lines."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from torchest.core.flat import FlatText
from torchest.data.formats.text_file import TextFile

MAX_LINE_BYTES = 16 << 20


@dataclass(frozen=True)
class Lines:
    """Consecutive lines of a file. Only a line feed ends a line.

    Attributes:
        offset: Where they start in the file's text.
        first: The number of the first.
        text: Their bytes, up to and with the last line feed.
        fault: The message for a single line that is too long, and whose text is left out.
    """

    offset: int
    first: int
    text: bytes
    fault: str = ""

    @functools.cached_property
    def spans(self) -> FlatText:
        """Each line, without its line feed."""
        return split_lines(self.text)


def split_lines(text: bytes) -> FlatText:
    """What comes before each line feed in `text`."""
    data = np.frombuffer(text, np.uint8)
    stops = np.flatnonzero(data == ord("\n"))
    return FlatText(data, np.append(0, stops[:-1] + 1), stops, bytes)


def read_lines(file: TextFile, offset: int, line: int) -> Iterator[Lines]:
    """The lines from `offset` on, where `line` starts. One that is too long is never held whole."""
    pending: list[bytes] = []
    held, is_skipping = 0, False
    for data in file.utf8(offset):
        rest = end if (end := data.find(b"\n")) >= 0 else len(data)  # of the line that is pending
        if not is_skipping and held + rest > MAX_LINE_BYTES:
            pending, is_skipping = [], True
            yield Lines(offset, line, b"\n", _too_long(file, line))
        if is_skipping and end >= 0:
            offset, line, data = offset + held + end + 1, line + 1, data[end + 1 :]
            held, is_skipping = 0, False
        if size := data.rfind(b"\n") + 1:
            lines = Lines(offset, line, b"".join([*pending, memoryview(data)[:size]]))
            yield lines
            offset, line = offset + len(lines.text), line + len(lines.spans)
            pending, held, data = [], 0, data[size:]
        held += len(data)
        if not is_skipping:
            pending.append(data)
    if (last := b"".join(pending)).strip(b"\r"):
        yield Lines(offset, line, last + b"\n")


def _too_long(file: TextFile, line: int) -> str:
    return (
        f"{file.file.path}, line {line}: this line is longer than the limit of "
        f"{MAX_LINE_BYTES >> 20} MiB. Split it, or check that the file's lines end in line feeds."
    )
