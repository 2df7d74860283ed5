"""Telling functions of tensors apart by what they compute, whatever their names and their code."""

import copy
import math
import types
from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from torchest.core import seeds
from torchest.core.logs import warn_once

# Checkpoints hold a function's answers to these values, so they must never change.
_PROBES = (-1e6, -270, -3.1, -0.4, 0, 0.013, 0.37, 1, 2.9, 17, 130, 1900, 4.3e4, 7.7e6, 1.9e9, 2e12)
# These find a threshold that has moved between two of those. They count by the mean of each run.
_RUN = 32
_GRID = (
    *(whole + 0.503 for whole in range(4 * _RUN)),
    *(10 ** (step / _RUN) * 1.003 for step in range(-3 * _RUN, 10 * _RUN)),
    *(10 ** (step / _RUN) * -1.003 for step in range(-_RUN, 2 * _RUN)),
)
_WIDEST_FOR_GRID = 256


def sample_function(
    fn: Callable[..., torch.Tensor], shape: tuple[int, ...], dtype: torch.dtype, what: str
) -> list[float] | None:
    """Numbers that sum up the answers of `fn` to fixed rows of `shape`.

    The result is None for a function that is random, or that fails on those rows. `dtype` is what
    `fn` is usually given, and `what` names it in a warning.
    """
    for tried in (torch.float64, dtype):  # float32 differs between processors
        probes = probes_for(shape, tried)
        try:
            answers, again, half = (
                call_isolated(fn, rows, seed).nan_to_num(0.5, 1e30, -1e30)
                for seed, rows in enumerate((probes, probes, probes[::2]))
            )
        except Exception:  # the user's code, on values that it never promised to take
            continue
        if not torch.equal(answers, again):
            return None
        if not torch.allclose(answers[::2], half, 1e-4, 1e-5):
            warn_once(
                __name__,
                f"{what} depends on the other rows of its batch, and so will each row's score. "
                "Give it constants, as Standardize(mean, stddev) has.",
            )
        # Each term is positive, so that rounding is not magnified by a difference.
        places = torch.linspace(1, 2, answers.shape[1], dtype=torch.float64, device="cpu")
        each = ((answers.abs() + answers / 2) * places).mean(1)
        return each[: len(_PROBES)].tolist() + each[len(_PROBES) :].view(-1, _RUN).mean(1).tolist()
    return None


def probes_for(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """The fixed rows. Large ones, such as images, are few."""
    width = math.prod(shape)
    values = np.array(_PROBES + _GRID if width <= _WIDEST_FOR_GRID else _PROBES)
    return torch.from_numpy(values).to(dtype)[:, None].repeat(1, width).reshape(-1, *shape)


def call_isolated(fn: Callable[..., torch.Tensor], probes: torch.Tensor, seed: int) -> torch.Tensor:
    """Calls a copy of `fn`, so that no running statistic or log of the user's sees the probes."""
    if isinstance(fn, nn.Module):
        fn = copy.deepcopy(fn).eval()
    elif isinstance(fn, types.FunctionType) and fn.__closure__:
        held = [cell.cell_contents for cell in fn.__closure__]
        cells = tuple(types.CellType(copy.copy(v) if type(v) is list else v) for v in held)
        fn, original = types.FunctionType(fn.__code__, fn.__globals__, closure=cells), fn
        fn.__defaults__, fn.__kwdefaults__ = original.__defaults__, original.__kwdefaults__
    with seeds.preserved(), torch.no_grad(), np.errstate(all="ignore"):
        seeds.seed_all(seed)
        return fn(probes.clone()).double().reshape(len(probes), -1)
