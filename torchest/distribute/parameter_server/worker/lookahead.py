"""Prefetching the table rows of the next step, in the reply to this step's gradient push.

Most models call a table directly on a leaf of the batch, perhaps reshaped. One step reveals which
leaf, and the worker reads its next batch before it pushes. Prefetched rows are used only if their
ids match those of the real call.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch


@dataclass
class Lookup:
    """One call of a table.

    Attributes:
        ids: The distinct ids, sorted.
        inverse: Where in `ids` each of the given ones is.
        rows: The rows of `ids`, once they have been fetched.
    """

    ids: np.ndarray
    inverse: np.ndarray
    rows: torch.Tensor | None = None

    @classmethod
    def of(cls, given: np.ndarray) -> "Lookup":
        """The lookup of the flat ids `given`."""
        ids, inverse = torch.from_numpy(given).unique(return_inverse=True)  # faster than NumPy's
        return cls(ids.numpy().astype(np.int64, copy=False), inverse.numpy())

    def fits(self, rows: int) -> bool:
        """Whether a table of `rows` rows has all the ids."""
        return not len(self.ids) or (self.ids[0] >= 0 and self.ids[-1] < rows)

    def is_of(self, given: np.ndarray) -> bool:
        """Whether `given` are the ids that this was made from."""
        return np.array_equal(self.ids[self.inverse], given)


def flat_ids(leaf: Any) -> np.ndarray | None:
    """The values of a tensor of integers, in one axis. None for any other leaf."""
    if not isinstance(leaf, torch.Tensor) or leaf.dtype not in (torch.int64, torch.int32):
        return None
    return None if leaf.is_sparse else leaf.numpy(force=True).ravel()


class Lookahead:
    """Predicts the next lookups in one table, which has `rows` rows."""

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._sources: set[int] = set()  # the indices of the leaves that the table is called on
        self._misleading: set[int] = set()  # leaves whose prefetched rows once went unused
        self._expected: dict[int, Lookup] = {}

    def expect(self, leaves: Sequence[Any]) -> list[Lookup]:
        """The lookups that the batch with `leaves` will need. The caller fills in their rows."""
        self._misleading.update(self._expected)
        self.drop()
        for number in self._sources - self._misleading:
            given = flat_ids(leaves[number]) if number < len(leaves) else None
            if given is not None and (lookup := Lookup.of(given)).fits(self._rows):
                self._expected[number] = lookup
        return list(self._expected.values())

    def drop(self) -> None:
        """Discards the prefetched rows, which are now stale."""
        self._expected = {}

    def take(self, given: np.ndarray) -> Lookup | None:
        """The lookup of `given`, if it was expected."""
        for number, lookup in self._expected.items():
            if lookup.is_of(given):
                return self._expected.pop(number)
        return None

    def learn(self, given: np.ndarray, leaves: Sequence[Any]) -> None:
        """Records which of a batch's `leaves`, if any, holds the ids `given`."""
        for number, leaf in enumerate(leaves):
            is_as_long = isinstance(leaf, torch.Tensor) and leaf.numel() == len(given) > 0
            if is_as_long and np.array_equal(flat_ids(leaf), given):  # type: ignore[arg-type]
                self._sources.add(number)
                return
