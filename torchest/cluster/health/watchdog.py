"""Heartbeats between mirrored trainers, and their agreement on who has failed.

A background thread sends the heartbeat, so a long step or evaluation is not silence. The chief
watches all members, and they watch the chief. The first failure that is posted to the store is the
one that all report.
"""

import contextlib
import itertools
import time
from collections.abc import Callable, Sequence

from torchest.cluster.health.detector import FailureDetector
from torchest.cluster.health.failures import Failure
from torchest.cluster.health.heartbeat import Heartbeat
from torchest.cluster.topology.task import Task
from torchest.cluster.transport.store import StoreClient, is_listening
from torchest.core import progress
from torchest.core.errors import PeerLostError, listing
from torchest.core.polling import poll

_BEAT_SECS = 0.2
_ROLL_CALL_SECS = 4.0  # for several silent members; one alone is named after four beats
_INFORM_SECS = 5.0
_SAME = "All replicas must make the same collective calls."


def has_exited(task: Task, rank: int) -> bool:
    """Whether the trainer `rank` is known to be gone: a live one holds its listed port."""
    if not task.launcher.restarts_one_task:
        return False
    return not is_listening(task.address_of(*task.trainers[rank // task.replicas_per_task]))


class Watchdog:
    """Watches the trainers of the ranks `members`. Its thread calls the two functions.

    Args:
        link: The store, under keys of this group alone.
        task: This process.
        members: The group's ranks, this one's included.
        on_failure: Is called as soon as any member has failed.
        on_beat: Is called after each heartbeat.

    Attributes:
        failure: The failure, once there is one.
        peer_ticks: Changes whenever another member makes progress.
    """

    def __init__(
        self,
        link: StoreClient,
        task: Task,
        members: Sequence[int],
        on_failure: Callable[[], None],
        on_beat: Callable[[], None],
    ) -> None:
        self.failure: Failure | None = None
        self.peer_ticks = 0
        self._link, self._task, self._on_failure, self._on_beat = link, task, on_failure, on_beat
        self._others = [rank for rank in members if rank != task.rank]
        self._progress, self._numbers = progress.current(), itertools.count()
        self._detector = FailureDetector(link.patience, max_gap=3 * _BEAT_SECS)
        self._heartbeat = Heartbeat("watchdog", _BEAT_SECS, self._watch)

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

    def diagnose(self) -> Failure | None:
        """Finds out why a collective has failed. None if every member is alive and at work."""
        try:
            silent = self.roll_call()
            finished = [rank for rank in self._others if self._link.get(f"finished/{rank}")]
        except PeerLostError as error:
            return self.report(Failure(str(error), True, [0]))
        if self.failure is not None or silent:
            return self.report(Failure(f"{self.names(silent)} is gone.", True, silent))
        if finished:
            message = f"{self.names(finished)} has finished, but {self._task.name} waits for it."
            return self.report(Failure(f"{message} {_SAME}", lost=False))
        return None

    def roll_call(self) -> list[int]:
        """The members that do not beat. It returns early if anyone posts a failure."""
        silent, start = self._others, time.monotonic()
        first = dict(zip(silent, self._beats(silent), strict=True))
        while silent and not self._read_failure():
            waited = time.monotonic() - start
            if waited > (_ROLL_CALL_SECS if len(silent) > 1 else 4 * _BEAT_SECS):
                break
            if exited := [rank for rank in silent if has_exited(self._task, rank)]:
                return exited
            time.sleep(_BEAT_SECS / 10)
            beats = zip(silent, self._beats(silent), strict=True)
            silent = [rank for rank, beat in beats if beat == first[rank]]
        return silent

    def names(self, ranks: Sequence[int]) -> str:
        """The names of those trainers, for a message."""
        return listing(map(self._task.trainer_name, ranks))

    def finish(self) -> None:
        """Waits until every member has come this far."""
        self._link.set(f"finished/{self._task.rank}", "yes")
        if self._task.is_chief:
            poll(lambda: self._all_set("finished", self._others), float("inf"), self._check_exits)
            self._link.set("dismissed", "yes")
        else:
            poll(lambda: self._link.get("dismissed"), float("inf"), self.check)

    def close(self) -> None:
        """Stops beating, and waits to `inform` the others."""
        self._heartbeat.stop()
        self.inform()

    def inform(self) -> None:
        """On the chief, waits until the others know the outcome: its store may end with it."""
        with contextlib.suppress(PeerLostError):
            self._link.set(f"informed/{self._task.rank}", "yes")
            if self._task.is_chief:
                failure = self.failure or Failure("", lost=False)
                alive = [rank for rank in self._others if rank not in failure.ranks]
                patience = 3 * _BEAT_SECS if failure.lost and not failure.stalled else _INFORM_SECS
                poll(lambda: self._all_set("informed", alive), patience)

    def _check_exits(self) -> None:
        waiting = (rank for rank in self._others if not self._link.get(f"finished/{rank}"))
        if gone := [rank for rank in waiting if has_exited(self._task, rank)]:
            self.report(Failure(f"{self.names(gone)} is gone.", True, gone))
        self.check()

    def _all_set(self, key: str, ranks: Sequence[int]) -> bool:
        return all(self._link.get_all([f"{key}/{rank}" for rank in ranks]))

    def _beats(self, ranks: Sequence[int]) -> list[str | None]:
        return self._link.get_all([f"beat/{rank}" for rank in ranks])

    def _read_failure(self) -> bool:
        if self.failure is None and (posted := self._link.get("failure")):
            self.failure = Failure.loads(posted)
        return self.failure is not None

    def _watch(self) -> bool:
        try:
            self._beat()
            if self.failure is not None:
                self._link.set(f"informed/{self._task.rank}", "yes")
        except PeerLostError as error:
            self.failure = self.failure or Failure(str(error), True, [0])
        if self.failure is not None:
            self._on_failure()
        return self.failure is not None

    def _beat(self) -> None:
        is_chief = self._task.is_chief
        ticks = self._progress.ticks + (self.peer_ticks if is_chief else 0)
        self._link.set(f"beat/{self._task.rank}", f"{next(self._numbers)} {ticks}")
        if self._read_failure():
            return
        watched = self._others if is_chief else [0]
        beats = self._beats(watched)
        self.peer_ticks = sum(int(beat.split()[1]) for beat in beats if beat)
        for rank, beat in zip(watched, beats, strict=True):
            self._detector.observe(rank, beat)
        if dead := [rank for rank in watched if self._detector.is_dead(rank)]:
            verb = "has" if len(dead) == 1 else "have"
            message = f"{self.names(dead)} {verb} been silent for {self._detector.timeout:g} s."
            self.report(Failure(message, True, dead))
        self._on_beat()
