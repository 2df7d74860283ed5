"""The evaluator task: it follows the checkpoints that the chief saves."""

import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from torchest.checkpoint import folder
from torchest.checkpoint.layout import MODEL, STATE, checkpoint_path, is_complete, step_of
from torchest.checkpoint.reading import Checkpoint
from torchest.cluster.health.status_file import EVALUATOR, HeartbeatWriter
from torchest.cluster.health.task_reports import TaskReporter
from torchest.cluster.launch import exit_codes
from torchest.core import files, outages, progress
from torchest.core.errors import CorruptCheckpointError
from torchest.core.polling import poll
from torchest.distribute.mirrored.strategy import MirroredStrategy
from torchest.distribute.replica import Replica
from torchest.distribute.strategy import OneDeviceStrategy, runtime_of
from torchest.estimator.estimator import Estimator, context_of
from torchest.estimator.evaluation import EvalTarget
from torchest.estimator.job.chief_monitor import ChiefMonitor, JobFinished, mark_run_seen
from torchest.estimator.job.finished_spans import finished_span
from torchest.estimator.run_config import environment_of, runtime_settings, task_of
from torchest.estimator.tracking.reports import tracking
from torchest.state.call_state import TrainLimits
from torchest.training.evaluation.eval_sets import EvalSets
from torchest.training.specs import EvalSpecs

logger = logging.getLogger(__name__)


class _Work(NamedTuple):
    """A checkpoint, whether it is the job's last, and the names of the sets to evaluate it on."""

    step: int
    final: bool
    names: list[str | None]


def run_evaluator(
    estimator: Estimator,
    limits: TrainLimits,
    specs: EvalSpecs,
    should_continue: Callable[[dict[str, Any] | None], bool] | None = None,
    required: bool = True,
) -> Any:
    """Evaluates and exports until the job's last checkpoint is done, and returns that result.

    `should_continue` gets each result, starting with None, and may end this sooner. Unless the
    evaluator is `required`, the chief does not wait for it, and it never gives up on the chief.
    """
    if (span := finished_span(estimator.model_dir, limits.span)) and not span.is_last:
        return EvalSets(estimator, specs).stored_result(span.trained.last_step)
    config = estimator.config
    task, node = task_of(config), environment_of(config).node
    settings = dataclasses.replace(runtime_settings(config), task=node)
    chosen = config.eval_distribute or (
        MirroredStrategy() if node.world_size > 1 else OneDeviceStrategy()
    )
    runtime = runtime_of(chosen).for_evaluation(task, is_chosen=True)
    watch = ChiefMonitor(estimator.model_dir, task, limits, settings.timeouts)
    # There is work for one evaluator. Its further processes share that only if they are mirrored.
    works = (task.index == 0 or not required) and (
        node.is_chief or isinstance(runtime.strategy, MirroredStrategy)
    )
    present = HeartbeatWriter(
        estimator.model_dir, EVALUATOR, task.name, None, works and node.is_chief and required
    )
    training = estimator.config.train_distribute
    with_store = training is None or runtime_of(training).needs_stores()
    with (
        exit_codes.with_exit_code(),
        tracking(config, estimator.params, trains=False),
        outages.waiting(config.timeout_secs),
        present,
        TaskReporter(estimator.model_dir, task) if node.is_chief else contextlib.nullcontext(),
        task.launcher.running(task, with_store),
    ):
        follower = _EvaluatorTask(estimator, limits, specs, watch, present, required)
        if not works:
            return follower.stand_by()
        return runtime.execute(settings, functools.partial(follower.follow, should_continue))


