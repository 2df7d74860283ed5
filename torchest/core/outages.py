"""Waiting for storage that does not answer."""

import contextlib
import errno
import functools
import logging
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import tenacity

from torchest.core import progress
from torchest.core.errors import StorageUnavailableError, TorchestError

logger = logging.getLogger(__name__)

F = TypeVar("F", bound=Callable[..., Any])

# What a mounted file system reports while its server is away. Any other error is its answer.
_MOUNT_IS_AWAY = {errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN}
# Each client of a remote store has its own errors for a broken link, so the answers are listed.
_ANSWERS = (FileNotFoundError, FileExistsError, NotADirectoryError, IsADirectoryError)
_MISTAKES = (PermissionError, TypeError, ValueError, LookupError, AttributeError, ImportError)
_REFUSALS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EINVAL, errno.ENOSYS}
_CLIENT_MISTAKES = {  # classes of optional packages
    "AuthenticationException",
    "DefaultCredentialsError",
    "NoCredentialsError",
    "ParamValidationError",
    "PartialCredentialsError",
}

_limits: list[float] = []
_given_up: set[str] = set()  # so that each step of the clean-up does not wait all over again
_thread = threading.local()


@contextlib.contextmanager
def waiting(seconds: float) -> Iterator[None]:
    """Makes every thread of this process wait up to `seconds` for storage, within the block."""
    _limits.append(seconds)
    try:
        yield
    finally:
        _limits.remove(seconds)
        if not _limits:
            _given_up.clear()


@contextlib.contextmanager
def not_waiting() -> Iterator[None]:
    """Makes this thread try each call once, for work that comes round again anyway."""
    before, _thread.tries_once = getattr(_thread, "tries_once", False), True
    try:
        yield
    finally:
        _thread.tries_once = before


def is_mounted(path: str) -> bool:
    """Whether `path` is on a file system that this machine has mounted."""
    return "://" not in path or path.startswith(("file://", "local://"))


def is_outage(error: BaseException, path: str) -> bool:
    """Whether `error`, which a call to the storage of `path` raised, may pass by itself."""
    if is_mounted(path):
        return isinstance(error, OSError) and error.errno in _MOUNT_IS_AWAY
    return isinstance(error, Exception) and not (
        isinstance(error, (*_ANSWERS, *_MISTAKES, NotImplementedError, MemoryError, TorchestError))
        or getattr(error, "errno", None) in _REFUSALS
        or any(kind.__name__ in _CLIENT_MISTAKES for kind in type(error).__mro__)
    )


def retried(function: F) -> F:
    """Repeats `function` through an outage of the storage that its first argument is on."""

    @functools.wraps(function)
    def call(path: Any, *arguments: Any, **options: Any) -> Any:
        if not _limits or getattr(_thread, "tries_once", False):
            return function(path, *arguments, **options)
        name, limit = os.fspath(path), max(_limits)
        store = name.rpartition("://")[0]

        def note(state: tenacity.RetryCallState) -> None:
            progress.tick_waiting()
            if state.attempt_number == 1 and state.outcome is not None:
                message = "%s cannot be reached (%r). Trying again for up to %g s."
                logger.warning(message, name, state.outcome.exception(), limit)

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda error: is_outage(error, name)),
            stop=tenacity.stop_after_delay(0 if store in _given_up else limit),
            wait=tenacity.wait_exponential(0.05, max=2),  # jitter would draw from the job's seed
            before_sleep=note,
        )
        try:
            with not_waiting():  # only the outermost call counts the time
                result = retrying(function, path, *arguments, **options)
        except tenacity.RetryError as failure:
            _given_up.add(store)
            cause = failure.last_attempt.exception()
            raise StorageUnavailableError(
                f"{name} could not be reached for {limit:g} s ({cause!r}). Run the job again when "
                "its storage is back, or raise timeout_secs."
            ) from cause
        _given_up.discard(store)
        return result

    return cast(F, call)
