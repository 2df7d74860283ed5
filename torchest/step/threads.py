"""Taking very small steps on one thread, since waking the others costs more than they save."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from torchest.data.source import Source

SMALL_STEP = 2**21  # multiply-adds in the forward pass


def has_small_steps(model: nn.Module, source: Source) -> bool:
    """Whether the model and the input both state their sizes, and these make a small step.

    Nothing is timed: threads can change the rounding, so a resumed job must decide alike.
    """
    per_row, sizes = getattr(model, "_multiply_adds_per_row", None), source.fingerprint()
    rows = sizes.get("batch_size") if isinstance(sizes, dict) else None
    return bool(per_row and rows and per_row * rows < SMALL_STEP)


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
