"""The trainers' side of evaluation: they do it themselves unless an evaluator task does."""

import logging
import time
from typing import Any

from torchest.cluster.health.status_file import EVALUATOR, FAILED, Observer, Presence
from torchest.cluster.topology import cluster_spec as roles
from torchest.cluster.topology.task import Launcher
from torchest.core.errors import ReplicaError
from torchest.core.polling import poll
from torchest.estimator.estimator import Estimator
from torchest.estimator.evaluation import Subject
from torchest.training.evaluation.checkpoint_evaluator import Result, Reviewer
from torchest.training.specs import EvalSpec

logger = logging.getLogger(__name__)

# Giving up on the evaluator too early only has an evaluation done twice, so this can be short.
_SILENT_SECS = 15.0


class TrainerReview:
    """What the training loop calls after each checkpoint. The chief decides for all replicas."""

    def __init__(self, estimator: Estimator, spec: EvalSpec) -> None:
        self._estimator, self._spec, self._config = estimator, spec, estimator.config
        self._reviewer = Reviewer(estimator, spec)
        self.criterion = self._reviewer.criterion
        self._presence: Presence | None = None
        self._finished_at: int | None = None  # the step at which an earlier run ended, if any
        self._began = time.monotonic()
        self._evaluator: Observer | None = None
        task = self._config._task
        self._expects_evaluator = False
        if task.is_chief and task.launcher is Launcher.TF_CONFIG and self._config._saves:
            self._evaluator = Observer(estimator.model_dir, EVALUATOR)
            self._expects_evaluator = task.count(roles.EVALUATOR) > 0

    def begin(self, subject: Subject, presence: Presence | None) -> None:
        """Finds mistakes before training starts."""
        self._presence = presence
        self._reviewer.start_clock()
        self._finished_at = subject.step if self._evaluator and self.is_complete() else None
        if not self._config._task.count(roles.EVALUATOR):  # which may be alone in having the data
            self._reviewer.open_input(subject)
        if subject.leads:
            self._reviewer.rehearse_exports()

    def __call__(self, subject: Subject, final: bool, heard: int) -> list[dict[str, Any]]:
        """Sees to this checkpoint, and returns the evaluations of the steps after `heard`."""
        group, reviewer = subject.replica.group, self._reviewer
        if final and group.broadcast(self._finished_at == subject.step):
            self._check_result(subject)
            return []
        ours = group.broadcast(group.rank == 0 and self._falls_to_us(subject, final))
        results = {}
        if self._evaluator is not None:
            steps = [step for step in reviewer.ledger.steps() if heard < step <= subject.step]
            results = {r.step: r.metrics for r in map(reviewer.ledger.read, steps) if r is not None}
        if ours and (record := reviewer.review(subject, final)) and record.step > heard:
            results[record.step] = record.metrics
        return group.broadcast(list(results.values()))

    def result(self) -> Result | None:
        """The last evaluation, and its exports."""
        return self._reviewer.result()

    def is_complete(self) -> bool:
        """Whether the newest checkpoint has been reviewed as a job's last."""
        return self._reviewer.is_complete()

    def complete(self, presence: Presence | None) -> None:
        """Reviews the newest checkpoint as the last, in this process alone."""
        self._presence, is_complete = presence, self.is_complete()

        def review(subject: Subject) -> None:
            if is_complete:
                self._check_result(subject)
            else:  # a kill came between the last checkpoint and its evaluation
                self(subject, True, subject.step)

        self._estimator._with_subject(None, review, alone=True)

    def is_wanted(self, step: int) -> bool:
        """Whether the evaluator is busy with the checkpoint of `step`, or is yet to get to it."""
        if self._evaluator is None or not self._has_evaluator(fresh=True):
            return False
        notice = self._evaluator.look()
        if notice is not None and notice.step == step:
            return True
        return self._spec.every_checkpoint and step > 0 and not self._reviewer.done(step)

    def _check_result(self, subject: Subject) -> None:
        """Measures a finished job's result again. An evaluator, if any, stores what it finds."""
        has_evaluator = self._config._task.count(roles.EVALUATOR) > 0
        stores = subject.replica.group.broadcast(self._config.is_chief and not has_evaluator)
        try:
            self._reviewer.open_input(subject)
        except Exception as error:
            if not has_evaluator:
                raise
            logger.warning(
                "This task cannot open the evaluation input (%s), so it returns the stored result "
                "unchecked. The evaluator checks it.",
                error,
            )
            return
        self._reviewer.review(subject, final=True, stores=stores)

    def _falls_to_us(self, subject: Subject, final: bool) -> bool:
        self._raise_evaluators_error()
        if not final:
            return not self._notice_evaluator() and self._reviewer.is_due()
        if self._evaluator is None or self._presence is None:
            return True
        subject.checkpoint()  # it must be there before anyone is told of it
        self._presence.update(step=subject.step)
        poll(
            lambda: self.is_complete() or subject.abandoned() or not self._has_evaluator(),
            float("inf"),
            self._raise_evaluators_error,
        )
        if self.is_complete() or subject.abandoned():
            return False
        self._notice_evaluator()
        self._presence.update(takes_over=True)
        return True

    def _notice_evaluator(self) -> bool:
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
        if evaluator.seems_running() or evaluator.is_new:
            return evaluator.silence < max(3, min(_SILENT_SECS, config.timeout_secs))
        waited = time.monotonic() - self._began
        patience = min(config.startup_timeout_secs, config.timeout_secs)
        return config._task.count(roles.EVALUATOR) > 0 and waited < patience

    def _raise_evaluators_error(self) -> None:
        evaluator = self._evaluator
        notice = None if evaluator is None else evaluator.look()
        if evaluator is not None and notice and notice.state == FAILED and evaluator.is_new:
            raise ReplicaError(notice.outcome)
