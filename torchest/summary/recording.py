"""Collecting the summaries that a user's code makes during one step."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from torchest.core.torch_internals import uncompiled
from torchest.core.whole_graph import is_traced, postpone
from torchest.summary import values


class _State(threading.local):
    recorded: dict[str, Any] | None = None


_state = _State()


class recording:
    """Puts the summaries of a `with` block `into` a dict by tag, or drops them if it is None."""

    def __init__(self, into: dict[str, Any] | None) -> None:
        self._into = into

    def __enter__(self) -> None:
        self._before, _state.recorded = _state.recorded, self._into

    def __exit__(self, *exception: object) -> None:
        _state.recorded = self._before


def is_recording() -> bool:
    """Whether a summary made now would be kept. Check it before computing a costly one."""
    return is_traced() or _state.recorded is not None  # a trace serves every step


def scalar(name: str, value: Any) -> None:
    """Records one number, or the value of one of `te.metrics` on this batch."""
    if is_recording():
        _record(values.scalar, name, value)


def histogram(name: str, value: Any) -> None:
    """Records the distribution of a tensor's finite values."""
    if is_recording():
        _record(values.histogram, name, value)


def image(name: str, value: Any, max_outputs: int = 3) -> None:
    """Records an image, [H, W] or [C, H, W], or the first `max_outputs` of [N, C, H, W].

    Floats run from 0 to 1 and integers from 0 to 255. C is 1, 3 or 4.
    """
    if not is_recording():
        return
    if torch.as_tensor(value).ndim != 4:
        _record(values.image, name, value)
        return
    for number, one in enumerate(value[:max_outputs]):
        _record(values.image, f"{name}/{number}", one)


def text(name: str, value: str) -> None:
    """Records text, which TensorBoard shows as Markdown."""
    if is_recording():
        _record(values.text, name, value)


def _record(make: Callable[[str, Any], Any], name: str, value: Any) -> None:
    if is_traced():
        postpone(_record, make, name, value)
    elif _state.recorded is not None:
        _state.recorded[name] = uncompiled(make)(name, value)
