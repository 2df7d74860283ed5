"""Waiting for a condition, with a deadline and a way to cancel."""

import time
from collections.abc import Callable

from torchest.core import progress

# Called during a wait. It raises to cancel the wait, for example because a peer has failed.
CancelCheck = Callable[[], None] | None


def all_checks(*checks: CancelCheck) -> Callable[[], None]:
    """A `CancelCheck` that calls each of `checks`."""

    def check_all() -> None:
        for check in filter(None, checks):
            check()

    return check_all


def poll(
    ready: Callable[[], object], seconds: float, check: CancelCheck = None, every: float = 0.05
) -> bool:
    """Waits until `ready()` is true, or for `seconds`. `check` may raise to end the wait.

    The pauses between the calls grow to `every` seconds.
    """
    deadline, pause = time.monotonic() + seconds, every / 50
    while not ready():
        if check is not None:
            check()
        if time.monotonic() > deadline:
            return False
        progress.tick_waiting()
        time.sleep(pause)
        pause = min(pause * 1.3, every)
    return True
