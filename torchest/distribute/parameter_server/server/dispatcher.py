"""Who takes which step on which batch. The first server runs this; it does no input or output.

A worker with a batch in hand claims a ticket, pushes its gradients to every server under that
ticket, and confirms it with its next claim. The ticket of a worker that falls silent goes to
another, and a server applies each ticket once, so nothing is lost or counted twice.

Tickets stop at each checkpoint. When none is out, every server has applied the same ones: that is
the consistent cut that the chief saves.
"""

import copy
import heapq
import itertools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torchest.cluster.topology.timeouts import Timeouts
from torchest.core.errors import AbsentPeerError
from torchest.distribute.engine import StepDecision, StepPlan, StopReason
from torchest.state.input_state import InputState, ShardCursor

logger = logging.getLogger(__name__)

# Taking a ticket back too early only repeats one step's work, so this can be short.
SUSPECT_SECS = 3.0


class Ticket(NamedTuple):
    """The right to one update. `serial` identifies it, and those below `floor` are all applied."""

    serial: int
    step: int
    floor: int = 0


class Claim(NamedTuple):
    """What a worker has done, and what it wants.

    Attributes:
        epoch: The pass that it is reading.
        has_batch: Whether it has a batch to take a step on.
        confirms: A ticket that all servers have applied, its batch, and its shard's next place.
        returns: A ticket that it would rather not use.
        end: The first position that does not exist, if it has run out of input.
        wants_lease: Whether to send the position of another global batch along.
        stop, checkpoint, preempt: Its requests.
        resumes: From the chief: the checkpoint is taken, and these are the optimizers' settings.
    """

    epoch: int
    has_batch: bool
    confirms: tuple[int, int, ShardCursor | None] | None = None
    returns: Ticket | None = None
    end: int | None = None
    wants_lease: bool = False
    stop: bool = False
    checkpoint: bool = False
    preempt: bool = False
    resumes: Any = None


class ClaimReply(NamedTuple):
    """The reply to a `Claim`.

    Attributes:
        ticket: The step to take, if there is one.
        lease: A global batch to load.
        step: The steps that are confirmed.
        epoch: The current pass.
        has_leases: Whether global batches are waiting to be taken.
        checkpoints_taken: How many checkpoints the chief has finished.
        decision: Set while no ticket is out and the chief is to save.
        evicted: The worker was taken for dead. It must forget its batches and join again.
    """

    ticket: Ticket | None = None
    lease: int | None = None
    step: int = 0
    epoch: int = 0
    has_leases: bool = False
    checkpoints_taken: int = 0
    decision: StepDecision | None = None
    evicted: bool = False


@dataclass
class _Member:
    token: str | None
    seen: float
    patience: float = SUSPECT_SECS
    exhausted: bool = False
    left: bool = False
    leases: set[int] = field(default_factory=set)
    tickets: dict[int, Ticket] = field(default_factory=dict)


