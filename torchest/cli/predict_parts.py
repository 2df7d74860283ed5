"""Writing predictions in parts, so that a run which was killed goes on after the last whole one."""

import hashlib
import itertools
import logging
import re
import time
from collections.abc import Callable, Iterator
from typing import Any

from torchest.cli.predict_output import Columns, PredictionWriter
from torchest.core import files

logger = logging.getLogger(__name__)

_SHORTEST_SECS, _LONGEST_SECS, _SHARE_OF_RUN = 1.0, 60.0, 0.02


class OutputParts:
    """The parts of `output`, in a hidden folder beside it. Each is named by its batches.

    `identity` is all that decides the output. Parts of another are removed.

    Attributes:
        done: How many batches the parts hold.
    """

    def __init__(
        self, output: str, identity: Any, clock: Callable[[], float] = time.monotonic
    ) -> None:
        folder, name = files.split(output)
        self._folder, self._clock = files.join(folder, f".{name}.parts"), clock
        self._stem = hashlib.blake2b(ascii(identity).encode(), digest_size=8).hexdigest()
        names = files.list_names(self._folder)
        matches = (re.fullmatch(rf"{self._stem}-(\d+)-(\d+)", name) for name in names)
        stops = {int(match[1]): int(match[2]) for match in matches if match}
        self.done, self._parts = 0, list[str]()
        while self.done in stops:
            self._parts.append(self._path(self.done, stops[self.done]))
            self.done = stops[self.done]
        if self.done:
            logger.warning("Going on after the %d batches of an earlier run.", self.done)
        elif any(not name.startswith(".") for name in names):
            logger.warning("An earlier run had another model, input or options. Starting anew.")
            files.remove(self._folder)

    def write(self, writer: PredictionWriter, tables: Iterator[Columns]) -> None:
        """Adds `tables`, which follow those that are `done`, and then joins the parts."""
        began = self._clock()
        try:
            for first in tables:
                secs = min(
                    _LONGEST_SECS, max(_SHORTEST_SECS, _SHARE_OF_RUN * (self._clock() - began))
                )
                start, draft = self.done, files.join(self._folder, f".{self._stem}")
                part = self._until(self._clock() + secs, itertools.chain([first], tables))
                writer.write_part(draft, part, self._parts[0] if self._parts else None)
                files.move(draft, path := self._path(start, self.done))
                self._parts.append(path)
            writer.join(self._parts)
            self._parts = []
        finally:
            if not self._parts:
                files.remove(self._folder)

    def _until(self, deadline: float, tables: Iterator[Columns]) -> Iterator[Columns]:
        for table in tables:
            self.done += 1
            yield table
            if self._clock() > deadline:
                return

    def _path(self, start: int, stop: int) -> str:
        return files.join(self._folder, f"{self._stem}-{start}-{stop}")
