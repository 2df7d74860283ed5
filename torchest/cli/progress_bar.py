"""Progress on standard error: a bar on a terminal, and plain lines elsewhere."""

import sys
import time
from typing import Any

from tqdm import tqdm

from torchest.estimator.hooks import Hook, Run

_LINE_SECS = 10.0
_BAR = "{percentage:3.0f}%|{bar}| step {n_fmt}/{total_fmt}{postfix}, {rate_fmt}, {remaining} left"
_COUNTER = "step {n_fmt}{postfix}, {rate_fmt}, {elapsed} so far"


class ProgressBar(Hook):
    """Shows the step, the loss, the speed and the time left."""

    run_on_all_workers = False
    _only_counts_steps = True

    def __init__(self) -> None:
        self._bar: Any = None
        self._since = (0, 0.0)
        self._next_at = 0.0

    def begin(self, run: Run) -> None:
        self._since = run.global_step, time.monotonic()
        if sys.stderr.isatty():
            self.close()
            self._bar = tqdm(
                initial=run.global_step,
                total=run.last_step,
                unit=" steps",
                bar_format=_BAR if run.last_step else _COUNTER,
                dynamic_ncols=True,
            )

    def after_step(self, run: Run) -> None:
        now = time.monotonic()
        if now < self._next_at and run.global_step != run.last_step:
            return
        if self._bar is not None:
            self._bar.set_postfix_str(f"loss {run.loss:.4g}", refresh=False)
            self._bar.update(run.global_step - self._bar.n)
            self._next_at = now + 0.1
            return
        step, last = run.global_step, run.last_step
        rate = (step - self._since[0]) / max(now - self._since[1], 1e-9)
        line = f"Step {step}{f'/{last}' if last else ''}: loss {run.loss:.4g}, {rate:.1f} steps/s"
        left = f", {tqdm.format_interval((last - step) / rate)} left" if last and rate else ""
        print(line + left, file=sys.stderr, flush=True)
        self._since, self._next_at = (step, now), now + _LINE_SECS

    def end(self, run: Run) -> None:
        if self._bar is not None:
            self._bar.update(run.global_step - self._bar.n)
        self.close()

    def close(self) -> None:
        """Closes the bar, which stays on the screen."""
        if self._bar is not None:
            self._bar.close()
        self._bar = None
