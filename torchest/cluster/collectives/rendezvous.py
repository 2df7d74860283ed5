"""How trainers find each other, in any start order, and again after any of them has restarted.

Each trainer posts a greeting with a token that it has never used before. When the chief has enough
fresh greetings it invites those trainers, and confirms the meeting if all answer: a greeting may
have been left by a process that has died since. Nothing in the store is trusted to be from this
attempt.
"""

import json
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torchest.cluster.health.watchdog import has_exited
from torchest.cluster.topology.task import Task
from torchest.cluster.topology.timeouts import Timeouts, startup_timeout_error
from torchest.cluster.transport import store
from torchest.cluster.transport.store import StoreClient
from torchest.core.errors import AbsentPeerError, ClusterError, MismatchError, PeerLostError
from torchest.core.polling import CancelCheck, poll

FIRST_WAIT_SECS = 10.0  # how long a job with `min_size` waits for all, when it starts from disk
_ANSWER_SECS = 3.0


@dataclass(frozen=True)
class Admission:
    """The terms on which a trainer joins.

    Attributes:
        min_size: The fewest trainers that may form a group. None means all.
        survivors: If this trainer holds the job's state, the ranks that it believes to be alive.
        describe_job: Returns what tells this job from another, by the names that users know.
    """

    min_size: int | None = None
    survivors: Sequence[int] | None = None
    describe_job: Callable[[], dict[str, Any]] | None = None


class Greeting(NamedTuple):
    """What a trainer posts in order to be invited."""

    token: str
    name: str
    world_size: int
    survivors: Sequence[int] | None


class Meeting(NamedTuple):
    """A confirmed rendezvous.

    Attributes:
        members: The ranks that take part, in rising order.
        link: The store, under keys that belong to this meeting alone.
        lobby: The store, under the keys where trainers greet.
    """

    members: list[int]
    link: StoreClient
    lobby: StoreClient

    def has_applicants(self, world_size: int) -> bool:
        """Whether a trainer that is no member is waiting to be invited."""
        return bool(_fresh_greetings(self.lobby, {*range(world_size)} - {*self.members}))

    def has_lost_a_member(self) -> bool:
        """Whether a member, or the task that has replaced it, is waiting for another meeting."""
        return bool(_fresh_greetings(self.lobby, self.members))

    def advertise(self, job: dict[str, Any] | None) -> None:
        """Says which job is running, so that a trainer of another can see that it must not join."""
        self.lobby.set("job", json.dumps(job, default=int) if job else "")


def rendezvous(
    task: Task, timeouts: Timeouts, admission: Admission, check: CancelCheck = None
) -> Meeting:
    """Waits for the other trainers. `check` is called while waiting, and may raise."""
    deadline = time.monotonic() + timeouts.startup
    address, owner = task.meeting_point, task.trainer_name(0)
    if task.store_is_served:
        owner = "The torchrun agent"
    elif task.is_chief:
        address = store.near(store.serve(address, task.name))
    while poll(lambda: store.is_listening(address), deadline - time.monotonic(), check):
        try:
            lobby = StoreClient(address, owner, timeouts.silence, store.PREFIX)
            attempt = _Attempt(lobby, task, timeouts, admission, deadline, check)
            if (invitation := attempt.host() if task.is_chief else attempt.join()) is not None:
                return Meeting(invitation["members"], lobby.branch(invitation["meeting"]), lobby)
        except AbsentPeerError:
            raise
        except PeerLostError:  # the chief may be restarting
            if check is not None:
                check()
            if time.monotonic() > deadline:
                raise
    raise startup_timeout_error([f"{owner} at {address}"], task, timeouts)


def _fresh_greetings(lobby: StoreClient, ranks: Iterable[int]) -> dict[int, Greeting]:
    ranks = list(ranks)
    texts = zip(ranks, lobby.get_all([f"hello/{rank}" for rank in ranks]), strict=True)
    found = {rank: Greeting(*json.loads(text)) for rank, text in texts if text}
    invited = lobby.get_all([f"invited/{greeting.token}" for greeting in found.values()])
    return {rank: found[rank] for rank, is_old in zip(found, invited, strict=True) if not is_old}


