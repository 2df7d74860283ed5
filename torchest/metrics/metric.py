"""The base class of metrics, and the two kinds of state of the stock ones: sums and rows."""

import abc
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ParamSpec

import numpy as np
import torch

from torchest.core import nest
from torchest.core.errors import ConfigTypeError, ModelFnError
from torchest.core.whole_graph import frozen, is_traced
from torchest.metrics.readback import beside, now, readback_for, warn_if

P = ParamSpec("P")


class Metric(abc.ABC):
    """A statistic of some rows. Subclass it for a metric of your own."""

    @abc.abstractmethod
    def merge(self, other: Any) -> "Metric":
        """The statistic of this one's rows and `other`'s together."""

    @abc.abstractmethod
    def result(self) -> Any:
        """The metric's value."""


@dataclass(frozen=True, eq=False)
class Sums(Metric):
    """Numbers that add up over rows, and the function that turns the totals into the value."""

    totals: torch.Tensor
    finish: Callable[[torch.Tensor], float]

    def merge(self, other: "Sums") -> "Sums":
        return Sums(self.totals + other.totals.to(self.totals.device), self.finish)

    def result(self) -> float:
        return self.finish(self.totals.cpu())


@dataclass(frozen=True, eq=False)
class CollectedRows(Metric):
    """The rows themselves, in chunks that remember their place in the input."""

    chunks: tuple[tuple[tuple[int, ...], tuple[Any, ...]], ...]
    finish: Callable[..., Any]

    def placed(self, place: tuple[int, ...]) -> "CollectedRows":
        """The same rows, to be sorted at `place`."""
        return replace(self, chunks=tuple((place, values) for _, values in self.chunks))

    def merge(self, other: "CollectedRows") -> "CollectedRows":
        return CollectedRows(self.chunks + other.chunks, self.finish)

    def result(self) -> Any:
        ordered = [values for _, values in sorted(self.chunks, key=lambda chunk: chunk[0])]
        return self.finish(*map(_concatenate, zip(*ordered, strict=True)))


class DeferredMetric(Metric):
    """A call of a metric function, which is made when its result is needed."""

    def __init__(
        self, fn: Callable[..., Metric], args: list[Any], keywords: dict[str, Any]
    ) -> None:
        self._fn, self._args, self._keywords = fn, args, keywords

    def merge(self, other: Any) -> Metric:
        return self._made().merge(other)

    def result(self) -> Any:
        return self._made().result()

    def __getattr__(self, name: str) -> Any:  # for the `merge` of another metric
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._made(), name)

    def _made(self) -> Metric:
        return self._fn(*self._args, **self._keywords)


def deferred_when_traced(fn: Callable[P, Metric]) -> Callable[P, Metric]:
    """Decorates a metric function. Its checks read values, which would break the graph."""

    @functools.wraps(fn)
    def metric(*args: P.args, **keywords: P.kwargs) -> Metric:
        if not is_traced():
            return fn(*args, **keywords)
        return DeferredMetric(
            fn, [frozen(a) for a in args], {k: frozen(v) for k, v in keywords.items()}
        )

    return metric


@deferred_when_traced
def collect(fn: Callable[..., Any], *values: Any) -> Metric:
    """Keeps the rows of each of `values`, and calls `fn` once on all of them, in input order.

    Tensors arrive as NumPy arrays and lists as lists; rows of unequal shapes arrive as a list.
    Use it for non-additive metrics, as in `collect(sklearn.metrics.f1_score, labels, classes)`.
    """
    if not callable(fn) or not values:
        raise ConfigTypeError("collect takes a function and then its values: collect(fn, a, b).")
    if any(nest.leaf_rows(value) is None for value in values):
        raise ModelFnError("Each value for collect must be a tensor, an array or a list of rows.")
    return CollectedRows((((), tuple(map(kept, values))),), fn)


def kept(value: Any) -> Any:
    """A tensor as an array, which `now` gives. Anything else is returned as it is."""
    if not isinstance(value, torch.Tensor):
        return value
    readback = readback_for(value)
    return readback.later(nest.to_numpy, value) if readback else nest.to_numpy(value)


def _concatenate(parts: Sequence[Any]) -> Any:
    parts = [now(part) for part in parts]
    arrays = all(isinstance(part, np.ndarray) for part in parts)
    if arrays and len({part.shape[1:] for part in parts}) == 1:
        return np.concatenate(parts)
    return [row for part in parts for row in part]


def as_values(values: Any) -> torch.Tensor:
    """`values` as a tensor outside any graph."""
    if isinstance(values, (torch.Tensor, np.ndarray)):
        return torch.as_tensor(values).detach()
    tensor = torch.as_tensor(values)  # which would round Python's floats to 32 bits
    return torch.as_tensor(values, dtype=torch.float64) if tensor.is_floating_point() else tensor


def paired(labels: Any, predictions: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Both as tensors of one shape. Broadcasting [n] against [n, 1] would be silently wrong."""
    predicted = as_values(predictions)
    wanted = beside(as_values(labels), predicted)
    if wanted.shape in (predicted.shape[:-1], (*predicted.shape, 1)) and (
        wanted.numel() == predicted.numel()
    ):
        wanted = wanted.reshape(predicted.shape)
    if wanted.shape != predicted.shape:
        raise ModelFnError(
            f"A metric got labels of shape {list(wanted.shape)} and predictions of shape "
            f"{list(predicted.shape)}. They must match: for classes, pass logits.argmax(-1)."
        )
    return wanted, predicted


def weights_like(values: torch.Tensor, weights: Any) -> torch.Tensor:
    """One float64 weight for each of `values`."""
    if weights is None:
        return torch.ones_like(values, dtype=torch.float64)
    given = beside(as_values(weights), values).double()
    warn_if(
        given < 0,
        __name__,
        "A metric got negative weights, with which a share or an area can lie outside 0 to 1. "
        "To leave a row out, give it a weight of 0.",
    )
    shaped = given.squeeze(-1) if given.ndim == values.ndim + 1 else given
    try:
        rows_first = shaped.reshape((*shaped.shape, *[1] * (values.ndim - shaped.ndim)))
        return rows_first.expand(values.shape)
    except RuntimeError:
        raise ModelFnError(
            f"A metric got weights of shape {list(given.shape)} for values of shape "
            f"{list(values.shape)}. Give one weight per row, or one per value."
        ) from None
