"""Quieting the warnings of torch's C++ code about connections."""

import contextlib
import ctypes
import functools
import os
from pathlib import Path

import torch

_ERROR = 2


@functools.cache
def hide_warnings() -> None:
    """Raises torch's C++ log level to ERROR, unless the user has set `TORCH_CPP_LOG_LEVEL`.

    Its stores and RPC agents warn, with a stack trace, whenever a peer disconnects, even one that
    has finished. We report the failures ourselves. torch reads that variable only on import, and
    has no function for this, so the flag is set directly. Python warnings are not affected.
    """
    if "TORCH_CPP_LOG_LEVEL" not in os.environ:
        for library in (Path(torch.__file__).parent / "lib").glob("libc10.*"):
            with contextlib.suppress(OSError, ValueError):
                flag = ctypes.c_int.in_dll(ctypes.CDLL(str(library)), "FLAGS_caffe2_log_level")
                flag.value = _ERROR
