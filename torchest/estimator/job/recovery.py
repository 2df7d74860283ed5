"""One task's way through a call of `train`: its role, and what it does when a peer is lost."""

import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Callable
from typing import Any

from torchest.checkpoint.folder import latest_checkpoint, open_latest
from torchest.checkpoint.layout import MODEL, STATE, step_of
from torchest.cluster.health.status_file import CHIEF, FINISHED, HeartbeatWriter
from torchest.cluster.launch import exit_codes
from torchest.core import files, seeds
from torchest.core.errors import AbsentPeerError, PeerLostError
from torchest.core.polling import CancelCheck, poll
from torchest.distribute import context
from torchest.distribute.runtime import Runtime
from torchest.distribute.strategy import Strategy
from torchest.estimator.job.chief_monitor import (
    ChiefMonitor,
    JobFinished,
    describe_job,
    mark_run_seen,
)
from torchest.estimator.job.model_dir_lock import lock_model_dir
from torchest.estimator.run_config import (
    runtime_settings,
    saves_checkpoints,
    task_of,
)
from torchest.estimator.train.changed_params import warn_of_changes
from torchest.estimator.train.loop import train_on
from torchest.estimator.train.rollback import later_than, set_aside_later
from torchest.estimator.train.training_job import TrainingJob
from torchest.estimator.warm_start.start import seed_of
from torchest.nn.embedding import defer_table_allocation
from torchest.state.model_state import check_fit

logger = logging.getLogger(__name__)


def run_with_recovery(job: TrainingJob, runtime: Runtime) -> Any:
    """Takes this task's part in `job`, and returns the job's result."""
    task = task_of(job.config)
    task.check()
    in_cluster = task.launcher.restarts_one_task
    if not in_cluster and _is_trained(job) and _needs_no_writes(job):
        return _finished_result(
            job
        )  # which saves no checkpoint, so it needs no claim on the folder
    with exit_codes.with_exit_code(), task.launcher.running(task, runtime.needs_stores()):
        return _run_chief(job, runtime) if task.is_chief else _run_follower(job, runtime)


def _run_chief(job: TrainingJob, runtime: Runtime) -> Any:
    task = task_of(job.config)
    watched = task.launcher.restarts_one_task or not files.is_local(job.model_dir)
    heartbeat = HeartbeatWriter(
        job.model_dir, CHIEF, task.name, describe_job(task, job.limits), watched
    )
    job = dataclasses.replace(job, heartbeat=heartbeat)
    with (
        lock_model_dir(job.model_dir)
        if saves_checkpoints(job.config)
        else contextlib.nullcontext(),
        heartbeat,
    ):
        result = _train(job, runtime, None, lambda: _finished_result(job, owns_folder=True))
        heartbeat.update(state=FINISHED, outcome=result)
    return result


def _run_follower(job: TrainingJob, runtime: Runtime) -> Any:
    task, timeouts = task_of(job.config), runtime_settings(job.config).timeouts
    watch = ChiefMonitor(job.model_dir, task, job.limits, timeouts)

    def stand_by() -> None:
        poll(lambda: False, float("inf"), watch.check_alive)

    def await_result() -> Any:
        if job.evaluator is None:
            return None
        review = job.evaluator
        if not task.launcher.restarts_one_task:
            poll(review.is_complete, float("inf"))  # or torchrun ends us with the chief
            return review.result()
        # A chief that is started again checks the stored result, and may find another.
        poll(lambda: watch.is_absent() and review.is_complete(), float("inf"), watch.check_alive)
        return review.result()

    try:
        if not runtime.takes_part(task) and not _is_trained(job):
            stand_by()
        return _train(job, runtime, watch.check, await_result)
    except JobFinished as over:
        return over.result


def _train(
    job: TrainingJob,
    runtime: Runtime,
    watch: CancelCheck,
    when_trained: Callable[[], Any],
) -> Any:
    """Trains. Where only a failed task is started again, the others go back and wait for it."""
    settings = runtime_settings(job.config)
    stuck_since = None
    while not _is_trained(job):
        job.retry.has_stepped = False
        try:
            outcome = runtime.execute(settings, functools.partial(train_on, job, runtime), watch)
        except PeerLostError as error:
            now = time.monotonic()
            stuck_since = now if stuck_since is None or job.retry.has_stepped else stuck_since
            hopeless = (
                isinstance(error, AbsentPeerError) or now - stuck_since > settings.timeouts.startup
            )
            if hopeless or not settings.task.launcher.restarts_one_task:
                raise
            if not _is_trained(job):  # or this task came as the others were leaving
                logger.warning("%s %s waits for the job to form again.", error, settings.task.name)
            continue
        if outcome.interruption is not None:
            logger.info("%s exits, since the job was signalled.", settings.task.name)
            raise outcome.interruption
        mark_run_seen(outcome.token)
        return outcome.result
    return when_trained()


def _is_trained(job: TrainingJob) -> bool:
    max_steps = job.limits.max_steps
    if max_steps is None:
        return False
    newest = open_latest(job.model_dir, verify=())
    if newest is not None and newest.step >= max_steps:
        newest = open_latest(job.model_dir)  # only an intact one counts
    return newest is not None and newest.step >= max_steps


def _needs_no_writes(job: TrainingJob) -> bool:
    """Whether a trained job has had its final evaluation, and has not been rolled back."""
    step = step_of(latest_checkpoint(job.model_dir) or "") or 0
    is_reviewed = job.evaluator is None or job.evaluator.is_complete()
    return is_reviewed and not any(later_than(job.model_dir, step))


def _finished_result(job: TrainingJob, owns_folder: bool = False) -> Any:
    """Returns the result of a job that has been trained, once that proves to be this job's."""
    newest = open_latest(job.model_dir, verify=(MODEL, STATE))
    assert newest is not None
    with context.entered(Strategy()), seeds.preserved(), defer_table_allocation():
        check_fit(job.factories.build_model(job.config, seed_of(newest)), newest)
    if owns_folder:
        set_aside_later(job.model_dir, newest.step)
    if job.config.is_chief:
        logger.info(
            "Nothing to train: %s has reached max_steps=%s.", job.model_dir, job.limits.max_steps
        )
        warn_of_changes(newest, job.factories.params)
    if job.evaluator is None:
        return None
    job.evaluator.complete(job.heartbeat)
    return job.evaluator.result()
