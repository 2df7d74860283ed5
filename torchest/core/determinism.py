"""Turning on torch's deterministic kernels for the length of a job."""

import contextlib
import os
import re
import threading
from collections.abc import Iterator

import torch

from torchest.core.errors import ModelFnError
from torchest.core.torch_internals import compiler_determinism_preserved

_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"
_NO_KERNEL = re.compile(r"(.+) does not have a deterministic implementation")


class _SharedSettings:
    """The settings are the whole process's, so the last job to leave puts them back."""

    def __init__(self) -> None:
        self._lock, self._jobs, self._undo = threading.Lock(), 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._jobs:
                self._take_over()
            torch.use_deterministic_algorithms(True)  # the compiler has a flag for each thread
            self._jobs += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._jobs -= 1
            if not self._jobs:
                self._undo.close()

    def _take_over(self) -> None:
        undo, cudnn = self._undo, torch.backends.cudnn
        undo.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        undo.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
        cudnn.benchmark = False  # it picks kernels by timing them
        if _WORKSPACE not in os.environ:
            undo.callback(os.environ.pop, _WORKSPACE, None)
            os.environ[_WORKSPACE] = ":4096:8"


_settings = _SharedSettings()


@contextlib.contextmanager
def deterministic_kernels(enabled: bool) -> Iterator[None]:
    """If `enabled`, the block may use only kernels that give the same bits every time."""
    if not enabled:
        yield
        return
    try:
        with compiler_determinism_preserved(), _settings:
            yield
    except RuntimeError as error:
        if not (found := _NO_KERNEL.search(str(error))):
            raise
        raise ModelFnError(
            f"RunConfig has deterministic=True, but torch has no deterministic kernel for "
            f"{found[1]}. Use another operation, or set deterministic=False."
        ) from error
