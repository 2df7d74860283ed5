"""Counting the rows of a user's batch, and slicing it between replicas or into micro-batches."""

from typing import Any, NamedTuple

import numpy as np
import torch

from torchest.core import nest
from torchest.core.errors import InputError, listing
from torchest.data.source import Partition

_FIX = (
    "Use a map-style DataLoader, whose rows each replica collates for itself, or shard the input "
    "in an input_fn that takes input_context, and leave micro_batch_size unset."
)


class BatchLayout(NamedTuple):
    """The number of rows in a batch, and whether it can be sliced.

    Attributes:
        rows: How many there are.
        is_guess: Whether that number is only a guess.
        obstacle: Why the batch cannot be sliced, or None if it can.
    """

    rows: int
    is_guess: bool = False
    obstacle: str | None = None

    def require_sliceable(self) -> None:
        """Raises unless the batch can be sliced."""
        if self.obstacle is not None:
            raise InputError(f"This batch cannot be split: {self.obstacle}. {_FIX}")


def measure(batch: Any, loaded: int | None = None, *, allow_rows: bool = False) -> BatchLayout:
    """The layout of `batch`, which was made from `loaded` rows if that is known.

    With `allow_rows`, an element that holds only single values counts as one row.
    """
    if batch is None:
        return BatchLayout(0)
    if _is_zipped(batch, loaded):
        return BatchLayout(len(batch[0]))
    leaves = [leaf for leaf in nest.field_leaves(batch) if nest.leaf_rows(leaf) is not None]
    counts = {nest.leaf_rows(leaf) or 0 for leaf in leaves}
    if (opaque := _opaque_type(batch, whole=not leaves)) and not leaves:
        obstacle = f"it is a {opaque}, whose rows cannot be counted"
        return BatchLayout(loaded or 1, loaded is None, obstacle)
    if not leaves:
        return BatchLayout(nest.count_rows(batch, strict=not allow_rows))
    if loaded and counts != {loaded} and all(_second_axis(leaf) == loaded for leaf in leaves):
        obstacle = "its rows are on the second axis (pad them with batch_first=True)"
        return BatchLayout(loaded, obstacle=obstacle)
    if len(counts) == 1:
        return BatchLayout(counts.pop(), obstacle=opaque and f"its features are a {opaque}")
    return _uneven(batch, loaded, nest.leaf_rows(leaves[-1]) or 0)


def slice_batch(batch: Any, start: int, stop: int, rows: int | None = None) -> Any:
    """Rows `start` to `stop` of a batch that has `rows`."""
    if _is_zipped(batch, rows):
        return tuple(column[start:stop] for column in batch)
    return nest.slice_rows(batch, start, stop)


def share_of(batch: Any, part: Partition) -> tuple[Any, int, int, int]:
    """One replica's rows of a whole batch, where they start and stop, and the rows of the whole."""
    layout = measure(batch)
    layout.require_sliceable()
    first, last = part.bounds(layout.rows)
    return slice_batch(batch, first, last), first, last, layout.rows


def _uneven(batch: Any, loaded: int | None, last: int) -> BatchLayout:
    """The layout of a batch whose leaves differ in length. The labels' rows count, if known."""
    found = nest.describe_rows(batch)
    found = found or f"they have {listing(map(nest.leaf_rows, nest.field_leaves(batch)), 8)}"
    obstacle = f"its leaves do not have equal numbers of rows, as {found}"
    labels = [x for x in nest.field_leaves(nest.features_and_labels(batch)[1]) if x is not None]
    counts = {nest.leaf_rows(leaf) for leaf in labels}
    if counts == {last} and (loaded in (None, last) or _second_axis(labels[-1]) != loaded):
        return BatchLayout(last, obstacle=obstacle)
    return BatchLayout(loaded or last, loaded is None, obstacle)


def _is_zipped(batch: Any, rows: int | None) -> bool:
    """Whether `batch` is `tuple(zip(*rows))`: columns that are tuples with an item for each row."""
    if type(batch) is not tuple or len(batch) < 2 or any(type(part) is not tuple for part in batch):
        return False
    if len({len(column) for column in batch}) > 1 or rows not in (None, len(batch[0])):
        return False
    if any(len({_kind(item) for item in column}) > 1 for column in batch):
        return False
    # Several inputs with several labels have the same form, but their leaves all have the rows.
    counts = {nest.leaf_rows(leaf) for leaf in nest.field_leaves(batch) if leaf is not None}
    return len(counts) > 1 or None in counts or rows not in (None, *counts)


def _kind(item: Any) -> Any:
    is_array = isinstance(item, (torch.Tensor, np.ndarray))
    return (item.dtype, item.ndim) if is_array else type(item)


def _second_axis(leaf: Any) -> int | None:
    has_it = isinstance(leaf, (torch.Tensor, np.ndarray)) and leaf.ndim > 1
    return leaf.shape[1] if has_it else None


def _opaque_type(batch: Any, whole: bool) -> str | None:
    """The class of an object that stands for all the features, and hides its rows."""
    features = nest.field_leaves(batch if whole else nest.features_and_labels(batch)[0])
    if any(nest.leaf_rows(leaf) is not None for leaf in features):
        return None
    plain = (torch.Tensor, np.ndarray, type(None))
    objects = (leaf for leaf in features if not (np.isscalar(leaf) or isinstance(leaf, plain)))
    return next((type(leaf).__name__ for leaf in objects), None)
