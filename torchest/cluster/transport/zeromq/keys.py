"""The keys that come from a job's token, and the signing of one connection's messages.

A connection starts with two exchanges of plain bytes. The caller proves itself first, so that a
stranger gets nothing to guess the token from.

    caller: HELLO, nonce     server: nonce
    caller: PROOF, proof     server: its name and run, signed; or REFUSED

Each later message is signed with its number, under a key from both nonces. So no call can be
forged, repeated, or delivered to any server but the one that it was meant for. The signature covers
the pickle and the sizes of the frames after it. Their contents are only protected by the cipher.
"""

import functools
import hashlib
import hmac
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torchest.cluster.transport.channel import TOKEN_VARIABLE

JOB_TOKEN_VARIABLE = "TORCHEST_JOB_TOKEN"  # an agent sets it for the tasks that it starts
HELLO, PROOF, REFUSED = b"torchest/1 hello", b"torchest/1 proof", b"refused"
NONCE_BYTES = _SIGNATURE_BYTES = 32
_ROUNDS = 50_000  # each guess at the token from recorded traffic costs this many hashes


def job_token(token: bytes, job: str) -> str:
    """A secret for one job of an agent, which tells nothing of the agent's own."""
    return hmac.digest(token, f"job/{job}".encode(), "sha256").hex()


def read_job_token() -> bytes:
    """The secret that this job's tasks share. It is empty if they have none."""
    token = os.environ.get(JOB_TOKEN_VARIABLE) or os.environ.get(TOKEN_VARIABLE, "")
    return token.strip().encode()


@dataclass(frozen=True)
class Keys:
    """What all tasks of a job derive from its token."""

    root: bytes = field(repr=False)
    encrypts: bool

    @staticmethod
    @functools.cache
    def of(token: bytes, encrypt: bool) -> "Keys":
        """Without a token the keys are public, so there is no use in encrypting."""
        root = hashlib.pbkdf2_hmac("sha256", token, b"torchest/zmq", _ROUNDS if token else 1)
        return Keys(root, encrypt and bool(token))

    def derive(self, purpose: bytes) -> bytes:
        """A key of 32 bytes, such as the CURVE secret key of b"server" or b"caller"."""
        return hmac.digest(self.root, purpose, "sha256")


class Signer:
    """One direction of one connection. Both ends have one, and they count its messages alike."""

    def __init__(self, keys: Keys, sender: bytes, nonces: bytes) -> None:
        self._keyed = hmac.new(keys.derive(b"messages/" + sender + nonces), digestmod="sha256")
        self._count = 0

    def sign(self, frames: Sequence[Any]) -> list[Any]:
        """`frames`, with their signature at the start of the first."""
        signed = [self._signature(frames) + frames[0], *frames[1:]]
        self._count += 1
        return signed

    def check(self, signed: Sequence[memoryview]) -> list[memoryview] | None:
        """The frames that were signed, or None unless this is the other end's next message."""
        frames = [signed[0][_SIGNATURE_BYTES:], *signed[1:]]
        if not hmac.compare_digest(signed[0][:_SIGNATURE_BYTES], self._signature(frames)):
            return None
        self._count += 1
        return frames

    def _signature(self, frames: Sequence[Any]) -> bytes:
        code = self._keyed.copy()
        code.update(str([self._count, *map(len, frames)]).encode())
        code.update(frames[0])
        return code.digest()
