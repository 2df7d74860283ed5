"""Stepping the learning-rate schedulers at the right moments."""

import math
from collections.abc import Mapping
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from torchest.core.errors import ConfigError
from torchest.core.ranking import Criterion
from torchest.core.torch_internals import mark_as_stepped


class LRSchedulers:
    """One scheduler per optimizer, stepped after each global step or after each epoch.

    `ReduceLROnPlateau` needs a number. If the job evaluates, it gets each evaluation's value of
    `criterion`. If that is None, it gets the mean training loss of the step or the epoch.

    Attributes:
        schedulers: The schedulers, by the names of their optimizers.
        needs_loss: Whether any of them needs the training loss.
        total_steps: The `total_steps` passed to their factory, if it takes that argument.
        follows_global_step: Whether they were built for the whole job, in steps.
        counts: How often each has been stepped.
    """

    def __init__(
        self,
        schedulers: dict[str, Any],
        interval: str,
        criterion: Criterion | None = None,
        total_steps: int | None = None,
    ) -> None:
        self.schedulers, self.total_steps = schedulers, total_steps
        self.follows_global_step = total_steps is not None and interval == "step"
        self.counts = dict.fromkeys(schedulers, 0)
        self._interval, self._criterion = interval, criterion
        self._plateaus = [s for s in schedulers.values() if isinstance(s, ReduceLROnPlateau)]
        for plateau in self._plateaus:
            _check_mode(plateau.mode, criterion or Criterion())
        self.needs_loss = bool(self._plateaus) and criterion is None
        self._loss_sum, self._losses = 0.0, 0
        for scheduler in schedulers.values():
            # A schedule follows the global step, even on steps that skip this optimizer.
            # torch would warn that it was stepped first.
            if hasattr(scheduler, "optimizer"):
                mark_as_stepped(scheduler.optimizer)

    def after_step(self, loss: float | None) -> None:
        """Counts a global step. `loss` is None if another worker took it."""
        if not self.schedulers:
            return
        if loss is not None and self.needs_loss:
            self._loss_sum, self._losses = self._loss_sum + loss, self._losses + 1
        if self._interval == "step":
            self._step()

    def after_epoch(self) -> None:
        """Counts a pass over the input."""
        if self._interval == "epoch":
            self._step()

    def after_evaluation(self, metrics: Mapping[str, Any]) -> None:
        """Passes on an evaluation's result, unless it measured nothing."""
        for plateau in self._plateaus:
            if math.isfinite(value := (self._criterion or Criterion()).value(metrics, "EvalSpec")):
                plateau.step(value)

    def is_at_zero(self) -> bool:
        """Whether there are schedules, and they hold every learning rate at 0."""
        optimizers = (getattr(s, "optimizer", None) for s in self.schedulers.values())
        rates = [group.get("lr") for o in optimizers if o for group in o.param_groups]
        return bool(rates) and all(rate == 0 for rate in rates)

    def _step(self) -> None:
        for name, scheduler in self.schedulers.items():
            if not isinstance(scheduler, ReduceLROnPlateau):
                scheduler.step()
                self.counts[name] += 1
            elif self._losses:
                scheduler.step(self._loss_sum / self._losses)
        self._loss_sum, self._losses = 0.0, 0

    def state_dict(self) -> dict[str, Any]:
        """The state of this wrapper. The schedulers' own is saved with their optimizers."""
        return {
            "loss_sum": self._loss_sum,
            "losses": self._losses,
            "total_steps": self.total_steps,
            "follows": self._criterion and self._criterion.metric,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The reverse of `state_dict`, for after the schedulers have been restored."""
        self._loss_sum, self._losses = state["loss_sum"], state["losses"]
        follows = self._criterion and self._criterion.metric
        if state.get("follows", follows and "loss") != follows:  # the tracked metric has changed
            for plateau in self._plateaus:
                plateau.best = math.inf if plateau.mode == "min" else -math.inf
                plateau.num_bad_epochs = 0


def _check_mode(mode: str, criterion: Criterion) -> None:
    if mode == criterion.mode:
        return
    fix = f"Give the scheduler mode={criterion.mode!r}"
    if criterion == Criterion():
        fix = (
            "Name the metric to follow, with train_and_evaluate and "
            'EvalSpec(best_metric="accuracy", best_mode="max"), or give the scheduler mode="min"'
        )
    raise ConfigError(
        f"ReduceLROnPlateau has mode={mode!r}, but it follows {criterion.metric!r}, whose "
        f"{criterion.mode} is best. It would lower the rate after each improvement. {fix}."
    )
