"""The rows of a chunk that are bad."""

import bisect
from collections.abc import Mapping

from torchest.core.errors import RecordError


class Faults:
    """What is wrong with each such row. The chunk's columns hold only the other rows."""

    def __init__(self, messages: Mapping[int, str] | None = None) -> None:
        self.messages = dict(messages or {})
        self._rows = sorted(self.messages)

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, row: int, message: str) -> None:
        """Notes a row that comes after those noted so far."""
        self._rows.append(row)
        self.messages[row] = message

    def span(self, start: int, stop: int) -> slice:
        """Where the columns hold the rows from `start` to `stop`. Raises if one of them is bad."""
        before = bisect.bisect_left(self._rows, start)
        if before < len(self._rows) and self._rows[before] < stop:
            raise RecordError(self.messages[self._rows[before]])
        return slice(start - before, stop - before)

    def row(self, index: int) -> int:
        """The row that the columns hold at `index`."""
        return index + bisect.bisect(range(len(self)), index, key=lambda at: self._rows[at] - at)
