"""How trainers find each other, in any start order, and again after any of them has restarted.

Each trainer posts a greeting with a token that it has never used before. When the chief has a fresh
greeting from everyone it opens a round, and confirms it if all answer: a greeting may have been
left by a process that has died since. Nothing in the store is trusted to be from this attempt.
"""

import json
import time
import uuid

from torchest.cluster.topology.task import Task
from torchest.cluster.topology.timeouts import Timeouts, startup_timeout_error
from torchest.cluster.transport import store
from torchest.cluster.transport.store import StoreClient
from torchest.core.errors import AbsentPeerError, ClusterError, PeerLostError
from torchest.core.polling import CancelCheck, poll

_ANSWER_SECS = 3.0


def rendezvous(task: Task, timeouts: Timeouts, check: CancelCheck = None) -> StoreClient:
    """Waits for all trainers, and returns a link to keys that belong to this meeting alone.

    `check` is called while waiting, and may raise.
    """
    deadline = time.monotonic() + timeouts.startup
    address, owner = task.meeting_point, task.trainer_name(0)
    if task.store_is_served:
        owner = "The torchrun agent"
    elif task.is_chief:
        address = store.near(store.serve(address, task.name))
    while poll(lambda: store.is_listening(address), deadline - time.monotonic(), check):
        try:
            link = StoreClient(address, owner, timeouts.silence, store.PREFIX)
            meeting = (_host_round if task.is_chief else _join_round)(
                link, task, deadline, timeouts, check
            )
            if meeting is not None:
                return link.branch(meeting)
        except AbsentPeerError:
            raise
        except PeerLostError:  # the chief may be restarting
            if check is not None:
                check()
            if time.monotonic() > deadline:
                raise
    raise startup_timeout_error([f"{owner} at {address}"], task, timeouts)


def _host_round(
    link: StoreClient,
    task: Task,
    deadline: float,
    timeouts: Timeouts,
    check: CancelCheck,
) -> str | None:
    others = range(1, task.world_size)
    greetings: dict[int, dict[str, str]] = {}

    def all_greeted() -> bool:
        waiting = [rank for rank in others if rank not in greetings]
        for rank, text in zip(waiting, link.get_all([f"hello/{r}" for r in waiting]), strict=True):
            if text is not None and not link.get(f"invited/{json.loads(text)['token']}"):
                greetings[rank] = json.loads(text)
        return len(greetings) == len(others)

    def invite(reply: dict[str, object]) -> None:
        for greeting in greetings.values():
            link.set(f"invited/{greeting['token']}", json.dumps(reply))

    def all_answered() -> bool:
        return all(link.get_all([f"answered/{g['token']}" for g in greetings.values()]))

    if not poll(all_greeted, deadline - time.monotonic(), check):
        missing = [task.trainer_name(rank) for rank in others if rank not in greetings]
        invite({"absent": missing})
        poll(all_answered, _ANSWER_SECS)  # our store ends with us: let them read that first
        raise startup_timeout_error(missing, task, timeouts)
    for greeting in greetings.values():
        if greeting["size"] != task.world_size:
            problem = (
                f"{greeting['name']} counts {greeting['size']} trainers, but {task.name} counts "
                f"{task.world_size}. Give all tasks the same cluster and number of processes."
            )
            invite({"problem": problem, "cause": greeting["token"]})
            if not poll(all_answered, _ANSWER_SECS):
                return None  # the greeting may be from before an elastic job changed its size
            raise ClusterError(problem)
    meeting = uuid.uuid4().hex
    invite({"meeting": meeting})
    confirmed = poll(all_answered, _ANSWER_SECS, check)
    return meeting if _decide(link, meeting, confirmed) else None


def _join_round(
    link: StoreClient,
    task: Task,
    deadline: float,
    timeouts: Timeouts,
    check: CancelCheck,
) -> str | None:
    token = uuid.uuid4().hex
    greeting = {"token": token, "name": task.name, "size": task.world_size}
    link.set(f"hello/{task.rank}", json.dumps(greeting))
    if not poll(lambda: link.get(f"invited/{token}"), deadline - time.monotonic(), check):
        ranks = range(1, task.world_size)
        greeted = link.get_all([f"hello/{rank}" for rank in ranks])
        missing = [rank for rank, text in zip(ranks, greeted, strict=True) if text is None]
        raise startup_timeout_error(
            [task.trainer_name(rank) for rank in missing or [0]], task, timeouts
        )
    reply = json.loads(link.get(f"invited/{token}") or "")
    link.set(f"answered/{token}", "yes")
    if "absent" in reply:
        raise startup_timeout_error(reply["absent"], task, timeouts)
    if "problem" in reply:
        if not poll(
            lambda: reply["cause"] == token or link.get(f"answered/{reply['cause']}"), _ANSWER_SECS
        ):
            return None
        raise ClusterError(reply["problem"])
    meeting: str = reply["meeting"]
    poll(lambda: link.get(f"{meeting}/confirmed"), 3 * _ANSWER_SECS, check)
    return meeting if _decide(link, meeting, False) else None


def _decide(link: StoreClient, meeting: str, confirmed: bool) -> bool:
    """Whoever decides first decides for all, so no trainer goes ahead while another gives up."""
    return link.set_once(f"{meeting}/confirmed", str(confirmed)) == "True"
