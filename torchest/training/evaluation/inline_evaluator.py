"""The trainers' side of evaluation: they do it themselves unless an evaluator task does."""

import logging
from typing import Any

from torchest.checkpoint.folder import steps_on_disk
from torchest.cluster.health.status_file import EVALUATOR, FAILED, HeartbeatReader, HeartbeatWriter
from torchest.cluster.topology import cluster_spec as roles
from torchest.core import files
from torchest.core.errors import ReplicaError, listing
from torchest.core.polling import poll
from torchest.estimator.estimator import Estimator, context_of
from torchest.estimator.evaluation import EvalTarget
from torchest.estimator.run_config import saves_checkpoints, task_of
from torchest.training.evaluation.eval_sets import EvalSets
from torchest.training.specs import EvalSpecs

logger = logging.getLogger(__name__)

# Giving up on the evaluator too early only has an evaluation done twice, so this can be short.
_SILENT_SECS = 15.0


class InlineEvaluator(EvalSets):
    """What the training loop calls after each checkpoint. The chief decides for all replicas."""

    def __init__(self, estimator: Estimator, specs: EvalSpecs) -> None:
        super().__init__(estimator, specs)
        self._estimator, self._config = estimator, estimator.config
        self.criterion = self.leading.criterion
        self.schedules = tuple(own.schedule for own in self._sets if own.schedule is not None)
        self._heartbeat: HeartbeatWriter | None = None
        self._finished_at: int | None = None  # the step at which an earlier run ended, if any
        self._evaluator: HeartbeatReader | None = None
        task = task_of(self._config)
        self._lists_evaluator = task.count(roles.EVALUATOR) > 0
        self._expects_evaluator = False
        if task.is_chief and task.launcher.restarts_one_task and saves_checkpoints(self._config):
            self._evaluator = HeartbeatReader(estimator.model_dir, EVALUATOR)
            self._expects_evaluator = self._lists_evaluator

    def begin(self, target: EvalTarget | None, heartbeat: HeartbeatWriter | None) -> None:
        """Finds mistakes before training starts."""
        self._heartbeat = heartbeat
        for own in self._sets:
            own.start_clock()
        if target is None:
            return
        self._finished_at = target.step if self._evaluator and self.is_complete() else None
        for own in self._sets:
            if not self._lists_evaluator:  # only that may have the data
                own.open_input(target)
            if target.is_writer:
                for exporter in own.spec.exporters:
                    exporter.rehearse(self._estimator)

    def __call__(
        self, target: EvalTarget, final: bool, last_seen_step: int
    ) -> list[dict[str, Any]]:
        """Evaluates and exports if that is due. Returns the results after `last_seen_step`."""
        group, evaluator = target.replica.group, self.leading
        if final and group.broadcast(self._finished_at == target.step):
            self._check_result(target)
            return []
        ours = group.broadcast(self._due(target, final, last_seen_step) if group.rank == 0 else [])
        results = {}
        if self._evaluator is not None:
            steps = [
                step for step in evaluator.store.steps() if last_seen_step < step <= target.step
            ]
            results = {r.step: r.metrics for r in map(evaluator.store.read, steps) if r is not None}
        is_whole = self.process(target, final, ours)
        record = evaluator.last if is_whole and evaluator.spec.name in ours else None
        if record is not None and record.step > last_seen_step:
            results[record.step] = record.metrics
        if final and ours and self._evaluator is not None:
            self._warn_of_missed_steps(target.step)
        return group.broadcast(list(results.values()))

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
        if self._evaluator is None:
            return False
        if not self._has_evaluator(fresh=True):  # one that was there may return, and catch up
            was_there = self._evaluator.look() is not None
            return was_there and any(own.awaits(step) for own in self._sets if own.schedule)
        status = self._evaluator.look()
        if status is not None and status.step == step:
            return True
        return any(own.awaits(step) for own in self._sets)

    def _warn_of_missed_steps(self, last: int) -> None:
        earlier = [step for step in steps_on_disk(self._estimator.model_dir) if step < last]
        scheduled = [own for own in self._sets if own.schedule]
        missed = [step for step in earlier if any(own.awaits(step) for own in scheduled)]
        if missed and self._evaluator is not None and self._evaluator.look() is not None:
            logger.warning(
                "evaluator:0 did not return to evaluate these steps, so none of them counts as the "
                "best: %s. Their checkpoints are kept, for evaluate(checkpoint_path=...).",
                listing(missed, 20),
            )

    def _check_result(self, target: EvalTarget) -> None:
        """Measures a finished job's result again. An evaluator, if any, stores what it finds."""
        stores = target.replica.group.broadcast(self._config.is_chief and not self._lists_evaluator)
        try:
            for own in self._sets:
                own.open_input(target)
        except Exception as error:
            if not self._lists_evaluator:
                raise
            logger.warning(
                "This task cannot open the evaluation input (%s), so it returns the stored result "
                "unchecked. The evaluator checks it.",
                error,
            )
            return
        self.process(target, True, self.names(), stores)

    def _due(self, target: EvalTarget, final: bool, last_seen_step: int) -> list[str | None]:
        """The names of the sets that the trainers are to evaluate now."""
        self._raise_evaluators_error()
        if final:
            return self.names() if self._takes_final_evaluation(target) else []
        if self._check_evaluator():
            return []
        seen = self.leading if last_seen_step >= target.step else None
        return [own.spec.name for own in self._sets if own is not seen and own.is_due_for(target)]

    def _takes_final_evaluation(self, target: EvalTarget) -> bool:
        """Waits for the evaluator, if there is one, and tells whether it has left the work."""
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
        return self._lists_evaluator and not evaluator.is_silent_for(patience)

    def _raise_evaluators_error(self) -> None:
        evaluator = self._evaluator
        status = None if evaluator is None else evaluator.look()
        if evaluator is not None and status and status.state == FAILED and evaluator.is_new:
            raise ReplicaError(status.outcome)