class _EvaluatorTask:
    def __init__(
        self,
        estimator: Estimator,
        limits: TrainLimits,
        specs: EvalSpecs,
        watch: ChiefMonitor,
        heartbeat: HeartbeatWriter,
        required: bool,
    ) -> None:
        span = finished_span(estimator.model_dir, limits.span)
        self._max_steps = span.trained.last_step if span else limits.max_steps
        self._estimator = estimator
        self._model_dir, self._watch, self._heartbeat = estimator.model_dir, watch, heartbeat
        self._sets = sets = EvalSets(estimator, specs)
        self._skips_none = any(own.skips_none for own in sets)
        self._required = required
        self._last: int | None = None  # the final step, if the chief has ended without naming it
        self._passed: set[int] = set()
        # The result of a job that has finished already is checked before it is returned.
        last = sets.leading.last if required and sets.is_complete() else None
        self._unchecked = None if last is None else last.step
        for own in sets:
            own.last = None
        self._is_over = False
        self._model: nn.Module | None = None

    def follow(self, should_continue: Callable[[Any], bool] | None, replica: Replica) -> Any:
        with outages.waiting(self._estimator.config.timeout_secs):  # in each process that it starts
            return self._follow(should_continue, replica)

    def _follow(self, should_continue: Callable[[Any], bool] | None, replica: Replica) -> Any:
        evaluator = self._sets.leading
        for own in self._sets:
            own.start_clock()
        while should_continue is None or should_continue(
            evaluator.last and dict(evaluator.last.metrics)
        ):
            work, result = replica.from_chief(self._next)
            if work is None:
                return result
            checkpoint = Checkpoint(checkpoint_path(self._model_dir, work.step))
            self._sets.process(self._target(checkpoint, replica), work.final, work.names)
            self._heartbeat.update(step=None)
            if work.final and replica.from_chief(lambda: self._is_over):
                break
        return self._sets.result()

    def stand_by(self) -> Any:
        try:
            poll(lambda: False, float("inf"), self._check_over, files.poll_secs(self._model_dir))
        except JobFinished as over:
            return over.result

    def _next(self) -> tuple[_Work | None, Any]:
        """Waits for a checkpoint to evaluate and claims it, or else returns the job's result."""
        try:
            while True:
                self._check_over()
                if (work := self._choose()) is not None and self._claim(work.step):
                    return work, None
                progress.tick()
                time.sleep(files.poll_secs(self._model_dir))
        except JobFinished as over:
            step, self._is_over = self._unchecked, True
            if step is not None and [step] == self._kept_steps()[-1:]:
                return _Work(step, True, self._sets.names()), None
            return None, over.result

    def _check_over(self) -> None:
        status, limit = self._watch.status(), self._max_steps
        newest = self._kept_steps()[-1:]
        at_limit = limit is not None and newest and newest[0] >= limit
        is_last = at_limit or [self._last] == newest or (status and [status.step] == newest)
        if is_last and self._sets.is_complete():
            mark_run_seen(status.token if status else None)
            raise JobFinished(self._sets.result())
        try:
            (self._watch.check_alive if self._required else self._watch.check)()
        except JobFinished as over:
            if self._required and over.result is not None:
                raise
            # The chief was only training, or saw to another evaluation than this one.
            self._last = max(self._kept_steps(), default=None)
            if self._last is None:
                raise

    def _choose(self) -> _Work | None:
        status = self._watch.status()
        if status is not None and status.takes_over and self._required:
            return None
        last, limit = status.step if status else self._last, self._max_steps
        steps = [step for step in self._kept_steps() if step or step == last]
        if steps and limit is not None and steps[-1] >= limit:
            last = steps[-1]  # no need to wait for the chief to say so
        ready = [own for own in self._sets if last is not None or own.is_due()]
        by_epoch = any(own.spec.every_n_epochs for own in self._sets)
        for step in steps if self._skips_none else steps[-1:]:
            if step == last:
                return _Work(step, True, self._sets.names())
            if step in self._passed:
                continue
            is_newest = step == steps[-1]
            waiting = [
                own
                for own in self._sets
                if (own.awaits(step) if own.skips_none else is_newest and not own.done(step))
            ]
            if names := [own.spec.name for own in waiting if own in ready]:
                return _Work(step, False, names)
            # The newest checkpoint is amended if its step turns out to have ended a pass.
            if not waiting and not (is_newest and by_epoch):
                self._passed.add(step)
        return None

    def _kept_steps(self) -> list[int]:
        state = folder.get_checkpoint_state(self._model_dir)
        listed = [step_of(path) for path in state.all_model_checkpoint_paths] if state else []
        steps = [step for step in listed if step is not None]
        if steps and self._skips_none and not self._estimator.config.keep_checkpoint_max:
            # When nothing is pruned, only the newest is listed.
            return [step for step in folder.steps_on_disk(self._model_dir) if step <= steps[-1]]
        return steps

    def _claim(self, step: int) -> bool:
        """Once the claim is out, a checkpoint that is still listed will not be pruned."""
        self._heartbeat.update(step=step)
        path = checkpoint_path(self._model_dir, step)
        if step not in self._kept_steps() or not is_complete(path):
            return False
        try:
            Checkpoint(path).verify((MODEL, STATE))
        except CorruptCheckpointError as error:
            if step in self._passed:
                raise  # it is the job's last, so there will be no other
            logger.warning("%s It is not evaluated.", error)
            self._passed.add(step)
            return False
        return True

    def _target(self, checkpoint: Checkpoint, replica: Replica) -> EvalTarget:
        job = context_of(self._estimator)
        target = job.eval_target(checkpoint, job.config, replica, self._model)
        self._model = target.module.model
        return target
