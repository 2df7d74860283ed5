"""Monitors, and the hook that runs one."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from torchest.core import nest
from torchest.core.checks import check_int
from torchest.core.errors import ConfigError, ConfigTypeError, suggest
from torchest.core.ranking import Criterion, is_measured
from torchest.distribute.replica import Replica
from torchest.distribute.strategy import Strategy
from torchest.estimator.estimator import Estimator, context_of
from torchest.estimator.evaluation import EvalTarget, Evaluation
from torchest.estimator.hooks import Hook, Run
from torchest.estimator.input_fn import Input
from torchest.estimator.run_config import task_of
from torchest.nn.dynamic.dynamic_embedding import fixed_state
from torchest.optim.modes import evaluation_weights


class BaseMonitor:
    """Code that runs around each training step. Steps are numbered from 1.

    A subclass need not call `__init__`. With `state_dict` and `load_state_dict` it is saved.
    """

    _estimator: Estimator | None = None
    current_run: Run | None = None  # set while training
    _max_steps: int | None = None

    @property
    def run_on_all_workers(self) -> bool:
        """Whether the monitor runs on every trainer, and not on the chief alone."""
        return False

    def set_estimator(self, estimator: Estimator) -> None:
        """Tells the monitor which estimator it is watching."""
        self._estimator = estimator

    def begin(self, max_steps: int | None = None) -> None:
        """Called before the first step, with the step at which training will end, if known."""
        self._max_steps = max_steps

    def step_begin(self, step: int) -> list[str] | None:
        """Called before a step. Returns the names of the predictions or weights that it wants."""
        return []

    def step_end(self, step: int, output: dict[str, Any]) -> bool | None:
        """Called after a step, with `"loss"` and what was asked for. Return True to stop."""
        return False

    def end(self) -> None:
        """Called after the last step."""


class EveryN(BaseMonitor):
    """A monitor for the first `first_n_steps`, then one in `every_n_steps`, and the last."""

    def __init__(self, every_n_steps: int = 100, first_n_steps: int = 1) -> None:
        check_int("every_n_steps", every_n_steps)
        check_int("first_n_steps", first_n_steps, 0)
        self._every, self._first = every_n_steps, first_n_steps
        self._active_at = 0

    def every_n_step_begin(self, step: int) -> list[str] | None:
        """Like `step_begin`, on the chosen steps."""
        return []

    def every_n_step_end(self, step: int, output: dict[str, Any]) -> bool | None:
        """Like `step_end`, on the chosen steps."""
        return False

    def step_begin(self, step: int) -> list[str] | None:
        if self._first < step < self._active_at + self._every and step != self._max_steps:
            return []
        self._active_at = step
        return self.every_n_step_begin(step)

    def step_end(self, step: int, output: dict[str, Any]) -> bool | None:
        return step == self._active_at and self.every_n_step_end(step, output)


class ValidationMonitor(EveryN):
    """Evaluates the model as it is every `every_n_steps`, on the chief, and can stop early.

    Args:
        input_fn: The input to evaluate on.
        eval_steps: The batches to evaluate on. By default, all.
        every_n_steps: The steps between evaluations.
        hooks: Hooks for the evaluation.
        early_stopping_rounds: Stop when this many steps have passed since the best evaluation.
        early_stopping_metric: The metric that decides which is best.
        early_stopping_metric_minimize: Whether lower is better.
        name: Events go into `eval_<name>`.

    Attributes:
        best_step, best_value, best_metrics: The best evaluation so far, or None.
        early_stopped: Whether this monitor has stopped training.
    """

    def __init__(
        self,
        input_fn: Input,
        eval_steps: int | None = None,
        every_n_steps: int = 100,
        hooks: Iterable[Hook] | None = None,
        early_stopping_rounds: int | None = None,
        early_stopping_metric: str = "loss",
        early_stopping_metric_minimize: bool = True,
        name: str | None = None,
    ) -> None:
        super().__init__(every_n_steps, first_n_steps=0)
        check_int("early_stopping_rounds", early_stopping_rounds, optional=True)
        self._arguments = input_fn, eval_steps, hooks, name
        self._rounds, self._metric = early_stopping_rounds, early_stopping_metric
        mode = "min" if early_stopping_metric_minimize else "max"
        self._criterion = Criterion(self._metric, mode)
        self._evaluation: Evaluation | None = None
        self.best_step: int | None = None
        self.best_value: float | None = None
        self.best_metrics: dict[str, Any] | None = None
        self.early_stopped = False

    def begin(self, max_steps: int | None = None) -> None:
        super().begin(max_steps)
        if self._estimator is None:
            raise ConfigError("ValidationMonitor needs an Estimator. Give it to an Experiment.")
        self._evaluation = context_of(self._estimator).evaluation(*self._arguments)

    def every_n_step_end(self, step: int, output: dict[str, Any]) -> bool:
        metrics = self._evaluate(step)
        if self._metric not in metrics and is_measured(metrics):
            hint = suggest(self._metric, metrics)
            raise ConfigError(f"early_stopping_metric {self._metric!r} is not a metric. {hint}")
        value = self._criterion.value(metrics, "ValidationMonitor")
        if self._criterion.is_better(value, self.best_value):
            self.best_step, self.best_value, self.best_metrics = step, value, metrics
        assert self.current_run is not None
        waited = step - max(self.best_step or 0, self.current_run.first_step)
        self.early_stopped = self._rounds is not None and waited >= self._rounds
        return self.early_stopped

    def end(self) -> None:
        self._evaluation = None

    def state_dict(self) -> dict[str, Any]:
        """What a restart must remember."""
        names = "best_step", "best_value", "best_metrics", "_active_at"
        return {name: getattr(self, name) for name in names}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The reverse of `state_dict`."""
        vars(self).update(state)

    def _evaluate(self, step: int) -> dict[str, Any]:
        estimator, run, evaluation = self._estimator, self.current_run, self._evaluation
        assert estimator is not None
        assert run is not None
        assert evaluation is not None
        device = device_of(run.model)
        module = context_of(estimator).factories.wrap(run.model, run.config, device)
        alone = Replica(Strategy(), task_of(run.config), device)
        seed = run.config.random_seed or 0
        with evaluation_weights(run.optimizers.values()):
            return evaluation(EvalTarget(module, alone, run.config, step, seed, lambda: None)) or {}


