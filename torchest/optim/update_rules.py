"""The updates of the common optimizers as pure functions, which can be compiled into a step.

The settings arrive as tensors, so that a schedule needs no new compilation. A rule may branch only
on whether a setting is 0.
"""

import abc
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchest.optim.adagrad import Adagrad
from torchest.optim.ftrl import Ftrl

Group = dict[str, Any]
Settings = Mapping[str, Any]  # a tensor for each setting, or None for one that is 0


class UpdateRule(abc.ABC):
    """One kind of optimizer.

    Attributes:
        takes_sparse: Whether it leaves alone the rows that a sparse gradient does not have.
    """

    takes_sparse = False

    @abc.abstractmethod
    def settings(self, group: Group) -> dict[str, float] | None:
        """The numbers that `apply` needs, or None if it does not cover `group`."""

    @abc.abstractmethod
    def first_state(self, group: Group, weight: Tensor) -> dict[str, Tensor]:
        """The slots that the optimizer would make for `weight`, by its own names."""

    @abc.abstractmethod
    def apply(self, its: Settings, grad: Tensor, weight: Tensor, *slots: Tensor) -> list[Tensor]:
        """The new values of `weight` and of `slots`."""


class _SGD(UpdateRule):
    def settings(self, group: Group) -> dict[str, float] | None:
        is_covered = not (group["dampening"] or group["differentiable"])
        names = "lr", "momentum", "nesterov", "weight_decay", "maximize"
        return _numbers(group, names) if is_covered else None

    def first_state(self, group: Group, weight: Tensor) -> dict[str, Tensor]:
        return {"momentum_buffer": torch.zeros_like(weight)} if group["momentum"] else {}

    def apply(self, its: Settings, grad: Tensor, weight: Tensor, *slots: Tensor) -> list[Tensor]:
        grad = grad if its["maximize"] is None else -grad
        if its["weight_decay"] is not None:
            grad = grad + its["weight_decay"] * weight
        if not slots:
            return [weight - its["lr"] * grad]
        velocity = its["momentum"] * slots[0] + grad
        direction = velocity if its["nesterov"] is None else grad + its["momentum"] * velocity
        return [weight - its["lr"] * direction, velocity]


class _Adam(UpdateRule):
    def settings(self, group: Group) -> dict[str, float] | None:
        if group["amsgrad"] or group["differentiable"] or not all(group["betas"]):
            return None
        found = _numbers(group, ("lr", "eps", "weight_decay", "decoupled_weight_decay", "maximize"))
        found["beta1"], found["beta2"] = map(float, group["betas"])
        return found if found["eps"] else None

    def first_state(self, group: Group, weight: Tensor) -> dict[str, Tensor]:
        moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
        return {"step": weight.new_zeros((), dtype=torch.float32), **moments}

    def apply(self, its: Settings, grad: Tensor, weight: Tensor, *slots: Tensor) -> list[Tensor]:
        (step, mean, square), beta1, beta2 = slots, its["beta1"], its["beta2"]
        grad, step = grad if its["maximize"] is None else -grad, step + 1
        if its["weight_decay"] is not None and its["decoupled_weight_decay"] is not None:
            weight = weight * (1 - its["lr"] * its["weight_decay"])
        elif its["weight_decay"] is not None:
            grad = grad + its["weight_decay"] * weight
        mean = mean + (1 - beta1) * (grad - mean)
        square = beta2 * square + (1 - beta2) * grad * grad
        # Written with exp, these two are worked out once, and not again for each value.
        rate = its["lr"] / (1 - (beta1.log() * step).exp())
        correction = (1 - (beta2.log() * step).exp()).rsqrt()
        return [
            weight - rate * mean / (square.sqrt() * correction + its["eps"]),
            step,
            mean,
            square,
        ]


class _Adagrad(UpdateRule):
    takes_sparse = True

    def settings(self, group: Group) -> dict[str, float] | None:
        return _numbers(group, ("lr", "epsilon")) if group["epsilon"] else None

    def first_state(self, group: Group, weight: Tensor) -> dict[str, Tensor]:
        return {"accumulator": torch.full_like(weight, group["initial_accumulator_value"])}

    def apply(self, its: Settings, grad: Tensor, weight: Tensor, *slots: Tensor) -> list[Tensor]:
        accumulator = slots[0] + grad * grad
        return [weight - its["lr"] * grad / (accumulator.sqrt() + its["epsilon"]), accumulator]


class _Ftrl(UpdateRule):
    takes_sparse = True

    def settings(self, group: Group) -> dict[str, float] | None:
        if not group["lr"] or group["learning_rate_power"] != -0.5:
            return None
        _, l1, l2, shrinkage = Ftrl.coefficients(group)
        return {"lr": float(group["lr"]), "l1": l1, "l2": l2, "shrinkage": shrinkage}

    def first_state(self, group: Group, weight: Tensor) -> dict[str, Tensor]:
        accumulator = torch.full_like(weight, group["initial_accumulator_value"])
        return {"accumulator": accumulator, "linear": torch.zeros_like(weight)}

    def apply(self, its: Settings, grad: Tensor, weight: Tensor, *slots: Tensor) -> list[Tensor]:
        accumulator, lr = slots[0] + grad * grad, its["lr"]
        linear = slots[1] + grad + (slots[0].sqrt() - accumulator.sqrt()) * weight / lr
        if its["shrinkage"] is not None:
            linear = linear + its["shrinkage"] * weight
        evidence = linear if its["l1"] is None else linear - linear.clamp(-its["l1"], its["l1"])
        scale = accumulator.sqrt() if its["l2"] is None else accumulator.sqrt() + its["l2"] * lr
        return [torch.where(scale == 0, 0, -lr * evidence / scale), accumulator, linear]


RULES: dict[type, UpdateRule] = {
    torch.optim.SGD: _SGD(),
    torch.optim.Adam: _Adam(),
    torch.optim.AdamW: _Adam(),
    Adagrad: _Adagrad(),
    Ftrl: _Ftrl(),
}


def _numbers(group: Group, names: tuple[str, ...]) -> dict[str, float]:
    return {name: float(group[name]) for name in names}
