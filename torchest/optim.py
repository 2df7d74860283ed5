"""Optimizers that TensorFlow has and torch lacks."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from torchest.core.checks import check_number
from torchest.core.errors import ConfigError

__all__ = ["Ftrl"]

Tensors = list[torch.Tensor]


class EagerOptimizer(torch.optim.Optimizer):
    """An optimizer that can be built, saved and restored without importing torch's compiler.

    torch shields these methods from `torch.compile`, at the cost of an import of over a second.
    """

    add_param_group = inspect.unwrap(torch.optim.Optimizer.add_param_group)
    state_dict = inspect.unwrap(torch.optim.Optimizer.state_dict)
    load_state_dict = inspect.unwrap(torch.optim.Optimizer.load_state_dict)


class RowwiseOptimizer(EagerOptimizer):
    """An optimizer that updates each value alone, so a sparse gradient touches only its rows.

    A subclass gives one rule for dense tensors. For a sparse gradient, the rule sees copies of the
    rows in question, which are then written back.
    """

    def _slots(self, group: dict[str, Any]) -> dict[str, float]:
        """The name and the first value of each tensor that is kept beside a parameter."""
        raise NotImplementedError

    def _update(self, group: dict[str, Any], grads: Tensors, *weights_and_slots: Tensors) -> None:
        """Changes the weights, and then each of their slots, in place."""
        raise NotImplementedError

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Applies the gradients. Returns what `closure` returns, if there is one."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            self._step_group(group)
        return loss

    def _step_group(self, group: dict[str, Any]) -> None:
        slots = self._slots(group)
        operands, gathered = [], []
        for weight in group["params"]:
            if (grad := weight.grad) is None:
                continue
            state = self.state[weight]
            if not state:
                state.update({name: torch.full_like(weight, slots[name]) for name in slots})
            tensors = [weight, *map(state.__getitem__, slots)]
            if grad.is_sparse:
                rows, grad = _rows_and_values(grad)
                wholes, tensors = tensors, [whole.index_select(0, rows) for whole in tensors]
                gathered.append((rows, wholes, tensors))
            operands.append((grad, *tensors))
        if operands:
            self._update(group, *map(list, zip(*operands, strict=True)))
        for rows, wholes, parts in gathered:
            for whole, part in zip(wholes, parts, strict=True):
                whole.index_copy_(0, rows, part)


def _rows_and_values(grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    if grad.sparse_dim() != 1:
        grad = grad.to_dense().to_sparse(1)
    grad = grad.coalesce()  # a row that was looked up twice is updated once, with the sum
    return grad.indices()[0], grad.values()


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
        defaults = {
            "lr": lr,
            "initial_accumulator_value": initial_accumulator_value,
            "l1_regularization_strength": l1_regularization_strength,
            "l2_regularization_strength": l2_regularization_strength,
            "l2_shrinkage_regularization_strength": l2_shrinkage_regularization_strength,
            "beta": beta,
        }
        for name, value in defaults.items():
            check_number(name, value, zero=True)
        if not isinstance(learning_rate_power, (int, float)) or not learning_rate_power <= 0:
            raise ConfigError(
                f"learning_rate_power must be a number, 0 or less, but is {learning_rate_power!r}."
            )
        super().__init__(params, {**defaults, "learning_rate_power": learning_rate_power})

    def _slots(self, group: dict[str, Any]) -> dict[str, float]:
        return {"accumulator": group["initial_accumulator_value"], "linear": 0.0}

    def _update(self, group: dict[str, Any], grads: Tensors, *weights_and_slots: Tensors) -> None:
        if not (lr := group["lr"]):
            return
        power = -group["learning_rate_power"]
        l1 = group["l1_regularization_strength"]
        l2 = 2 * group["l2_regularization_strength"] + group["beta"] / lr
        shrinkage = 2 * group["l2_shrinkage_regularization_strength"]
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
