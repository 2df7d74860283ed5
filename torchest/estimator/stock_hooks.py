"""Ready-made hooks that stop, log, count and profile."""

import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from torchest.checkpoint.writing import naming_write_errors
from torchest.core import files, nest
from torchest.core.checks import check_int, check_number
from torchest.core.errors import ConfigError, ConfigTypeError, suggest
from torchest.core.estimator_spec import ModeKeys
from torchest.core.phases import named_in_trace, watch_phases
from torchest.estimator.hooks import Hook, Run
from torchest.metrics import Metric
from torchest.nn.dynamic.dynamic_embedding import fixed_state
from torchest.summary.event_values import event_value
from torchest.summary.writer import get_writer

logger = logging.getLogger(__name__)

Watched = str | Callable[[Run], Any]


class Timer:
    """Fires every so many steps or seconds. The step may advance by more than one.

    It takes two keywords, steps and then seconds, under the names that error messages should use.
    """

    def __init__(self, **intervals: Any) -> None:
        (steps_name, self._steps), (secs_name, self._secs) = intervals.items()
        check_int(steps_name, self._steps, optional=True)
        check_number(secs_name, self._secs, optional=True)
        if (self._steps is None) == (self._secs is None):
            raise ConfigError(f"Give exactly one of {steps_name} and {secs_name}.")
        self.restart(0)

    def restart(self, step: int) -> None:
        """Counts from `step`, and from now."""
        self._step, self._time = step, time.monotonic()

    def elapsed(self, step: int) -> tuple[int, float]:
        """The steps and the seconds since the last restart."""
        return step - self._step, time.monotonic() - self._time

    def is_due(self, step: int) -> bool:
        """Whether the interval has passed."""
        steps, secs = self.elapsed(step)
        return steps >= self._steps if self._steps else secs >= (self._secs or 0)


def require_training(run: Run, name: str) -> None:
    """Raises unless `run` is training. The global step does not advance in other modes."""
    if run.mode is not ModeKeys.TRAIN:
        raise ConfigError(
            f"{name} is for training, but was given to a loop in mode {run.mode.name}. Pass it to "
            "train() or TrainSpec."
        )


class StopAtStepHook(Hook):
    """Ends training after `num_steps` steps of this call, or at the global step `last_step`.

    It is exact under every strategy, and it does not shorten a learning-rate schedule.
    """

    def __init__(self, num_steps: int | None = None, last_step: int | None = None) -> None:
        check_int("num_steps", num_steps, optional=True)
        check_int("last_step", last_step, optional=True)
        if (num_steps is None) == (last_step is None):
            raise ConfigError("Give exactly one of num_steps and last_step.")
        self._num_steps, self._last_step = num_steps, last_step

    def begin(self, run: Run) -> None:
        require_training(run, type(self).__name__)

    def _stops_at(self, first_step: int) -> int | None:
        return self._last_step if self._num_steps is None else first_step + self._num_steps


class LoggingTensorHook(Hook):
    """Logs values on the chief, at level INFO: after its first step, and then at intervals.

    Args:
        tensors: Names, or a dict from labels to names or to functions of the `Run`. A name is
            `"loss"`, `"global_step"`, `"epoch"`, `"learning_rate"`, a key of the spec's
            `predictions` or `eval_metric_ops`, or a key of the model's `state_dict`.
        every_n_iter: Logs once in this many of the chief's own steps.
        every_n_secs: Logs once in this many seconds.
        at_end: Whether to log when the loop ends. If so, no interval is required.
        formatter: Makes the line from a dict of the values, in which tensors are NumPy arrays.
    """

    run_on_all_workers = False

    def __init__(
        self,
        tensors: Iterable[str] | Mapping[str, Watched],
        every_n_iter: int | None = None,
        every_n_secs: float | None = None,
        at_end: bool = False,
        formatter: Callable[[dict[str, Any]], str] | None = None,
    ) -> None:
        self._watched = _labelled(tensors)
        self._timer = None
        if not (at_end and every_n_iter is None and every_n_secs is None):
            self._timer = Timer(every_n_iter=every_n_iter, every_n_secs=every_n_secs)
        if not (formatter is None or callable(formatter)):
            raise ConfigTypeError(f"formatter must be a function, but is {formatter!r}.")
        self._at_end, self._formatter = at_end, formatter or _one_line
        self._steps = 0

    def begin(self, run: Run) -> None:
        self._steps = 0

    def after_step(self, run: Run) -> None:
        self._steps += 1
        if self._timer is not None and (self._steps == 1 or self._timer.is_due(self._steps)):
            self._timer.restart(self._steps)
            self._log(run)

    def end(self, run: Run) -> None:
        if self._at_end and self._steps:
            self._log(run)

    def _log(self, run: Run) -> None:
        found = {
            label: _plain(watched(run) if callable(watched) else _look_up(watched, run))
            for label, watched in self._watched.items()
        }
        logger.info("%s", self._formatter(found))


