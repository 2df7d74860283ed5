"""What the chief reports to the event files, the trackers and the log while it trains."""

import logging
import time
from typing import Any

from torch.optim import Optimizer

from torchest.estimator.run_config import RunConfig
from torchest.estimator.tracking.reports import report, send_to_trackers
from torchest.estimator.train.input_wait import InputWait
from torchest.step.train_step import StepResult
from torchest.summary import values
from torchest.summary.entries import LogEntry
from torchest.summary.writer import get_writer

logger = logging.getLogger("torchest.estimator.reporting")  # users set its level by this name


class Reporter:
    """Reports the first step of a call, and then one step in each of the config's intervals."""

    def __init__(
        self, config: RunConfig, model_dir: str, step: int, resumes: bool, input_wait: InputWait
    ) -> None:
        self._input_wait, self._is_chief = input_wait, config.is_chief
        self._summary_steps = config.save_summary_steps if config.is_chief else None
        self._log_steps = config.log_step_count_steps if config.is_chief else None
        self._model_dir = model_dir
        self._next_summary = self._next_log = step + 1
        self._last_log: tuple[int, float] | None = None
        if self._summary_steps and resumes:
            report(model_dir, LogEntry(step, is_start=True))
        elif config.is_chief:
            send_to_trackers(model_dir, LogEntry(step, is_start=True))

    def start_step(self, step: int, optimizers: dict[str, Optimizer]) -> dict[str, Any] | None:
        """The dict that collects the summaries of step number `step`, or None if none are due."""
        if not self._summary_steps or step < self._next_summary:
            return None
        rates = {}
        for name, optimizer in optimizers.items():
            for number, group in enumerate(optimizer.param_groups):
                tag = "learning_rate" + (f"/{name}" if len(optimizers) > 1 else "")
                tag += f"/group_{number}" if number else ""
                if group.get("lr") is not None:
                    rates[tag] = values.scalar(tag, group["lr"])
        return rates

    def end_step(self, step: int, result: StepResult, summaries: dict[str, Any] | None) -> None:
        """Writes what is due, now that step number `step` is complete."""
        self._input_wait.end_step(self._is_chief)
        if summaries is not None and self._summary_steps:
            curves = {"loss": result.loss, **result.curves}
            curves["input_wait"] = self._input_wait.take_share()
            summaries.update({tag: values.scalar(tag, value) for tag, value in curves.items()})
            report(self._model_dir, LogEntry(step, summaries))
            self._next_summary = step + self._summary_steps
        if self._log_steps and step >= self._next_log:
            now, speed = time.perf_counter(), ""
            if self._last_log is not None:
                rate = (step - self._last_log[0]) / (now - self._last_log[1])
                report(self._model_dir, LogEntry(step, {"global_step/sec": rate}))
                speed = f", {rate:.1f} steps/s"
            logger.info("Step %d: loss %.6g%s", step, float(result.loss), speed)
            self._last_log, self._next_log = (step, now), step + self._log_steps

    def flush(self) -> None:
        """Writes out the events that an object store has not been sent yet."""
        get_writer(self._model_dir).flush()
