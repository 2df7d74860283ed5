"""`EditWatch`: noticing that the user's code has changed a passing copy of the weights."""

from collections.abc import Sequence
from typing import Any

import torch

from torchest.core.checksums import tensor_checksums
from torchest.core.torch_internals import edit_marks

_CHECKSUMMED_EVERY = 100


class EditWatch:
    """Tells whether tensors have been changed in place since `begin`.

    Only a checksum notices a change through `.data`, but it reads every value. So one is taken
    for the `first` calls of `begin`, and then for one in 100.
    """

    def __init__(self, first: int) -> None:
        self.tensors: Sequence[torch.Tensor] = []
        self._first, self._calls = first, 0

    def begin(self, tensors: Sequence[torch.Tensor]) -> None:
        """Watches `tensors` from now on."""
        self.tensors, self._calls = tensors, self._calls + 1
        self._before = self._marks()

    def has_changed(self) -> bool:
        """Whether any of them has."""
        return self._marks() != self._before

    def _marks(self) -> Any:
        if self._calls > self._first and self._calls % _CHECKSUMMED_EVERY:
            return edit_marks(self.tensors)
        named = {str(number): tensor for number, tensor in enumerate(self.tensors)}
        return edit_marks(self.tensors), tensor_checksums(named)
