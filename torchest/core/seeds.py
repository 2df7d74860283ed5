"""Seeds derived from a job's position, so that a resume has no random state to restore."""

import contextlib
import hashlib
import logging
import random
import secrets
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

logger = logging.getLogger(__name__)

_users: set[int] = set()  # the threads that run a job
_warned = threading.Event()  # cleared when the last of those threads ends


def new_seed() -> int:
    """A seed for a job that was given none."""
    return secrets.randbits(31)


def derive(*parts: int | str) -> int:
    """A 63-bit seed that depends on all of `parts`. Stored jobs rely on it never changing."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def seed_torch(seed: int) -> None:
    """Seeds torch on the CPU and the current GPU, 100 times faster than `torch.manual_seed`."""
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.default_generators[torch.cuda.current_device()].manual_seed(seed)


def seed_all(seed: int) -> None:
    """Seeds the global generators of torch, NumPy and Python."""
    seed_torch(seed)
    # All three are Mersenne Twisters, so equal seeds would give correlated draws.
    np.random.seed((seed + (seed >> 32) + 0x9E3779B9) % 2**32)
    random.seed(seed)


def get_state() -> tuple[Any, ...]:
    """The state of all the generators that `seed_all` seeds."""
    on_gpu = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
    return torch.get_rng_state(), on_gpu, np.random.get_state(), random.getstate()


def set_state(state: tuple[Any, ...]) -> None:
    """The reverse of `get_state`."""
    torch.set_rng_state(state[0])
    if state[1] is not None:
        torch.cuda.set_rng_state(state[1])
    np.random.set_state(state[2])
    random.setstate(state[3])


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Restores the global generators on exit, so that our seeding does not affect the caller."""
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    numpy_state: Any = np.random.get_state(legacy=False)
    if (key := numpy_state["state"].get("key")) is not None:
        numpy_state["state"]["key"] = key.tolist()  # NumPy reads a list five times as fast
    python_state = random.getstate()
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)


@contextlib.contextmanager
def claimed() -> Iterator[None]:
    """Registers a job that uses the global generators. Warns if another thread runs one too."""
    thread = threading.get_ident()
    if thread in _users:  # as in an evaluation during training
        yield
        return
    _users.add(thread)
    try:
        if len(_users) > 1 and not _warned.is_set():
            _warned.set()
            logger.warning(
                "Several jobs are running in threads of one process. They share the global random "
                "generators, so random_seed no longer decides their results, and a resumed job "
                "differs from an uninterrupted one. Give each job a process of its own."
            )
        yield
    finally:
        _users.discard(thread)
        if not _users:
            _warned.clear()
