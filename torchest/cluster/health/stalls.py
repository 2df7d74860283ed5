"""Noticing that this process has stopped making progress, although its heartbeat goes on."""

import contextlib
import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from types import FrameType

from torchest.cluster.health.detector import Clock, FailureDetector
from torchest.cluster.health.failures import Failure
from torchest.cluster.health.heartbeat import Heartbeat
from torchest.cluster.health.watchdog import Watchdog
from torchest.cluster.topology.task import Task
from torchest.core import progress
from torchest.core.errors import PeerLostError, StalledError
from torchest.core.tracebacks import is_in_collective, user_place

logger = logging.getLogger(__name__)

WARNING_SECS = 300.0
GRACE_SECS = 2.0  # lets the replica that is stuck speak before those that only wait for it
_LOOK_SECS = 0.25


class StallMonitor:
    """Watches the thread that makes it. Another thread calls `look`.

    After `timeout` seconds without progress it logs the stacks, tells the other replicas and ends
    the process. If `timeout` is None, it only warns. A replica that waits in a collective is not
    stalled while any other makes progress.
    """

    def __init__(
        self,
        task: Task,
        timeout: float | None,
        watchdog: Watchdog | None,
        clock: Clock = time.monotonic,
    ) -> None:
        self._task, self._timeout, self._watchdog = task, timeout, watchdog
        self._thread, self._progress = threading.get_ident(), progress.current()
        self._detector = FailureDetector(timeout or WARNING_SECS, 8 * _LOOK_SECS, clock)
        self._warnings = 0

    def look(self) -> bool:
        """Acts on a stall, if there is one. Returns True if there is no need to look again."""
        detector, watchdog = self._detector, self._watchdog
        if detector.observe("own", self._progress.ticks):
            self._warnings = 0
        detector.observe("any", (self._progress.ticks, watchdog and watchdog.peer_ticks))
        limit = detector.timeout * (self._warnings + 1)
        if not detector.is_dead("own", limit):
            return False
        stack = stack_of(self._thread)
        waits = watchdog is not None and is_in_collective(stack)
        if waits and not detector.is_dead("any", limit + GRACE_SECS):
            return False
        message = f"{self._task.name} has made no progress for {limit:g} s, {user_place(stack)}."
        ranks = [self._task.rank]
        if watchdog is not None and waits:
            message, ranks = self._blame(watchdog, limit)
        if self._timeout is None:
            self._warnings += 1
            advice = "To end a stalled job, set step_timeout_secs."
            logger.warning("%s %s\n%s", message, advice, "".join(stack.format()).rstrip())
            return False
        logger.error("%s That is its step_timeout_secs.\n%s", message, _all_stacks())
        if watchdog is not None:
            watchdog.report(Failure(message, True, ranks, stalled=True))
        if not waits:  # a waiting thread is woken by the watchdog, and raises
            _exit(watchdog)
        return True

    def _blame(self, watchdog: Watchdog, limit: float) -> tuple[str, list[int]]:
        silent = [0]
        with contextlib.suppress(PeerLostError):
            silent = watchdog.roll_call()
        cause = f"{watchdog.names(silent)} does not answer" if silent else "no replica moves"
        return f"{self._task.name} has waited {limit:g} s in a collective, and {cause}.", silent


@contextlib.contextmanager
def watching_for_stalls(
    task: Task, timeout: float | None, watchdog: Watchdog | None
) -> Iterator[None]:
    """Runs a `StallMonitor` for this thread during the block."""
    thread = Heartbeat("stalls", _LOOK_SECS, StallMonitor(task, timeout, watchdog).look)
    try:
        yield
    finally:
        thread.stop()


def stack_of(thread: int) -> traceback.StackSummary:
    """Where another thread is."""
    return traceback.extract_stack(_frames()[thread])


def _frames() -> dict[int, FrameType]:
    return sys._current_frames()  # noqa: SLF001  # documented, despite its name


def _all_stacks() -> str:
    frames = _frames()
    return "".join(
        f"Thread {thread.name}:\n{''.join(traceback.format_stack(frames[thread.ident]))}"
        for thread in threading.enumerate()
        if thread.ident in frames and thread is not threading.current_thread()
    ).rstrip()


def _exit(watchdog: Watchdog | None) -> None:
    """Ends the process from this thread, since the stuck one cannot be made to raise."""
    if watchdog is not None:
        watchdog.inform()
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    os._exit(StalledError.exit_code)
