"""`RunAhead`: how many tickets a worker holds before it needs them.

A worker that runs ahead claims a run of tickets at once, and computes a step while the servers
apply the one before. A request to stop or to save must wait until all those tickets are used, so a
run is kept short in time.
"""

import time
from collections.abc import Callable

_RUN_SECS, _LONGEST_RUN = 0.03, 8
_SLOWEST_STEP_SECS = 1.0  # slower steps do not overlap: a preempted job has only so long to save


class RunAhead:
    """Follows the pace of a worker's steps.

    Attributes:
        run: How many tickets to claim at once.
        overlaps: Whether to begin a step before the last one's push is answered.
    """

    def __init__(self, is_allowed: bool, clock: Callable[[], float] = time.monotonic) -> None:
        self.run, self.overlaps = 1, False
        self._is_allowed, self._clock = is_allowed, clock
        self._has_company = False
        self._last_at, self._step_secs = clock(), _RUN_SECS

    def after_step(self, staleness: int) -> None:
        """Notes a step. A worker that is never stale is alone, and keeps one process's answer."""
        before, self._last_at = self._last_at, self._clock()
        took = self._last_at - before
        self._step_secs += (took - self._step_secs) / 4
        self._has_company |= staleness > 0
        self.overlaps = self._is_allowed and self._has_company and took < _SLOWEST_STEP_SECS
        fitting = int(_RUN_SECS / max(self._step_secs, _RUN_SECS / _LONGEST_RUN))
        self.run = max(1, fitting) if self.overlaps else 1
