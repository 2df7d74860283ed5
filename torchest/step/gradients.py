"""Arithmetic on the gradients of parameters, dense or sparse."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from torchest.core import torch_internals
from torchest.core.shards import local


def gradients_of(parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """The gradients of those of `parameters` that have one."""
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def scale_(gradients: list[torch.Tensor], factor: Any) -> None:
    """Multiplies each of `gradients` by `factor`, in place."""
    if gradients and (isinstance(factor, torch.Tensor) or factor != 1):
        torch_internals.foreach("mul_", [local(gradient) for gradient in gradients], factor)


def clip_norm_(
    parameters: Sequence[torch.Tensor],
    others: Sequence[torch.Tensor],
    max_norm: float,
    norm: Callable[[list[torch.Tensor]], torch.Tensor],
) -> None:
    """Like `clip_grad_norm_`, for sparse gradients too, and with `others` in the same norm."""
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()  # or a row would count in parts
    values = [g.values() if g.is_sparse else g for g in (*gradients_of(parameters), *others)]
    if values:
        scale_(values, (max_norm / (norm(values) + 1e-6)).clamp(max=1.0))


def backward_zeros(loss: torch.Tensor, parameters: Iterable[torch.Tensor]) -> None:
    """Gives zero gradients wherever `loss` has any, as rows of weight 0 do in a larger batch.

    Scaling the loss would not do: a mean over nothing is NaN, and NaN times zero is still NaN.
    """
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    found = torch.autograd.grad(loss, trainable, allow_unused=True)
    for parameter, gradient in zip(trainable, found, strict=True):
        if gradient is not None:
            parameter.backward(zeros_in_place_of(gradient))


def without_gradient(loss: torch.Tensor) -> torch.Tensor:
    """A root from which backward visits all that is behind `loss`, but brings it no gradient.

    Not even one of 0, which would turn NaN in a mean over nothing.
    """
    root: torch.Tensor = _NoGradient.apply(loss)
    return root


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: torch.Tensor) -> torch.Tensor:
        return loss.new_zeros(())

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> None:
        return None


def zeros_in_place_of(gradient: torch.Tensor) -> torch.Tensor:
    """Zeros like `gradient`. If that is sparse, they are in the same rows."""
    zeros = gradient.clone().coalesce() if gradient.is_sparse else gradient.clone()
    (zeros.values() if zeros.is_sparse else zeros).zero_()
    return zeros
