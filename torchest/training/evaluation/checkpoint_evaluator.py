"""Evaluating and exporting each checkpoint once, in the trainers or in an evaluator task."""

import copy
import logging
import math
import time
from typing import Any

import numpy as np

from torchest.checkpoint.folder import latest_checkpoint, weights_of
from torchest.checkpoint.layout import checkpoint_path, step_of
from torchest.checkpoint.ownership import check_owner
from torchest.checkpoint.reading import Checkpoint
from torchest.core import files
from torchest.core.errors import CheckpointError, ConfigError
from torchest.core.ranking import Criterion
from torchest.distribute.engine import EvalSchedule
from torchest.estimator.estimator import Estimator, context_of
from torchest.estimator.evaluation import EvalTarget
from torchest.estimator.run_config import saves_checkpoints
from torchest.state.input_state import InputState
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
        spec: What it was asked for.
        schedule: When it evaluates, if it does not follow the checkpoints.
        skips_none: Whether an evaluator task must take each checkpoint that is due, in turn.
    """

    def __init__(self, estimator: Estimator, spec: EvalSpec) -> None:
        settings = ("best_metric", "every_n_steps", "every_n_epochs")
        needs = [name for name in settings if getattr(spec, name)]
        if (spec.exporters or needs) and not saves_checkpoints(estimator.config):
            who = "Exporters need" if spec.exporters else f"{needs[0]} needs"
            raise ConfigError(f"{who} checkpoints, but the RunConfig turns them off.")
        self.criterion = Criterion.of(spec.best_metric or "loss", spec.best_mode, "best_")
        schedule = EvalSchedule(spec.every_n_steps, spec.every_n_epochs)
        self.schedule = schedule if any(schedule) else None
        self.skips_none = spec.every_checkpoint or self.schedule is not None
        self._measured: tuple[int, str] | None = None  # what this process evaluated last
        self.store = EvalResultStore(estimator.eval_dir(spec.name))
        self.last: EvalRecord | None = None
        self._estimator, self.spec = estimator, spec
        self._evaluation = context_of(estimator).evaluation(
            spec.input_fn, spec.steps, spec.hooks, spec.name, spec.slice_by
        )
        self._not_before = -math.inf

    def start_clock(self) -> None:
        """Starts to count `start_delay_secs`."""
        self._not_before = time.monotonic() + self.spec.start_delay_secs

    def is_due(self) -> bool:
        """Whether the delay and the throttle allow an evaluation now."""
        return time.monotonic() >= self._not_before

    def is_due_for(self, target: EvalTarget) -> bool:
        """Whether the checkpoint that training has just saved is to be evaluated."""
        if (schedule := self.schedule) is None:
            return self.is_due()
        return schedule.includes_step(target.step) or schedule.includes_epoch(target.ended_epoch)

    def awaits(self, step: int) -> bool:
        """Whether the checkpoint of `step` must not be skipped, and is still to be evaluated."""
        return self.skips_none and step > 0 and self._is_scheduled(step) and not self.done(step)

    def open_input(self, target: EvalTarget) -> None:
        """Opens the input now, so that its errors appear before the first checkpoint."""
        self._evaluation.open(target.replica, target.config, target.seed)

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
            if not group.broadcast(results_agree(metrics, record.metrics)):
                logger.info("The stored result of step %d is out of date.", target.step)
                record = None
        if record is None:
            if (metrics := self._evaluation(target, quiet=not stores)) is None:
                return None
            exports = stored.exports if stored and not stores else {}
            data = self._evaluation.identity()
            record = EvalRecord(target.step, weights, metrics, exports, data=data)
            self._not_before = started + self.spec.throttle_secs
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
        names = {exporter.name for exporter in self.spec.exporters}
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
        exports = [self.last.exports.get(exporter.name) for exporter in self.spec.exporters]
        return dict(self.last.metrics), exports

    def _is_scheduled(self, step: int) -> bool:
        if self.schedule is None or self.schedule.includes_step(step):
            return True
        if not self.schedule.epochs:
            return False
        try:
            saved = Checkpoint(checkpoint_path(self._estimator.model_dir, step)).state("input")
        except CheckpointError:
            return False  # it has just been pruned, or is damaged
        return self.schedule.includes_epoch(InputState.from_state(saved).ended_epoch)

    def _store(self, record: EvalRecord, stored: EvalRecord | None, path: str, final: bool) -> None:
        """Runs the exporters, and saves the record after each so that a restart can resume."""
        estimator, written = self._estimator, stored

        def write() -> None:
            nonlocal written
            if written is None or repr(record) != repr(written):  # a finished job may be read-only
                self.store.write(record)
                written = copy.deepcopy(record)

        check_owner(estimator.model_dir)
        if self.spec.best_metric is not None:  # first, so that a recorded best is never pruned
            update_best(estimator.model_dir, self.criterion, self.store, record)
        write()
        # An evaluator that returns catches up on steps that the trainers have passed.
        is_late = self.skips_none and not final and self.store.steps()[-1] > record.step
        for exporter in self.spec.exporters:
            earlier = record.exports.get(exporter.name)
            is_stock = isinstance(exporter, StockExporter)
            # A stock exporter finds its own export again, or replaces a damaged one.
            is_doubted = is_stock or not record.final or (earlier and not files.exists(earlier))
            if exporter.name in record.exports and not (final and is_doubted):
                continue
            if isinstance(exporter, BestExporter):
                exporter.data = record.data
            elif is_late:  # the newest export is served, so it must not have older weights
                record.exports[exporter.name] = None
                continue
            folder = files.join(estimator.model_dir, "export", exporter.name)
            made = exporter.export(estimator, folder, path, dict(record.metrics), final)
            if made and made != earlier:
                logger.info("Exported step %d to %s", record.step, made)
            record.exports[exporter.name] = made if is_stock else made or earlier
            write()
        record.final = record.final or final
        write()


def results_agree(first: Any, second: Any) -> bool:
    """Whether two results are the same, up to the rounding of another number of replicas."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(
            results_agree(first[k], second[k]) for k in first
        )
    try:
        is_close = np.allclose(first, second, rtol=1e-5, atol=1e-9, equal_nan=True)
        return is_close and np.shape(first) == np.shape(second)
    except (TypeError, ValueError):  # an object that was stored as its text
        return str(first) == str(second)
