"""Putting off an evaluation's reads from a GPU, since each would make the host wait for it."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchest.core import nest
from torchest.core.errors import ModelFnError
from torchest.core.logs import warn_once

BUDGET_BYTES = 2**26
_BYTES_PER_TENSOR = 2**10  # torch allocates 512 at least, and the host has its objects


class _Active(threading.local):
    readback: "Readback | None" = None


_active = _Active()


class Later:
    """What `use` will return for the host's copies of `tensors`. It is pickled as that value.

    Attributes:
        tensors: Clones that wait on the device, until they have been read.
    """

    def __init__(
        self, read: Callable[[], None], use: Callable[..., Any], tensors: Sequence[torch.Tensor]
    ) -> None:
        self._read, self._use = read, use
        self.tensors = [
            tensor.detach().to_dense().clone(memory_format=torch.contiguous_format)
            for tensor in tensors
        ]

    def settle(self, copies: Sequence[torch.Tensor]) -> None:
        """Takes the host's copies."""
        self._value, self.tensors = self._use(*copies), []

    def get(self) -> Any:
        """The value. If it is asked for early, the host has to wait."""
        if self.tensors:
            self._read()
        return self._value

    def __reduce__(self) -> tuple[Any, ...]:
        return now, (self.get(),)


def now(value: Any) -> Any:
    """The value of a `Later`. Anything else is returned as it is."""
    return value.get() if isinstance(value, Later) else value


def is_unread(value: Any) -> bool:
    """Whether `now` would have to wait for `value`."""
    return isinstance(value, Later) and bool(value.tensors)


class Readback:
    """Inside its `with` blocks, what metrics want to read from `device` waits for `read`."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._waiting: list[Later] = []
        self._bytes = 0

    def __enter__(self) -> None:
        self._outer, _active.readback = _active.readback, self

    def __exit__(self, *_: object) -> None:
        _active.readback = self._outer

    @property
    def is_full(self) -> bool:
        """Whether what waits takes as much of the device's memory as it should."""
        return self._bytes >= BUDGET_BYTES

    def later(self, use: Callable[..., Any], *tensors: torch.Tensor) -> Later:
        """Has `read` call `use` with the values that `tensors` have now."""
        self._waiting.append(later := Later(self.read, use, tensors))
        self._bytes += sum(tensor.nbytes + _BYTES_PER_TENSOR for tensor in later.tensors)
        return later

    def read(self) -> None:
        """Fetches all that waits in one copy, and uses it in order. A check may raise here."""
        if not (tensors := [tensor for later in self._waiting for tensor in later.tensors]):
            return
        packed = torch.cat([tensor.view(-1).view(torch.uint8) for tensor in tensors]).cpu()
        parts = iter(packed.split([tensor.nbytes for tensor in tensors]))
        for later in self._waiting:
            if later.tensors:  # an earlier call may have got this far, and then raised
                later.settle(
                    [next(parts).clone().view(t.dtype).view(t.shape) for t in later.tensors]
                )
        self._waiting, self._bytes = [], 0


def readback_for(tensor: torch.Tensor) -> Readback | None:
    """Where a read of `tensor` is to wait, or None if it is to be read at once."""
    if tensor.is_cpu or (readback := _active.readback) is None:
        return None
    return readback if tensor.device == readback.device else None


def beside(tensor: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """`tensor` on the device of `other`. A plain copy to a GPU makes the host wait, too."""
    return nest.to_device(tensor, other.device) if readback_for(other) else tensor.to(other.device)


def refuse_if(
    bad: torch.Tensor, message: str, shown: Callable[[], Sequence[torch.Tensor]] = tuple
) -> None:
    """Raises `message`, formatted with the `shown` numbers, if any of `bad` is true."""
    if (readback := readback_for(bad)) is None:
        if bad.any():
            raise ModelFnError(message.format(*shown()))
    elif bad.numel():
        readback.later(lambda bad, *own: refuse_if(bad, message, lambda: own), bad.any(), *shown())


def warn_if(bad: torch.Tensor, logger: str, message: str) -> None:
    """Logs `message`, once in this process, if any of `bad` is true."""
    if (readback := readback_for(bad)) is not None:
        readback.later(lambda bad: warn_if(bad, logger, message), bad.any())
    elif bad.any():
        warn_once(logger, message)
