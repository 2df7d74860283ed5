"""The server's side. The thread that takes a call from the socket also answers it."""

import atexit
import contextlib
import secrets
import threading
import time
from collections.abc import Callable
from typing import Any

import zmq
from zmq.utils import z85

from torchest.cluster.transport import ports
from torchest.cluster.transport.addresses import Address
from torchest.cluster.transport.rpc import THREADS, Handler, RpcCall
from torchest.cluster.transport.zeromq import frames, zmq_sockets
from torchest.cluster.transport.zeromq.doorbell import Doorbell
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
        self._strangers: dict[bytes, bytes] = {}  # the nonces, by ZeroMQ's id of the connection
        self._known: dict[bytes, tuple[Signer, Signer]] = {}  # for its calls and for our replies
        self._bell, self._is_open = Doorbell(self._socket.fileno()), True
        self._threads = [_thread(self._work, "torchest-call") for _ in range(THREADS)]
        atexit.register(self._stop)

    def _work(self) -> None:
        self._bell.ring()  # a caller may have come before the socket was watched
        while self._is_open:
            self._bell.wait()
            self._take_message()
        self._bell.ring()

    def _take_message(self) -> None:
        with self._lock:
            try:
                sender, *message = zmq_sockets.receive(self._socket)
            except zmq.Again:
                self._pass_on()
                return
            self._pass_on()
        signers = self._known.get(route := bytes(sender))
        if signers and (call := signers[0].check(message)):
            reply = signers[1].sign(self._reply_to(call))
        else:
            with self._lock:
                reply = self._greet(route, message)
        with self._lock:
            zmq_sockets.send(self._socket, [route, *reply])
            self._pass_on()

    def _pass_on(self) -> None:
        """The socket's descriptor signals only a change, which any use of it may have consumed."""
        if self._socket.get(zmq.EVENTS) & _READABLE:  # type: ignore[operator]
            self._bell.ring()

    def _greet(self, route: bytes, message: list[memoryview]) -> list[Any]:
        """The reply to a message that anyone may have sent. It is only compared and hashed."""
        if len(message) == 2 and message[0] == HELLO and len(message[1]) == NONCE_BYTES:
            if len(self._strangers) >= _MAX_STRANGERS:
                del self._strangers[next(iter(self._strangers))]
            nonce = secrets.token_bytes(NONCE_BYTES)
            self._strangers[route] = bytes(message[1]) + nonce
            return [nonce]
        nonces = self._strangers.pop(route, None)
        if nonces and len(message) == 2 and message[0] == PROOF:
            calls, replies = (Signer(self._keys, side, nonces) for side in (b"caller", b"server"))
            if calls.check(message[1:]):
                self._known[route] = calls, replies
                return replies.sign([self._run])
        return [REFUSED]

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
        self._is_open = False
        self._bell.ring()
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
