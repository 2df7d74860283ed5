"""Normalizers that can be stored: a formula, or any function once it has been traced."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from torchest.core.errors import ConfigError
from torchest.feature_column.columns import NumericColumn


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
        self._module: nn.Module | None = None

    @classmethod
    def of(cls, column: NumericColumn) -> "TracedNormalizer":
        """Traces the normalizer of `column`, for any number of rows."""
        assert column.normalizer_fn is not None
        if isinstance(column.normalizer_fn, cls):
            return column.normalizer_fn
        example = torch.ones(2, *column.shape, dtype=column.normalizer_dtype)
        shapes = ({0: torch.export.Dim("rows")},)
        try:
            program = torch.export.export(
                _Function(column.normalizer_fn), (example,), dynamic_shapes=shapes
            )
        except Exception as error:
            raise ConfigError(
                f"The normalizer_fn of {column.key!r} cannot be saved, because torch.export could "
                "not trace it. Write it with torch operations that do not branch on the values."
            ) from error
        buffer = io.BytesIO()
        torch.export.save(program, buffer)
        return cls(buffer.getvalue())

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        if self._module is None:
            self._module = torch.export.load(io.BytesIO(self.program)).module()
        return self._module(values)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.program,)


class _Function(nn.Module):
    def __init__(self, fn: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.fn = fn

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return self.fn(values)
