"""Publishing where a task answers calls, and finding other tasks."""

import contextlib
import time

from torchest.cluster.topology.cluster_spec import PS
from torchest.cluster.topology.task import Task
from torchest.cluster.topology.timeouts import Timeouts, startup_timeout_error
from torchest.cluster.transport import addresses, store
from torchest.cluster.transport.addresses import Address
from torchest.cluster.transport.rpc import Handler, Peer, Transport
from torchest.cluster.transport.store import StoreClient
from torchest.core.errors import PeerLostError
from torchest.core.polling import CancelCheck, poll
from torchest.distribute.parameter_server.service_host import ServiceHost

TaskId = tuple[str, int]


def _start(task: Task, transport: Transport) -> None:
    """Starts the transport, and the launcher's store if that falls to this process."""
    transport.start(task.launcher.peer_hosts(task))
    if task.store is not None and task.is_chief and not task.store_is_served:
        store.serve(task.store, task.name)


def publish(task: Task, transport: Transport, handler: Handler, timeouts: Timeouts) -> None:
    """Has `handler` answer this task's calls: on its listed port, or where a store says."""
    own = (task.type, task.index)
    _start(task, transport)
    url = transport.serve(handler, _name(own), _own_address(task))
    if task.store is None and not transport.picks_its_port:
        return
    address = task.store or store.near(store.serve(task.address_of(*own), task.name))
    if not poll(lambda: store.is_listening(address), timeouts.startup):
        raise startup_timeout_error([f"the store at {address}"], task, timeouts)
    _link(address, task.name, timeouts).set(_key(transport, own), url)


def find(task: Task, transport: Transport, other: TaskId, timeouts: Timeouts) -> Peer | None:
    """A link to `other`, or None if it does not answer yet. It may raise `RefusedError`."""
    with contextlib.ExitStack() as undo, contextlib.suppress(PeerLostError):
        if url := _url_of(task, transport, other, timeouts):
            peer = transport.connect(_name(other), url, timeouts.silence)
            undo.callback(peer.close)
            if peer.call(ServiceHost.is_open):
                undo.pop_all()
                return peer
            time.sleep(0.1)  # it is between two jobs, and a process has only so many links
    return None


def find_servers(
    task: Task, transport: Transport, timeouts: Timeouts, check: CancelCheck = None
) -> list[Peer]:
    """Links to all parameter servers. `check` is called while waiting for them, and may raise."""
    _start(task, transport)
    others = [(PS, index) for index in range(task.count(PS))]
    found: dict[TaskId, Peer] = {}

    def all_found() -> bool:
        for other in others:
            if other not in found and (peer := find(task, transport, other, timeouts)):
                found[other] = peer
        return len(found) == len(others)

    if not poll(all_found, timeouts.startup, check):
        missing = [other for other in others if other not in found]
        names = [
            f"{t}:{i}" + ("" if task.store else f" at {task.address_of(t, i)}") for t, i in missing
        ]
        raise startup_timeout_error(names, task, timeouts)
    return [found[other] for other in others]


def _link(address: Address, owner: str, timeouts: Timeouts) -> StoreClient:
    return StoreClient(address, owner, timeouts.silence, store.PREFIX)


def _own_address(task: Task) -> Address:
    if task.store is None:
        return task.address_of(task.type, task.index)
    hosts = task.launcher.peer_hosts(task)
    return Address(addresses.own_host_towards(hosts[0]) if hosts else addresses.LOOPBACK, 0)


def _url_of(task: Task, transport: Transport, other: TaskId, timeouts: Timeouts) -> str | None:
    address = task.store or task.address_of(*other)
    if task.store is None and not transport.picks_its_port:
        return str(address)
    if not store.is_listening(address):
        return None
    return _link(address, _name(other), timeouts).get(_key(transport, other))


def _name(task: TaskId) -> str:
    return f"{task[0]}:{task[1]}"


def _key(transport: Transport, task: TaskId) -> str:
    return f"{transport.name}/{_name(task)}"
