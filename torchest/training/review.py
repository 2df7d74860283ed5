"""Evaluating and exporting a checkpoint, once, whoever does it."""

import logging
import math
import time
from typing import Any

from torchest.checkpoint.folder import latest_checkpoint
from torchest.checkpoint.layout import checkpoint_path, step_of
from torchest.checkpoint.reading import Checkpoint
from torchest.core import files
from torchest.core.errors import CheckpointError, ConfigError
from torchest.estimator.estimator import Estimator
from torchest.estimator.evaluation import Subject
from torchest.training.ledger import Ledger, Record
from torchest.training.specs import EvalSpec

logger = logging.getLogger(__name__)

Result = tuple[dict[str, Any], list[str | None]]


class Reviewer:
    """Does what an `EvalSpec` asks for. The replicas that evaluate together call it together.

    Attributes:
        ledger: What has been done.
        last: The record that this process has made or seen last.
    """

    def __init__(self, estimator: Estimator, spec: EvalSpec) -> None:
        if spec.exporters and not estimator.config._saves:
            raise ConfigError("Exporters need checkpoints, but the RunConfig turns them off.")
        self.ledger = Ledger(estimator.eval_dir(spec.name))
        self.last: Record | None = None
        self._estimator, self._spec = estimator, spec
        self._evaluation = estimator._evaluation(spec.input_fn, spec.steps, spec.hooks, spec.name)
        self._not_before = -math.inf

    def start_clock(self) -> None:
        """Starts to count `start_delay_secs`."""
        self._not_before = time.monotonic() + self._spec.start_delay_secs

    def is_due(self) -> bool:
        """Whether the delay and the throttle allow an evaluation now."""
        return time.monotonic() >= self._not_before

    def open_input(self, subject: Subject) -> None:
        """Finds the mistakes in the input that would otherwise show at the first checkpoint."""
        self._evaluation.open(subject.replica, subject.config, subject.seed)

    def rehearse_exports(self) -> None:
        """The same for the exporters."""
        for exporter in self._spec.exporters:
            exporter.rehearse(self._estimator)

    def review(self, subject: Subject, final: bool) -> Record | None:
        """Does whatever is still to be done for `subject`. None if the evaluation was abandoned."""
        started, group = time.monotonic(), subject.replica.group
        path = subject.checkpoint() if group.rank == 0 else None
        weights = Checkpoint(path).weights_id if path else ""
        record = group.broadcast(self.ledger.read(subject.step, weights) if path else None)
        if record is None:
            if (metrics := self._evaluation(subject)) is None:
                return None
            record = Record(subject.step, weights, metrics)
            self._not_before = started + self._spec.throttle_secs
        if path is not None:
            self._export(record, path, final)
        self.last = record = group.broadcast(record)
        return record

    def done(self, step: int) -> Record | None:
        """The record of the checkpoint of `step`, if nothing is left to do for it."""
        try:
            weights = Checkpoint(checkpoint_path(self._estimator.model_dir, step)).weights_id
        except CheckpointError:  # it has just been pruned, or is damaged
            return None
        record = self.ledger.read(step, weights)
        names = {exporter.name for exporter in self._spec.exporters}
        return record if record is not None and names <= record.exports.keys() else None

    def is_complete(self) -> bool:
        """Whether the newest checkpoint is done as a job's last. If so, it becomes `last`."""
        step = step_of(latest_checkpoint(self._estimator.model_dir) or "")
        if step is None or (record := self.done(step)) is None or not record.final:
            return False
        self.last = record
        return True

    def result(self) -> Result | None:
        """What `train_and_evaluate` returns for `last`."""
        if self.last is None:
            return None
        return dict(self.last.metrics), [
            self.last.exports.get(e.name) for e in self._spec.exporters
        ]

    def _export(self, record: Record, path: str, final: bool) -> None:
        """Records each thing as soon as it is done, so that a restart finds what is left."""
        self.ledger.write(record)
        for exporter in self._spec.exporters:
            if exporter.name not in record.exports or (final and not record.final):
                folder = files.join(self._estimator.model_dir, "export", exporter.name)
                made = exporter.export(self._estimator, folder, path, dict(record.metrics), final)
                if made:
                    logger.info("Exported step %d to %s", record.step, made)
                record.exports[exporter.name] = made or record.exports.get(exporter.name)
                self.ledger.write(record)
        if final and not record.final:
            record.final = True
            self.ledger.write(record)
