"""Quicker optimizer steps: one kernel for all of Adam's parameters, and less Python around it."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Adam, AdamW, Optimizer
from torch.optim import optimizer as torch_optimizer


def prefer_fused(optimizer: Optimizer) -> None:
    """Turns on `fused` for each group of an Adam or AdamW that says nothing about it."""
    if type(optimizer) not in (Adam, AdamW):  # which refuse sparse gradients anyway
        return
    for group in optimizer.param_groups:
        is_open = group["fused"] is None and group["foreach"] is None
        plain = not (group["differentiable"] or group["capturable"])
        if is_open and plain and all(map(_can_fuse, group["params"])):
            group["fused"] = True


def _can_fuse(parameter: torch.Tensor) -> bool:
    return (
        type(parameter) is torch.nn.Parameter
        and parameter.device.type in ("cpu", "cuda")
        and parameter.dtype in (torch.float32, torch.float64)
        and parameter.is_contiguous()
    )


def fast_optimizer_step(optimizer: Optimizer) -> Callable[[], Any]:
    """A function with the effect of `optimizer.step`, less the Python that nothing is using.

    torch wraps each step for its hooks and its profiler, and on a small model the code around a
    fused Adam's kernel takes several times as long as the kernel.
    """
    hooks = (
        optimizer._optimizer_step_pre_hooks,
        optimizer._optimizer_step_post_hooks,
        torch_optimizer._global_optimizer_pre_hooks,
        torch_optimizer._global_optimizer_post_hooks,
    )
    wrapped: Any = type(optimizer).step
    own = vars(optimizer).get("step")  # a scheduler's only checks the order of calls
    if not getattr(wrapped, "hooked", False) or (own and not hasattr(own, "_wrapped_by_lr_sched")):
        return optimizer.step
    is_adam = type(optimizer) in (Adam, AdamW)

    def step() -> None:
        if is_adam:
            _align_gradients(optimizer)
        if any(hooks) or torch.autograd._profiler_enabled():
            optimizer.step()
            return
        calls = (
            [_fused_call(g, optimizer.state) for g in optimizer.param_groups] if is_adam else [None]
        )
        if None in calls or "found_inf" in vars(optimizer):
            wrapped.__wrapped__(optimizer)
            return
        with torch.no_grad():
            for kernel, tensors, settings in filter(None, calls):
                torch._foreach_add_(tensors[-1], 1)
                kernel(*tensors, **settings)

    return step


def _align_gradients(optimizer: Optimizer) -> None:
    """A fused kernel pairs values by address, and a hook may assign a gradient of any layout."""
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
    kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    arguments: Any = (parameters, gradients, tensors[0], tensors[1], [], tensors[2])
    return kernel, arguments, {**settings, "beta1": beta1, "beta2": beta2}
