"""Entries in a Weights & Biases run."""

import io
from collections.abc import Sequence
from typing import Any

import PIL.Image

from torchest.core import files
from torchest.core.errors import import_extra, require_extra
from torchest.summary.entries import Histogram, Image, LogEntry, Value
from torchest.summary.tracker import Ending, TrackedRun, Tracker

_STEP = "global_step"


class WandbTracker(Tracker):
    """Reports to a Weights & Biases run, which a restart resumes.

    Two processes must not resume one run, so an evaluator task and `evaluate` report to a second
    one in the same group, whose id and name end in `-eval`.

    Args:
        project: The project's name.
        **options: Further arguments of `wandb.init`, such as `entity`, `name`, `tags` or `mode`.
    """

    def __init__(self, project: str | None = None, **options: Any) -> None:
        require_extra("wandb", "wandb")
        self.options = {"project": project, **options}

    def begin(self, run: TrackedRun) -> None:
        self._wandb = import_extra("wandb", "wandb")
        name = files.split(run.model_dir)[1]
        options = {"id": run.id, "name": name, "group": f"{name}-{run.id[:8]}", "resume": "allow"}
        options |= {key: value for key, value in self.options.items() if value is not None}
        if not run.trains:
            options |= {key: f"{options[key]}-eval" for key in ("id", "name")}
        self._run = self._wandb.init(**options)
        self._run.config.update(dict(run.params), allow_val_change=True)
        # W&B drops a point whose own `step` is not the highest yet, as after a restart.
        self._run.define_metric("*", step_metric=_STEP)

    def write(self, entries: Sequence[LogEntry]) -> None:
        for entry in entries:
            named = {f"{entry.source}/{name}": value for name, value in entry.values.items()}
            row = {name: self._loggable(own) for name, own in named.items() if own != Histogram()}
            if row:
                self._run.log({**row, _STEP: entry.step})

    def end(self, ending: Ending) -> None:
        if ending == "interrupted":
            self._run.mark_preempting()
        self._run.finish(exit_code=int(ending != "finished"))

    def _loggable(self, value: Value) -> Any:
        if isinstance(value, Histogram):
            return self._wandb.Histogram(np_histogram=(list(value.counts), list(value.edges)))
        if isinstance(value, Image):
            return self._wandb.Image(PIL.Image.open(io.BytesIO(value.png)))
        return value
