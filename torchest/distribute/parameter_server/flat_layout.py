"""`FlatLayout`: dense parameters travel as a few flat tensors."""

import math
from collections.abc import Sequence

import torch

from torchest.core.torch_internals import foreach
from torchest.distribute.parameter_server.placement import ParameterInfo

_BUFFERED_BYTES = 2**19  # up to this size, one more copy costs less than making a view of each


class FlatLayout:
    """Packs one server's dense parameters into one flat tensor for each dtype.

    If `buffers`, a small model goes through one buffer, whose views are made only once. What `pack`
    and `unpack` return then holds only until the next call of either.
    """

    def __init__(self, parameters: Sequence[ParameterInfo], buffers: bool = False) -> None:
        self.parameters = parameters
        dtypes = [parameter.dtype for parameter in parameters]
        self._groups = [[i for i, d in enumerate(dtypes) if d == t] for t in dict.fromkeys(dtypes)]
        self._sizes = [[math.prod(parameters[i].shape) for i in group] for group in self._groups]
        self._buffer: list[torch.Tensor] = []
        size = sum(math.prod(p.shape) * p.dtype.itemsize for p in parameters)
        if buffers and size <= _BUFFERED_BYTES:
            self._buffer = self.join([torch.zeros(p.shape, dtype=p.dtype) for p in parameters])
            self._views = self.split(self._buffer)

    def join(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Copies `tensors`, one for each parameter, into new flat ones on the CPU."""
        return [torch.cat([tensors[i].reshape(-1) for i in group]).cpu() for group in self._groups]

    def split(self, flats: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """A view into `flats` for each parameter."""
        views: dict[int, torch.Tensor] = {}
        for group, sizes, flat in zip(self._groups, self._sizes, flats, strict=True):
            for i, piece in zip(group, flat.split_with_sizes(sizes), strict=True):
                views[i] = piece.view(self.parameters[i].shape)
        return [views[i] for i in range(len(views))]

    def pack(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """`join`, perhaps into the buffer."""
        if not (self._buffer and tensors[0].is_cpu):
            return self.join(tensors)
        with torch.no_grad():
            foreach("copy_", self._views, tensors)
        return self._buffer

    def unpack(self, flats: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """`split`, perhaps of a copy in the buffer."""
        if not (self._buffer and flats[0].is_cpu):
            return self.split(flats)
        for own, flat in zip(self._buffer, flats, strict=True):
            own.copy_(flat)
        return self._views
