"""The state of a metric that compares the rows within each group: the rows, with their keys."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from torchest.core import nest
from torchest.core.errors import ModelFnError
from torchest.metrics.metric import Metric, kept
from torchest.metrics.readback import now


class Ranking(NamedTuple):
    """Rows, sorted by group and then from the highest score down.

    Attributes:
        groups: The number of each row's group, from 0.
        ties: A number for each run of equal scores within a group, from 0.
    """

    groups: np.ndarray
    ties: np.ndarray
    labels: np.ndarray
    weights: np.ndarray


class _Batch(NamedTuple):
    keys: Any  # one for each row
    values: Any  # labels, scores and weights, as [3, rows * values in a row]


@dataclass(frozen=True, eq=False)
class GroupRows(Metric):
    """All rows, since any group may have more of them in another batch.

    Attributes:
        tree: A batch, or a pair of trees. Merging thus copies nothing.
        finish: Turns the rows whose weight is not 0 into the value.
    """

    tree: Any = field(repr=False)
    finish: Callable[[Ranking], float]

    @classmethod
    def of(
        cls,
        groups: Any,
        labels: torch.Tensor,
        scores: torch.Tensor,
        weight: torch.Tensor,
        finish: Callable[[Ranking], float],
    ) -> "GroupRows":
        """The rows of one batch. The three tensors have one shape."""
        keys = _keys(groups)
        shape = tuple(keys.shape[:-1] if keys.shape[1:][-1:] == (1,) else keys.shape)
        if not shape or shape != scores.shape[: len(shape)]:
            raise ModelFnError(
                f"A metric got groups of shape {list(keys.shape)} for values of shape "
                f"{list(scores.shape)}. Give one key per row, or one per value."
            )
        values = torch.stack([labels.double(), scores.double(), weight]).flatten(1)
        return cls(_Batch(kept(keys.reshape(math.prod(shape))), kept(values)), finish)

    def merge(self, other: "GroupRows") -> "GroupRows":
        return GroupRows((self.tree, other.tree), self.finish)

    def result(self) -> float:
        keys, (labels, scores, weights) = self._joined()
        if not len(keys):
            return math.nan
        groups = _numbered(keys)
        order = np.lexsort((-scores, groups))
        groups, scores = groups[order], scores[order]
        ties = np.r_[False, (groups[1:] != groups[:-1]) | (scores[1:] != scores[:-1])].cumsum()
        return self.finish(Ranking(groups, ties, labels[order], weights[order]))

    def __reduce__(self) -> tuple[Any, ...]:  # pickle would recurse as deep as the tree is
        return GroupRows, (self._joined(), self.finish)

    def _batches(self) -> Iterator[_Batch]:
        waiting = [self.tree]
        while waiting:
            if isinstance(tree := waiting.pop(), _Batch):
                yield _Batch(now(tree.keys), now(tree.values))
            else:
                waiting += tree

    def _joined(self) -> _Batch:
        """The values whose weight is not 0, each with its own key."""
        batches = [batch for batch in self._batches() if batch.values.size]
        if not batches:
            return _Batch(np.empty(0, np.int64), np.empty((3, 0)))
        if len({batch.keys.dtype for batch in batches}) > 1:
            raise ModelFnError(
                "A metric got integers as the groups of some batches, and text for others. Give "
                "all in one type."
            )
        keys = np.concatenate([own.repeat(values.shape[1] // len(own)) for own, values in batches])
        values = np.concatenate([batch.values for batch in batches], axis=1)
        counted = values[2] != 0
        return _Batch(keys[counted], values[:, counted])


def _keys(groups: Any) -> torch.Tensor | np.ndarray:
    """A copy of `groups`, as int64 or as `str` objects."""
    if isinstance(groups, torch.Tensor) and not groups.is_floating_point():
        return groups.to(torch.int64, copy=True)
    if isinstance(groups, np.ndarray) and groups.dtype.kind in "bi":
        return groups.astype(np.int64)
    array = np.array(groups.tolist() if hasattr(groups, "tolist") else groups, object)
    types = set(map(type, array.flat))
    if types and all(issubclass(kind, (str, bytes)) for kind in types):
        return nest.object_array(list(map(_text, array.flat))).reshape(array.shape)
    if all(issubclass(kind, (int, np.integer)) for kind in types):
        try:
            return np.array(list(map(int, array.flat)), np.int64).reshape(array.shape)
        except OverflowError:
            raise ModelFnError("A group's key is beyond int64. Give the keys as text.") from None
    raise ModelFnError(
        "The groups of a metric must be integers or text, but hold "
        f"{' and '.join(sorted(kind.__name__ for kind in types))}. Give each row one key, and read "
        "ids as int64 from the start, since floats round large ones."
    )


def _text(key: str | bytes) -> str:
    return key.decode("utf-8", "surrogateescape") if isinstance(key, bytes) else key


def _numbered(keys: np.ndarray) -> np.ndarray:
    """The place of each key among the distinct ones, sorted."""
    if keys.dtype != object:
        return np.unique(keys, return_inverse=True)[1]
    places = {key: place for place, key in enumerate(sorted(set(keys)))}
    return np.fromiter(map(places.__getitem__, keys), np.int64, len(keys))
