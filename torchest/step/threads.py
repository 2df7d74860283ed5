"""Taking very small steps on one thread, since waking the others costs more than they save."""

import contextlib
import functools
from collections.abc import Iterator

import threadpoolctl
import torch
from torch import nn

from torchest.data.source import Source

SMALL_STEP = 2**24  # multiply-adds in the forward pass


def suits_one_thread(model: nn.Module, source: Source) -> bool:
    """Whether a model that states its size has small steps on `source`, or only one thread anyway.

    Nothing is timed: threads can change the rounding, so a resumed job must decide alike.
    """
    per_row, sizes = getattr(model, "_multiply_adds_per_row", None), source.fingerprint()
    rows = sizes.get("batch_size") if isinstance(sizes, dict) else None
    return bool(
        per_row and (torch.get_num_threads() == 1 or (rows and per_row * rows < SMALL_STEP))
    )


@contextlib.contextmanager
def on_one_thread() -> Iterator[None]:
    """Limits both torch and NumPy to one thread in the block."""
    with using_threads(1), _numpy_threads().limit(limits=1):
        yield


@functools.cache
def _numpy_threads() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


@contextlib.contextmanager
def using_threads(count: int | None) -> Iterator[None]:
    """Gives torch `count` threads in the block, unless it is None. Their number is put back."""
    before = torch.get_num_threads()
    if count is not None and count != before:
        torch.set_num_threads(count)
    try:
        yield
    finally:
        if torch.get_num_threads() != before:
            torch.set_num_threads(before)
