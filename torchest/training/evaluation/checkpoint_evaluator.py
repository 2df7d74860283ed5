"""Evaluating and exporting each checkpoint once, in the trainers or in an evaluator task."""

import copy
import logging
import math
import time
from typing import Any

import numpy as np

from torchest.checkpoint.folder import latest_checkpoint, weights_of
from torchest.checkpoint.layout import step_of
from torchest.checkpoint.ownership import check_owner
from torchest.checkpoint.reading import Checkpoint
from torchest.core import files
from torchest.core.errors import ConfigError
from torchest.core.ranking import Criterion
from torchest.estimator.estimator import Estimator, context_of
from torchest.estimator.evaluation import EvalTarget
from torchest.estimator.run_config import saves_checkpoints
from torchest.training.eval_results import EvalRecord, EvalResultStore
from torchest.training.evaluation.best_checkpoint import update_best
from torchest.training.exporters import BestExporter, StockExporter
from torchest.training.specs import EvalSpec

logger = logging.getLogger(__name__)

Result = tuple[dict[str, Any], list[str | None]]


class CheckpointEvaluator:
    """Does what an `EvalSpec` asks for. The replicas that evaluate together call it together.

    Attributes:
        store: The results so far.
        last: The record that this process has made or seen last.
        criterion: What ranks the evaluations.
    """

    def __init__(self, estimator: Estimator, spec: EvalSpec) -> None:
        if (spec.exporters or spec.best_metric) and not saves_checkpoints(estimator.config):
            who = "Exporters need" if spec.exporters else "best_metric needs"
            raise ConfigError(f"{who} checkpoints, but the RunConfig turns them off.")
        self.criterion = Criterion.of(spec.best_metric or "loss", spec.best_mode, "best_")
        self._measured: tuple[int, str] | None = None  # what this process evaluated last
        self.store = EvalResultStore(estimator.eval_dir(spec.name))
        self.last: EvalRecord | None = None
        self._estimator, self._spec = estimator, spec
        self._evaluation = context_of(estimator).evaluation(
            spec.input_fn, spec.steps, spec.hooks, spec.name
        )
        self._not_before = -math.inf

    def start_clock(self) -> None:
        """Starts to count `start_delay_secs`."""
        self._not_before = time.monotonic() + self._spec.start_delay_secs

    def is_due(self) -> bool:
        """Whether the delay and the throttle allow an evaluation now."""
        return time.monotonic() >= self._not_before

    def open_input(self, target: EvalTarget) -> None:
        """Opens the input now, so that its errors appear before the first checkpoint."""
        self._evaluation.open(target.replica, target.config, target.seed)

    def dry_run_exports(self) -> None:
        """Dry-runs the exporters, so that their errors appear before the first checkpoint."""
        for exporter in self._spec.exporters:
            exporter.rehearse(self._estimator)

    def process(self, target: EvalTarget, final: bool, stores: bool = True) -> EvalRecord | None:
        """Evaluates and exports `target`, skipping finished work. None if it was abandoned.

        A final result from an earlier run is evaluated again, since the input or the `model_fn` may
        have changed, and is kept if the two agree. Unless `stores`, nothing is written or exported.
        """
        started, group = time.monotonic(), target.replica.group
        path = target.checkpoint() if group.rank == 0 else None
        weights = group.broadcast(
            (target.weights_id or Checkpoint(path).weights_id) if path else ""
        )
        stored = group.broadcast(self.store.read(target.step, weights) if path else None)
        record = copy.deepcopy(stored)
        if record is not None and final and self._measured != (target.step, weights):
            if (metrics := self._evaluation(target, quiet=True)) is None:
                return None
            if not group.broadcast(_agree(metrics, record.metrics)):
                logger.info("The stored result of step %d is out of date.", target.step)
                record = None
        if record is None:
            if (metrics := self._evaluation(target, quiet=not stores)) is None:
                return None
            exports = stored.exports if stored and not stores else {}
            data = self._evaluation.identity()
            record = EvalRecord(target.step, weights, metrics, exports, data=data)
            self._not_before = started + self._spec.throttle_secs
            self._measured = target.step, weights
        if path is not None and stores:
            self._store(record, stored, path, final)
        self.last = record = group.broadcast(record)
        return record

    def done(self, step: int) -> EvalRecord | None:
        """The record of the checkpoint of `step`, if nothing is left to do for it."""
        if (weights := weights_of(self._estimator.model_dir, step)) is None:
            return None  # it has just been pruned, or is damaged
        record = self.store.read(step, weights)
        names = {exporter.name for exporter in self._spec.exporters}
        return record if record is not None and names <= record.exports.keys() else None

    def is_complete(self) -> bool:
        """Whether the newest checkpoint has a complete, final record. If so, it becomes `last`."""
        step = step_of(latest_checkpoint(self._estimator.model_dir) or "")
        if step is None or (record := self.done(step)) is None or not record.final:
            return False
        self.last = record
        return True

    def result(self) -> Result | None:
        """What `train_and_evaluate` returns for `last`."""
        if self.last is None:
            return None
        exports = [self.last.exports.get(exporter.name) for exporter in self._spec.exporters]
        return dict(self.last.metrics), exports

    def _store(self, record: EvalRecord, stored: EvalRecord | None, path: str, final: bool) -> None:
        """Runs the exporters, and saves the record after each so that a restart can resume."""
        estimator, written = self._estimator, stored

        def write() -> None:
            nonlocal written
            if written is None or repr(record) != repr(written):  # a finished job may be read-only
                self.store.write(record)
                written = copy.deepcopy(record)

        check_owner(estimator.model_dir)
        if self._spec.best_metric is not None:  # first, so that a recorded best is never pruned
            update_best(estimator.model_dir, self.criterion, self.store, record)
        write()
        for exporter in self._spec.exporters:
            earlier = record.exports.get(exporter.name)
            is_stock = isinstance(exporter, StockExporter)
            # A stock exporter finds its own export again, or replaces a damaged one.
            is_doubted = is_stock or not record.final or (earlier and not files.exists(earlier))
            if exporter.name in record.exports and not (final and is_doubted):
                continue
            if isinstance(exporter, BestExporter):
                exporter.data = record.data
            folder = files.join(estimator.model_dir, "export", exporter.name)
            made = exporter.export(estimator, folder, path, dict(record.metrics), final)
            if made and made != earlier:
                logger.info("Exported step %d to %s", record.step, made)
            record.exports[exporter.name] = made if is_stock else made or earlier
            write()
        record.final = record.final or final
        write()


def _agree(first: Any, second: Any) -> bool:
    """Whether two results are the same, up to the rounding of another number of replicas."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_agree(first[k], second[k]) for k in first)
    try:
        is_close = np.allclose(first, second, rtol=1e-5, atol=1e-9, equal_nan=True)
        return is_close and np.shape(first) == np.shape(second)
    except (TypeError, ValueError):  # an object that was stored as its text
        return str(first) == str(second)
