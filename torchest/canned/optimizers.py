"""The optimizers that ready-made estimators know by name, with TensorFlow's results."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from torchest.core.callables import UserFn
from torchest.core.checks import check_choice, check_number
from torchest.core.errors import ConfigError, ConfigTypeError, ModelFnError, suggest
from torchest.nn.embedding import Table
from torchest.optim import Ftrl
from torchest.optim.adagrad import Adagrad
from torchest.optim.adam import Adam

OptimizerSpec = str | Mapping[str, Any] | Callable[..., torch.optim.Optimizer]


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
        self.known_sparse = False
        if isinstance(given, (str, Mapping)):
            options = {"type": given} if isinstance(given, str) else dict(given)
            name: Any = options.pop("type", None)
            check_choice(role, name, _NAMED)
            _check_options(role, name, options)
            options = options if lr is None else {"lr": lr, **options}
            given = functools.partial(_build_named, name=name, options=options)
            self.known_sparse = name in ("Adagrad", "Ftrl")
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

    def takes_sparse(self, trial_model: nn.Module, params: Any, config: Any) -> bool:
        """Whether the optimizer can step on sparse gradients, as tried on a throwaway model."""
        for table in trial_model.modules():
            if isinstance(table, Table):
                table.weight.grad = torch.zeros_like(table.weight).to_sparse(1)
        optimizer = self(trial_model, params, config)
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
