"""Optimizers with `train()` and `eval()`, such as schedule-free ones, which swap the weights."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer


def with_modes(optimizers: Iterable[Optimizer]) -> list[Any]:
    """Those of `optimizers` that evaluate with other weights than they train with."""
    return [o for o in optimizers if all(callable(getattr(o, m, None)) for m in ("train", "eval"))]


def swapped_parameters(optimizers: Iterable[Optimizer]) -> list[torch.Tensor]:
    """The parameters whose values `evaluation_weights` changes."""
    return [p for o in with_modes(optimizers) for group in o.param_groups for p in group["params"]]


@contextlib.contextmanager
def evaluation_weights(optimizers: Iterable[Optimizer]) -> Iterator[None]:
    """Swaps in the evaluation weights, and afterwards restores the training weights bit for bit.

    A round trip through `eval()` adds rounding error, so each checkpoint would change the run.
    """
    modal = with_modes(optimizers)
    kept = [(parameter, parameter.detach().clone()) for parameter in swapped_parameters(modal)]
    for optimizer in modal:
        optimizer.eval()
    try:
        yield
    finally:
        for optimizer in modal:
            optimizer.train()
        for parameter, value in kept:
            parameter.detach().copy_(value)
