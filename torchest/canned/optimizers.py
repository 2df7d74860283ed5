"""The optimizers that ready-made estimators know by name, with TensorFlow's results."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import ParamsT

from torchest.core.callables import UserFn
from torchest.core.checks import check_choice, check_number
from torchest.core.errors import ConfigError, ConfigTypeError, ModelFnError, suggest
from torchest.distribute.embedding import Table
from torchest.optim import EagerOptimizer, Ftrl, RowwiseOptimizer, Tensors

OptimizerSpec = str | Mapping[str, Any] | Callable[..., torch.optim.Optimizer]

_PLAIN: dict[str, Any] = {"lr_decay": 0.0, "weight_decay": 0.0, "maximize": False}


class Adagrad(RowwiseOptimizer):
    """Adagrad with TensorFlow's defaults. On sparse gradients it is faster than torch's."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.001,
        initial_accumulator_value: float = 0.1,
        epsilon: float = 1e-7,
    ) -> None:
        defaults = {
            "lr": lr,
            "initial_accumulator_value": initial_accumulator_value,
            "epsilon": epsilon,
        }
        for name, value in defaults.items():
            check_number(name, value, zero=True)
        super().__init__(params, defaults)

    def _slots(self, group: dict[str, Any]) -> dict[str, float]:
        return {"accumulator": group["initial_accumulator_value"]}

    def _update(self, group: dict[str, Any], grads: Tensors, *weights_and_slots: Tensors) -> None:
        weights, accumulators = weights_and_slots
        lr, epsilon = group["lr"], group["epsilon"]
        if all(t.is_cpu and t.is_contiguous() for t in (*weights, *grads, *accumulators)):
            # One call in place of four for each parameter. Without decay, the step is not used.
            steps = [torch.ones((), dtype=torch.float32)] * len(weights)
            torch._fused_adagrad_(weights, grads, accumulators, steps, lr=lr, eps=epsilon, **_PLAIN)
            return
        torch._foreach_addcmul_(accumulators, grads, grads)
        roots = torch._foreach_sqrt(accumulators)
        torch._foreach_add_(roots, epsilon)
        torch._foreach_addcdiv_(weights, grads, roots, -lr)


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
        defaults = {"lr": lr, "beta_1": beta_1, "beta_2": beta_2, "epsilon": epsilon}
        for name, value in defaults.items():
            check_number(name, value, zero=True)
        if max(beta_1, beta_2) >= 1:
            raise ConfigError(f"beta_1 and beta_2 must be below 1, but are {beta_1} and {beta_2}.")
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure and closure()
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(group, weight, weight.grad)
        return loss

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


_NAMED: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "Adagrad": Adagrad,
    "Adam": Adam,
    "Ftrl": Ftrl,
    "RMSProp": functools.partial(torch.optim.RMSprop, lr=0.001, alpha=0.9, eps=1e-7),
    "SGD": functools.partial(torch.optim.SGD, lr=0.01),
}


class OptimizerFactory:
    """Builds the optimizer for one part of a model.

    Args:
        role: The argument that `given` came from.
        given: A name, a dict of a name as its `type` and options, or a factory as for `Estimator`.
        lr: The rate for a named optimizer that is given none. By default the optimizer's own.
    """

    def __init__(self, role: str, given: OptimizerSpec, lr: float | None = None) -> None:
        self.surely_sparse = False
        if isinstance(given, (str, Mapping)):
            options = {"type": given} if isinstance(given, str) else dict(given)
            name: Any = options.pop("type", None)
            check_choice(role, name, _NAMED)
            _check_options(role, name, options)
            options = options if lr is None else {"lr": lr, **options}
            given = functools.partial(_build_named, name=name, options=options)
            self.surely_sparse = name in ("Adagrad", "Ftrl")
        elif isinstance(given, type) or not callable(given):
            raise ConfigTypeError(
                f"{role} must be a name, a dict such as {{'type': 'Adam', 'lr': 0.01}}, or a "
                "function such as lambda model: torch.optim.Adam(model.parameters()), but is "
                f"{given!r}."
            )
        self._role = role
        self._fn = UserFn(given, role, ("model", "params", "config"))

    def __call__(self, model: nn.Module, params: Any, config: Any) -> torch.optim.Optimizer:
        optimizer = self._fn(model=model, params=params, config=config)
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise ModelFnError(f"{self._role} must return one optimizer, not {optimizer!r}.")
        return optimizer

    def takes_sparse(self, rehearsal: nn.Module, params: Any, config: Any) -> bool:
        """Whether the optimizer can step on sparse gradients, as tried on a throwaway model."""
        for table in rehearsal.modules():
            if isinstance(table, Table):
                table.weight.grad = torch.zeros_like(table.weight).to_sparse(1)
        optimizer = self(rehearsal, params, config)
        try:
            optimizer.step()
        except RuntimeError:
            return False
        return True


def _check_options(role: str, name: str, options: dict[str, Any]) -> None:
    known = dict(list(inspect.signature(_NAMED[name]).parameters.items())[1:])
    for option, value in options.items():
        if option not in known:
            hint = "Call it 'lr'." if option == "learning_rate" else suggest(option, known)
            raise ConfigError(f"{role} {name} has no option {option!r}. {hint}")
        default = known[option].default
        if type(default) in (int, float) and default >= 0:
            check_number(f"{role} option {option}", value, zero=True)


def _build_named(model: nn.Module, name: str, options: dict[str, Any]) -> torch.optim.Optimizer:
    return _NAMED[name](model.parameters(), **options)
