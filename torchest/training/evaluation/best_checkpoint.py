"""Keeping track of the best checkpoint by `EvalSpec.best_metric`."""

import dataclasses
import logging

from torchest.checkpoint.best import BestCheckpoint, read_best, write_best
from torchest.checkpoint.folder import steps_on_disk, weights_of
from torchest.core.ranking import Criterion
from torchest.training.eval_results import EvalRecord, EvalResultStore, is_same_data

logger = logging.getLogger(__name__)


def update_best(
    model_dir: str, criterion: Criterion, store: EvalResultStore, record: EvalRecord
) -> None:
    """Ranks the checkpoint of `record`, which has just been evaluated."""
    stored = best = read_best(model_dir)
    records, metric, mode = [record], criterion.metric, criterion.mode
    if best is not None and _is_of_other_data(best, store, record):
        logger.warning(
            "The best checkpoint, of step %d, was measured on other data, so the ranking starts "
            "again. To compare checkpoints across runs, evaluate them all on one input.",
            best.step,
        )
        is_other_set = best.evaluation not in (None, store.name)
        earlier = _earlier_records(model_dir, store, record, metric) if is_other_set else []
        best, records = None, [*earlier, record]
    elif best is None or best.step == record.step or not _is_valid(best, model_dir, criterion):
        best, records = None, [*_earlier_records(model_dir, store, record, metric), record]
    for own in records:
        value = criterion.value(own.metrics, "EvalSpec")
        if criterion.is_better(value, best.value if best else None):
            best = BestCheckpoint(own.step, own.weights, metric, mode, value, own.data, store.name)
    if best is not None and not _is_recorded(best, stored):
        write_best(model_dir, best)


def _is_recorded(best: BestCheckpoint, stored: BestCheckpoint | None) -> bool:
    """A record of version 1 counts as it is, since a finished job's folder may be read-only."""
    return stored in (best, dataclasses.replace(best, evaluation=None))


def _is_of_other_data(best: BestCheckpoint, store: EvalResultStore, record: EvalRecord) -> bool:
    if None in (best.data, record.data):  # then only the set's name can tell
        return best.evaluation not in (None, store.name)
    return best.data != record.data


def _is_valid(best: BestCheckpoint, model_dir: str, criterion: Criterion) -> bool:
    is_there = weights_of(model_dir, best.step) == best.weights
    return is_there and Criterion(best.metric, best.mode) == criterion


def _earlier_records(
    model_dir: str, store: EvalResultStore, last: EvalRecord, metric: str
) -> list[EvalRecord]:
    """The results, on the data of `last`, of the earlier checkpoints that are still there."""
    steps = [step for step in steps_on_disk(model_dir) if step < last.step]
    records = (store.read(step, weights_of(model_dir, step) or "") for step in steps)
    measured = (own for own in records if own is not None and metric in own.metrics)
    return [own for own in measured if is_same_data(own.data, last.data)]
