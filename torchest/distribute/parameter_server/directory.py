"""Publishing where a task's agent is, and finding those of other tasks."""

import contextlib
import time
from collections.abc import Sequence

from torchest.cluster.topology.task import Task
from torchest.cluster.topology.timeouts import Timeouts, startup_timeout_error
from torchest.cluster.transport import addresses, rpc, store
from torchest.cluster.transport.addresses import Address
from torchest.cluster.transport.rpc import Peer
from torchest.cluster.transport.store import StoreClient
from torchest.core.errors import PeerLostError
from torchest.core.polling import CancelCheck, poll
from torchest.distribute.parameter_server.service_host import ServiceHost

TaskId = tuple[str, int]


def start_agent(task: Task) -> str:
    """Starts this process's agent, and the launcher's store if that falls to it."""
    if task.store is not None and task.is_chief and not task.store_is_served:
        store.serve(task.store, task.name)
    return rpc.start(addresses.interface_towards(task.launcher.peer_hosts(task)))


def publish(task: Task, timeouts: Timeouts) -> None:
    """Says where this task's agent is: on the task's own port, or in its launcher's store."""
    own = (task.type, task.index)
    address = task.store or store.near(store.serve(task.address_of(*own), task.name))
    url = start_agent(task)
    if not poll(lambda: store.is_listening(address), timeouts.startup):
        raise startup_timeout_error([f"the store at {address}"], task, timeouts)
    _link(task, address, task.name, timeouts).set(_key(own), url)


def find(task: Task, other: TaskId, timeouts: Timeouts) -> Peer | None:
    """A link to `other`, or None if it does not answer yet."""
    name, address = f"{other[0]}:{other[1]}", task.store or task.address_of(*other)
    if not store.is_listening(address):
        return None
    with contextlib.ExitStack() as undo, contextlib.suppress(PeerLostError):
        if url := _link(task, address, name, timeouts).get(_key(other)):
            peer = Peer(name, url, timeouts.silence)
            undo.callback(peer.close)
            if peer.call(ServiceHost.is_open):
                undo.pop_all()
                return peer
            time.sleep(0.1)  # it is between two jobs, and a process has only so many links
    return None


def find_all(
    task: Task, others: Sequence[TaskId], timeouts: Timeouts, check: CancelCheck
) -> list[Peer]:
    """Links to all of `others`. `check` is called while waiting for them, and may raise."""
    start_agent(task)
    found: dict[TaskId, Peer] = {}

    def all_found() -> bool:
        for other in others:
            if other not in found and (peer := find(task, other, timeouts)):
                found[other] = peer
        return len(found) == len(others)

    if not poll(all_found, timeouts.startup, check):
        missing = [other for other in others if other not in found]
        names = [
            f"{t}:{i}" + ("" if task.store else f" at {task.address_of(t, i)}") for t, i in missing
        ]
        raise startup_timeout_error(names, task, timeouts)
    return [found[other] for other in others]


def _link(task: Task, address: Address, owner: str, timeouts: Timeouts) -> StoreClient:
    return StoreClient(address, owner, timeouts.silence, store.PREFIX)


def _key(task: TaskId) -> str:
    return f"agent/{task[0]}:{task[1]}"