def _labelled(tensors: Any) -> dict[str, Watched]:
    if isinstance(tensors, Mapping):
        if all(isinstance(one, str) or callable(one) for one in tensors.values()):
            return dict(tensors)
    else:
        several = isinstance(tensors, Iterable) and not isinstance(tensors, (str, torch.Tensor))
        names = list(tensors) if several else [tensors]
        if all(isinstance(name, str) for name in names):
            return {name: name for name in names}
    raise ConfigTypeError(
        f'tensors must be names, such as ["loss"], or a dict from labels to names or to functions '
        f"of the run, but is {tensors!r}."
    )


def _look_up(name: str, run: Run) -> Any:
    spec, known = run.spec, fixed_state(run.model)
    if spec is not None:
        named = isinstance(spec.predictions, Mapping)
        known.update(spec.predictions if named else {"predictions": spec.predictions})
        known.update(spec.eval_metric_ops, loss=spec.loss)
    if run.loss is not None:
        known["loss"] = run.loss
    if run.optimizers:
        known["learning_rate"] = next(iter(run.optimizers.values())).param_groups[0].get("lr")
    known.update(global_step=run.global_step, epoch=run.epoch)
    if name not in known and spec is not None:  # an empty batch has no spec to check against
        raise ConfigError(f"LoggingTensorHook finds no {name!r}. {suggest(name, known)}")
    return known.get(name)


def _plain(value: Any) -> Any:
    if isinstance(value, Metric):
        return value.result()
    if not isinstance(value, torch.Tensor):
        return value
    return nest.to_numpy(value).copy() if value.ndim else value.item()


def _one_line(found: dict[str, Any]) -> str:
    return ", ".join(
        f"{label} = {value:.6g}" if isinstance(value, float) else f"{label} = {value}"
        for label, value in found.items()
    )


class StepCounterHook(Hook):
    """Logs the steps per second of the whole job, and writes them as `global_step/sec`.

    Args:
        every_n_steps: The global steps between reports: 100, unless `every_n_secs` is given.
        every_n_secs: The seconds between reports.
        output_dir: Where the events go. By default, into `model_dir`.
    """

    run_on_all_workers = False

    def __init__(
        self,
        every_n_steps: int | None = None,
        every_n_secs: float | None = None,
        output_dir: files.PathLike | None = None,
    ) -> None:
        if every_n_steps is None and every_n_secs is None:
            every_n_steps = 100
        self._timer = Timer(every_n_steps=every_n_steps, every_n_secs=every_n_secs)
        self._output_dir = output_dir
        self._is_warm = False

    def begin(self, run: Run) -> None:
        require_training(run, type(self).__name__)
        self._is_warm = False

    def after_step(self, run: Run) -> None:
        step = run.global_step
        if not self._is_warm:  # the first step is mostly start-up
            self._is_warm = True
            self._timer.restart(step)
        elif self._timer.is_due(step):
            steps, secs = self._timer.elapsed(step)
            self._timer.restart(step)
            logger.info("Step %d: %.1f steps/s", step, steps / secs)
            writer = get_writer(self._output_dir or run.config.model_dir or "")
            writer.add_values(step, [event_value("global_step/sec", steps / secs)])


class ProfilerHook(Hook):
    """Traces single steps with `torch.profiler`, into `timeline-<step>.json` in Chrome's format.

    It runs on the chief. Set `run_on_all_workers` on it for a trace from each trainer, as
    `timeline-<step>-rank<rank>.json`.

    Args:
        save_steps: The global steps between traces.
        save_secs: The seconds between traces.
        output_dir: Where they go. By default, into `<model_dir>/profile`.
        show_memory: Whether to record allocations too.
    """

    run_on_all_workers = False

    def __init__(
        self,
        save_steps: int | None = None,
        save_secs: float | None = None,
        output_dir: files.PathLike | None = None,
        *,
        show_memory: bool = False,
    ) -> None:
        self._timer = Timer(save_steps=save_steps, save_secs=save_secs)
        self._output_dir, self._show_memory = output_dir, show_memory
        self._profile: torch.profiler.profile | None = None

    def begin(self, run: Run) -> None:
        require_training(run, type(self).__name__)
        self._timer.restart(run.global_step)

    def before_step(self, run: Run) -> None:
        if self._profile is None and self._timer.is_due(run.global_step + 1):
            self._profile = torch.profiler.profile(
                record_shapes=True, profile_memory=self._show_memory, acc_events=True
            )
            self._profile.start()
            watch_phases(named_in_trace)

    def after_step(self, run: Run) -> None:
        if (profile := self._profile) is None:
            return
        self._close()
        rank = f"-rank{run.config.global_id_in_cluster}" if self.run_on_all_workers else ""
        folder = self._output_dir or files.join(run.config.model_dir or "", "profile")
        path = files.join(folder, f"timeline-{run.global_step}{rank}.json")
        with naming_write_errors(path), tempfile.TemporaryDirectory() as scratch:
            profile.export_chrome_trace(local := os.path.join(scratch, "trace.json"))
            files.publish(path, files.read(local))  # the profiler cannot write to a URL
        logger.info("Saved a trace of step %d as %s", run.global_step, path)
        self._timer.restart(run.global_step)

    def _close(self) -> None:
        if self._profile is not None:
            watch_phases(None)
            self._profile.stop()
        self._profile = None
