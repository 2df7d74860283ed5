"""The trainers' side of evaluation: they do it themselves unless an evaluator task does."""

import logging
from typing import Any

from torchest.cluster.health.status_file import EVALUATOR, FAILED, HeartbeatReader, HeartbeatWriter
from torchest.cluster.topology import cluster_spec as roles
from torchest.core import files
from torchest.core.errors import ReplicaError
from torchest.core.polling import poll
from torchest.estimator.estimator import Estimator, context_of
from torchest.estimator.evaluation import EvalTarget
from torchest.estimator.run_config import (
    saves_checkpoints,
    task_of,
)
from torchest.training.evaluation.checkpoint_evaluator import CheckpointEvaluator, Result
from torchest.training.specs import EvalSpec

logger = logging.getLogger(__name__)

# Giving up on the evaluator too early only has an evaluation done twice, so this can be short.
_SILENT_SECS = 15.0


class InlineEvaluator:
    """What the training loop calls after each checkpoint. The chief decides for all replicas."""

    def __init__(self, estimator: Estimator, spec: EvalSpec) -> None:
        self._estimator, self._spec, self._config = estimator, spec, estimator.config
        self._checkpoint_evaluator = CheckpointEvaluator(estimator, spec)
        self.criterion = self._checkpoint_evaluator.criterion
        self._heartbeat: HeartbeatWriter | None = None
        self._finished_at: int | None = None  # the step at which an earlier run ended, if any
        self._evaluator: HeartbeatReader | None = None
        task = task_of(self._config)
        self._expects_evaluator = False
        if task.is_chief and task.launcher.restarts_one_task and saves_checkpoints(self._config):
            self._evaluator = HeartbeatReader(estimator.model_dir, EVALUATOR)
            self._expects_evaluator = task.count(roles.EVALUATOR) > 0

    def begin(self, target: EvalTarget | None, heartbeat: HeartbeatWriter | None) -> None:
        """Finds mistakes before training starts."""
        self._heartbeat = heartbeat
        self._checkpoint_evaluator.start_clock()
        if target is None:
            return
        self._finished_at = target.step if self._evaluator and self.is_complete() else None
        if not task_of(self._config).count(roles.EVALUATOR):  # only that task may have the data
            self._checkpoint_evaluator.open_input(target)
        if target.is_writer:
            self._checkpoint_evaluator.dry_run_exports()

    def __call__(
        self, target: EvalTarget, final: bool, last_seen_step: int
    ) -> list[dict[str, Any]]:
        """Evaluates and exports if that is due. Returns the results after `last_seen_step`."""
        group, evaluator = target.replica.group, self._checkpoint_evaluator
        if final and group.broadcast(self._finished_at == target.step):
            self._check_result(target)
            return []
        ours = group.broadcast(group.rank == 0 and self._should_evaluate_here(target, final))
        results = {}
        if self._evaluator is not None:
            steps = [
                step for step in evaluator.store.steps() if last_seen_step < step <= target.step
            ]
            results = {r.step: r.metrics for r in map(evaluator.store.read, steps) if r is not None}
        if ours and (record := evaluator.process(target, final)) and record.step > last_seen_step:
            results[record.step] = record.metrics
        return group.broadcast(list(results.values()))

    def result(self) -> Result | None:
        """The last evaluation, and its exports."""
        return self._checkpoint_evaluator.result()

    def is_complete(self) -> bool:
        """Whether the newest checkpoint has been reviewed as a job's last."""
        return self._checkpoint_evaluator.is_complete()

    def complete(self, heartbeat: HeartbeatWriter | None) -> None:
        """Reviews the newest checkpoint as the last, in this process alone."""
        self._heartbeat, is_complete = heartbeat, self.is_complete()

        def review(target: EvalTarget) -> None:
            if is_complete:
                self._check_result(target)
            else:  # a kill came between the last checkpoint and its evaluation
                self(target, True, target.step)

        context_of(self._estimator).with_target(None, review, alone=True)

    def is_pinned(self, step: int) -> bool:
        """Whether the evaluator is busy with the checkpoint of `step`, or is yet to get to it."""
        if self._evaluator is None or not self._has_evaluator(fresh=True):
            return False
        status = self._evaluator.look()
        if status is not None and status.step == step:
            return True
        return (
            self._spec.every_checkpoint and step > 0 and not self._checkpoint_evaluator.done(step)
        )

    def _check_result(self, target: EvalTarget) -> None:
        """Measures a finished job's result again. An evaluator, if any, stores what it finds."""
        has_evaluator = task_of(self._config).count(roles.EVALUATOR) > 0
        stores = target.replica.group.broadcast(self._config.is_chief and not has_evaluator)
        try:
            self._checkpoint_evaluator.open_input(target)
        except Exception as error:
            if not has_evaluator:
                raise
            logger.warning(
                "This task cannot open the evaluation input (%s), so it returns the stored result "
                "unchecked. The evaluator checks it.",
                error,
            )
            return
        self._checkpoint_evaluator.process(target, final=True, stores=stores)

    def _should_evaluate_here(self, target: EvalTarget, final: bool) -> bool:
        self._raise_evaluators_error()
        if not final:
            return not self._check_evaluator() and self._checkpoint_evaluator.is_due()
        if self._evaluator is None or self._heartbeat is None:
            return True
        target.checkpoint()  # it must be there before anyone is told of it
        self._heartbeat.update(step=target.step)
        poll(
            lambda: self.is_complete() or target.abandoned() or not self._has_evaluator(),
            float("inf"),
            self._raise_evaluators_error,
            files.poll_secs(self._estimator.model_dir),
        )
        if self.is_complete() or target.abandoned():
            return False
        self._check_evaluator()
        self._heartbeat.update(takes_over=True)
        return True

    def _check_evaluator(self) -> bool:
        """`_has_evaluator`, with a warning when one that was expected turns out to be missing."""
        was_expected, self._expects_evaluator = self._expects_evaluator, self._has_evaluator()
        if was_expected and not self._expects_evaluator:
            logger.warning("evaluator:0 is not there, so the trainers evaluate.")
        return self._expects_evaluator

    def _has_evaluator(self, fresh: bool = False) -> bool:
        if (evaluator := self._evaluator) is None:
            return False
        evaluator.look(fresh)
        config = self._config
        if evaluator.is_unreadable_for(config.timeout_secs):
            return False
        if evaluator.seems_running() or evaluator.is_new:
            return not evaluator.is_dead(min(_SILENT_SECS, config.timeout_secs))
        patience = min(config.startup_timeout_secs, config.timeout_secs)
        return task_of(config).count(roles.EVALUATOR) > 0 and not evaluator.is_silent_for(patience)

    def _raise_evaluators_error(self) -> None:
        evaluator = self._evaluator
        status = None if evaluator is None else evaluator.look()
        if evaluator is not None and status and status.state == FAILED and evaluator.is_new:
            raise ReplicaError(status.outcome)
