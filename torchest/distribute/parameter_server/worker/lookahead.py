"""Prefetching the table rows of a later step, in the reply to this step's gradient push.

Most models call a table directly on a leaf of the batch or on one of its columns, perhaps reshaped.
One step reveals which, and the worker reads its next batch before it pushes. Prefetched rows are
used only if their ids match those of the real call.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from torchest.nn.row_access import distinct

Origin = tuple[int, int | None]  # the number of a leaf, and an index into its second axis or None


@dataclass
class Lookup:
    """One call of a table.

    Attributes:
        ids: The distinct ids, sorted by server and then by value.
        inverse: Where in `ids` each of the given ones is.
        rows: The rows of `ids`, once they have been fetched.
    """

    ids: np.ndarray
    inverse: np.ndarray
    rows: torch.Tensor | None = None

    @classmethod
    def of(cls, given: np.ndarray, rows: int) -> "Lookup":
        """The lookup of the flat ids `given`, which `fit` a table of `rows` rows."""
        return cls(*distinct(given.astype(np.int64, copy=False), rows))

    @classmethod
    def within(cls, rows: int, given: np.ndarray) -> "Lookup | None":
        """Like `of`, but None if `given` do not fit."""
        return cls.of(given, rows) if fit(given, rows) else None

    def is_of(self, given: np.ndarray) -> bool:
        """Whether `given` are the ids that this was made from."""
        return self.ids.take(self.inverse).tobytes() == given.astype(np.int64, copy=False).tobytes()


class Lookahead:
    """Predicts the lookups in one table. `plan` makes that of some flat ids, if they are valid."""

    def __init__(self, plan: Callable[[np.ndarray], Lookup | None]) -> None:
        self._plan = plan
        self._origins: set[Origin] = set()  # what the table is called on
        self._misleading: set[Origin] = set()  # those whose prefetched rows once went unused
        self._leaves: Sequence[Any] = ()
        self._expected: dict[Origin, Lookup] = {}

    def expect(self, leaves: Sequence[Any]) -> dict[Origin, Lookup]:
        """The lookups that the batch with `leaves` will need. The caller fills in their rows."""
        expected = {}
        for origin in self._origins:
            given = _ids_at(origin, leaves)
            if given is not None and (lookup := self._plan(given)) is not None:
                expected[origin] = lookup
        return expected

    def begin_step(self, leaves: Sequence[Any], expected: dict[Origin, Lookup]) -> None:
        """Starts the step of the batch with `leaves`, with what `expect` has returned for it."""
        if self._expected:
            self._misleading.update(self._expected)
            self._origins -= self._misleading
        self._leaves, self._expected = leaves, expected

    def take(self, given: np.ndarray) -> Lookup | None:
        """The lookup of `given`, if it was expected."""
        for origin, lookup in self._expected.items():
            if lookup.is_of(given):
                return self._expected.pop(origin)
        return None

    def learn(self, given: np.ndarray) -> None:
        """Records where in this step's batch, if anywhere, the ids `given` are."""
        found = (own for own in _origins_of(given, self._leaves) if own not in self._misleading)
        if len(given) and (origin := next(found, None)):
            self._origins.add(origin)


def fit(ids: np.ndarray, rows: int) -> bool:
    """Whether a table of `rows` rows has all the flat `ids`."""
    return not len(ids) or ids.astype(np.uint64).max() < rows  # a negative id becomes a huge one


def _ids(leaf: Any) -> np.ndarray | None:
    if not isinstance(leaf, torch.Tensor) or leaf.dtype not in (torch.int64, torch.int32):
        return None
    return None if leaf.is_sparse else leaf.numpy(force=True)


def _ids_at(origin: Origin, leaves: Sequence[Any]) -> np.ndarray | None:
    number, column = origin
    if number >= len(leaves) or (ids := _ids(leaves[number])) is None:
        return None
    if column is None:
        return ids.ravel()
    return ids[:, column].ravel() if ids.ndim > 1 and column < ids.shape[1] else None


def _origins_of(given: np.ndarray, leaves: Sequence[Any]) -> Iterator[Origin]:
    for number, leaf in enumerate(leaves):
        if not isinstance(leaf, torch.Tensor):
            continue
        is_whole = leaf.numel() == len(given)
        has_columns = leaf.ndim > 1 and leaf.numel() == len(given) * leaf.shape[1] > 0
        if not (is_whole or has_columns) or (ids := _ids(leaf)) is None:
            continue
        if not is_whole:
            equal = ids.reshape(*ids.shape[:2], -1) == given.reshape(len(ids), 1, -1)
            yield from ((number, int(column)) for column in equal.all((0, 2)).nonzero()[0])
        elif np.array_equal(ids.ravel(), given):
            yield number, None
