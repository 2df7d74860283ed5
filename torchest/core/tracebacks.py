"""Telling where an error arose, and showing it without torchest's own frames around it."""

import itertools
import os
import sysconfig
import traceback

import torch

from torchest.core.errors import TorchestError

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_EXAMPLES = os.path.join(_OURS, "examples")
_TORCH = os.path.dirname(torch.__file__) + os.sep
_TORCH_DISTRIBUTED = os.path.join(_TORCH, "distributed")
_DTENSOR = os.path.join(_TORCH_DISTRIBUTED, "tensor")
_FUNCTIONAL_COLLECTIVES = os.path.join(_TORCH_DISTRIBUTED, "_functional_collectives.py")
_COLLECTIVES = (
    os.path.join(_OURS, "cluster", "collectives"),
    os.path.join(_OURS, "distribute", "mirrored", "ddp_reducer.py"),
    _TORCH_DISTRIBUTED,
)
_PYTHON = sysconfig.get_path("stdlib") + os.sep


def user_traceback(error: BaseException) -> str:
    """The traceback of `error` from the user's first frame on, or all of it if there is none."""
    report = traceback.TracebackException.from_exception(error)
    names = [frame.filename for frame in report.stack]
    ours = [i for i, name in enumerate(names) if _is_ours(name)]
    users = (i for i, name in enumerate(names) if ours and i > ours[0] and is_users_file(name))
    del report.stack[: next(users, 0)]
    return "".join(report.format()).rstrip()


def user_line(error: BaseException) -> str:
    """The innermost user frame of `error`, formatted after a newline, or "" if there is none."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if is_users_file(f.filename)]
    own = [frame for frame in frames if "site-packages" not in frame.filename] or frames
    return "".join(f"\n{text.rstrip()}" for text in traceback.format_list(own[-1:]))


def describe(error: BaseException) -> str:
    """The message of `error`. One that torchest did not raise gets its type and the user's line."""
    if isinstance(error, TorchestError):
        return str(error)
    return f"{type(error).__name__}: {error}{user_line(error)}"


def user_place(stack: traceback.StackSummary) -> str:
    """Where a thread is, for a message: its last frame in the user's code, or else in ours."""
    ours = [i for i, frame in enumerate(stack) if _is_ours(frame.filename)]
    frames = (
        [frame for frame in stack[ours[-1] :] if is_users_file(frame.filename)] if ours else stack
    )
    own = [frame for frame in frames if "site-packages" not in frame.filename] or frames
    frame = own[-1] if own else stack[ours[-1]]
    return f"in {frame.name} ({frame.filename}, line {frame.lineno})"


def is_in_collective(stack: traceback.StackSummary) -> bool:
    """Whether a thread is inside a collective, and not in code that a collective's caller runs."""
    for frame in reversed(stack):
        if frame.filename.startswith(_COLLECTIVES):
            return frame.name != "forward"  # DDP calls model_fn through that
        if _is_ours(frame.filename) or is_users_file(frame.filename):
            return False
    return False


def is_raised_by_torch_distributed(error: BaseException) -> bool:
    """Whether `error` arose inside a call of `torch.distributed`, whoever made that call.

    For sharded tensors only their collectives count, which run through torch's dispatcher.
    """
    names = [frame.filename for frame in reversed(traceback.extract_tb(error.__traceback__))]
    inner = list(itertools.takewhile(lambda name: name.startswith(_TORCH), names)) or [""]
    is_direct = inner[0].startswith(_TORCH_DISTRIBUTED) and not inner[0].startswith(_DTENSOR)
    return is_direct or _FUNCTIONAL_COLLECTIVES in inner


def _is_ours(filename: str) -> bool:
    return filename.startswith(_OURS) and not filename.startswith(_EXAMPLES)


def is_users_file(filename: str) -> bool:
    """Whether that file is neither torchest's, torch's nor Python's own."""
    standard = filename.startswith((_PYTHON, "<frozen")) and "site-packages" not in filename
    plumbing = filename.startswith(_TORCH) or f"{os.sep}click{os.sep}" in filename
    return not (_is_ours(filename) or standard or plumbing)
