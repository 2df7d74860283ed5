"""Heartbeats between trainers, and their agreement on who failed.

A thread beats, so a long step or evaluation is not silence. The chief watches everyone, and
everyone watches the chief. The first failure that is posted is the one that all report.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence

from torchest.cluster.health.failures import Failure
from torchest.cluster.topology.task import Task
from torchest.cluster.transport.store import StoreClient
from torchest.core.errors import PeerLostError, listing
from torchest.core.polling import poll

_BEAT_SECS = 0.2
_ROLL_CALL_SECS = 4.0
_SAME = "All replicas must make the same collective calls."


class Watchdog:
    """Calls `on_failure`, from its own thread, as soon as any trainer has failed."""

    def __init__(self, link: StoreClient, task: Task, on_failure: Callable[[], None]) -> None:
        self.failure: Failure | None = None
        self._link, self._task, self._on_failure = link, task, on_failure
        self._others = [rank for rank in range(task.world_size) if rank != task.rank]
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="torchest-watchdog", daemon=True)
        self._thread.start()

    def check(self) -> None:
        """Raises the failure, if there is one."""
        if self.failure is not None:
            raise self.failure.error()

    def report(self, failure: Failure) -> Failure:
        """Posts `failure`, and returns the one that was posted first."""
        with contextlib.suppress(PeerLostError):
            failure = Failure.loads(self._link.set_once("failure", failure.dumps()))
        self.failure = self.failure or failure
        return self.failure

    def diagnose(self) -> Failure:
        """Finds out why a connection broke: someone has said why, or has stopped beating."""
        start, silent = time.monotonic(), self._others
        try:
            first = dict(zip(silent, self._beats(silent), strict=True))
            while self.failure is None and silent:
                waited = time.monotonic() - start
                if waited > (_ROLL_CALL_SECS if len(silent) > 1 else 4 * _BEAT_SECS):
                    break
                time.sleep(_BEAT_SECS / 4)
                beats = zip(silent, self._beats(silent), strict=True)
                silent = [rank for rank, beat in beats if beat == first[rank]]
            finished = [rank for rank in self._others if self._link.get(f"finished/{rank}")]
        except PeerLostError as error:
            return self.report(Failure(str(error), lost=True))
        if finished and not silent:
            name = self._task.trainer_name(finished[0])
            message = f"{name} has finished, but {self._task.name} still waits for it. {_SAME}"
            return self.report(Failure(message, lost=False))
        names = listing(map(self._task.trainer_name, silent))
        message = f"{names} is gone." if silent else f"{self._task.name} lost a connection."
        return self.report(Failure(message, lost=True))

    def finish(self) -> None:
        """Waits until every trainer has come this far."""
        self._link.set(f"finished/{self._task.rank}", "yes")
        if self._task.is_chief:
            poll(lambda: self._all_set("finished"), float("inf"), self.check)
            self._link.set("dismissed", "yes")
        else:
            poll(lambda: self._link.get("dismissed"), float("inf"), self.check)

    def close(self) -> None:
        """Stops beating. The chief lingers, as the others may yet need its store to learn why."""
        self._stopping.set()
        self._thread.join()
        with contextlib.suppress(PeerLostError):
            self._link.set(f"informed/{self._task.rank}", "yes")
            if self._task.is_chief:
                lost = self.failure is not None and self.failure.lost
                poll(lambda: self._all_set("informed"), 3 * _BEAT_SECS if lost else 5.0)

    def _all_set(self, key: str) -> bool:
        return all(self._link.get_all([f"{key}/{rank}" for rank in self._others]))

    def _beats(self, ranks: Sequence[int]) -> list[str | None]:
        return self._link.get_all([f"beat/{rank}" for rank in ranks])

    def _watch(self) -> None:
        try:
            self._beat_until_failure()
            if self.failure is not None:
                self._link.set(f"informed/{self._task.rank}", "yes")
        except PeerLostError as error:
            self.failure = self.failure or Failure(str(error), lost=True)
        if self.failure is not None:
            self._on_failure()

    def _beat_until_failure(self) -> None:
        watched = self._others if self._task.is_chief else [0]
        last: dict[int, str | None] = {}
        silence = dict.fromkeys(watched, 0.0)
        now = time.monotonic()
        while self.failure is None:
            self._link.set(f"beat/{self._task.rank}", repr(now))
            if posted := self._link.get("failure"):
                self.failure = Failure.loads(posted)
                return
            # Time in which this process was itself suspended is nobody's silence.
            before, now = now, time.monotonic()
            passed = min(now - before, 3 * _BEAT_SECS)
            for rank, beat in zip(watched, self._beats(watched), strict=True):
                silence[rank] = silence[rank] + passed if beat == last.get(rank) else 0.0
                last[rank] = beat
                if silence[rank] > self._link.patience:
                    name, patience = self._task.trainer_name(rank), self._link.patience
                    self.report(Failure(f"{name} has been silent for {patience:g} s.", lost=True))
            if self._stopping.wait(_BEAT_SECS):
                return