@dataclass
class _Attempt:
    """One try at a meeting. `host` and `join` return the invitation, or None to try again."""

    lobby: StoreClient
    task: Task
    timeouts: Timeouts
    admission: Admission
    deadline: float
    check: CancelCheck

    def host(self) -> dict[str, Any] | None:
        lobby, task, began = self.lobby, self.task, time.monotonic()
        others = range(1, task.world_size)
        greetings: dict[int, Greeting] = {}
        if self.admission.survivors is None:
            lobby.set("job", "")

        def has_quorum() -> bool:
            greetings.update(_fresh_greetings(lobby, others))  # a later one replaces a dead one's
            missing = [rank for rank in others if rank not in greetings]
            return not missing or self._may_leave_out(missing, greetings, time.monotonic() - began)

        def invite(reply: dict[str, Any], guests: Iterable[Greeting]) -> bool:
            tokens = [greeting.token for greeting in guests]
            for token in tokens:
                lobby.set(f"invited/{token}", json.dumps(reply))
            answers = [f"answered/{token}" for token in tokens]
            return poll(lambda: all(lobby.get_all(answers)), _ANSWER_SECS)

        if not poll(has_quorum, self.deadline - time.monotonic(), self.check):
            missing = [task.trainer_name(rank) for rank in others if rank not in greetings]
            invite({"absent": missing}, greetings.values())  # our store ends with us
            raise startup_timeout_error(missing, task, self.timeouts)
        for greeting in greetings.values():
            if greeting.world_size == task.world_size:
                continue
            problem = (
                f"{greeting.name} counts {greeting.world_size} trainers, but {task.name} counts "
                f"{task.world_size}. Give all tasks the same cluster and number of processes."
            )
            if greeting.survivors is not None:  # its job is running, and we are the stranger
                raise MismatchError(problem)
            is_running = self.admission.survivors is not None
            guests = [greeting] if is_running else greetings.values()
            if not invite({"problem": problem, "cause": greeting.token}, guests) or is_running:
                return None  # the greeting may be from before an elastic job changed its size
            raise ClusterError(problem)
        invitation: Any = {"meeting": uuid.uuid4().hex, "members": [0, *sorted(greetings)]}
        return self._decide(invitation, invite(invitation, greetings.values()))

    def join(self) -> dict[str, Any] | None:
        lobby, task, token = self.lobby, self.task, uuid.uuid4().hex
        self._check_job()
        greeting = Greeting(token, task.name, task.world_size, self.admission.survivors)
        lobby.set(f"hello/{task.rank}", json.dumps(greeting))
        if not poll(
            lambda: lobby.get(f"invited/{token}"), self.deadline - time.monotonic(), self.check
        ):
            others = range(1, task.world_size)
            missing = sorted({*others} - {*_fresh_greetings(lobby, others)}) or [0]
            raise startup_timeout_error([*map(task.trainer_name, missing)], task, self.timeouts)
        reply = json.loads(lobby.get(f"invited/{token}") or "")
        lobby.set(f"answered/{token}", "yes")
        if "absent" in reply:
            raise startup_timeout_error(reply["absent"], task, self.timeouts)
        if "problem" in reply:
            if not poll(lambda: lobby.get(f"answered/{reply['cause']}"), _ANSWER_SECS):
                return None
            raise ClusterError(reply["problem"])
        poll(lambda: lobby.get(f"{reply['meeting']}/confirmed"), 3 * _ANSWER_SECS, self.check)
        return self._decide(reply, False)

    def _may_leave_out(
        self, missing: list[int], greetings: dict[int, Greeting], waited: float
    ) -> bool:
        if self.admission.min_size is None or len(greetings) + 1 < self.admission.min_size:
            return False
        beliefs = [self.admission.survivors, *(g.survivors for g in greetings.values())]
        if not (lists := [alive for alive in beliefs if alive is not None]):
            return waited > min(FIRST_WAIT_SECS, self.timeouts.startup / 2)
        # A survivor comes only when its step runs into the broken collective, which may take long.
        awaited = [rank for rank in missing if all(rank in alive for alive in lists)]
        return waited > self.timeouts.silence or all(has_exited(self.task, r) for r in awaited)

    def _check_job(self) -> None:
        describe, is_survivor = self.admission.describe_job, self.admission.survivors is not None
        if describe is None or is_survivor or not (running := self.lobby.get("job")):
            return
        MismatchError.check(
            self.task.name, json.loads(json.dumps(describe(), default=int)), json.loads(running)
        )

    def _decide(self, invitation: dict[str, Any], confirmed: bool) -> dict[str, Any] | None:
        """Whoever decides first decides for all, so none goes ahead while another gives up."""
        decision = self.lobby.set_once(f"{invitation['meeting']}/confirmed", str(confirmed))
        return invitation if decision == "True" else None
