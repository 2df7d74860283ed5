"""Evaluating a checkpoint and recording the result, once, whoever does it."""

import math
import time
from typing import Any

from torchest.checkpoint.reading import Checkpoint
from torchest.estimator.estimator import Estimator
from torchest.estimator.evaluation import Subject
from torchest.training.ledger import Ledger, Record
from torchest.training.specs import EvalSpec

Result = tuple[dict[str, Any], list[str | None]]


class Reviewer:
    """Does what an `EvalSpec` asks for. The replicas that evaluate together call it together."""

    def __init__(self, estimator: Estimator, spec: EvalSpec) -> None:
        self._estimator, self._spec = estimator, spec
        self._evaluation = estimator._evaluation(spec.input_fn, spec.steps, spec.hooks, spec.name)
        self._ledger = Ledger(estimator.eval_dir(spec.name))
        self._not_before = -math.inf
        self._last: Record | None = None

    def begin(self, subject: Subject) -> None:
        """Finds the mistakes that would otherwise show only at the first checkpoint."""
        self._not_before = time.monotonic() + self._spec.start_delay_secs
        self._evaluation.open(subject.replica, subject.config, subject.seed)

    def __call__(self, subject: Subject, final: bool) -> list[dict[str, Any]]:
        """Evaluates `subject`, unless that is done already or is not due."""
        started, replica = time.monotonic(), subject.replica
        due, weights, record = replica.group.broadcast(
            self._look_up(subject, final) if replica.group.rank == 0 else (False, None, None)
        )
        if not due:
            return []
        if record is None:
            if (metrics := self._evaluation(subject)) is None:
                return []
            record = Record(subject.step, weights or "", metrics)
            self._not_before = started + self._spec.throttle_secs
        record.final = final
        if subject.leads and weights is not None:
            self._ledger.write(record)
        self._last = record
        return [record.metrics]

    def result(self) -> Result | None:
        """The last evaluation, and its exports."""
        return None if self._last is None else self._result_of(self._last)

    def finished_result(self, checkpoint: Checkpoint) -> Result | None:
        """What the job returned, if it has ended with `checkpoint` and done all that it had to."""
        record = self._ledger.read(checkpoint.step, checkpoint.weights_id)
        return self._result_of(record) if record is not None and record.final else None

    def is_wanted(self, step: int) -> bool:
        """No checkpoint is pruned while its own trainers evaluate it."""
        return False

    def _look_up(self, subject: Subject, final: bool) -> tuple[bool, str | None, Record | None]:
        if not final and time.monotonic() < self._not_before:
            return False, None, None
        if (path := subject.checkpoint()) is None:
            return True, None, None
        weights = Checkpoint(path).weights_id
        return True, weights, self._ledger.read(subject.step, weights)

    def _result_of(self, record: Record) -> Result:
        return dict(record.metrics), []
