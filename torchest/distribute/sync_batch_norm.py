"""BatchNorm over the rows of all replicas, on any device."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchest.core.torch_internals import uncompiled
from torchest.distribute import context, reduction
from torchest.distribute.replica import Replica, running_replica
from torchest.nn.batch_statistics import (
    SYNCHRONIZED,
    TORCH_BATCH_NORMS,
    Moments,
    UsesMoments,
    local_moments,
)
from torchest.step.gradients import without_gradient


def synchronize_batch_norms(model: nn.Module) -> None:
    """Changes the layers in place. Their classes and their `state_dict` stay as they are."""
    for layer in model.modules():
        if isinstance(layer, UsesMoments):
            vars(layer).update({SYNCHRONIZED: True, "moments": _global_moments})
        elif isinstance(layer, TORCH_BATCH_NORMS):
            vars(layer).update({SYNCHRONIZED: True, "forward": functools.partial(_forward, layer)})


def _forward(layer: nn.Module, *args: Any, **keywords: Any) -> Any:
    return uncompiled(_forward_globally)(layer, *args, **keywords)


def _forward_globally(layer: Any, *args: Any, **keywords: Any) -> Any:
    own = nn.BatchNorm1d if type(layer) is nn.SyncBatchNorm else type(layer)  # which needs a GPU
    with _GlobalBatchNorm():
        return own.forward(layer, *args, **keywords)


class _GlobalBatchNorm(TorchFunctionMode):
    """Replaces the call of `batch_norm`, so that a subclass keeps whatever else it does."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return (_batch_norm if func is F.batch_norm else func)(*args, **kwargs or {})


def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if not training:
        return F.batch_norm(input, running_mean, running_var, weight, bias, False, momentum, eps)
    values = input.to(torch.promote_types(input.dtype, torch.float32))
    variance, mean, count = _global_moments(values, [0, *range(2, input.ndim)])
    if count == 1:
        raise ValueError("BatchNorm needs more than one value for each channel, over all replicas.")
    if count and running_mean is not None and running_var is not None:
        running_mean.lerp_(mean.detach().to(running_mean), momentum)
        running_var.lerp_((variance.detach() * count / (count - 1)).to(running_var), momentum)
    shape, scale = (-1, *[1] * (input.ndim - 2)), (variance + eps).rsqrt()
    outputs = (values - mean.view(shape)) * (scale if weight is None else scale * weight).view(
        shape
    )
    return (outputs if bias is None else outputs + bias.view(shape)).to(input.dtype)


def _global_moments(values: Tensor, axes: list[int]) -> Moments:
    variance, mean, count = own = local_moments(values, axes)
    if (replica := _replica()) is None:
        return own
    # In 64 bits, the mean of the squares loses nothing to the square of the mean.
    mean = mean.double()
    sums = count * torch.stack([torch.ones_like(mean), mean, variance + mean.square()])
    if replica.is_standing_in:
        sums = torch.zeros_like(sums)
    sums = reduction.reduce(replica.group, "sum", sums, None, replica.collectives)
    count = int(sums[0, 0].detach())
    if replica.is_standing_in and sums.requires_grad:  # it joins the backward pass, with nothing
        sums.register_hook(lambda own: None if own is None else torch.zeros_like(own))
    if sums.requires_grad and replica.collectives is not None:
        # This handle needs a saved tensor. So under activation checkpointing, a replica without a
        # loss recomputes the layer, and repeats the sum above, when the others do.
        replica.collectives.append(without_gradient(sums.square()))
    mean, square = sums[1:] / max(count, 1)
    return (square - mean.square()).clamp_min(0).to(values.dtype), mean.to(values.dtype), count


def _replica() -> Replica | None:
    """The replica, while it runs `model_fn` together with others. A hook's own calls stay local."""
    frame = context.innermost()
    replica = running_replica(frame.strategy) if frame else None
    return (
        replica if replica and replica.group.size > 1 and replica.collectives is not None else None
    )