def device_of(model: nn.Module) -> torch.device:
    """Where `model` is."""
    tensors = itertools.chain(model.parameters(), model.buffers())
    return next((tensor.device for tensor in tensors), torch.device("cpu"))


class _MonitorHook(Hook):
    def __init__(self, monitor: BaseMonitor) -> None:
        self.run_on_all_workers = monitor.run_on_all_workers
        self._monitor = monitor
        self._wanted: list[str] = []
        for name in ("state_dict", "load_state_dict"):
            if hasattr(monitor, name):
                setattr(self, name, getattr(monitor, name))

    def begin(self, run: Run) -> None:
        self._monitor.current_run = run
        self._monitor.begin(run.last_step)

    def before_step(self, run: Run) -> None:
        self._wanted = self._monitor.step_begin(run.global_step + 1) or []

    def after_step(self, run: Run) -> None:
        output: dict[str, Any] = {"loss": run.loss}
        if self._wanted:
            predictions = run.spec.predictions if run.spec else None
            offered = {
                **fixed_state(run.model),
                **(predictions if isinstance(predictions, Mapping) else {}),
                **output,
            }
            for name in self._wanted:
                if name not in offered and run.spec is not None:
                    raise ConfigError(f"A monitor asks for {name!r}. {suggest(name, offered)}")
                value = offered.get(name)
                output[name] = nest.to_numpy(value) if isinstance(value, torch.Tensor) else value
        if self._monitor.step_end(run.global_step, output):
            run.request_stop()

    def end(self, run: Run) -> None:
        self._monitor.end()
        self._monitor.current_run = None


def replace_monitors_with_hooks(
    monitors_or_hooks: Iterable[BaseMonitor | Hook] | None, estimator: Estimator | None = None
) -> list[Hook]:
    """The same list, with each monitor as a hook for `Estimator.train`."""
    hooks: list[Hook] = []
    for one in monitors_or_hooks or ():
        if not isinstance(one, BaseMonitor | Hook):
            raise ConfigTypeError(f"monitors must be monitors or hooks, but one is {one!r}.")
        if isinstance(one, BaseMonitor) and estimator is not None:
            one.set_estimator(estimator)
        hooks.append(one if isinstance(one, Hook) else _MonitorHook(one))
    return hooks
