"""Normalizers that can be stored: a formula, or any function once it has been traced."""

import contextlib
import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from torchest.core import seeds
from torchest.core.errors import ConfigError
from torchest.feature_column.columns import NumericColumn
from torchest.feature_column.sampling import call_isolated, probes_for, sample_function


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
                seeds.seed_all(0)  # and 1 below, so that a draw that became a constant shows
                program = torch.export.export(
                    _Function(column.normalizer_fn), (example,), dynamic_shapes=shapes
                )
        except Exception as error:
            raise ConfigError(
                f"The normalizer_fn of {column.key!r} cannot be saved, because torch.export could "
                "not trace it. Write it with torch operations that do not branch on the values."
            ) from error
        traced = cls(serialize_program(program))
        probes = probes_for(column.shape, column.normalizer_dtype)
        with contextlib.suppress(IndexError, RuntimeError):  # it need not take every number
            saved, live = (call_isolated(fn, probes, 1) for fn in (traced, column.normalizer_fn))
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
