"""Reading a table's rows and giving them a gradient, for a backward pass without autograd."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from torchest.nn.embedding import Table, check_ids

_SCANNED_ROWS = 8192  # up to this size, scanning a table costs less than sorting the ids


class UsedRows(NamedTuple):
    """The distinct rows that one call of a table uses.

    Attributes:
        values: A copy of the rows. The padding row, if it is among them, is zeros.
        places: Where in `values` each of the call's ids is.
        set_gradient: Takes the gradient of `values`.
    """

    values: np.ndarray
    places: np.ndarray
    set_gradient: Callable[[np.ndarray], None]


ReadRows = Callable[[Table, np.ndarray], UsedRows]


def read_local_rows(table: Table, ids: np.ndarray) -> UsedRows:
    """The rows of the flat int64 `ids`, from a table on the CPU whose last row is its padding."""
    weight, size = table.weight, table.num_embeddings
    if ids.view(np.uint64).max() >= size:  # as a negative id is, without its sign
        check_ids(torch.from_numpy(ids), size, repr(table))
    rows, places = distinct(ids, size)
    values, count = weight.detach().numpy().take(rows, axis=0), len(rows)
    if rows[-1] == table.padding_idx:
        count -= 1
        values[count] = 0

    def set_gradient(gradient: np.ndarray) -> None:
        sparse = torch.sparse_coo_tensor(
            torch.from_numpy(rows[None, :count]),
            torch.from_numpy(gradient[:count]),
            weight.shape,
            is_coalesced=True,
            check_invariants=False,
        )
        weight.grad = sparse if table.sparse else sparse.to_dense()

    return UsedRows(values, places, set_gradient)


def distinct(ids: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The distinct `ids`, which are below `size`, in order, and where each id is among them."""
    if size > _SCANNED_ROWS:
        rows, places = torch.from_numpy(ids).unique(return_inverse=True)  # faster than NumPy's
        return rows.numpy(), places.numpy()
    is_used, numbers = np.zeros(size, bool), np.empty(size, np.int64)
    is_used[ids] = True
    (rows,) = is_used.nonzero()
    numbers[rows] = np.arange(len(rows))
    return rows, numbers.take(ids)
