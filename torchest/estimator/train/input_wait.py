"""How much of its steps a replica spends waiting for input."""

import logging
import time
from collections.abc import Callable
from typing import NamedTuple

logger = logging.getLogger("torchest.estimator.reporting")

_HIGH_SHARE = 1 / 3
_WINDOW_SECS, _WINDOW_STEPS = 0.5, 5  # a window lasts at least as long as both
_HIGH_WINDOWS = 3
_ADVICE = (
    "This job spends %.0f%% of each step waiting for input. Give a DataLoader num_workers. In a "
    "Dataset, move maps after batch(), give them num_parallel_calls, or end with prefetch(). If "
    "the data fits in memory, cache() it."
)


class _Totals(NamedTuple):
    steps: int = 0
    secs: float = 0
    waited: float = 0
    in_collectives: float = 0

    def share_since(self, earlier: "_Totals") -> float:
        return min((self.waited - earlier.waited) / ((self.secs - earlier.secs) or 1), 1.0)


class InputWait:
    """Compares `waited()`, the seconds spent on input so far, with the time that steps took.

    Attributes:
        totals: Those of all its steps.
    """

    def __init__(
        self,
        waited: Callable[[], float],
        clock: Callable[[], float] = time.perf_counter,
        in_collectives: Callable[[], float] = float,
    ) -> None:
        self._waited, self._clock, self._in_collectives = waited, clock, in_collectives
        self.totals = self._reported = self._window = _Totals()
        self._high_windows = 0
        self.resume()

    def resume(self) -> None:
        """Leaves out the time since the last step, which went to saving or evaluating."""
        self._last = self._clock(), self._waited(), self._in_collectives()

    def end_step(self, advises: bool = True) -> None:
        """Counts a step. If it `advises`, it says once that the share has stayed high."""
        then, (steps, secs, waited, shared) = self._last, self.totals
        self.resume()
        now, start = self._last, self._window
        self.totals = totals = _Totals(
            steps + 1, secs + now[0] - then[0], waited + now[1] - then[1], shared + now[2] - then[2]
        )
        if totals.steps - start.steps < _WINDOW_STEPS or totals.secs - start.secs < _WINDOW_SECS:
            return
        self._window, share = totals, totals.share_since(start)
        if advises and self._high_windows < _HIGH_WINDOWS:
            self._high_windows = self._high_windows + 1 if share > _HIGH_SHARE else 0
            if self._high_windows == _HIGH_WINDOWS:
                logger.info(_ADVICE, 100 * share)

    def take_share(self) -> float:
        """The share of the steps since this was last called."""
        earlier, self._reported = self._reported, self.totals
        return self.totals.share_since(earlier)
