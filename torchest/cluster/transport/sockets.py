"""Reaching the sockets that torch holds on our behalf.

A thread that waits inside gloo or a TCPStore for a frozen peer cannot be interrupted, and neither
has a way to abort. Shutting its socket down makes the call fail at once, as if the peer had died.

A forked child, such as a loader's worker, inherits those sockets. If the parent were killed, the
child would keep its port busy and its connections open, so the child gives them up at the fork.
"""

import contextlib
import os
import socket
import stat
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

Endpoint = tuple[str, int]


class Connection(NamedTuple):
    """One of this process's sockets. Only a TCP socket has `own`, and a listener has no `peer`."""

    descriptor: int
    inode: int
    own: Endpoint | None
    peer: Endpoint | None


_private: dict[object, Callable[[Connection], bool]] = {}


def connections() -> set[Connection]:
    """All of this process's sockets."""
    found = set()
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK((status := os.fstat(descriptor)).st_mode):
                found.add(Connection(descriptor, status.st_ino, *_endpoints(descriptor)))
    return found


def endpoints_of(host: str, port: int) -> set[Endpoint]:
    """What `Connection.peer` can be for a connection to `host` and `port`."""
    with contextlib.suppress(OSError):
        return {_endpoint(found[4]) for found in socket.getaddrinfo(host, port)}
    return set()


def sever(chosen: Iterable[Connection]) -> None:
    """Shuts down those of `chosen` that are still open. Their owners still close them."""
    for connection in chosen:
        with contextlib.suppress(OSError), _borrow(connection.descriptor) as borrowed:
            if os.fstat(borrowed.fileno()).st_ino == connection.inode:  # not a reused number
                borrowed.shutdown(socket.SHUT_RDWR)


def keep_from_children(key: object, is_ours: Callable[[Connection], bool] | None) -> None:
    """Has forked children give up the sockets for which `is_ours`. None withdraws `key`'s."""
    if is_ours is None:
        _private.pop(key, None)
    else:
        _private[key] = is_ours


def keep_port_from_children(port: int) -> None:
    """`keep_from_children` under the key `port`, for its listener and all that that accepts."""
    keep_from_children(port, lambda found: found.own is not None and found.own[1] == port)


def _give_up_in_child() -> None:
    ours = [c for c in connections() if any(f(c) for f in _private.values())] if _private else []
    for connection in ours:
        with open(os.devnull) as nothing:  # the number stays taken, as its owner may yet close it
            os.dup2(nothing.fileno(), connection.descriptor, inheritable=False)
    _private.clear()


os.register_at_fork(after_in_child=_give_up_in_child)


def _endpoints(descriptor: int) -> tuple[Endpoint | None, Endpoint | None]:
    with _borrow(descriptor) as borrowed:
        if borrowed.family not in (socket.AF_INET, socket.AF_INET6):
            return None, None
        with contextlib.suppress(OSError):
            return _endpoint(borrowed.getsockname()), _endpoint(borrowed.getpeername())
        return _endpoint(borrowed.getsockname()), None


def _endpoint(address: tuple) -> Endpoint:
    return address[0].removeprefix("::ffff:"), address[1]


@contextlib.contextmanager
def _borrow(descriptor: int) -> Iterator[socket.socket]:
    copy = os.dup(descriptor)
    try:
        blocking = os.get_blocking(copy)
        borrowed = socket.socket(fileno=copy)
    except OSError:
        os.close(copy)
        raise
    with borrowed:
        os.set_blocking(copy, blocking)  # which a default timeout would change for the owner too
        yield borrowed
