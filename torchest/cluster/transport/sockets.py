"""Breaking off connections that torch holds.

A thread that waits inside gloo or a TCPStore for a frozen peer cannot be interrupted, and neither
has a way to abort. Shutting its socket down makes the call fail at once, as if the peer had died.
"""

import contextlib
import os
import socket
import stat
from collections.abc import Iterable
from typing import NamedTuple


class Connection(NamedTuple):
    """One of this process's TCP connections."""

    descriptor: int
    inode: int
    own_port: int
    peer_port: int


def connections() -> set[Connection]:
    """All of this process's TCP connections."""
    found = set()
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            status = os.fstat(descriptor)
            if stat.S_ISSOCK(status.st_mode):
                with _borrow(descriptor) as borrowed:
                    if borrowed.family in (socket.AF_INET, socket.AF_INET6):
                        ports = borrowed.getsockname()[1], borrowed.getpeername()[1]
                        found.add(Connection(descriptor, status.st_ino, *ports))
    return found


def sever(chosen: Iterable[Connection]) -> None:
    """Shuts down those of `chosen` that are still open. Their owners still close them."""
    for connection in chosen:
        with contextlib.suppress(OSError), _borrow(connection.descriptor) as borrowed:
            if os.fstat(borrowed.fileno()).st_ino == connection.inode:  # not a reused number
                borrowed.shutdown(socket.SHUT_RDWR)


def _borrow(descriptor: int) -> socket.socket:
    copy = os.dup(descriptor)
    try:
        blocking = os.get_blocking(copy)
        borrowed = socket.socket(fileno=copy)
        os.set_blocking(copy, blocking)  # which a default timeout would change for the owner too
    except OSError:
        os.close(copy)
        raise
    return borrowed
