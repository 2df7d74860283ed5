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

_ONE = torch.ones((), dtype=torch.float32, device="cpu")  # the CPU would wrap a number each time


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
    if isinstance(optimizer, RowwiseOptimizer) and type(optimizer) in (Adagrad, Ftrl):
        unwrapped_step = functools.partial(optimizer.step_with_numpy, ArrayViews())

    def step() -> None:
        (unwrapped_step if is_unobserved() else optimizer.step)()

    def adam_step() -> None:
        calls = [_fused_call(group, optimizer.state) for group in optimizer.param_groups]
        if None in calls or not is_unobserved() or "found_inf" in vars(optimizer):
            _align_gradients(optimizer)
            step()
            return
        with torch.set_grad_enabled(False):  # quicker than no_grad
            for kernel, tensors, settings in filter(None, calls):
                steps = tensors[-1]
                foreach("add_", steps, [_ONE] * len(steps) if steps[0].is_cpu else 1)
                kernel(*tensors, **settings)

    return adam_step if type(optimizer) in (Adam, AdamW) else step


def _align_gradients(optimizer: Optimizer) -> None:
    """Gives gradients their parameter's layout. Fused kernels need it, and hooks may change it."""
    for group in optimizer.param_groups:
        for parameter in group["params"] if group["fused"] else ():
            gradient = parameter.grad
            if gradient is not None and not (gradient.is_sparse or gradient.is_contiguous()):
                parameter.grad = torch.empty_like(parameter).copy_(gradient)


def _fused_call(group: dict[str, Any], state: Any) -> tuple[Any, ...] | None:
    """The kernel and its arguments for a group, or None for anything out of the ordinary."""
    lr, (beta1, beta2) = group["lr"], group["betas"]
    are_numbers = isinstance(lr, float) and isinstance(beta1, float) and isinstance(beta2, float)
    if not (group["fused"] and are_numbers) or group["amsgrad"]:
        return None
    rows, kinds = [], set()
    for parameter in group["params"]:
        if (gradient := parameter.grad) is not None:
            own = state.get(parameter)
            dtype = parameter.dtype
            is_plain = not gradient.is_sparse and gradient.is_contiguous()
            if not (own and is_plain and gradient.dtype is dtype):
                return None
            rows.append((parameter, gradient, own["exp_avg"], own["exp_avg_sq"], own["step"]))
            kinds.add((dtype, gradient.get_device()))
    kernel = fused_kernel("adamw" if group["decoupled_weight_decay"] else "adam")
    if kernel is None or len(kinds) != 1:
        return None
    *tensors, steps = zip(*rows, strict=True)
    settings = {
        "lr": lr,
        "beta1": beta1,
        "beta2": beta2,
        "weight_decay": group["weight_decay"],
        "eps": group["eps"],
        "amsgrad": False,
        "maximize": group["maximize"],
    }
    return kernel, (*tensors, [], steps), settings
