"""Keeping `torch.compile` out of code that it cannot trace."""

import sys
from collections.abc import Callable
from typing import Any

import torch


def uncompiled(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.disable`, which spares the compiler's import if nothing has used it yet."""
    return torch.compiler.disable(fn) if "torch._dynamo" in sys.modules else fn
