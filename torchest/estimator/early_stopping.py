"""Hooks that stop training based on evaluation results."""

import functools
import logging
import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

from torchest.core import files
from torchest.core.checks import check_int
from torchest.core.errors import ConfigError, ConfigTypeError, suggest
from torchest.core.ranking import Criterion, is_measured
from torchest.estimator.estimator import Estimator
from torchest.estimator.hooks import Hook, Run
from torchest.estimator.stock_hooks import Timer, require_training
from torchest.summary.event_reader import read_scalars

logger = logging.getLogger(__name__)

_HIGHER, _LOWER = Criterion(mode="max"), Criterion(mode="min")

Rule = Callable[[dict[int, float]], str | None]  # from a metric by step, to a reason to stop


def stop_if_no_decrease_hook(
    estimator: Estimator,
    metric_name: str,
    max_steps_without_decrease: int,
    eval_dir: files.PathLike | None = None,
    min_steps: int = 0,
    run_every_secs: float | None = 60,
    run_every_steps: int | None = None,
) -> Hook:
    """A hook that stops training when a metric has not reached a new low for so many steps.

    Under `train_and_evaluate` it acts on each evaluation at once. It also reads those that other
    calls or processes have written into `eval_dir`. What it has seen is saved in checkpoints. A
    new call of `train_and_evaluate`, or one on new data, restarts the count of steps.

    Args:
        estimator: The estimator that is trained. In a job file, leave it out.
        metric_name: A key of the evaluation's result, such as `"loss"`.
        max_steps_without_decrease: The training steps to wait for a new low.
        eval_dir: The folder of events to read. By default, `estimator.eval_dir()`.
        min_steps: Evaluations of earlier steps are ignored.
        run_every_secs: The seconds between reads of `eval_dir`.
        run_every_steps: The steps between reads, instead of `run_every_secs`.
    """
    check_int("max_steps_without_decrease", max_steps_without_decrease)
    rule = functools.partial(_stalled, _LOWER, max_steps_without_decrease)
    return _EarlyStopping(
        rule, estimator, metric_name, eval_dir, min_steps, run_every_secs, run_every_steps
    )


def stop_if_no_increase_hook(
    estimator: Estimator,
    metric_name: str,
    max_steps_without_increase: int,
    eval_dir: files.PathLike | None = None,
    min_steps: int = 0,
    run_every_secs: float | None = 60,
    run_every_steps: int | None = None,
) -> Hook:
    """Like `stop_if_no_decrease_hook`, for a metric that should reach new highs."""
    check_int("max_steps_without_increase", max_steps_without_increase)
    rule = functools.partial(_stalled, _HIGHER, max_steps_without_increase)
    return _EarlyStopping(
        rule, estimator, metric_name, eval_dir, min_steps, run_every_secs, run_every_steps
    )


def stop_if_higher_hook(
    estimator: Estimator,
    metric_name: str,
    threshold: float,
    eval_dir: files.PathLike | None = None,
    min_steps: int = 0,
    run_every_secs: float | None = 60,
    run_every_steps: int | None = None,
) -> Hook:
    """Like `stop_if_no_decrease_hook`, but it stops once the metric is above `threshold`."""
    rule = functools.partial(_crossed, _HIGHER, _checked_threshold(threshold))
    return _EarlyStopping(
        rule, estimator, metric_name, eval_dir, min_steps, run_every_secs, run_every_steps
    )


def stop_if_lower_hook(
    estimator: Estimator,
    metric_name: str,
    threshold: float,
    eval_dir: files.PathLike | None = None,
    min_steps: int = 0,
    run_every_secs: float | None = 60,
    run_every_steps: int | None = None,
) -> Hook:
    """Like `stop_if_no_decrease_hook`, but it stops once the metric is below `threshold`."""
    rule = functools.partial(_crossed, _LOWER, _checked_threshold(threshold))
    return _EarlyStopping(
        rule, estimator, metric_name, eval_dir, min_steps, run_every_secs, run_every_steps
    )