class Dispatcher:
    """The tickets and batches of one call of `train`, for the workers `names`, by rank."""

    def __init__(
        self,
        plan: StepPlan,
        step: int,
        position: InputState,
        names: list[str],
        max_staleness: int | None,
        timeouts: Timeouts,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.epoch = position.epoch
        self.decision: StepDecision | None = None
        self._settings: Any = None
        self._plan, self._names, self._timeouts, self._clock = plan, names, timeouts, clock
        self._max_staleness = max_staleness
        self._sharded, self._cursors = position.sharded, position.cursors
        self._members: dict[int, _Member] = {}
        self._began, self._opened, self._checkpoints_taken = clock(), False, 0
        self._issued, self._serial = step, 0
        self._limit = self._next_limit()
        self._wish: StopReason | None = None
        self._orphans: list[Ticket] = []
        self._last_evicted = -1  # such a ticket may be half applied, so it is never taken back
        self._overlaps: dict[int, int] = {}  # for each ticket that is out: how many were beside it
        self._queue: dict[int, None] = {}  # who is waiting for the staleness bound, in order
        self._leased_to: int
        self._end: float
        self._start_pass()

    @property
    def step(self) -> int:
        """The steps that are confirmed."""
        return self._issued - len(self._orphans) - len(self._overlaps)

    def progress(self) -> tuple[int, int]:
        """The steps that are confirmed, and the current pass."""
        return self.step, self.epoch

    def last_settings(self) -> Any:
        """What the chief last resumed the job with."""
        return self._settings

    def position(self) -> InputState:
        """How far the confirmed steps have come in the input."""
        return InputState(self.epoch, self._sharded, copy.deepcopy(self._cursors))

    def join(self, rank: int, token: str) -> ShardCursor | None:
        """Admits a worker, or its replacement. None until the chief has had the first ticket."""
        member = self._members.setdefault(rank, _Member(None, 0.0))
        if member.token != token:
            self._evict(member)
        member.token, member.seen, member.exhausted, member.left = (
            token,
            self._clock(),
            False,
            False,
        )
        if rank and not self._opened:
            return None
        return self._cursors[rank] if self._sharded else ShardCursor()

    def beat(self, rank: int, token: str) -> bool:
        """Notes that a worker lives. False if it has been evicted."""
        member = self._members[rank]
        if member.token != token:
            member.patience = min(2 * member.patience, self._timeouts.silence)  # it was only slow
            return False
        member.seen = self._clock()
        return True

    def leave(self, rank: int) -> None:
        """Lets a worker go."""
        self._evict(self._members[rank])
        self._members[rank].left = True

    def has_left(self, rank: int) -> bool:
        """Whether a worker is done with this call."""
        return rank in self._members and self._members[rank].left

    def attendance(self) -> tuple[int, list[str]]:
        """How many workers are here besides the chief, and which have never been."""
        self._watch()
        here = sum(bool(rank and member.token) for rank, member in self._members.items())
        return here, [name for rank, name in enumerate(self._names) if rank not in self._members]

    def lease(self, rank: int, token: str, epoch: int) -> int | None:
        """The position of a global batch that no one else has, or None if there is none."""
        if not self.beat(rank, token) or epoch != self.epoch or not self._has_leases():
            return None
        position = heapq.heappop(self._returned) if self._returned else next(self._fresh)
        self._members[rank].leases.add(position)
        self._leased_to = max(self._leased_to, position + 1)
        return position

    def claim(self, rank: int, token: str, claim: Claim) -> ClaimReply:
        """Takes in what a worker reports, and gives it a ticket if one is to be had."""
        if not self.beat(rank, token):
            return ClaimReply(evicted=True)
        member, self._opened = self._members[rank], True
        if claim.confirms is not None:
            self._confirm(rank, *claim.confirms)
        if claim.end is not None and claim.epoch == self.epoch:
            member.exhausted, self._end = True, min(self._end, claim.end)
        ticket = self._take_back(member, claim.returns)
        if claim.resumes is not None and self.decision is not None:
            self.decision, self._settings, self._checkpoints_taken = (
                None,
                claim.resumes,
                self._checkpoints_taken + 1,
            )
            self._limit = self._next_limit()
        if claim.stop or (claim.preempt and rank == 0):
            self._wish = self._wish or (StopReason.STOPPED if claim.stop else StopReason.PREEMPTED)
        if claim.checkpoint or self._wish:
            self._limit = self._issued
        self._watch()
        self._end_step()
        if ticket is None and claim.has_batch and claim.epoch == self.epoch:
            ticket = self._grant(rank)
        else:
            self._queue.pop(rank, None)
        lease = self.lease(rank, token, claim.epoch) if claim.wants_lease else None
        return ClaimReply(
            ticket,
            lease,
            self.step,
            self.epoch,
            self._has_leases(),
            self._checkpoints_taken,
            self.decision,
        )

    def _next_limit(self) -> float:
        plan, limits = self._plan, [float("inf")]
        if every := plan.save_every_steps:
            limits.append(self._issued + every - (self._issued - plan.first_step) % every)
        return min(*limits, plan.last_step or limits[0])

    def _start_pass(self) -> None:
        first = self._cursors[0]
        self._fresh = itertools.filterfalse(
            set(first.done).__contains__, itertools.count(first.batch)
        )
        self._returned: list[int] = []
        self._leased_to, self._end = first.batch, float("inf")
        for member in self._members.values():
            member.exhausted, member.leases = False, set()

    def _has_leases(self) -> bool:
        self._returned = [position for position in self._returned if position < self._end]
        return not self._sharded and (bool(self._returned) or self._leased_to < self._end)

    def _grant(self, rank: int) -> Ticket | None:
        if self.decision is not None or not (self._orphans or self._issued < self._limit):
            return None
        if (bound := self._max_staleness) is not None:
            # A gradient is at most as stale as the number of tickets that were out beside it.
            self._queue.setdefault(rank)
            if next(iter(self._queue)) != rank or any(n >= bound for n in self._overlaps.values()):
                return None
            del self._queue[rank]
        if self._orphans:
            ticket = heapq.heappop(self._orphans)
        else:
            ticket = Ticket(self._serial, self._issued)
            self._serial, self._issued = self._serial + 1, self._issued + 1
        self._overlaps = {serial: count + 1 for serial, count in self._overlaps.items()}
        self._overlaps[ticket.serial] = len(self._overlaps)
        self._members[rank].tickets[ticket.serial] = ticket
        return ticket._replace(floor=min(self._overlaps))

    def _take_back(self, member: _Member, ticket: Ticket | None) -> Ticket | None:
        """Takes an unused ticket back, unless that would leave a gap: then it must be used."""
        if ticket is None or not ticket.serial == self._serial - 1 > self._last_evicted:
            return ticket
        del member.tickets[ticket.serial], self._overlaps[ticket.serial]
        self._serial, self._issued = self._serial - 1, self._issued - 1
        return None

    def _confirm(self, rank: int, serial: int, position: int, cursor: ShardCursor | None) -> None:
        member = self._members[rank]
        del member.tickets[serial], self._overlaps[serial]
        if cursor is not None:
            self._cursors[rank] = cursor
            return
        member.leases.discard(position)
        used = self._cursors[0]
        used.done.append(position)
        used.state = None
        while used.batch in used.done:
            used.done.remove(used.batch)
            used.batch += 1

    def _evict(self, member: _Member) -> None:
        for serial, ticket in member.tickets.items():
            del self._overlaps[serial]
            heapq.heappush(self._orphans, ticket)
            self._last_evicted = max(self._last_evicted, serial)
        self._returned = sorted({*self._returned, *member.leases})
        member.token, member.tickets, member.leases = None, {}, set()
        self._queue.clear()

    def _watch(self) -> None:
        now = self._clock()
        for rank, member in self._members.items():
            if member.token is not None and now - member.seen > member.patience:
                logger.warning("%s is silent. Others take over its work.", self._name(rank))
                self._evict(member)
        chief = self._members.get(0)
        if chief is not None and now - chief.seen > self._timeouts.startup + self._timeouts.silence:
            raise AbsentPeerError(f"{self._name(0)} is gone, and has not been started again.")

    def _name(self, rank: int) -> str:
        return self._names[rank] if rank < len(self._names) else f"The worker of rank {rank}"

    def _pass_is_over(self) -> bool:
        if not self._sharded:
            return self._cursors[0].batch >= self._end
        now, timeouts = self._clock(), self._timeouts
        waiting = [
            r
            for r in range(len(self._cursors))
            if r not in self._members or not self._members[r].exhausted
        ]
        for rank in waiting:
            member = self._members.get(rank)
            if now < (member.seen + timeouts.silence if member else self._began + timeouts.startup):
                return False
        for rank in waiting:
            logger.warning(
                "%s is gone. This epoch ends without the rest of its shard.", self._name(rank)
            )
        return True

    def _end_step(self) -> None:
        if self.decision is not None or self._overlaps:
            return
        pass_is_over, plan = self._pass_is_over(), self._plan
        if self._orphans and not pass_is_over:
            return
        self._issued, self._orphans = self._issued - len(self._orphans), []  # no batch is left
        save, stop_reason = self._issued >= self._limit, self._wish
        if self._issued == plan.last_step:
            stop_reason = StopReason.STEPS
        elif pass_is_over and stop_reason is not StopReason.STOPPED:
            was_empty = not self.position().is_mid_pass
            self._cursors = [
                ShardCursor(fingerprint=cursor.fingerprint, identity=cursor.identity)
                for cursor in self._cursors
            ]
            self.epoch += 1
            self._start_pass()
            stop_reason = (
                StopReason.INPUT if was_empty or self.epoch == plan.end_epoch else stop_reason
            )
            save = save or plan.saves_at_epoch(self.epoch)
        if save or stop_reason is not None:
            self.decision = StepDecision(True, stop_reason)
