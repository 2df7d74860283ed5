"""The caller's side. Each call in flight has a connection to itself, so no thread relays it."""

import contextlib
import math
import secrets
import socket
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import zmq

from torchest.cluster.transport.addresses import Address
from torchest.cluster.transport.channel import TOKEN_VARIABLE
from torchest.cluster.transport.rpc import Peer, RefusedError, RpcCall
from torchest.cluster.transport.zeromq import frames, zmq_sockets
from torchest.cluster.transport.zeromq.keys import HELLO, NONCE_BYTES, PROOF, Keys, Signer

R = TypeVar("R")

_PROBE_SECS = 2.0
_LONGEST_POLL_SECS = 3600.0
_NEVER_MS = 2**29  # with -1 for "never", ZeroMQ may drop a reply that came just before the end
_GREETING = b"\xff" + bytes(8) + b"\x7f\x03"  # ZMTP 3's, up to where a server must send all its own
_MECHANISM = slice(12, 32)


class _Link:
    """One connection, for one thread at a time. It is never made again.

    If it breaks it raises `ConnectionError`, and at a deadline `TimeoutError`.
    """

    def __init__(self, address: Address, keys: Keys) -> None:
        self._keys, self._socket = keys, zmq_sockets.context().socket(zmq.DEALER)
        self._socket.ipv6, self._socket.reconnect_ivl = ":" in address.host, _NEVER_MS
        if keys.encrypts:
            self._socket.curve_serverkey = zmq_sockets.key_pair(keys, b"server")[0]
            own = zmq_sockets.key_pair(keys, b"caller")
            self._socket.curve_publickey, self._socket.curve_secretkey = own
        endings = self._socket.get_monitor_socket(
            zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED, f"inproc://{secrets.token_hex()}"
        )
        self.close = weakref.finalize(self, _close, self._socket, endings)  # a call may be dropped
        self.close.atexit = False
        self._watched = [(self._socket, int(zmq.POLLIN)), (endings, int(zmq.POLLIN))]
        self._socket.connect(f"tcp://{address}")

    def introduce(self, deadline: float) -> str | None:
        """The server's name and run, or None if it does not have the same token."""
        nonce = secrets.token_bytes(NONCE_BYTES)
        self._send([HELLO, nonce])
        nonces = nonce + self._receive(deadline)[0]
        self._calls = Signer(self._keys, b"caller", nonces)
        self._replies = Signer(self._keys, b"server", nonces)
        self._send([PROOF, *self._calls.sign([b""])])
        reply = self._replies.check(self._receive(deadline))
        return None if reply is None else str(reply[0], "utf-8")

    def send(self, message: Sequence[Any]) -> None:
        """Queues a call."""
        self._send(self._calls.sign(message))

    def receive(self, deadline: float) -> list[memoryview]:
        """Waits for its reply."""
        if (reply := self._replies.check(self._receive(deadline))) is None:
            raise ConnectionError
        return reply

    def _send(self, message: Sequence[Any]) -> None:
        try:
            zmq_sockets.send(self._socket, message)
        except zmq.Again:
            raise ConnectionError from None

    def _receive(self, deadline: float) -> list[memoryview]:
        while True:
            left = min(max(deadline - time.monotonic(), 0), _LONGEST_POLL_SECS)
            if zmq.zmq_poll(self._watched, math.ceil(left * 1000)):
                try:
                    return zmq_sockets.receive(self._socket)
                except zmq.Again:
                    raise ConnectionError from None
            if not left:
                raise TimeoutError


def _close(dealer: "zmq.Socket[bytes]", endings: "zmq.Socket[bytes]") -> None:
    if not dealer.closed:
        dealer.disable_monitor()  # an event that no one can take would block ZeroMQ's thread
    endings.close()
    dealer.close()


class ZmqPeer(Peer):
    """A task that has proved that it knows the token. Once it is lost, every call fails."""

    def __init__(self, name: str, address: Address, timeout: float, keys: Keys) -> None:
        super().__init__(name, timeout)
        self._keys, self._who = keys, f"{name} at {address}"
        self._idle: list[_Link] = []
        self._is_over = self._was_silent = False
        with self._noticing_loss():
            self._address = self._probe(address)
            link, self._run = self._first_link()
        self._idle.append(link)
        if (found := self._run.partition(" ")[0]) != name:
            self.close()
            raise RefusedError(
                f"{address} should be {name}, but it is {found}, perhaps of another job. Give "
                "every task the same cluster."
            )

    def send(self, call: RpcCall[R]) -> Callable[[], R]:
        what = f"The call of {call.method} to {self.name}"
        message = frames.encode((*vars(call).values(),), what)
        deadline = time.monotonic() + self._timeout
        with self._noticing_loss():
            link = self._free_link(deadline)
            link.send(message)

        def result() -> R:
            with self._noticing_loss(link):
                reply = link.receive(deadline)
            self._idle.append(link)
            if self._is_over:
                self.close()
            succeeded, value = frames.decode(reply)
            if not succeeded:
                raise value
            return value

        return result

    def close(self) -> None:
        self._is_over = True
        with contextlib.suppress(IndexError):  # a busy link is closed by the thread that has it
            while True:
                self._idle.pop().close()

    @contextlib.contextmanager
    def _noticing_loss(self, link: _Link | None = None) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._was_silent |= isinstance(error, TimeoutError)
            self.close()
            if link is not None:
                link.close()
            raise self._lost(self._was_silent) from None

    def _free_link(self, deadline: float) -> _Link:
        if self._is_over:
            raise ConnectionError
        with contextlib.suppress(IndexError):
            return self._idle.pop()
        link, run = self._new_link(deadline)
        if run != self._run:  # another process has the port now
            link.close()
            raise ConnectionError
        return link

    def _new_link(self, deadline: float) -> tuple[_Link, str | None]:
        link = _Link(self._address, self._keys)
        try:
            return link, link.introduce(deadline)
        except BaseException:
            link.close()
            raise

    def _first_link(self) -> tuple[_Link, str]:
        # A CURVE server hangs up on a caller with the wrong key, as a dying one does on anybody.
        # Only the first is still there afterwards, and does so again.
        for _ in range(3):
            try:
                link, run = self._new_link(time.monotonic() + self._timeout)
            except ConnectionError:
                if not self._keys.encrypts:
                    raise
                self._probe(self._address)
                continue
            if run is not None:
                return link, run
            link.close()
            break
        raise RefusedError(
            f"{self._who} has another {TOKEN_VARIABLE}, or belongs to another job. Set the same "
            "one for every task."
        )

    def _probe(self, address: Address) -> Address:
        """Reads the server's greeting, which says whether it encrypts. Returns its IP address."""
        with socket.create_connection(address, _PROBE_SECS) as probe, probe.makefile("rb") as file:
            probe.sendall(_GREETING)
            greeting, found = file.read(_MECHANISM.stop), Address(*probe.getpeername()[:2])
        if len(greeting) < _MECHANISM.stop or greeting[0] != _GREETING[0]:
            raise ConnectionError
        if (encrypts := greeting[_MECHANISM].startswith(b"CURVE")) != self._keys.encrypts:
            sides = (self._who, "this task") if encrypts else ("This task", self._who)
            raise RefusedError(
                f"{sides[0]} encrypts its calls, but {sides[1]} has no {TOKEN_VARIABLE} or has "
                "encrypt=False. Give every task the same token and the same strategy."
            )
        return found
