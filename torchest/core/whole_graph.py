"""Telling library code that `model_fn` is being traced, so that it can read no tensor's values."""

import threading
from collections.abc import Callable
from typing import Any

import torch

Call = tuple[Callable[..., Any], tuple[Any, ...]]


class _Postponed(threading.local):
    postponed: list[Call] | None = None


_state = _Postponed()


class whole_graph:
    """A block that traces `model_fn`, or runs its trace. It gives the calls that were postponed."""

    def __enter__(self) -> list[Call]:
        self._before, _state.postponed = _state.postponed, []
        return _state.postponed

    def __exit__(self, *exception: object) -> None:
        _state.postponed = self._before


def is_traced() -> bool:
    """Whether this runs in `whole_graph`."""
    return _state.postponed is not None


def postpone(fn: Callable[..., Any], *arguments: Any) -> None:
    """Has `fn` called after each run of the graph, with the values that `arguments` have now."""
    assert _state.postponed is not None
    _state.postponed.append((fn, tuple(frozen(argument) for argument in arguments)))


def frozen(value: Any) -> Any:
    """`value`, safe from what the rest of the step changes in place."""
    return value.detach().clone() if isinstance(value, torch.Tensor) else value
