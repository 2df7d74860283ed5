"""Showing an error in a user's code without torchest's own frames around it."""

import os
import sysconfig
import traceback

import torch

from torchest.core.errors import TorchestError

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_EXAMPLES = os.path.join(_OURS, "examples")
_TORCH = os.path.dirname(torch.__file__) + os.sep
_PYTHON = sysconfig.get_path("stdlib") + os.sep


def user_traceback(error: BaseException) -> str:
    """The traceback of `error` from the user's first frame on, or all of it if there is none."""
    report = traceback.TracebackException.from_exception(error)
    names = [frame.filename for frame in report.stack]
    ours = [i for i, name in enumerate(names) if _is_ours(name)]
    users = (i for i, name in enumerate(names) if ours and i > ours[0] and _is_users(name))
    del report.stack[: next(users, 0)]
    return "".join(report.format()).rstrip()


def user_line(error: BaseException) -> str:
    """The innermost user frame of `error`, formatted after a newline, or "" if there is none."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if _is_users(f.filename)]
    own = [frame for frame in frames if "site-packages" not in frame.filename] or frames
    return "".join(f"\n{text.rstrip()}" for text in traceback.format_list(own[-1:]))


def describe(error: BaseException) -> str:
    """The message of `error`. One that torchest did not raise gets its type and the user's line."""
    if isinstance(error, TorchestError):
        return str(error)
    return f"{type(error).__name__}: {error}{user_line(error)}"


def _is_ours(filename: str) -> bool:
    return filename.startswith(_OURS) and not filename.startswith(_EXAMPLES)


def _is_users(filename: str) -> bool:
    standard = filename.startswith((_PYTHON, "<frozen")) and "site-packages" not in filename
    plumbing = filename.startswith(_TORCH) or f"{os.sep}click{os.sep}" in filename
    return not (_is_ours(filename) or standard or plumbing)
