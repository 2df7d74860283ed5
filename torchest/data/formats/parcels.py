"""Handing buffers to the other processes of this user on this machine. It needs Linux.

The first process to ask for a name leads, and sends each parcel to all that follow. A parcel is a
sealed file in memory and the name is an abstract socket, so a kill leaves nothing behind.
"""

import array
import collections
import contextlib
import itertools
import os
import socket
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

IS_AVAILABLE = sys.platform == "linux" and hasattr(os, "memfd_create")
KEY_BYTES = 32

_HEAD = struct.Struct(f"{KEY_BYTES}sd")  # the size of each buffer follows
_MESSAGE_BYTES = 1024
_ALIGNMENT = 64
_KEPT_FOR_LATECOMERS = 8
_QUEUE_BYTES = 8 << 10  # about twenty messages, which bounds what a frozen follower keeps alive

Contents = Callable[[], Sequence[Any]]  # returns contiguous buffers


class Parcel(NamedTuple):
    """What the leader has made for `key` in `seconds`. Without a `file`, it has failed."""

    key: bytes
    seconds: float
    sizes: Sequence[int]
    file: int | None

    def open(self) -> list[Any] | None:
        """The buffers, which outlive the parcel, or None if they cannot be had."""
        import pyarrow as pa

        if self.file is None:
            return None
        try:  # Python's own mmap would hold a descriptor for each parcel in a shuffle buffer
            with pa.memory_map(f"/proc/self/fd/{self.file}") as mapped:
                whole = mapped.read_buffer()
        except (OSError, MemoryError):
            return None
        spans = zip(_offsets(self.sizes), self.sizes, strict=False)
        return [whole.slice(start, size) for start, size in spans]

    def close(self) -> None:
        """Lets go of the file."""
        if self.file is not None:
            os.close(self.file)


class Leader:
    """Sends parcels. It never waits: a follower that has no room goes without."""

    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._followers: list[socket.socket] = []
        self._recent = collections.deque[tuple[bytes, float, Contents | None]](
            maxlen=_KEPT_FOR_LATECOMERS
        )

    def send(self, key: bytes, seconds: float, contents: Contents | None) -> None:
        """Sends a parcel. `contents` is called only if somebody follows."""
        self._admit()
        self._recent.append((key, seconds, contents))
        for gone in _send(self._followers, key, seconds, contents):
            self._followers.remove(gone)
            gone.close()

    def close(self) -> None:
        """Gives up the name. What has been sent still arrives."""
        self._admit()
        for own in (self._listener, *self._followers):
            _hang_up(own)

    def _admit(self) -> None:
        new = []
        with contextlib.suppress(OSError):  # nobody else is waiting
            while True:
                follower, _ = self._listener.accept()
                with contextlib.ExitStack() as stack:
                    stack.enter_context(follower).setblocking(False)
                    follower.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _QUEUE_BYTES)
                    if _is_same_user(follower):
                        new.append(follower)
                        stack.pop_all()
        for recent in self._recent if new else ():
            _send(new, *recent)
        self._followers += new


class Follower:
    """Receives parcels."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection

    def receive(self, timeout: float) -> Parcel | None:
        """The next parcel, if one comes in time. Raises `OSError` if the leader has gone."""
        self._connection.settimeout(timeout)
        try:
            message, extras, _, _ = self._connection.recvmsg(
                _MESSAGE_BYTES, socket.CMSG_LEN(4), socket.MSG_CMSG_CLOEXEC
            )
        except (BlockingIOError, TimeoutError):
            return None
        if not message:
            raise ConnectionResetError
        files = [file for _, _, data in extras for file in array.array("i", data)]
        sizes = array.array("q", message[_HEAD.size :]).tolist()
        key, seconds = _HEAD.unpack_from(message)
        return Parcel(key, seconds, sizes, files[0] if files else None)

    def close(self) -> None:
        """Stops following."""
        with contextlib.suppress(OSError):  # in a forked child's copy, the queue would live on
            self._connection.shutdown(socket.SHUT_RDWR)
            while parcel := self.receive(0):
                parcel.close()
        self._connection.close()


def join(name: str) -> Leader | Follower | None:
    """This process's role under `name`, or None if it can have none now."""
    address = f"\0torchest/{os.getuid()}/{name}"
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        own = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        own.setblocking(False)
        try:
            own.bind(address)
        except OSError:
            own.connect(address)
            if not _is_same_user(own):
                return None
            stack.pop_all()
            return Follower(own)
        own.listen()
        stack.pop_all()
        return Leader(own)
    return None


def _is_same_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return struct.unpack("iII", credentials)[1] == os.geteuid()


def _hang_up(own: socket.socket) -> None:
    with own, contextlib.suppress(OSError):
        own.shutdown(socket.SHUT_RDWR)  # which holds for a forked child's copy too


def _offsets(sizes: Sequence[int]) -> list[int]:
    return [0, *itertools.accumulate(size + -size % _ALIGNMENT for size in sizes)]


def _send(
    followers: Sequence[socket.socket], key: bytes, seconds: float, contents: Contents | None
) -> list[socket.socket]:
    """Sends one parcel to `followers`, and returns those that have gone."""
    message, extras, gone = _HEAD.pack(key, seconds), [], []
    with contextlib.ExitStack() as stack:
        if followers and contents:
            with contextlib.suppress(OSError):  # without memory or descriptors, it goes empty
                file = os.memfd_create("torchest-rows", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
                stack.callback(os.close, file)
                message += array.array("q", _fill(file, contents())).tobytes()
                extras = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [file]))]
        for follower in followers:
            try:
                follower.sendmsg([message], extras, socket.MSG_NOSIGNAL)
            except ConnectionError:
                gone.append(follower)
            except OSError:
                continue
    return gone


def _fill(file: int, buffers: Sequence[Any]) -> list[int]:
    """Writes `buffers` and seals the file. Returns their sizes."""
    import fcntl

    sizes = [memoryview(buffer).nbytes for buffer in buffers]
    *starts, end = _offsets(sizes)
    os.ftruncate(file, end)
    for buffer, start, size in zip(buffers, starts, sizes, strict=True):
        if size and os.pwrite(file, buffer, start) != size:
            raise OSError("The write was cut short.")
    fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE | fcntl.F_SEAL_SHRINK)
    return sizes
