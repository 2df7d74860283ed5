"""What a worker has in place of values that are on the servers. Each warns a user who needs one."""

import collections
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from torchest.core.logs import warn_once
from torchest.core.tracebacks import is_users_file
from torchest.nn.embedding import RowlessWeight

# What a weight can answer without its rows. Attributes such as `shape` and `grad` are among them.
_NEED_NO_ROWS = frozenset(
    [
        "__get__",
        "__set__",
        "__len__",
        "dim",
        "size",
        "numel",
        "element_size",
        "is_floating_point",
        "requires_grad_",
    ]
)


def warn_of_remote_state() -> None:
    """Says that an optimizer's state cannot be used on a worker."""
    warn_once(
        __name__,
        "A hook uses an optimizer's state, but that is on the parameter servers. A worker finds it "
        "empty, and a change has no effect. Use MirroredStrategy for this.",
    )


def _warning(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        if is_users_file(sys._getframe(1).f_code.co_filename):  # noqa: SLF001
            warn_of_remote_state()
        return method(*arguments)

    return call


class RemoteState(collections.defaultdict[Any, Any]):
    """The empty `state` of a worker's optimizer. Only the user's code gets a warning."""

    __contains__, __getitem__ = _warning(dict.__contains__), _warning(dict.__getitem__)
    __iter__, keys = _warning(dict.__iter__), _warning(dict.keys)
    values, items = _warning(dict.values), _warning(dict.items)
    get, pop, clear = _warning(dict.get), _warning(dict.pop), _warning(dict.clear)


class ShownWeight(RowlessWeight):
    """A table's weight while it has the table's shape and gradient, but not its values."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ not in _NEED_NO_ROWS:
            warn_once(
                __name__,
                "A hook's before_update uses a table's weight, whose rows are on the parameter "
                "servers. It reads as NaN and cannot be changed. Use only its grad, or use "
                "MirroredStrategy.",
            )
        return nn.Parameter.__torch_function__(func, types, args, kwargs or {})


class GradlessWeight(RowlessWeight):
    """A table's weight in a coordinator's step, where its gradient goes straight to the servers."""

    has_gradient: Callable[[], bool]

    def _read_grad(self) -> Any:
        if self.has_gradient():
            warn_once(
                __name__,
                "A scheduled function uses the grad of a table, but that is None, since only the "
                "servers get it. So clipping or scaling leaves the table out. Scale the loss, or "
                "do it in the optimizer's step.",
            )
        return torch.Tensor.grad.__get__(self)  # type: ignore

    grad = property(_read_grad, torch.Tensor.grad.__set__)  # type: ignore
