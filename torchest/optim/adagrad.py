"""Adagrad with TensorFlow's defaults and results."""

from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import ParamsT

from torchest.core.torch_internals import foreach, fused_kernel
from torchest.optim.rowwise import Array, RowwiseOptimizer, Tensors, non_negative

_PLAIN: dict[str, Any] = {"lr_decay": 0.0, "weight_decay": 0.0, "maximize": False}
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_STEP = torch.ones((), dtype=torch.float32, device="cpu")


class Adagrad(RowwiseOptimizer):
    """Adagrad with TensorFlow's defaults. On sparse gradients it is faster than torch's."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.001,
        initial_accumulator_value: float = 0.1,
        epsilon: float = 1e-7,
    ) -> None:
        defaults = non_negative(
            lr=lr, initial_accumulator_value=initial_accumulator_value, epsilon=epsilon
        )
        super().__init__(params, defaults)

    def _slots(self, group: dict[str, Any]) -> dict[str, float]:
        return {"accumulator": group["initial_accumulator_value"]}

    def _update(self, group: dict[str, Any], grads: Tensors, *weights_and_slots: Tensors) -> None:
        weights, accumulators = weights_and_slots
        lr, epsilon = group["lr"], group["epsilon"]
        kernel, tensors = fused_kernel("adagrad"), (*weights, *grads, *accumulators)
        if kernel and all(
            t.is_cpu and t.is_contiguous() and type(t) in _PLAIN_TENSORS for t in tensors
        ):
            # One call in place of four for each parameter. Without decay, the step is not used.
            steps = [_STEP] * len(weights)
            kernel(weights, grads, accumulators, steps, lr=lr, eps=epsilon, **_PLAIN)
            return
        foreach("addcmul_", accumulators, grads, grads)
        roots = [accumulator.sqrt() for accumulator in accumulators]
        foreach("add_", roots, epsilon)
        foreach("addcdiv_", weights, grads, roots, value=-lr)

    def _update_arrays(self, group: dict[str, Any], grad: Array, *weight_and_slots: Array) -> None:
        weight, accumulator = weight_and_slots
        accumulator += grad * grad
        weight -= float(group["lr"]) * grad / (np.sqrt(accumulator) + group["epsilon"])
