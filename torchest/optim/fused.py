"""Quicker optimizer steps: one kernel for all of Adam's parameters, and less Python around it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Adam, AdamW, Optimizer

from torchest.core.array_views import ArrayViews
from torchest.core.torch_internals import bare_step, foreach, fused_kernel
from torchest.optim.adagrad import Adagrad
from torchest.optim.ftrl import Ftrl
from torchest.optim.rowwise import RowwiseOptimizer


def prefer_fused(optimizer: Optimizer) -> None:
    """Turns on `fused` for each Adam or AdamW group that sets neither `fused` nor `foreach`."""
    if type(optimizer) not in (Adam, AdamW):  # which refuse sparse gradients anyway
        return
    for group in optimizer.param_groups:
        is_unset = group["fused"] is None and group["foreach"] is None
        plain = not (group["differentiable"] or group["capturable"])
        if is_unset and plain and all(map(_can_fuse, group["params"])):
            group["fused"] = True


def _can_fuse(parameter: torch.Tensor) -> bool:
    return (
        type(parameter) is torch.nn.Parameter
        and parameter.device.type in ("cpu", "cuda")
        and parameter.dtype in (torch.float32, torch.float64)
        and parameter.is_contiguous()
    )


def fast_optimizer_step(optimizer: Optimizer) -> Callable[[], Any]:
    """An equivalent of `optimizer.step` that skips torch's wrapper while nothing needs it.

    torch wraps each step for its hooks, and on a small model the code around a
    fused Adam's kernel takes several times as long as the kernel.
    """
    if (found := bare_step(optimizer)) is None:
        return optimizer.step
    unwrapped_step, is_unobserved = found
    is_adam = type(optimizer) in (Adam, AdamW)
    if isinstance(optimizer, RowwiseOptimizer) and type(optimizer) in (Adagrad, Ftrl):
        unwrapped_step = functools.partial(optimizer.step_with_numpy, ArrayViews())

    def step() -> None:
        if is_adam:
            _align_gradients(optimizer)
        if not is_unobserved():
            optimizer.step()
            return
        groups = optimizer.param_groups
        calls = [_fused_call(group, optimizer.state) for group in groups] if is_adam else [None]
        if None in calls or "found_inf" in vars(optimizer):
            unwrapped_step()
            return
        with torch.no_grad():
            for kernel, tensors, settings in filter(None, calls):
                foreach("add_", tensors[-1], 1)
                kernel(*tensors, **settings)

    return step


def _align_gradients(optimizer: Optimizer) -> None:
    """Gives gradients their parameter's layout. Fused kernels need it, and hooks may change it."""
    for group in optimizer.param_groups:
        for parameter in group["params"] if group["fused"] else ():
            gradient = parameter.grad
            if gradient is not None and not (gradient.is_sparse or gradient.is_contiguous()):
                parameter.grad = torch.empty_like(parameter).copy_(gradient)


def _fused_call(group: dict[str, Any], state: Any) -> tuple[Any, ...] | None:
    """The kernel and its arguments for a group, or None for anything out of the ordinary."""
    parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
    gradients = [parameter.grad for parameter in parameters]
    slots = [state.get(parameter) for parameter in parameters]
    beta1, beta2 = group["betas"]
    ordinary = group["fused"] and not group["amsgrad"] and parameters and all(slots)
    if not ordinary or not all(isinstance(number, float) for number in (group["lr"], beta1, beta2)):
        return None
    dtype, device = parameters[0].dtype, parameters[0].device
    if any(g.is_sparse or g.dtype != dtype or g.device != device for g in gradients):
        return None
    tensors = [[own[name] for own in slots] for name in ("exp_avg", "exp_avg_sq", "step")]
    settings = {name: group[name] for name in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
    kernel = fused_kernel("adamw" if group["decoupled_weight_decay"] else "adam")
    arguments: Any = (parameters, gradients, tensors[0], tensors[1], [], tensors[2])
    return (kernel, arguments, {**settings, "beta1": beta1, "beta2": beta2}) if kernel else None
