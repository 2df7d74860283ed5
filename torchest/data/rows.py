"""Loading rows one at a time, and joining them into a batch."""

import random
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from torchest.core import nest, seeds
from torchest.core.checksums import batch_checksum
from torchest.core.errors import InputError

_ROW_STRIDE = 0x1E3779B97F4A7C15  # odd, and with bits set throughout
_FEW_ROWS = 4  # seeding for each of these costs less than watching the generators
SAMPLED_ROWS = 64


def call_user(fn: Callable[..., Any], *arguments: Any) -> Any:
    """Calls code of the user's, whose `StopIteration` must not pass for the end of the input."""
    try:
        return fn(*arguments)
    except StopIteration as error:
        raise RuntimeError("A function that loads or maps input raised StopIteration.") from error


class RowLoader:
    """Runs a user's code for each row, with randomness that depends only on the row's place.

    A random augmentation is then the same whichever replica loads the row. Seeding torch takes a
    microsecond, but NumPy and Python take twenty, so those two are seeded per row only for code
    that draws from them. The first batch shows whether it does; code that first draws in a later
    batch has that batch loaded again. Several `threads` are used only for code that draws nothing,
    since they share the generators.
    """

    def __init__(self, threads: int = 1) -> None:
        self._draws: bool | None = None
        self._threads = threads

    def load(
        self, fn: Callable[[Any], Any], keys: Sequence[Any], seed: int, first: int
    ) -> list[Any]:
        """`fn` of each key. They are the rows from `first` on of the batch that has `seed`."""
        if self._threads > 1 and len(keys) > 1:
            return self._load_in_threads(fn, keys, seed, first)

        def load_all(load_row: Callable[[Any], Any], reseed: Callable[[int], None]) -> list[Any]:
            rows = []
            for place, key in enumerate(keys, first + 1):
                reseed((seed + place * _ROW_STRIDE) % 2**63)
                rows.append(load_row(key))
            return rows

        def watched(key: Any) -> Any:
            before, row = _rng_states(), fn(key)
            self._draws = self._draws or _rng_states() != before
            return row

        if len(keys) <= _FEW_ROWS:
            return load_all(fn, seeds.seed_all)
        if self._draws is None:
            self._draws = False
            return load_all(watched, seeds.seed_all)
        if not self._draws:
            before, rows = _rng_states(), load_all(fn, seeds.seed_torch)
            if _rng_states() == before:
                return rows
            self._draws = True
        return load_all(fn, seeds.seed_all)

    def _load_in_threads(
        self, fn: Callable[[Any], Any], keys: Sequence[Any], seed: int, first: int
    ) -> list[Any]:
        before = torch.get_rng_state(), _rng_states()
        with ThreadPoolExecutor(self._threads, "torchest-map") as pool:
            rows = list(pool.map(fn, keys))
        if torch.equal(torch.get_rng_state(), before[0]) and _rng_states() == before[1]:
            return rows
        self._threads = 1
        return self.load(fn, keys, seed, first)


def _rng_states() -> tuple[Any, ...]:
    state: Any = np.random.get_state()
    return random.getstate(), state[1][0], *state[2:]


def spaced_rows(count: int) -> np.ndarray:
    """The numbers of a few rows that are spread evenly over `count`."""
    return np.linspace(0, count - 1, min(count, SAMPLED_ROWS)).astype(np.int64)


def identity_of(count: int | None, samples: Sequence[Any]) -> str:
    """The identity of `count` rows in memory, from some of them.

    Floats are rounded, since data that is computed anew on other hardware is still the same data.
    """

    def rounded(leaf: Any) -> Any:
        is_float = isinstance(leaf, torch.Tensor) and leaf.is_floating_point()
        return leaf.bfloat16() if is_float else leaf

    rows = tuple(nest.map_fields(rounded, nest.to_tensors(nest.as_batch(s))) for s in samples)
    return f"{count}-{batch_checksum(rows, sampled=True):08x}"


def copied(element: Any) -> Any:
    """A copy of the structure, the tensors, the arrays and the lists of `element`."""

    def copy(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.clone()
        if type(leaf) is list:
            return list(map(copied, leaf)) if leaf and not np.isscalar(leaf[0]) else leaf.copy()
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf

    return nest.map_stored(copy, element)


def split_rows(batch: Any) -> list[Any]:
    """The rows of a batch, as views of it. A leaf without rows goes into each."""
    size, columns = nest.count_rows(batch), nest.leaves(batch)
    columns = [[leaf] * size if nest.leaf_rows(leaf) is None else list(leaf) for leaf in columns]
    values = (leaf for row in zip(*columns, strict=True) for leaf in row)
    return [nest.map_leaves(lambda _: next(values), batch) for _ in range(size)]


def _stack(rows: Sequence[Any]) -> Any:
    first = rows[0]
    if isinstance(first, (torch.Tensor, np.ndarray)) and any(r.shape != first.shape for r in rows):
        shapes = sorted({tuple(row.shape) for row in rows})
        raise InputError(
            f"Rows of shapes {shapes[0]} and {shapes[-1]} cannot be stacked into a batch. "
            "Pad them, as padded_batch does, or give them as lists to keep them ragged."
        )
    if isinstance(first, np.ndarray) and first.dtype.kind in "OSU":
        return np.stack(rows)
    if isinstance(first, (torch.Tensor, np.ndarray, np.number, np.bool_, int, float)):
        return default_collate(list(rows))
    return list(rows)


def collate(rows: Sequence[Any], stack: Callable[[Sequence[Any]], Any] = _stack) -> Any:
    """Joins rows as torch does, except that a list in a row stays that row's: it is ragged.

    torch would transpose it, and would also turn tuples, which are structure here, into lists.
    """
    return _collate([nest.as_batch(row) for row in rows], stack)


def _collate(rows: Sequence[Any], stack: Callable[[Sequence[Any]], Any]) -> Any:
    first = rows[0]
    is_nested = isinstance(first, Mapping | tuple)
    if len(set(map(type, rows))) > 1 or (is_nested and len(set(map(len, rows))) > 1):
        _check_alike(rows)
    if isinstance(first, Mapping):
        try:
            return {key: _collate([row[key] for row in rows], stack) for key in first}
        except KeyError:
            _check_alike(rows)
            raise
    if isinstance(first, tuple):
        columns = zip(*rows, strict=True)
        return nest.rebuild_tuple(first, [_collate(column, stack) for column in columns])
    return None if first is None else stack(rows)


def _check_alike(rows: Sequence[Any]) -> None:
    """Refuses rows that differ at their outermost level of structure."""

    def outline(row: Any) -> Any:
        if isinstance(row, Mapping):
            return row.keys()
        return len(row) if isinstance(row, tuple) else "a value"

    def described(row: Any) -> str:
        if isinstance(row, Mapping):
            return f"the keys {list(row)!r:.200}"
        return f"a tuple of {len(row)}" if isinstance(row, tuple) else f"{row!r:.60}"

    expected = outline(first := rows[0])
    for row in rows:
        if outline(row) != expected or (first is None and row is not None):
            raise InputError(
                f"One row of a batch has {described(first)} where another has {described(row)}. "
                "Give every row the same structure, with a default for what is missing."
            )
