"""The queue between a job and one of its trackers."""

import collections
import contextlib
import logging
import pickle
import threading
import time
from collections.abc import Callable

from torchest.cluster.launch.processes import pack
from torchest.core.errors import ConfigError
from torchest.estimator.tracking.tracker_process import TrackerProcess
from torchest.summary.entries import TRAIN, LogEntry
from torchest.summary.tracker import Ending, TrackedRun, Tracker

logger = logging.getLogger(__name__)

HELD_BYTES = 16 * 2**20  # of training's entries. Evaluations may fill as much again.
_BATCH_ENTRIES = 100
_RETRY_SECS = 30.0


class Delivery:
    """Holds entries until the tracker takes them. Its thread starts with the first entry."""

    def __init__(self, tracker: Tracker, describe: Callable[[], TrackedRun]) -> None:
        self._name, self._timeout = type(tracker).__name__, tracker.timeout_secs
        try:
            self._tracker = pack(tracker)
        except ConfigError as error:
            raise ConfigError(
                f"The tracker {self._name} cannot be copied to its own process: {error.__cause__}. "
                "Open its files and connections in begin."
            ) from None
        self._describe = describe
        self._changed = threading.Condition()
        self._queue: collections.deque[bytes] = collections.deque()
        self._bytes = self._sent = self._delivered = 0
        self._ending: Ending | None = None
        self._is_abandoned = False
        self._busy_since: float | None = None
        self._said: set[str] = set()
        self._process: TrackerProcess | None = None
        self._thread = threading.Thread(target=self._run, name="torchest-tracker", daemon=True)

    def send(self, entry: LogEntry) -> None:
        """Queues `entry`, or drops it if the queue is full. It never waits for the tracker."""
        data = pickle.dumps(entry)
        with self._changed:
            self._sent += 1
            if self._sent == 1:
                self._thread.start()
            if fits := self._bytes + len(data) <= HELD_BYTES * (1 if entry.source == TRAIN else 2):
                self._queue.append(data)
                self._bytes += len(data)
                self._changed.notify()
        if not fits:
            self._warn_once("is too far behind, so entries are dropped")
        if (since := self._busy_since) is not None and time.monotonic() - since > self._timeout:
            self._warn_once(f"has not answered for {self._timeout:g} s")

    def end(self, ending: Ending) -> None:
        """Says that no more entries will come."""
        with self._changed:
            self._ending, self._deadline = ending, time.monotonic() + self._timeout
            self._changed.notify()

    def close(self) -> None:
        """After `end`, waits until the tracker's timeout, and says what it has not received."""
        if not self._sent:
            return
        try:
            self._thread.join(min(self._deadline - time.monotonic(), threading.TIMEOUT_MAX))
        finally:
            if self._thread.is_alive():
                self._is_abandoned = True
                self._warn_once(f"did not finish within {self._timeout:g} s, and was ended")
                if (process := self._process) is not None:
                    process.interrupt()
                self._thread.join(5)
        if lost := self._sent - self._delivered:
            message = "The tracker %s lacks %d of %d entries. The event files have them all."
            logger.warning(message, self._name, lost, self._sent)

    def _run(self) -> None:
        while not self._is_abandoned:
            is_last_try = self._ending is not None
            try:
                run = self._describe()
                with contextlib.closing(TrackerProcess(self._tracker)) as self._process:
                    return self._deliver(run)
            except Exception as error:
                if not self._is_abandoned:
                    self._warn_once("is not running, and is started again later", error)
            if is_last_try:
                return None
            with self._changed:
                self._changed.wait_for(lambda: self._ending, _RETRY_SECS)
        return None

    def _deliver(self, run: TrackedRun) -> None:
        if (error := self._call("begin", run)) is not None:
            raise ChildProcessError(error)
        while entries := self._next_entries():
            if (error := self._call("write", entries)) is None:
                self._delivered += len(entries)
            else:
                self._warn_once("could not write", error)
        if (error := self._call("end", self._ending)) is not None:
            self._warn_once("could not end its run", error)

    def _call(self, method: str, argument: object) -> str | None:
        if self._process is None or self._is_abandoned:
            raise ChildProcessError
        self._busy_since = time.monotonic()
        try:
            return self._process.call(method, argument)
        finally:
            self._busy_since = None

    def _next_entries(self) -> list[LogEntry]:
        """Waits for some. Returns none when all are delivered and the call has ended."""
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._ending)
            taken = [self._queue.popleft() for _ in range(min(len(self._queue), _BATCH_ENTRIES))]
            self._bytes -= sum(map(len, taken))
        return [pickle.loads(data) for data in taken]

    def _warn_once(self, what: str, cause: object = None) -> None:
        if what not in self._said:
            self._said.add(what)
            because = "" if cause is None else f" ({cause})"
            logger.warning(
                "The tracker %s %s%s. The job is not affected.", self._name, what, because
            )
