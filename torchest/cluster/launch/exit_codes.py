"""The exit code that asks a launcher to restart a task."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from torchest.core.errors import PeerLostError


@contextlib.contextmanager
def with_exit_code() -> Iterator[None]:
    """If a `PeerLostError` from the block is never caught, the exit code asks for a restart."""
    try:
        yield
    except PeerLostError:
        if not isinstance(sys.excepthook, _RetryableExit):
            sys.excepthook = _RetryableExit(sys.excepthook)
        raise


class _RetryableExit:
    def __init__(self, show: Any) -> None:
        self._show = show

    def __call__(self, kind: type, error: BaseException, traceback: Any) -> None:
        self._show(kind, error, traceback)
        if isinstance(error, PeerLostError) and not hasattr(sys, "ps1"):
            raise SystemExit(error.exit_code)
