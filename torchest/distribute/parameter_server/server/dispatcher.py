"""Who takes which step on which batch. The first server runs this; it does no input or output.

A worker claims a ticket for each batch that it has in hand, and the ticket is thereby bound to that
batch. It pushes its gradients to the servers under the ticket, and confirms it with a later claim.
A server applies each ticket at most once. A worker pushes under its next ticket only when every
server has accepted the last, so the batches of a shard are applied in their order.

When a worker falls silent, its tickets are in doubt. Another worker fences each on every server,
so that a late push is refused, and reports how many servers had applied it:

- All: the step counts, as if it had been confirmed.
- None: the ticket and the batch are both given out again.
- Some: the ticket is taken again with the same batch, and only the other servers apply it.

Tickets stop at each checkpoint. When none is out, every server has applied the same ones, and the
chief saves that state.
"""

import copy
import enum
import heapq
import itertools
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torchest.cluster.health.detector import FailureDetector
from torchest.cluster.topology.timeouts import Timeouts
from torchest.core.errors import AbsentPeerError
from torchest.distribute.engine import StepDecision, StepPlan, StopReason
from torchest.state.input_state import InputState, ShardCursor

logger = logging.getLogger(__name__)

# Taking a live worker for dead costs at most one step's work, so this can be short.
SUSPECT_SECS = 3.0
_MAX_GAP_SECS = 1.0  # a longer time without any call may be this server's own fault
_WATCH_SECS = 0.05  # between two looks at all workers, so that a claim's cost ignores their number


class Ticket(NamedTuple):
    """The right to one update.

    Attributes:
        serial: Identifies the update.
        step: The global step that it counts as.
        floor: All updates with a lower serial are settled on every server.
        attempt: How often the ticket has been taken from a silent worker.
    """

    serial: int
    step: int
    floor: int = 0
    attempt: int = 0


class HeldBatch(NamedTuple):
    """A batch in a worker's hand: its position and, for a shard, the shard's cursor after it."""

    position: int
    cursor: ShardCursor | None = None


class Claim(NamedTuple):
    """What a worker has done, and what it wants.

    Attributes:
        epoch: The pass that it is reading.
        batches: The batches that it wants tickets for, in the order that it will take them.
        confirms: The serials of tickets that all servers have applied, in their order.
        returns: Tickets that it would rather not use. Theirs are the first of `batches`.
        end: The first position that does not exist, if it has come to that.
        leases: How many positions of further global batches to send along.
        holds: Whether it has other tickets still to use.
        stop, checkpoint, preempt, overflow: Its requests.
        resumes: From the chief: the checkpoint is taken, and these are the optimizers' settings.
    """

    epoch: int
    batches: Sequence[HeldBatch]
    confirms: Sequence[int] = ()
    returns: Sequence[Ticket] = ()
    end: int | None = None
    leases: int = 0
    holds: bool = False
    stop: bool = False
    checkpoint: bool = False
    preempt: bool = False
    overflow: str | None = None
    resumes: Any = None


class ClaimReply(NamedTuple):
    """The reply to a `Claim`.

    Attributes:
        tickets: The steps to take, for as many of the first `batches` as can have one.
        leases: Global batches to load.
        step: The steps that are confirmed.
        epoch: The current pass.
        has_leases: Whether global batches are waiting to be taken.
        checkpoints_taken: How many checkpoints the chief has finished.
        decision: Set while no ticket is out and the chief is to save.
        evicted: The worker was taken for dead. It must forget its batches and join again.
        in_doubt: Tickets that the worker is to fence on every server, and then to `settle`.
        redo: The worker must forget its batches, and read the one at this position next.
    """

    tickets: Sequence[Ticket] = ()
    leases: Sequence[int] = ()
    step: int = 0
    epoch: int = 0
    has_leases: bool = False
    checkpoints_taken: int = 0
    decision: StepDecision | None = None
    evicted: bool = False
    in_doubt: tuple[Ticket, ...] = ()
    redo: int | None = None


@dataclass
class _Member:
    token: str | None = None
    patience: float = SUSPECT_SECS
    exhausted: bool = False
    left: bool = False
    leases: set[int] = field(default_factory=set)


class _Standing(enum.Enum):
    HELD = "by the worker `rank`"
    IN_DOUBT = "its worker is gone, and the servers have yet to be asked"
    HALF_APPLIED = "it waits to be taken again with the same batch"


