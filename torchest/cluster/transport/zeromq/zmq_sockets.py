"""What the sockets of callers and servers have in common."""

import functools
from collections.abc import Sequence
from typing import Any

import zmq
import zmq.utils.garbage  # so that its thread outlasts the calls that are made at exit
from zmq.utils import z85

from torchest.cluster.transport.zeromq.frames import MAX_FRAME_BYTES
from torchest.cluster.transport.zeromq.keys import Keys

_MAX_SOCKETS = 2**15
# Lending a frame wakes a thread of pyzmq, which costs more than a small copy.
_UNCOPIED_BYTES = 2**18
_LAST, _MORE = int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)  # an enum's `|` is slow


@functools.cache
def context() -> "zmq.Context[zmq.Socket[bytes]]":
    """The process's context. It is our own, as an authentication handler rules a whole context."""
    made = zmq.Context()
    made.set(zmq.MAX_SOCKETS, _MAX_SOCKETS)
    made.setsockopt(zmq.LINGER, 0)
    made.setsockopt(zmq.MAXMSGSIZE, MAX_FRAME_BYTES)
    return made


def key_pair(keys: Keys, side: bytes) -> tuple[bytes, bytes]:
    """The public and the secret CURVE key of b"server" or b"caller", in Z85."""
    secret = z85.encode(keys.derive(side))
    return zmq.curve_public(secret), secret


def send(socket: "zmq.Socket[bytes]", frames: Sequence[Any]) -> None:
    """Queues a message without copying its large frames, or raises `zmq.Again`."""
    for frame in frames[:-1]:
        socket.send(frame, _MORE, len(frame) < _UNCOPIED_BYTES)
    socket.send(frames[-1], _LAST, len(frames[-1]) < _UNCOPIED_BYTES)


def receive(socket: "zmq.Socket[bytes]") -> list[memoryview]:
    """The frames of a message that has arrived, uncopied. Without one it raises `zmq.Again`."""
    frames = [socket.recv(_LAST, copy=False)]
    while frames[-1].more:
        frames.append(socket.recv(_LAST, copy=False))
    return [memoryview(frame) for frame in frames]  # type: ignore[arg-type]
