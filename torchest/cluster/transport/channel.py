"""An authenticated connection between a client and a `torchest agent`.

Each side proves that it knows the token by HMAC-SHA256 challenge and response, so the token is
never sent. Every later message carries a MAC over its sequence number and content, under a session
key, so it cannot be forged, replayed or reordered. Nothing is encrypted.
"""

import hmac
import json
import os
import platform
import secrets
import socket
import threading
from typing import Any

import torch

from torchest.core.errors import ClusterError, ConfigError
from torchest.version import __version__

TOKEN_VARIABLE = "TORCHEST_TOKEN"
MAX_MESSAGE_BYTES = 2**31
_GREETING = b"torchest/1\n"
_BYTES = 32


def read_token() -> bytes:
    """The secret that clients and servers share."""
    if not (token := os.environ.get(TOKEN_VARIABLE, "").strip()):
        raise ConfigError(
            f"A torchest agent runs the code that it is sent, so it needs a shared secret. Set "
            f"{TOKEN_VARIABLE} to the same long random text for the client and for every server."
        )
    return token.encode()


def versions() -> dict[str, str]:
    """What must be equal on both sides for pickled code to run."""
    python = ".".join(platform.python_version_tuple()[:2])
    return {"Python": python, "torch": torch.__version__.partition("+")[0], "torchest": __version__}


class Channel:
    """Messages of a JSON header and a body, over `connection`. Threads may send at the same time.

    A broken or silent connection raises `OSError`.
    """

    def __init__(self, connection: socket.socket, token: bytes, peer: str, is_client: bool) -> None:
        self._socket, self._peer, self._lock = connection, peer, threading.Lock()
        self._sent = self._received = 0
        self._own, self._other = (b"client", b"server") if is_client else (b"server", b"client")
        nonce = secrets.token_bytes(_BYTES)
        connection.sendall(_GREETING + nonce)
        if self._read(len(_GREETING)) != _GREETING:
            raise ClusterError(f"{peer} does not speak torchest's protocol. Check its address.")
        theirs = self._read(_BYTES)
        self._key = hmac.digest(token, nonce + theirs if is_client else theirs + nonce, "sha256")
        # The client goes first, so an unauthenticated peer gets no MAC to brute-force offline.
        if is_client:
            connection.sendall(self._mac(self._own))
        if not hmac.compare_digest(self._read(_BYTES), self._mac(self._other)):
            connection.sendall(bytes(_BYTES))
            raise ClusterError(f"{peer} has another {TOKEN_VARIABLE}. Set the same one everywhere.")
        if not is_client:
            connection.sendall(self._mac(self._own))

    def send(self, header: dict[str, Any], body: bytes = b"") -> None:
        """Sends one message."""
        data = json.dumps(header).encode() + b"\n" + body
        if len(data) > MAX_MESSAGE_BYTES:
            raise ConfigError("A job may be 2 GiB at most. Load its data in input_fn.")
        with self._lock:
            self._sent += 1
            size, number = len(data).to_bytes(8, "big"), str(self._sent).encode()
            self._socket.sendall(size + self._mac(self._own, number, size))
            for start in range(0, len(data), 2**20):  # the timeout is for each piece
                self._socket.sendall(data[start : start + 2**20])
            self._socket.sendall(self._mac(self._own, number, size, data))

    def receive(self) -> tuple[dict[str, Any], bytes]:
        """Waits for one message."""
        self._received += 1
        size, number = self._read(8), str(self._received).encode()
        self._expect(number, size)
        data = self._read(int.from_bytes(size, "big"))
        self._expect(number, size, data)
        header, _, body = data.partition(b"\n")
        return json.loads(header), body

    def _expect(self, *parts: bytes) -> None:
        if not hmac.compare_digest(self._read(_BYTES), self._mac(self._other, *parts)):
            raise ConnectionError(f"A message from {self._peer} was changed on the way.")

    def _mac(self, *parts: bytes) -> bytes:
        return hmac.digest(self._key, b"/".join(parts), "sha256")

    def _read(self, count: int) -> bytes:
        data = bytearray()
        while len(data) < count:
            if not (piece := self._socket.recv(min(count - len(data), 2**20))):
                raise ConnectionError(f"{self._peer} has closed the connection.")
            data += piece
        return bytes(data)
