"""Ports that stay open for exactly as long as this process lives, without a store on them.

Other tasks take a closed port or connection for the end of a task. So a forked process, such as a
loader's worker, gives up its copies at once.
"""

import contextlib
import os
import socket
import threading
import time

from torchest.cluster.transport import addresses, sockets
from torchest.cluster.transport.addresses import Address

_DRAIN_SECS = 0.5

_descriptors: dict[int, set[int]] = {}  # by port


def hold(address: Address, owner: str) -> None:
    """Listens at `address` and hangs up on every caller, until something else listens there."""
    if address.port not in _descriptors:
        listener = addresses.held[address.port] = _listen(address, owner)
        arguments = listener, address.port
        threading.Thread(target=_drain, args=arguments, name="torchest-port", daemon=True).start()


def take(address: Address, owner: str) -> tuple[int, int]:
    """Listens at `address` for good, and returns the descriptor and the port."""
    listener = _listen(address, owner)
    port = listener.getsockname()[1]
    return listener.detach(), port


def _listen(address: Address, owner: str) -> socket.socket:
    listener = addresses.listen(address, owner)
    listener.setblocking(False)
    lasting = os.dup(listener.fileno())  # closes with the process, not when Python starts to end
    _descriptors.setdefault(listener.getsockname()[1], set()).update((listener.fileno(), lasting))
    return listener


def _drain(listener: socket.socket, port: int) -> None:
    """Keeps health checks from filling the queue, after which the port would seem closed."""
    while addresses.held.get(port) is listener:
        try:
            listener.accept()[0].close()
        except OSError:
            time.sleep(_DRAIN_SECS)


def _let_go() -> None:
    if _descriptors:
        accepted = {c.descriptor for c in sockets.connections() if c.own_port in _descriptors}
        with contextlib.suppress(OSError), open(os.devnull) as nothing:
            for descriptor in accepted.union(*_descriptors.values()):
                os.dup2(nothing.fileno(), descriptor, False)  # its owner may yet close the number
        _descriptors.clear()
        addresses.held.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go)
