"""NumPy's views of tensors. On a few thousand values, its calls cost a fraction of torch's."""

import weakref

import numpy as np
import torch


class ArrayViews:
    """Called with a tensor on the CPU, returns an array that shares its memory.

    An array is kept for as long as its tensor, so this is for parameters and optimizers' slots.
    """

    def __init__(self) -> None:
        self._known: dict[int, tuple[int, np.ndarray, object]] = {}

    def __call__(self, tensor: torch.Tensor) -> np.ndarray:
        known = self._known.get(key := id(tensor))
        if known is None or known[0] != tensor.data_ptr():
            owner = weakref.ref(self)
            watcher = weakref.ref(tensor, lambda _: _forget(owner(), key))
            known = self._known[key] = tensor.data_ptr(), tensor.detach().numpy(), watcher
        return known[1]


def _forget(views: ArrayViews | None, key: int) -> None:
    if views is not None:
        del views._known[key]  # noqa: SLF001
