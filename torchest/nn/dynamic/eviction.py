"""`Evictor`: drops a table's oldest rows, at a cost that does not grow with the table."""

import numpy as np

from torchest.core.keyed.keyed_rows import KeyedRows

_QUEUED_SHARE, _WINDOW = 16, 512


class Evictor:
    """Evicts in the order of last use, and among equals in the order of the ids.

    One scan queues the oldest sixteenth of the rows. A row only gets newer, so those of them that
    have not been used since are still the oldest. The result thus depends on the rows alone, and
    not on when the scans were, which a resumed job could not repeat.
    """

    def __init__(self, rows: KeyedRows, steps_to_live: int | None, max_rows: int | None) -> None:
        self._rows, self._steps_to_live, self._max_rows = rows, steps_to_live, max_rows
        self.forget()

    def forget(self) -> None:
        """Call it when rows have been loaded, or their ages changed."""
        self._ids = self._last_used = np.empty(0, np.int64)

    def evict(self, step: int) -> None:
        """Drops what is too old, or too much, now that `step` is complete."""
        rows = self._rows
        expired = -np.inf if self._steps_to_live is None else step - self._steps_to_live
        while len(rows):
            excess = 0 if self._max_rows is None else len(rows) - self._max_rows
            if excess <= 0 and self._steps_to_live is None:
                return
            if not len(self._ids):
                self._scan()
            if excess <= 0 and self._last_used[0] > expired:
                return
            window = max(excess, _WINDOW)
            if self._steps_to_live is not None:
                window = max(window, int(self._last_used.searchsorted(expired, "right")))
            found, last_used = rows.find(self._ids[:window]), self._last_used[:window]
            is_valid = (found >= 0) & (rows.last_used[found] == last_used)
            is_due = (last_used <= expired) | (is_valid.cumsum() <= excess)
            rows.remove(found[is_valid & is_due])
            stays = is_valid & ~is_due
            done = stays.argmax() if stays.any() else window
            self._ids, self._last_used = self._ids[done:], self._last_used[done:]

    def _scan(self) -> None:
        last_used = self._rows.last_used
        sample = np.sort(last_used[:: len(last_used) // 4096 + 1])
        (oldest,) = (last_used <= sample[len(sample) // _QUEUED_SHARE]).nonzero()
        ids, ages = self._rows.ids[oldest], last_used[oldest].astype(np.int64)
        order = np.lexsort((ids, ages))
        self._ids, self._last_used = ids[order], ages[order]
