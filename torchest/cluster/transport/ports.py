"""Ports that stay open for exactly as long as this process lives, without a store on them.

Other tasks take a closed port or connection for the end of a task. So a forked process, such as a
loader's worker, gives up its copies at once.
"""

import os
import socket
import threading
import time

from torchest.cluster.transport import addresses, sockets
from torchest.cluster.transport.addresses import Address

_DRAIN_SECS = 0.5

_taken: set[int] = set()


def hold(address: Address, owner: str) -> None:
    """Listens at `address` and hangs up on every caller, until something else listens there."""
    if address.port not in _taken:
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
    os.dup(listener.fileno())  # this copy closes with the process, not when Python starts to end
    _taken.add(port := listener.getsockname()[1])
    sockets.keep_port_from_children(port)
    return listener


def _drain(listener: socket.socket, port: int) -> None:
    """Keeps health checks from filling the queue, after which the port would seem closed."""
    while addresses.held.get(port) is listener:
        try:
            listener.accept()[0].close()
        except OSError:
            time.sleep(_DRAIN_SECS)


os.register_at_fork(after_in_child=addresses.held.clear)
os.register_at_fork(after_in_child=_taken.clear)
