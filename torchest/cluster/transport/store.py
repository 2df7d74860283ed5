"""The key-value store at which tasks meet, with deadlines that hold."""

import contextlib
import os
import socket
import threading
from collections.abc import Iterator, Sequence
from datetime import timedelta

import torch.distributed as dist

from torchest.cluster.transport import sockets
from torchest.cluster.transport.addresses import LOOPBACK, Address, is_loopback, listen
from torchest.core.errors import PeerLostError
from torchest.core.torch_internals import hide_native_warnings

PREFIX = "torchest/"  # torchrun keeps keys of its own in the store that it lends us

# A served store lasts as long as the process: if each call had its own, a quick peer could reach
# the last call's just before it closed.
_served: dict[int, dist.TCPStore] = {}


def serve(address: Address, owner: str) -> Address:
    """Serves a store at `address`, unless this process does already. Port 0 picks a free one."""
    if address.port not in _served:
        hide_native_warnings()
        listener, lasting = listen(address, owner), address.port != 0
        address = Address(address.host, listener.getsockname()[1])
        sockets.keep_port_from_children(address.port)
        if lasting:  # this copy closes only with the process, and not when Python starts to end
            os.dup(listener.fileno())
        _served[address.port] = dist.TCPStore(
            near(address).host,
            address.port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),  # by itself it would listen on every interface
        )
    return address


def stop_serving(address: Address) -> None:
    """Closes a store that `serve` started."""
    _served.pop(address.port, None)
    for key in (address, address.port):
        sockets.keep_from_children(key, None)


def near(address: Address) -> Address:
    """How the process that serves `address` reaches it, whatever its own name resolves to."""
    return address if is_loopback(address.host) else Address(LOOPBACK, address.port)


def is_listening(address: Address) -> bool:
    """Whether anything accepts connections at `address`."""
    try:
        with socket.create_connection(address, timeout=2) as probe:
            # Dialling a free local port can, rarely, connect a socket to itself.
            return bool(probe.getsockname() != probe.getpeername())
    except OSError:
        return False


class StoreClient:
    """A connection to the store that `owner` serves. Any failure is a `PeerLostError`.

    A TCPStore ignores its own timeout when its server is frozen, so each call here is timed from
    outside. A client does not reconnect: make a new one.
    """

    def __init__(self, address: Address, owner: str, patience: float, prefix: str = "") -> None:
        self.address, self.owner, self.patience, self.prefix = address, owner, patience, prefix
        self._ends = ends = sockets.endpoints_of(*address)
        sockets.keep_from_children(address, lambda connection: connection.peer in ends)
        hide_native_warnings()
        with self.deadline():
            timeout = timedelta(seconds=min(patience, 10))
            self.raw = dist.TCPStore(*address, timeout=timeout, wait_for_workers=False)

    def branch(self, prefix: str) -> "StoreClient":
        """A new connection, for keys under `prefix`. Threads must not wait on the same one."""
        return StoreClient(self.address, self.owner, self.patience, f"{self.prefix}{prefix}/")

    def set(self, key: str, value: str) -> None:
        """Sets `key`, and returns once the server has it."""
        with self.deadline():
            self.raw.set(self.prefix + key, value)
            self.raw.check([self.prefix + key])

    def set_once(self, key: str, value: str) -> str:
        """Sets `key` unless it has a value, and returns the value that it then has."""
        with self.deadline():
            return self.raw.compare_set(self.prefix + key, "", value).decode()

    def get(self, key: str) -> str | None:
        """The value of `key`, or None. It does not wait for one."""
        return self.get_all([key])[0]

    def get_all(self, keys: Sequence[str]) -> list[str | None]:
        """The value of each of `keys`, or None. Keys are never deleted, only emptied."""
        if not (full := [self.prefix + key for key in keys]):
            return []
        with self.deadline():
            present = full if self.raw.check(full) else [k for k in full if self.raw.check([k])]
            values = dict(zip(present, self.raw.multi_get(present) if present else (), strict=True))
        return [values.get(key, b"").decode() or None for key in full]

    @contextlib.contextmanager
    def deadline(self) -> Iterator[None]:
        """Bounds a call of `raw`, and turns its failure into a `PeerLostError`."""
        expired, returned = threading.Event(), threading.Event()

        def cut() -> None:
            expired.set()
            while not returned.is_set():  # a store that is still connecting dials again
                sockets.sever(c for c in sockets.connections() if c.peer in self._ends)
                returned.wait(0.1)

        timer = threading.Timer(self.patience, cut)
        timer.daemon = True
        timer.start()
        try:
            yield
        except RuntimeError as error:
            what = f"has been silent for {self.patience:g} s" if expired.is_set() else "is gone"
            raise PeerLostError(f"{self.owner}, at {self.address}, {what}.") from error
        finally:
            returned.set()
            timer.cancel()
