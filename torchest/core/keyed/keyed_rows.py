"""`KeyedRows`: values by id, with each row's age and what has changed since the last save."""

import numpy as np
import torch

from torchest.core.errors import TableFullError
from torchest.core.keyed.growing_array import GrowingArray
from torchest.core.keyed.id_index import MAX_ROWS, IdIndex

VALUES = "values"
_CHANGED, _SAVED = np.int8(1), np.int8(2)
_LAST_SHORT_STEP = 2**31 - 1


def _flat(dtype: torch.dtype, rows: int = 0) -> GrowingArray:
    return GrowingArray(torch.empty(0, dtype=dtype, device="cpu"), rows)


class KeyedRows:
    """The rows are numbered from 0 without gaps. Removing some renumbers others.

    Attributes:
        columns: What each row holds. The column `VALUES` is like the tensor `like`.
    """

    def __init__(self, like: torch.Tensor) -> None:
        self.columns = {VALUES: GrowingArray(like)}
        self._ids, self._last_used = _flat(torch.int64), _flat(torch.int32)
        self._flags, self._removed = _flat(torch.int8), _flat(torch.int64)
        self._index = IdIndex()

    def __len__(self) -> int:
        return len(self._ids.bits)

    @property
    def ids(self) -> np.ndarray:
        """The id of each row."""
        return self._ids.bits

    @property
    def last_used(self) -> np.ndarray:
        """The last step that used each row."""
        return self._last_used.bits

    @property
    def row_bytes(self) -> int:
        """The memory of one row, without the index."""
        return sum(array.row_bytes for array in self._arrays())

    @property
    def nbytes(self) -> int:
        """All its memory."""
        return len(self) * self.row_bytes + self._index.nbytes + self._removed.bits.nbytes

    def find(self, ids: np.ndarray) -> np.ndarray:
        """The row of each of `ids`, or -1."""
        return self._index.find(self.ids, np.ascontiguousarray(ids))

    def add(self, ids: np.ndarray) -> np.ndarray:
        """Makes rows for new and distinct `ids`, and returns their numbers. Fill and touch them."""
        first = len(self)
        if first + len(ids) > MAX_ROWS:
            raise TableFullError(
                f"A process can hold {MAX_ROWS:,} ids of a table. Set max_rows, or use more "
                "parameter servers."
            )
        self._resize(first + len(ids))
        self.ids[first:], self._flags.bits[first:] = ids, _CHANGED
        self._index.add(self.ids, len(ids))
        return np.arange(first, len(self))

    def touch(self, rows: np.ndarray | slice, steps: int | np.ndarray) -> None:
        """Records that `rows` have changed, and which step last used them."""
        if self.last_used.itemsize < 8 and np.abs(steps).max(initial=0) > _LAST_SHORT_STEP:
            short, self._last_used = self.last_used, _flat(torch.int64, len(self))
            self.last_used[:] = short
        self.last_used[rows] = steps
        self._flags.bits[rows] |= _CHANGED

    def remove(self, rows: np.ndarray) -> None:
        """Deletes the distinct `rows`. The last rows move into their places."""
        kept, saved = len(self) - len(rows), self.ids[rows[self._flags.bits[rows] >= _SAVED]]
        self._removed.resize((before := len(self._removed.bits)) + len(saved))
        self._removed.bits[before:] = saved
        stays = np.ones(len(rows), bool)
        stays[rows[rows >= kept] - kept] = False
        moved, holes = kept + stays.nonzero()[0], rows[rows < kept]
        self._index.remove(self.ids, rows, moved, holes)
        for array in self._arrays():
            array.bits[holes] = array.bits[moved]
        self._resize(kept)

    def clear(self) -> None:
        """Deletes all rows, and all columns but `VALUES`."""
        self.remove(np.arange(len(self)))
        self.columns = {VALUES: self.columns[VALUES]}

    def sort_ids(self) -> None:
        """Renumbers the rows in the order of their ids. Their values are not moved along."""
        self.ids.sort()
        self._index.rebuild(self.ids)

    def set_column(self, name: str, like: torch.Tensor) -> GrowingArray:
        """Adds or replaces a column, which the caller fills."""
        self.columns[name] = GrowingArray(like, len(self))
        self.mark_changed()
        return self.columns[name]

    def mark_changed(self) -> None:
        """Makes the next save write all rows."""
        self._flags.bits[:] |= _CHANGED

    def changes(self) -> tuple[np.ndarray, np.ndarray]:
        """Since `mark_saved`: whether each row has changed, and the ids that were removed."""
        return (self._flags.bits & _CHANGED).view(bool), self._removed.bits

    def mark_saved(self) -> None:
        """Records that a checkpoint holds the rows as they are."""
        self._flags.bits[:] = _SAVED
        self._removed.resize(0)

    def _arrays(self) -> list[GrowingArray]:
        return [self._ids, self._last_used, self._flags, *self.columns.values()]

    def _resize(self, rows: int) -> None:
        for array in self._arrays():
            array.resize(rows)
