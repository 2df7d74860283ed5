"""Taking the checkpoints of one call of `train`, and telling the saving listeners."""

import logging
import time
from collections.abc import Callable
from typing import Any

from torchest.checkpoint.folder import latest_checkpoint
from torchest.checkpoint.layout import checkpoint_path, step_of
from torchest.checkpoint.ownership import check_owner
from torchest.checkpoint.retention import Retention
from torchest.checkpoint.saver import Saver
from torchest.checkpoint.snapshot import Snapshot
from torchest.core import progress
from torchest.core.phases import phase
from torchest.estimator.hooks import Run
from torchest.estimator.run_config import saves_checkpoints, takes_gpu_fast_paths
from torchest.estimator.train.resume import ResumePlan
from torchest.estimator.train.training_job import TrainingJob

logger = logging.getLogger(__name__)


class CheckpointManager:
    """Saves on the chief. The other replicas call it alike, since `capture` needs them all."""

    def __init__(
        self, job: TrainingJob, run: Run, resume: ResumePlan, capture: Callable[[bool], Snapshot]
    ) -> None:
        config = run.config
        self._run, self._model_dir, self._capture = run, job.model_dir, capture
        self._enabled = saves_checkpoints(config)
        self._writes = self._enabled and config.is_chief
        self._listeners = job.listeners if self._writes else ()
        keep_max, evaluator = config.keep_checkpoint_max, job.evaluator
        ends = sorted(span.last_step for span in resume.call.earlier_spans.values())
        kept_ends = ends[-(keep_max or 0) :]  # so that a day can be rolled back
        retention = Retention(
            keep_max,
            config.keep_checkpoint_every_n_hours,
            lambda step: step in kept_ends or bool(evaluator and evaluator.is_pinned(step)),
        )
        self._saver = Saver(
            job.model_dir, retention, resume.call.since, takes_gpu_fast_paths(config)
        )
        self._saved_step = resume.step if resume.before else None
        self._announced_step: int | None = None
        self._saved_at = time.monotonic()

    @property
    def path(self) -> str | None:
        """The newest checkpoint, once it is committed."""
        self._saver.wait()
        step = self._saved_step
        return (
            checkpoint_path(self._model_dir, step) if self._enabled and step is not None else None
        )

    def begin(self) -> None:
        """Saves the state that the call starts from. Listeners are told, even if it is there."""
        self._tell("begin")
        if self._saved_step is None:
            self.save()
        else:
            self._tell("before_save", self._run, self._run.global_step)
            self._tell("after_save", self._run, self._run.global_step)

    def take_over(self) -> None:
        """Begins in a call that is running, from whatever checkpoint the last chief has left."""
        self._tell("begin")
        if self._writes:
            self._saved_step = step_of(latest_checkpoint(self._model_dir) or "")

    def is_behind(self, step: int) -> bool:
        """Whether checkpoints are saved, and that of `step` is not."""
        return self._enabled and step != self._saved_step

    def wait(self) -> None:
        """Returns when the newest checkpoint is committed."""
        self._saver.wait()

    def is_due(self) -> bool:
        """Whether `save_checkpoints_secs` have passed. Raises the error of a failed write."""
        self._saver.check()
        check_owner(self._model_dir, fresh=False)
        seconds = self._run.config.save_checkpoints_secs
        return bool(self._writes and seconds and time.monotonic() - self._saved_at >= seconds)

    def save(self, tensors: bool = False) -> None:
        """Saves this step. If it was saved before, only its state is written, unless `tensors`."""
        if self._enabled:
            with phase("saving"):
                self._save(tensors)

    def end(self) -> None:
        """Waits for the last checkpoint."""
        self._saver.wait()
        self._tell("end", self._run, self._run.global_step)

    def close(self) -> None:
        """Lets a write in flight finish."""
        self._saver.close()

    def _save(self, tensors: bool) -> None:
        step, is_new = self._run.global_step, self._run.global_step != self._saved_step
        if is_new and self._announced_step != step:  # a fault may make it try again
            self._announced_step = step
            self._tell("before_save", self._run, step)
        progress.tick()
        self._saver.wait()
        check_owner(self._model_dir)  # parameter servers write during the capture
        snapshot = self._capture(is_new or tensors)
        self._saved_step, self._saved_at = step, time.monotonic()
        if not self._writes:
            return
        if not (is_new or tensors):
            self._saver.amend(step, snapshot.values)
            return
        logger.info("Saving %s", checkpoint_path(self._model_dir, step))
        self._saver.save(snapshot)
        if self._listeners and is_new:
            self._saver.wait()
            self._tell("after_save", self._run, step)

    def _tell(self, event: str, *arguments: Any) -> None:
        for listener in self._listeners:
            if getattr(listener, event)(*arguments) and event == "after_save":
                self._run.request_stop()
