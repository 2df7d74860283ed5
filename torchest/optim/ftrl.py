"""The FTRL optimizer."""

from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import ParamsT

from torchest.core.errors import ConfigError
from torchest.optim.rowwise import Array, RowwiseOptimizer, Tensors, non_negative


class Ftrl(RowwiseOptimizer):
    """FTRL-Proximal (McMahan et al., 2013), with TensorFlow's arguments and results.

    A weight is recomputed from the optimizer's state whenever it has a gradient, even a zero one,
    so its initial value is lost then. Rows that a sparse gradient leaves out do not change.

    Args:
        params: The parameters, or groups of them.
        lr: The learning rate. While a schedule holds it at 0, nothing changes.
        learning_rate_power: How the rate falls as squared gradients add up: 0 or less.
        initial_accumulator_value: Where the sum of squared gradients starts.
        l1_regularization_strength: Holds weights with little evidence at exactly 0.
        l2_regularization_strength: A penalty that stabilises the weights.
        l2_shrinkage_regularization_strength: A penalty on size, applied through the gradient.
        beta: The paper's beta, which lowers the rate of the first updates.
    """

    _numpy_size = 4096

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.001,
        learning_rate_power: float = -0.5,
        initial_accumulator_value: float = 0.1,
        l1_regularization_strength: float = 0.0,
        l2_regularization_strength: float = 0.0,
        l2_shrinkage_regularization_strength: float = 0.0,
        beta: float = 0.0,
    ) -> None:
        defaults = non_negative(
            lr=lr,
            initial_accumulator_value=initial_accumulator_value,
            l1_regularization_strength=l1_regularization_strength,
            l2_regularization_strength=l2_regularization_strength,
            l2_shrinkage_regularization_strength=l2_shrinkage_regularization_strength,
            beta=beta,
        )
        if not isinstance(learning_rate_power, (int, float)) or not learning_rate_power <= 0:
            raise ConfigError(
                f"learning_rate_power must be a number, 0 or less, but is {learning_rate_power!r}."
            )
        super().__init__(params, {**defaults, "learning_rate_power": learning_rate_power})

    @staticmethod
    def coefficients(group: dict[str, Any]) -> tuple[float, float, float, float]:
        """The power of the accumulator, and the factors of the L1, L2 and shrinkage terms."""
        l2 = 2 * group["l2_regularization_strength"] + group["beta"] / float(group["lr"])
        shrinkage = 2 * group["l2_shrinkage_regularization_strength"]
        return -group["learning_rate_power"], group["l1_regularization_strength"], l2, shrinkage

    def _slots(self, group: dict[str, Any]) -> dict[str, float]:
        return {"accumulator": group["initial_accumulator_value"], "linear": 0.0}

    def _update(self, group: dict[str, Any], grads: Tensors, *weights_and_slots: Tensors) -> None:
        if not (lr := group["lr"]):
            return
        power, l1, l2, shrinkage = self.coefficients(group)
        for grad, weight, accumulator, linear in zip(grads, *weights_and_slots, strict=True):
            before = accumulator.pow(power)
            after = accumulator.addcmul_(grad, grad).pow(power)
            linear.add_(grad).addcmul_(before.sub_(after), weight, value=1 / lr)
            if shrinkage:
                linear.add_(weight, alpha=shrinkage)
            evidence = torch.nn.functional.softshrink(linear, l1) if l1 else linear
            if l2:
                after.add_(l2 * lr)
            elif not group["initial_accumulator_value"]:
                after.masked_fill_(after == 0, torch.inf)  # no gradient yet: 0, and not 0 / 0
            weight.zero_().addcdiv_(evidence, after, value=-lr)

    def _update_arrays(self, group: dict[str, Any], grad: Array, *weight_and_slots: Array) -> None:
        if not (lr := float(group["lr"])):
            return
        power, l1, l2, shrinkage = self.coefficients(group)
        weight, accumulator, linear = weight_and_slots
        before = accumulator**power
        accumulator += grad * grad
        after = accumulator**power
        linear += grad
        linear += (before - after) * (weight / lr)
        if shrinkage:
            linear += shrinkage * weight
        evidence = linear - linear.clip(-l1, l1) if l1 else linear
        if l2:
            after += l2 * lr
        elif not group["initial_accumulator_value"]:
            after = np.where(after == 0, np.inf, after)
        weight[...] = 0 - lr * evidence / after
