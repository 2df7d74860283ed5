"""Spans: named calls of `train`, such as one for each day's files, that are never trained twice."""

import contextlib
import logging
from typing import NamedTuple

import torch

from torchest.checkpoint.folder import open_latest
from torchest.core import seeds
from torchest.core.errors import ConfigError, InputError
from torchest.core.estimator_spec import ModeKeys
from torchest.distribute.context import InputContext
from torchest.estimator.train.training_job import TrainingJob
from torchest.state.call_state import CallState, TrainedSpan

logger = logging.getLogger(__name__)


class FinishedSpan(NamedTuple):
    """A span that has been trained, the job's seed, and whether no call has followed it."""

    trained: TrainedSpan
    seed: int
    is_last: bool


def finished_span(model_dir: str, name: str | None) -> FinishedSpan | None:
    """What the newest checkpoint of `model_dir` knows of the span `name`, if that is over."""
    if name is None or _in_newest(model_dir, name, verify=()) is None:
        return None
    return _in_newest(model_dir, name, verify=None)  # only an intact one counts


def _in_newest(model_dir: str, name: str, verify: tuple[()] | None) -> FinishedSpan | None:
    if (newest := open_latest(model_dir, verify)) is None:
        return None
    call = CallState.from_state(newest.state("call"))
    spans = call.finished_spans(newest.step)
    return FinishedSpan(spans[name], call.seed, name == call.span) if name in spans else None


def report_finished(job: TrainingJob, span: FinishedSpan) -> None:
    """Says that nothing is trained, and warns if the span's data is no longer what it was."""
    name, (step, data) = job.limits.span, span.trained
    logger.info("Nothing to train: the span %r was finished at step %d.", name, step)
    if data is not None and _identity(job, span.seed) not in (None, data):
        logger.warning(
            "The data of the span %r has changed since it was trained on, and the change is not "
            "trained. Give late files a span of their own.",
            name,
        )


def _identity(job: TrainingJob, seed: int) -> str | None:
    if job.input_fn.is_sharded:  # the recorded identity is that of one shard
        return None
    arguments = job.factories.params, job.config, seed, torch.device("cpu"), InputContext()
    with contextlib.suppress(InputError, ConfigError, OSError), seeds.preserved():  # it may be gone
        inputs = job.input_fn.open(ModeKeys.TRAIN, *arguments)
        with contextlib.closing(inputs.source):
            return inputs.identity
    return None
