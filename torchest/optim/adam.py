"""Adam with TensorFlow's defaults and results."""

import math
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from torchest.core.errors import ConfigError
from torchest.optim.rowwise import EagerOptimizer, non_negative


class Adam(EagerOptimizer):
    """TensorFlow's Adam, which adds `epsilon` before it corrects the bias and not after."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
    ) -> None:
        defaults = non_negative(lr=lr, beta_1=beta_1, beta_2=beta_2, epsilon=epsilon)
        if max(beta_1, beta_2) >= 1:
            raise ConfigError(f"beta_1 and beta_2 must be below 1, but are {beta_1} and {beta_2}.")
        super().__init__(params, defaults)

    def _step_group(self, group: dict[str, Any]) -> None:
        for weight in group["params"]:
            if weight.grad is not None:
                self._update(group, weight, weight.grad)

    def _update(self, group: dict[str, Any], weight: torch.Tensor, grad: torch.Tensor) -> None:
        if grad.is_sparse:
            raise NotImplementedError(
                "Adam moves every row on every step: it needs dense gradients."
            )
        state, beta_1, beta_2 = self.state[weight], group["beta_1"], group["beta_2"]
        if not state:
            state.update(step=0, m=torch.zeros_like(weight), v=torch.zeros_like(weight))
        state["step"] += 1
        state["m"].lerp_(grad, 1 - beta_1)
        state["v"].mul_(beta_2).addcmul_(grad, grad, value=1 - beta_2)
        rate = group["lr"] * math.sqrt(1 - beta_2 ** state["step"]) / (1 - beta_1 ** state["step"])
        weight.addcdiv_(state["m"], state["v"].sqrt().add_(group["epsilon"]), value=-rate)
