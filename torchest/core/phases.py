"""Naming the parts of a training step, for a profiler. Without one, that costs next to nothing."""

import contextlib
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

Watcher = Callable[[str], AbstractContextManager[Any]]
_UNWATCHED = contextlib.nullcontext()


class _Watching(threading.local):
    watcher: Watcher | None = None


_state = _Watching()


def phase(name: str) -> AbstractContextManager[Any]:
    """The context in which the part `name` of a step runs."""
    return _UNWATCHED if (watcher := _state.watcher) is None else watcher(name)


def watch_phases(watcher: Watcher | None) -> None:
    """Has `watcher` make the context of each phase in this thread from now on."""
    _state.watcher = watcher


def named_in_trace(name: str) -> AbstractContextManager[Any]:
    """The `Watcher` that shows each phase in a trace of `torch.profiler`."""
    return torch.profiler.record_function(name)
