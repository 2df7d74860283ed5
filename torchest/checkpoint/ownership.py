"""Noticing that a job's `model_dir` was removed or taken over, before the job changes it."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torchest.core import files
from torchest.core.errors import CheckpointError

_LOOK_SECS = 1.0


@dataclass
class _Claim:
    is_held: Callable[[], bool]
    is_cheap: bool
    looked_at: float = 0.0
    is_lost: bool = False


_claims: dict[str, _Claim] = {}
os.register_at_fork(after_in_child=_claims.clear)


@contextlib.contextmanager
def owning(model_dir: str, is_held: Callable[[], bool]) -> Iterator[None]:
    """Makes `check_owner` ask `is_held`, within the block."""
    _claims[model_dir] = _Claim(is_held, files.is_local(model_dir))
    try:
        yield
    finally:
        _claims.pop(model_dir, None)


def check_owner(model_dir: str, fresh: bool = True) -> None:
    """Raises if this process has locked `model_dir`, and the lock is no longer its own.

    Unless `fresh`, it is cheap enough for every step, and may go by an earlier look.
    """
    if (claim := _claims.get(model_dir)) is None:
        return
    if fresh or (claim.is_cheap and time.monotonic() - claim.looked_at > _LOOK_SECS):
        claim.looked_at = time.monotonic()
        if not claim.is_held():
            claim.is_lost = True
    if claim.is_lost:
        raise CheckpointError(
            f"This job no longer owns {model_dir}: the folder was removed or replaced, or another "
            "job has taken it over. It stops without saving or deleting anything more there."
        )
