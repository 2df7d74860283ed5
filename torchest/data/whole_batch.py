"""Lets code that pads to the longest row ask for the whole batch, and not one replica's rows."""

import contextlib
import contextvars
from collections.abc import Iterator

_is_partial = contextvars.ContextVar("is_partial", default=False)


class PartialBatchError(Exception):
    """A map was given only some rows of a batch. The pipeline runs it again on all of them."""


def require() -> None:
    """Raises if this is a map that has been given only some rows of its batch."""
    if _is_partial.get():
        raise PartialBatchError


@contextlib.contextmanager
def partial(is_partial: bool) -> Iterator[None]:
    """Tells `require` whether the maps that run within see only some rows of a batch."""
    token = _is_partial.set(is_partial)
    try:
        yield
    finally:
        _is_partial.reset(token)
