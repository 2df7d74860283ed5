"""Validating the user's factories, and building the model and optimizers in each process."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from torchest.core import seeds
from torchest.core.callables import UserFn
from torchest.core.checks import check_choice
from torchest.core.errors import ConfigError, ConfigTypeError, ModelFnError
from torchest.core.estimator_spec import EstimatorSpec
from torchest.core.model_fn import ModelFnModule, disable_nested_tensors, read_model_fn
from torchest.core.ranking import Criterion
from torchest.estimator.run_config import RunConfig
from torchest.nn.meta_init import Blueprint
from torchest.optim.fused import prefer_fused
from torchest.optim.lr_schedulers import LRSchedulers
from torchest.optim.modes import with_modes
from torchest.state.averages import Averages
from torchest.state.call_state import CallState
from torchest.state.model_flags import start_training
from torchest.state.train_state import TrainState

Factory = Callable[..., Any]

_EXAMPLES = {
    "model": "model=lambda params: Net(), or model=Net",
    "optimizer": "optimizer=lambda model: torch.optim.Adam(model.parameters(), lr=1e-3)",
    "lr_scheduler": "lr_scheduler=lambda optimizer: StepLR(optimizer, step_size=100)",
}


def _averages(
    model: nn.Module, optimizers: dict[str, Optimizer], decay: float | None
) -> Averages | None:
    if decay is not None and (modal := with_modes(optimizers.values())):
        raise ConfigError(
            f"{type(modal[0]).__name__} averages the weights itself, so remove ema_decay."
        )
    return None if decay is None else Averages(model, optimizers.values(), decay)


def _factory(role: str, given: Factory | None, *offered: str) -> UserFn | None:
    if given is None:
        return None
    # An optimizer's own first argument is named `params`, so it would get the hyperparameters.
    inner = given.func if isinstance(given, functools.partial) and not given.args else given
    unbound_class = role == "optimizer" and isinstance(inner, type) and issubclass(inner, Optimizer)
    if isinstance(given, nn.Module) or unbound_class or not callable(given):
        what = inner.__name__ if unbound_class else f"a {type(given).__name__}"
        raise ConfigTypeError(
            f"{role} must be a function that builds one, so that every process can have its own, "
            f"but is {what}. Write {_EXAMPLES[role]}."
        )
    return UserFn(given, role, offered)


def _missing(role: str) -> ModelFnError:
    return ModelFnError(f"This Estimator has no {role}. Pass one: {_EXAMPLES[role]}.")


class ModelFactories:
    """All that is needed to build a model and to train it."""

    def __init__(
        self,
        model_fn: Callable[..., EstimatorSpec],
        model: Factory | None,
        optimizer: Factory | None,
        lr_scheduler: Factory | None,
        lr_scheduler_interval: str,
        params: Any,
    ) -> None:
        check_choice("lr_scheduler_interval", lr_scheduler_interval, ("step", "epoch"))
        self.model_fn = read_model_fn(model_fn)
        self.params = params
        self._model = _factory("model", model, "params", "config")
        self._optimizer = _factory("optimizer", optimizer, "model", "params", "config")
        self._scheduler = _factory(
            "lr_scheduler", lr_scheduler, "optimizer", "params", "total_steps"
        )
        self._interval = lr_scheduler_interval

    def build_model(self, config: RunConfig, seed: int) -> nn.Module:
        """A new model, as it would be after `torch.manual_seed(seed)`."""
        return self.blueprint(config, seed).whole()

    def blueprint(self, config: RunConfig, seed: int) -> Blueprint:
        """Like `build_model`, but what the factory builds on the meta device stays there so far."""
        return Blueprint(lambda: self._call_model_factory(config, seed), seed)

    def _call_model_factory(self, config: RunConfig, seed: int) -> nn.Module:
        if self._model is None:
            raise _missing("model")
        seeds.seed_all(seed % 2**64)
        model = self._model(params=self.params, config=config)
        if not isinstance(model, nn.Module):
            raise ModelFnError(
                f"The model factory must return a torch.nn.Module, but returned a "
                f"{type(model).__name__}. Put several modules into an nn.ModuleDict."
            )
        return model

    def wrap(self, model: nn.Module, config: RunConfig, device: torch.device) -> ModelFnModule:
        """`model` on `device`, with its `model_fn`."""
        disable_nested_tensors(model)
        return ModelFnModule(
            model.to(device), self.model_fn, self.params, config, device, config.precision
        )

    def build_state(
        self,
        module: ModelFnModule,
        config: RunConfig,
        call: CallState,
        total_steps: int | None,
        criterion: Criterion | None,
    ) -> TrainState:
        """`module` with new optimizers and schedulers. `criterion` ranks the job's evaluations."""
        optimizers = self._build_optimizers(module.model, config)
        for optimizer in optimizers.values() if config.fast_paths else ():
            prefer_fused(optimizer)
        built = {name: self._build_scheduler(o, total_steps) for name, o in optimizers.items()}
        schedulers = {name: scheduler for name, scheduler in built.items() if scheduler is not None}
        start_training(module.model, warns=config.is_chief)
        uses_total = self._scheduler is not None and "total_steps" in self._scheduler.names
        return TrainState(
            module.model,
            optimizers,
            LRSchedulers(
                schedulers, self._interval, criterion, total_steps if uses_total else None
            ),
            call,
            torch.amp.GradScaler(module.device.type) if config.precision == "fp16" else None,
            _averages(module.model, optimizers, config.ema_decay),
        )

    def _build_optimizers(self, model: nn.Module, config: RunConfig) -> dict[str, Optimizer]:
        if self._optimizer is None:
            raise _missing("optimizer")
        try:
            built = self._optimizer(model=model, params=self.params, config=config)
        except (TypeError, ValueError) as error:
            if self._optimizer.names != ("params",):
                raise
            raise ModelFnError(
                f"The optimizer factory failed: {error}. Its `params` are the Estimator's "
                f"hyperparameters, and not the weights. Write {_EXAMPLES['optimizer']}."
            ) from error
        optimizers = dict(built) if isinstance(built, Mapping) else {"optimizer": built}
        owned = {id(parameter) for parameter in model.parameters()}
        for name, optimizer in optimizers.items():
            if not isinstance(optimizer, Optimizer) or not isinstance(name, str) or "/" in name:
                raise ModelFnError(
                    "The optimizer factory must return a torch optimizer, or a dict of them by "
                    f"names without a slash, but gave {name!r}: {type(optimizer).__name__}."
                )
            if any(id(p) not in owned for group in optimizer.param_groups for p in group["params"]):
                raise ModelFnError(
                    f"The optimizer {name!r} has parameters that are not the model's. Build it "
                    f"from the factory's `model` argument: {_EXAMPLES['optimizer']}."
                )
        return optimizers

    def _build_scheduler(self, optimizer: Optimizer, total_steps: int | None) -> Any:
        if self._scheduler is None:
            return None
        if total_steps is None and "total_steps" in self._scheduler.names:
            raise ModelFnError(
                "lr_scheduler takes total_steps, but it is not known how long training will be. "
                "Give max_steps."
            )
        built = self._scheduler(optimizer=optimizer, params=self.params, total_steps=total_steps)
        if built is not None and not all(hasattr(built, m) for m in ("step", "state_dict")):
            raise ModelFnError(
                f"lr_scheduler must return a torch scheduler, but returned a "
                f"{type(built).__name__}. Write {_EXAMPLES['lr_scheduler']}."
            )
        return built