@dataclass
class _OpenTicket:
    """A ticket that has been granted, and is not known to be applied everywhere or nowhere."""

    ticket: Ticket
    rank: int
    batch: HeldBatch
    overlaps: int = 0  # how many other tickets have been out beside it, if staleness is bounded
    standing: _Standing = _Standing.HELD
    is_reissued: bool = False  # such a ticket cannot be handed back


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
        self._plan, self._names, self._timeouts = plan, names, timeouts
        self._detector = FailureDetector(SUSPECT_SECS, _MAX_GAP_SECS, clock)
        self._clock, self._next_watch = clock, -float("inf")
        self._max_staleness = max_staleness
        self._sharded, self._cursors = position.sharded, position.cursors
        self._members: dict[int, _Member] = {}
        self._opened, self._checkpoints_taken = False, 0
        self._issued, self._serial = step, 0
        self._limit = self._next_limit()
        self._wish: StopReason | None = None
        self._open: dict[int, _OpenTicket] = {}  # by serial
        self._orphans: dict[int, _OpenTicket] = {}  # those among them that are not held
        self._unused: list[Ticket] = []  # a heap of those that no server has applied or will
        self._queue: dict[int, None] = {}  # who is waiting for the staleness bound, in order
        self._leased_to: int
        self._end: float
        self._start_pass()

    @property
    def step(self) -> int:
        """The steps that are confirmed."""
        return self._issued - len(self._unused) - len(self._open)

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
        """Admits a worker, or its replacement. Returns its place in the input.

        None means to ask again: the chief has the first ticket, and a shard's place is known only
        when no ticket is `in_doubt`.
        """
        member = self._members.setdefault(rank, _Member())
        if member.token != token:
            self._evict(rank)
        member.token, member.exhausted, member.left = token, False, False
        self._detector.heard(rank)
        if (rank and not self._opened) or (self._sharded and self.in_doubt()):
            return None
        return self._cursors[rank] if self._sharded else ShardCursor(state=self._cursors[0].state)

    def keep_stream_state(self, state: Any) -> None:
        """Takes a state of the global stream. It spares a worker that joins the way up to there."""
        self._cursors[0].state = state

    def beat(self, rank: int, token: str) -> bool:
        """Notes that a worker lives. False if it has been evicted."""
        member = self._members[rank]
        if member.token != token:
            member.patience = min(2 * member.patience, self._timeouts.silence)  # it was only slow
            return False
        self._detector.heard(rank)
        return True

    def leave(self, rank: int) -> None:
        """Lets a worker go."""
        self._evict(rank)
        self._members[rank].left = True

    def has_left(self, rank: int) -> bool:
        """Whether a worker is done with this call."""
        return rank in self._members and self._members[rank].left

    def attendance(self) -> tuple[int, list[str]]:
        """How many workers are here besides the chief, and which have never been."""
        self._watch()
        here = sum(bool(rank and member.token) for rank, member in self._members.items())
        return here, [name for rank, name in enumerate(self._names) if rank not in self._members]

    def in_doubt(self) -> tuple[Ticket, ...]:
        """The tickets of silent workers that have yet to be settled."""
        return tuple(own.ticket for own in self._with_standing(_Standing.IN_DOUBT))

    def settle(self, ticket: Ticket, applied: list[bool]) -> None:
        """Takes in whether each server had applied `ticket` when it was fenced there."""
        own = self._open.get(ticket.serial)
        if own is None or (own.standing, own.ticket.attempt) != (
            _Standing.IN_DOUBT,
            ticket.attempt,
        ):
            return  # another worker was quicker
        own.ticket = ticket._replace(attempt=ticket.attempt + 1)
        if all(applied):
            self._confirm(ticket.serial)
        elif any(applied):
            own.standing = _Standing.HALF_APPLIED
        else:
            heapq.heappush(self._unused, self._close(ticket.serial).ticket)
            self._return_leases([] if self._sharded else [own.batch.position])

    def lease(self, rank: int, token: str, epoch: int) -> int | None:
        """The position of a global batch that no one else has, or None if there is none."""
        leases = self._lease(rank, epoch, 1) if self.beat(rank, token) else []
        return leases[0] if leases else None

    def claim(self, rank: int, token: str, claim: Claim) -> ClaimReply:
        """Takes in what a worker reports, and gives it the tickets that are to be had."""
        if not self.beat(rank, token):
            return ClaimReply(evicted=True)
        member, self._opened = self._members[rank], True
        for serial in claim.confirms:
            self._confirm(serial)
        if claim.end is not None and claim.epoch == self.epoch:
            member.exhausted, self._end = not claim.batches, min(self._end, claim.end)
        tickets = self._take_back(claim.returns)
        if claim.resumes is not None and self.decision is not None:
            self.decision, self._settings = None, claim.resumes
            self._checkpoints_taken += 1
            self._limit = self._next_limit()
        if claim.stop or claim.overflow or (claim.preempt and rank == 0):
            self._wish = self._wish or (StopReason.STOPPED if claim.stop else StopReason.PREEMPTED)
        if claim.checkpoint or self._wish:
            self._limit = self._issued
        self._watch()
        self._end_step()
        # A redo makes a worker forget its batches, so it must use up its tickets first.
        is_busy = tickets or (claim.holds and self._orphans)
        is_free, redo = not is_busy and claim.epoch == self.epoch, None
        if is_free and not (claim.preempt and rank):  # such a worker is leaving
            redo = self._assign_redo(rank)
        if is_free and redo is None and claim.batches:
            tickets = self._tickets_for(rank, claim.batches)
        else:
            self._queue.pop(rank, None)
        return ClaimReply(
            tickets,
            self._lease(rank, claim.epoch, claim.leases) if redo is None else [],
            self.step,
            self.epoch,
            self._has_leases(),
            self._checkpoints_taken,
            self.decision,
            in_doubt=self.in_doubt(),
            redo=redo,
        )

    def _next_limit(self) -> float:
        return min(self._plan.next_save(self._issued), self._plan.last_step or float("inf"))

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
        if self._returned:
            self._returned = [position for position in self._returned if position < self._end]
        return not self._sharded and (bool(self._returned) or self._leased_to < self._end)

    def _lease(self, rank: int, epoch: int, count: int) -> list[int]:
        positions: list[int] = []
        while len(positions) < count and epoch == self.epoch and self._has_leases():
            positions.append(heapq.heappop(self._returned) if self._returned else next(self._fresh))
            self._leased_to = max(self._leased_to, positions[-1] + 1)
        self._members[rank].leases.update(positions)
        return positions

    def _with_standing(self, standing: _Standing) -> list[_OpenTicket]:
        among = self._open if standing is _Standing.HELD else self._orphans
        return [own for own in among.values() if own.standing is standing]

    def _tickets_for(self, rank: int, batches: Sequence[HeldBatch]) -> list[Ticket]:
        granted = []
        for batch in batches:
            if (own := self._reissue(rank, batch) or self._grant(rank, batch)) is None:
                break
            self._members[rank].leases.discard(batch.position)  # the ticket holds it now
            granted.append(own.ticket)
        floor = min([*self._open, *(ticket.serial for ticket in self._unused)], default=0)
        return [Ticket(serial, step, floor, attempt) for serial, step, _, attempt in granted]

    def _grant(self, rank: int, batch: HeldBatch) -> _OpenTicket | None:
        if self.decision is not None or not (self._unused or self._issued < self._limit):
            return None
        out = []
        if (bound := self._max_staleness) is not None:
            # A gradient is at most as stale as the number of tickets that were out beside it.
            out = self._with_standing(_Standing.HELD) + self._with_standing(_Standing.IN_DOUBT)
            self._queue.setdefault(rank)
            if next(iter(self._queue)) != rank or any(own.overlaps >= bound for own in out):
                return None
            del self._queue[rank]
        if is_reissued := bool(self._unused):
            ticket = heapq.heappop(self._unused)
        else:
            ticket = Ticket(self._serial, self._issued)
            self._serial, self._issued = self._serial + 1, self._issued + 1
        own = self._open[ticket.serial] = _OpenTicket(ticket, rank, batch, is_reissued=is_reissued)
        return self._overlapping(own, out)

    def _reissue(self, rank: int, batch: HeldBatch) -> _OpenTicket | None:
        """The half-applied ticket of `batch`, if there is one."""
        for own in self._with_standing(_Standing.HALF_APPLIED) if self._orphans else ():
            if own.batch.position == batch.position and (own.rank == rank or not self._sharded):
                out = self._with_standing(_Standing.HELD)
                own.standing, own.rank, own.is_reissued = _Standing.HELD, rank, True
                del self._orphans[own.ticket.serial]
                self._queue.pop(rank, None)
                return self._overlapping(own, out)
        return None

    def _overlapping(self, own: _OpenTicket, others: list[_OpenTicket]) -> _OpenTicket:
        for other in others:
            other.overlaps += 1
        own.overlaps = len(others)
        return own

    def _assign_redo(self, rank: int) -> int | None:
        """Has `rank` read a half-applied global batch, unless each has a worker already."""
        if self._sharded or not (waiting := self._with_standing(_Standing.HALF_APPLIED)):
            return None
        owners = {p: r for r, member in self._members.items() for p in member.leases}
        positions = [own.batch.position for own in waiting]
        free = [position for position in positions if position not in owners]
        if not free or any(owners.get(position) == rank for position in positions):
            return None
        member = self._members[rank]
        self._return_leases(member.leases)
        member.leases, member.exhausted = {free[0]}, False
        return free[0]

    def _return_leases(self, positions: Iterable[int]) -> None:
        bound = {own.batch.position for own in self._open.values()}
        self._returned = sorted({*self._returned, *positions} - bound)

    def _take_back(self, tickets: Sequence[Ticket]) -> list[Ticket]:
        """Takes unused tickets back. Returns those that would leave a gap, and must be used."""
        kept = list(tickets)
        while kept and kept[-1].serial == self._serial - 1:
            if (own := self._open[self._serial - 1]).is_reissued:
                break
            if not self._sharded:
                self._members[own.rank].leases.add(own.batch.position)
            self._close(kept.pop().serial)
            self._serial, self._issued = self._serial - 1, self._issued - 1
        return kept

    def _close(self, serial: int) -> _OpenTicket:
        self._orphans.pop(serial, None)
        return self._open.pop(serial)

    def _confirm(self, serial: int) -> None:
        own = self._close(serial)
        if own.batch.cursor is not None:
            self._cursors[own.rank] = own.batch.cursor
            return
        used = self._cursors[0]
        used.done.append(own.batch.position)
        while used.batch in used.done:
            used.done.remove(used.batch)
            used.batch += 1

    def _evict(self, rank: int) -> None:
        member = self._members[rank]
        for own in self._with_standing(_Standing.HELD):
            if own.rank == rank:
                own.standing, self._orphans[own.ticket.serial] = _Standing.IN_DOUBT, own
        self._return_leases(member.leases)
        member.token, member.leases = None, set()
        self._queue.clear()

    def _watch(self) -> None:
        if (now := self._clock()) < self._next_watch:
            return
        detector, timeouts = self._detector, self._timeouts
        for rank, member in self._members.items():
            if member.token is not None and detector.is_dead(rank, member.patience):
                logger.warning("%s is silent. Others take over its work.", self._name(rank))
                self._evict(rank)
        if 0 in self._members and detector.is_dead(0, timeouts.startup + timeouts.silence):
            raise AbsentPeerError(f"{self._name(0)} is gone, and has not been started again.")
        self._next_watch = now + _WATCH_SECS
        for own in self._with_standing(_Standing.HALF_APPLIED) if self._sharded else ():
            if self._has_given_up_on(own.rank):
                logger.warning(
                    "%s is gone. Only some servers have applied its batch %d, and no other worker "
                    "can read that.",
                    self._name(own.rank),
                    own.batch.position,
                )
                self._confirm(own.ticket.serial)

    def _has_given_up_on(self, rank: int) -> bool:
        timeouts = self._timeouts
        limit = timeouts.silence if rank in self._members else timeouts.startup
        return self._detector.is_dead(rank, limit)

    def _name(self, rank: int) -> str:
        return self._names[rank] if rank < len(self._names) else f"The worker of rank {rank}"

    def _pass_is_over(self) -> bool:
        if not self._sharded:
            return self._cursors[0].batch >= self._end
        waiting = [
            r
            for r in range(len(self._cursors))
            if r not in self._members or not self._members[r].exhausted
        ]
        if not all(map(self._has_given_up_on, waiting)):
            return False
        for rank in waiting:
            logger.warning(
                "%s is gone. This epoch ends without the rest of its shard.", self._name(rank)
            )
        return True

    def _end_step(self) -> None:
        if self.decision is not None or self._open:
            return
        pass_is_over, plan = self._pass_is_over(), self._plan
        if self._unused and not pass_is_over:
            return
        self._issued, self._unused = self._issued - len(self._unused), []  # no batch is left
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