def watches(hook: Hook, eval_dir: str) -> bool:
    """Whether `hook` stops training by the events in `eval_dir`."""
    if not isinstance(hook, _EarlyStopping):
        return False
    return files.locate(hook.eval_dir)[1].rstrip("/") == files.locate(eval_dir)[1]


def _stalled(criterion: Criterion, patience: int, history: dict[int, float]) -> str | None:
    best, best_step = None, min(history, default=0)
    for step, value in history.items():
        if criterion.is_better(value, best):
            best, best_step = value, step
        if step - best_step >= patience:
            verb = "rise" if criterion.mode == "max" else "fall"
            return f"did not {verb} from step {best_step} to {step}"
    return None


def _crossed(criterion: Criterion, threshold: float, history: dict[int, float]) -> str | None:
    side = "above" if criterion.mode == "max" else "below"
    for step, value in history.items():
        is_reachable = threshold != (math.inf if side == "above" else -math.inf)
        if is_reachable and criterion.is_better(value, threshold):
            return f"was {value:.6g} at step {step}, {side} {threshold}"
    return None


def _checked_threshold(threshold: Any) -> float:
    if not isinstance(threshold, Real) or isinstance(threshold, bool) or math.isnan(threshold):
        raise ConfigError(f"threshold must be a number, but is {threshold!r}.")
    return float(threshold)


class _EarlyStopping(Hook):
    """Saves the metric's history, not the decision, so a job can resume under a looser rule."""

    run_on_all_workers = False
    _recovers_state = True

    def __init__(
        self,
        rule: Rule,
        estimator: Estimator,
        metric: str,
        eval_dir: files.PathLike | None,
        min_steps: int,
        secs: float | None,
        steps: int | None,
    ) -> None:
        if not isinstance(estimator, Estimator):
            raise ConfigTypeError(f"estimator must be a te.Estimator, but is {estimator!r}.")
        if not isinstance(metric, str):
            raise ConfigTypeError(f'metric_name must be a name such as "loss", not {metric!r}.')
        check_int("min_steps", min_steps, 0)
        self._rule, self._metric, self._min_steps = rule, metric, min_steps
        self.eval_dir = eval_dir or estimator.eval_dir()
        self._timer = Timer(run_every_steps=steps, run_every_secs=secs if steps is None else None)
        self._history: dict[int, float] = {}

    def begin(self, run: Run) -> None:
        require_training(run, "Early stopping")
        # Results of later steps come from a run that was rolled back.
        self._history = {s: value for s, value in self._history.items() if s <= run.global_step}
        self._read_events(run)

    def after_step(self, run: Run) -> None:
        if self._timer.is_due(run.global_step):
            self._read_events(run)

    def after_evaluate(self, run: Run, metrics: dict[str, Any]) -> None:
        self._record(int(metrics["global_step"]), metrics)
        self._decide(run)

    def state_dict(self) -> dict[str, Any]:
        return {"metric": self._metric, "history": self._history}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._history = dict(state["history"]) if state["metric"] == self._metric else {}

    def _read_events(self, run: Run) -> None:
        self._timer.restart(run.global_step)
        newest = max(self._history, default=-1)
        for step, metrics in read_scalars(self.eval_dir).items():
            if newest < step <= run.global_step:
                self._record(step, metrics)
        self._decide(run)

    def _record(self, step: int, metrics: Mapping[str, Any]) -> None:
        if not is_measured(metrics):  # such as an empty one, which has no metrics
            self._history[step] = math.nan
            return
        numbers = [name for name, value in metrics.items() if isinstance(value, Real)]
        if self._metric not in numbers:
            raise ConfigError(
                f"Early stopping watches {self._metric!r}, but the evaluation of step {step} has "
                f"no number of that name. {suggest(self._metric, numbers)}"
            )
        self._history[step] = float(metrics[self._metric])

    def _decide(self, run: Run) -> None:
        first = max(self._min_steps, run.first_step and run.first_step + 1)
        counted = {step: value for step, value in sorted(self._history.items()) if step >= first}
        if reason := self._rule(counted):
            logger.info("Stopping early: %s %s.", self._metric, reason)
            run.request_stop(f"early stopping has ended this job: {self._metric} {reason}")
