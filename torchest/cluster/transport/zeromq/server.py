"""The server's side. One thread takes messages in and checks them, and others answer the calls."""

import atexit
import contextlib
import os
import queue
import secrets
import select
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import zmq
from zmq.utils import z85

from torchest.cluster.transport import ports
from torchest.cluster.transport.addresses import Address
from torchest.cluster.transport.rpc import THREADS, Handler, RpcCall
from torchest.cluster.transport.zeromq import frames, zmq_sockets
from torchest.cluster.transport.zeromq.keys import HELLO, NONCE_BYTES, PROOF, REFUSED, Keys, Signer
from torchest.core.errors import ClusterError, TorchestError

_MAX_STRANGERS = 4096  # callers that have said hello and proved nothing yet
_EXIT_SECS = 1.0
_READABLE = int(zmq.POLLIN)

_servers: dict[int, "_Server"] = {}  # by the port that was asked for
_callers: set[bytes] = set()  # the CURVE public keys that may connect


def serve(handler: Handler, name: str, address: Address, keys: Keys) -> int:
    """Answers calls at `address`, unless this process does already, and returns the port."""
    if address.port not in _servers:
        _servers[address.port] = _Server(handler, name, address, keys)
    return _servers[address.port].port


def _admit(keys: Keys) -> None:
    """Lets in the callers' public key. Without a ZAP handler (RFC 27), CURVE would take any."""

    def answer() -> None:
        with contextlib.suppress(zmq.ZMQError):
            while True:
                version, number, *_, key = requests.recv_multipart()
                status = b"200" if key in _callers else b"400"
                requests.send_multipart([version, number, status, b"", b"", b""])

    if not _callers:
        requests = zmq_sockets.context().socket(zmq.REP)
        requests.bind("inproc://zeromq.zap.01")
        _thread(answer, "torchest-zap")
    _callers.add(z85.decode(zmq_sockets.key_pair(keys, b"caller")[0]))


def _thread(target: Callable[[], None], name: str) -> threading.Thread:
    thread = threading.Thread(target=target, name=name, daemon=True)
    thread.start()
    return thread


class _Server:
    def __init__(self, handler: Handler, name: str, address: Address, keys: Keys) -> None:
        self._handler, self._name, self._keys = handler, name, keys
        self._run = f"{name} {secrets.token_hex(16)}".encode()
        descriptor, self.port = ports.take(address, name)
        self._socket = zmq_sockets.context().socket(zmq.ROUTER)
        self._socket.use_fd, self._socket.tcp_keepalive = descriptor, 1
        if keys.encrypts:
            _admit(keys)
            self._socket.curve_server = True
            self._socket.curve_secretkey = zmq_sockets.key_pair(keys, b"server")[1]
        self._socket.bind(f"tcp://127.0.0.1:{self.port}")  # with use_fd, the address is unused
        self._lock = threading.Lock()  # a ZeroMQ socket is for one thread at a time
        self._woken, self._wake = os.pipe()
        self._strangers: dict[bytes, bytes] = {}  # the nonces, by ZeroMQ's id of the connection
        self._known: dict[bytes, tuple[Signer, Signer]] = {}  # for its calls and for our replies
        self._calls: queue.SimpleQueue[tuple[bytes, Signer, list[memoryview]] | None]
        self._calls = queue.SimpleQueue()
        self._threads = [_thread(self._answer_calls, "torchest-call") for _ in range(THREADS)]
        _thread(self._listen, "torchest-zmq")
        atexit.register(self._stop)

    def _listen(self) -> None:
        waiting = select.poll()
        with self._lock:
            waiting.register(self._socket.fileno(), select.POLLIN)
        waiting.register(self._woken, select.POLLIN)
        while True:
            with self._lock:
                message = zmq_sockets.receive(self._socket) if self._has_message() else None
            if message is not None:
                self._take(bytes(message[0]), message[1:])
            elif self._woken in dict(waiting.poll()):
                os.read(self._woken, 4096)

    def _has_message(self) -> bool:
        return bool(self._socket.get(zmq.EVENTS) & _READABLE)  # type: ignore[operator]

    def _take(self, route: bytes, message: list[memoryview]) -> None:
        """Anyone may have sent `message`. It is only compared and hashed here."""
        if (signers := self._known.get(route)) and signers[0].accepts(message):
            self._calls.put((route, signers[1], message[1:]))
        elif message[0] == HELLO and [len(frame) for frame in message[1:]] == [NONCE_BYTES]:
            if len(self._strangers) >= _MAX_STRANGERS:
                del self._strangers[next(iter(self._strangers))]
            nonce = secrets.token_bytes(NONCE_BYTES)
            self._strangers[route] = bytes(message[1]) + nonce
            self._send(route, [nonce])
        elif message[0] == PROOF and (nonces := self._strangers.pop(route, None)):
            calls, replies = (Signer(self._keys, side, nonces) for side in (b"caller", b"server"))
            if proved := calls.accepts(message[1:]):
                self._known[route] = calls, replies
            self._send(route, replies.sign([self._run]) if proved else [REFUSED])
        else:
            self._send(route, [REFUSED])

    def _send(self, route: bytes, message: Sequence[Any]) -> None:
        with self._lock:
            zmq_sockets.send(self._socket, [route, *message])
            # The socket's descriptor signals only a change, and sending may have used that up.
            has_message = self._has_message()
        if has_message and threading.current_thread() in self._threads:
            os.write(self._wake, b"!")

    def _answer_calls(self) -> None:
        while (work := self._calls.get()) is not None:
            self._send(work[0], work[1].sign(self._reply_to(work[2])))
            del work  # its frames may be large

    def _reply_to(self, message: list[memoryview]) -> list[Any]:
        try:
            call: RpcCall[Any] = RpcCall(*frames.decode(message))
            what = f"The reply of {self._name} to {call.method}"
            try:
                return frames.encode((True, self._handler(call)), what)
            except TorchestError as error:
                return frames.encode((False, error), what)
        except Exception as error:
            text = f"{self._name} could not answer a call: {type(error).__name__}: {error}"
            return frames.encode((False, ClusterError(text[:2000])), "An error")

    def _stop(self) -> None:
        """Lets the calls end: a thread that is inside torch when Python ends would abort it."""
        deadline = time.monotonic() + _EXIT_SECS
        for _ in self._threads:
            self._calls.put(None)
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
