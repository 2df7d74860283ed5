"""Storing and identifying a `normalizer_fn`: as a formula, a trace or a fingerprint."""

import contextlib
import copy
import io
import math
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from torchest.core import seeds
from torchest.core.errors import ConfigError
from torchest.core.logs import warn_once
from torchest.feature_column.columns import NumericColumn

# Functions are identified by their outputs on fixed inputs. Checkpoints store those outputs, so
# these inputs must never change.
_PROBES = (-1e6, -270, -3.1, -0.4, 0, 0.013, 0.37, 1, 2.9, 17, 130, 1900, 4.3e4, 7.7e6, 1.9e9, 2e12)
# A finer grid detects a threshold that moved between two probes. Runs of it are averaged.
_RUN = 32
_GRID = (
    *(whole + 0.503 for whole in range(4 * _RUN)),
    *(10 ** (step / _RUN) * 1.003 for step in range(-3 * _RUN, 10 * _RUN)),
    *(10 ** (step / _RUN) * -1.003 for step in range(-_RUN, 2 * _RUN)),
)
_WIDEST_FOR_GRID = 256


@dataclass(frozen=True)
class Standardize:
    """A `normalizer_fn` that computes `(x - mean) / stddev`.

    Attributes:
        mean: A number, or one for each place on the column's last axis.
        stddev: The same, above 0.
    """

    mean: Any = 0.0
    stddev: Any = 1.0

    def __post_init__(self) -> None:
        for name, floor in ("mean", -np.inf), ("stddev", 0):
            given = getattr(self, name)
            values = np.asarray(given.tolist() if hasattr(given, "tolist") else given)
            numbers = values.dtype.kind in "iuf" and values.ndim <= 1
            if not numbers or not np.all((values > floor) & np.isfinite(values)):
                bound = " above 0" if floor == 0 else ""
                raise ConfigError(
                    f"{name} must be a finite number{bound}, or a list of them, but is {given!r}."
                )
            plain = values.astype(float).tolist()
            object.__setattr__(self, name, tuple(plain) if values.ndim else plain)

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        if isinstance(self.mean, float) and isinstance(self.stddev, float):
            return (values - self.mean) / self.stddev
        return (values - values.new_tensor(self.mean)) / values.new_tensor(self.stddev)


class TracedNormalizer:
    """A `normalizer_fn` as a `torch.export` program, which runs without the code behind it."""

    def __init__(self, program: bytes) -> None:
        self.program = program
        self._module = torch.export.load(io.BytesIO(program)).module()

    @classmethod
    def of(cls, column: NumericColumn) -> "TracedNormalizer":
        """Traces the normalizer of `column`, for any number of rows."""
        assert column.normalizer_fn is not None
        if isinstance(column.normalizer_fn, cls):
            return column.normalizer_fn
        example = torch.ones(2, *column.shape, dtype=column.normalizer_dtype)
        shapes = ({0: torch.export.Dim("rows")},)
        try:
            with seeds.preserved():
                seeds.seed_all(0)  # the check below uses seed 1, to expose a frozen random draw
                program = torch.export.export(
                    _Function(column.normalizer_fn), (example,), dynamic_shapes=shapes
                )
        except Exception as error:
            raise ConfigError(
                f"The normalizer_fn of {column.key!r} cannot be saved, because torch.export could "
                "not trace it. Write it with torch operations that do not branch on the values."
            ) from error
        traced = cls(serialize_program(program))
        probes = _probes_for(column.shape, column.normalizer_dtype)
        with contextlib.suppress(IndexError, RuntimeError):  # it need not take every number
            saved, live = (_call_isolated(fn, probes, 1) for fn in (traced, column.normalizer_fn))
            if not torch.allclose(saved, live, equal_nan=True):
                raise ConfigError(
                    f"The normalizer_fn of {column.key!r} cannot be saved: its trace gives other "
                    "values than it does itself. It may not draw from NumPy or `random`, or keep "
                    "state between calls."
                )
        return traced

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        return self._module(values)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.program,)


def serialize_program(program: torch.export.ExportedProgram) -> bytes:
    """`program` as the content of a `.pt2` file, without this machine's paths and source lines."""
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    buffer = io.BytesIO()
    torch.export.save(program, buffer)
    return buffer.getvalue()


def sample_normalizer(column: NumericColumn) -> list[float] | None:
    """`sample_function` of the column's `normalizer_fn`."""
    assert column.normalizer_fn is not None
    what = f"The normalizer_fn of {column.key!r}"
    return sample_function(column.normalizer_fn, column.shape, column.normalizer_dtype, what)


class _Function(nn.Module):
    def __init__(self, fn: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.fn = fn

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return self.fn(values)


def sample_function(
    fn: Callable[..., torch.Tensor], shape: tuple[int, ...], dtype: torch.dtype, what: str
) -> list[float] | None:
    """A numeric fingerprint of `fn`, from its outputs on fixed rows of `shape`.

    The result is None for a function that is random, or that fails on those rows. `dtype` is what
    `fn` is usually given, and `what` names it in a warning.
    """
    for tried in (torch.float64, dtype):  # float32 differs between processors
        probes = _probes_for(shape, tried)
        try:
            answers, again, half = (
                _call_isolated(fn, rows, seed).nan_to_num(0.5, 1e30, -1e30)
                for seed, rows in enumerate((probes, probes, probes[::2]))
            )
        except Exception:  # the user's function need not accept these values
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


def _probes_for(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """The fixed input rows. Wide shapes, such as images, get only a few."""
    width = math.prod(shape)
    values = np.array(_PROBES + _GRID if width <= _WIDEST_FOR_GRID else _PROBES)
    return torch.from_numpy(values).to(dtype)[:, None].repeat(1, width).reshape(-1, *shape)


def _call_isolated(
    fn: Callable[..., torch.Tensor], probes: torch.Tensor, seed: int
) -> torch.Tensor:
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
