"""`GrowingArray`: an array that gains rows without ever being held twice."""

from typing import Any

import numpy as np
import psutil
import torch

_COPIED_BYTES = 2**24  # up to this size it grows by doubling
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class GrowingArray:
    """Rows like those of the tensor `like`, on the CPU. New ones have no defined values.

    A large one reserves as many addresses as the machine has memory. That costs nothing, since the
    kernel provides a page only when it is first written.

    Attributes:
        bits: The rows, as integers of their type's size, since NumPy lacks bfloat16.
        dtype: Their real type.
    """

    def __init__(self, like: torch.Tensor, rows: int = 0) -> None:
        self.dtype = like.dtype
        empty = torch.empty(0, *like.shape[1:], dtype=_BITS[like.itemsize], device="cpu")
        self.bits = self._reserved = empty.numpy()
        self.row_bytes = like.itemsize * like.shape[1:].numel()
        self.resize(rows)

    def resize(self, rows: int) -> None:
        """Keeps the first `rows` rows, or adds to them."""
        if rows > len(self._reserved):
            room = 2 * rows
            if room * self.row_bytes > _COPIED_BYTES:
                room = max(rows, int(0.95 * psutil.virtual_memory().total) // self.row_bytes)
            self._reserved = np.empty((room, *self.bits.shape[1:]), self.bits.dtype)
            self._reserved[: len(self.bits)] = self.bits
        self.bits = self._reserved[:rows]

    def tensor(self) -> torch.Tensor:
        """All rows, in the same memory."""
        return torch.from_numpy(self.bits).view(self.dtype)

    def take(self, rows: np.ndarray) -> torch.Tensor:
        """A copy of some rows."""
        return torch.from_numpy(self.bits.take(rows, axis=0)).view(self.dtype)

    def put(self, rows: np.ndarray, values: torch.Tensor) -> None:
        """Overwrites some rows."""
        if values.dtype is not self.dtype or values.requires_grad or not values.is_cpu:
            values = values.detach().to("cpu", self.dtype)
        self.bits[rows] = values.view(_BITS[values.itemsize]).numpy()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_reserved": self.bits}
