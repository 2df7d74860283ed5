"""One task's way through a call of `train`: its role, and what it does when a peer is lost."""

import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

from torchest.checkpoint.folder import latest_checkpoint, open_latest
from torchest.checkpoint.layout import MODEL, STATE, step_of
from torchest.checkpoint.model_dir_id import ensure_model_dir_id, read_model_dir_id
from torchest.cluster.collectives.rendezvous import Admission
from torchest.cluster.health.status_file import CHIEF, FINISHED, HeartbeatWriter
from torchest.cluster.health.task_reports import TaskReporter
from torchest.cluster.launch import exit_codes
from torchest.cluster.topology.task import Task
from torchest.core import files, outages, seeds
from torchest.core.errors import AbsentPeerError, PeerLostError, StalledError
from torchest.core.polling import CancelCheck, all_checks, poll
from torchest.core.torch_internals import import_compiler
from torchest.data.workers import shielding_workers
from torchest.distribute import context
from torchest.distribute.runtime import Runtime
from torchest.distribute.strategy import Strategy
from torchest.estimator.job.chief_monitor import (
    ChiefMonitor,
    JobFinished,
    describe_job,
    mark_run_seen,
)
from torchest.estimator.job.finished_spans import finished_span, report_finished
from torchest.estimator.job.model_dir_lock import lock_model_dir
from torchest.estimator.run_config import runtime_settings, saves_checkpoints, task_of
from torchest.estimator.tracking.reports import tracking
from torchest.estimator.train.changed_params import warn_of_changes
from torchest.estimator.train.set_aside import finish_moves, has_moves, later_than, set_aside_later
from torchest.estimator.train.trainer import Trainer
from torchest.estimator.train.training_job import TrainingJob, TrainOutcome
from torchest.estimator.warm_start.start import seed_of
from torchest.nn.embedding import defer_table_allocation
from torchest.state.model_state import check_fit

logger = logging.getLogger(__name__)


def run_with_recovery(job: TrainingJob, runtime: Runtime) -> Any:
    """Takes this task's part in `job`, and returns the job's result."""
    task = task_of(job.config)
    task.check()
    in_cluster = task.launcher.restarts_one_task
    with (
        exit_codes.with_exit_code(),
        tracking(job.config, job.factories.params, trains=True),
        outages.waiting(job.config.timeout_secs),
    ):
        if (span := finished_span(job.model_dir, job.limits.span)) and not span.is_last:
            if job.config.is_chief:
                report_finished(job, span)
            return job.evaluator and job.evaluator.stored_result(span.trained.last_step)
        if not in_cluster and _is_trained(job) and _needs_no_writes(job):
            return _finished_result(job)  # it writes nothing, so it needs no lock
        job = dataclasses.replace(job, min_replicas=runtime.min_replicas_for(task))
        with task.launcher.running(task, runtime.needs_stores()):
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
        finish_moves(job.model_dir)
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
        evaluator, forever, every = job.evaluator, float("inf"), files.poll_secs(job.model_dir)
        if not task.launcher.restarts_one_task:
            poll(evaluator.is_complete, forever, every=every)  # or torchrun ends us with the chief
            return evaluator.result()
        # A chief that is started again checks the stored result, and may find another.
        poll(
            lambda: watch.is_absent() and evaluator.is_complete(), forever, watch.check_alive, every
        )
        return evaluator.result()

    try:
        if not runtime.takes_part(task) and not _is_trained(job):
            stand_by()
        try:
            return _train(job, runtime, watch.check, await_result)
        except AbsentPeerError:
            watch.check_once_more()
            raise
    except JobFinished as over:
        return over.result


def _train(
    job: TrainingJob, runtime: Runtime, watch: CancelCheck, when_trained: Callable[[], Any]
) -> Any:
    outcome = None
    if not _is_trained(job):
        run = functools.partial(_train_and_report, job, runtime)
        with runtime.started(task_of(job.config), run) as (task, check_children):
            outcome = run(task, check_children, watch)
    if outcome is None:
        return when_trained()
    mark_run_seen(outcome.token)
    return outcome.result


def _train_and_report(
    job: TrainingJob, runtime: Runtime, task: Task, *checks: CancelCheck
) -> TrainOutcome | None:
    if not saves_checkpoints(job.config):  # it holds no lock, so the folder may be another job's
        return _train_with_retries(job, runtime, task, *checks)
    with TaskReporter(job.model_dir, task) as reporter:
        job = dataclasses.replace(job, reporter=reporter)
        return _train_with_retries(job, runtime, task, *checks)


def _train_with_retries(
    job: TrainingJob,
    runtime: Runtime,
    task: Task,
    check_children: CancelCheck = None,
    watch: CancelCheck = None,
) -> TrainOutcome | None:
    """The recovery loop of one process. Returns None if the last step turns out to be saved."""
    settings, in_cluster = runtime_settings(job.config), task.launcher.restarts_one_task
    retries = (in_cluster or job.min_replicas is not None) and task.world_size > 1
    admission = Admission(job.min_replicas)
    if in_cluster:
        admission = Admission(job.min_replicas, None, functools.partial(_describe, job, task))
    if retries and task.is_trainer:
        import_compiler()  # or the others would wait for it
    stuck_since, furthest = None, -1
    with (
        outages.waiting(job.config.timeout_secs),
        shielding_workers(),
        Trainer(job, runtime, keeps_state=retries and runtime.trainers_hold_all) as trainer,
    ):
        while True:
            is_shrunk = admission.survivors is not None and not in_cluster
            check = all_checks(trainer.check_signals, watch, None if is_shrunk else check_children)
            lost: Sequence[int] = ()
            try:
                terms = dataclasses.replace(settings, admission=admission)
                if (outcome := runtime.run_task(terms, trainer.run, task, check)) is not None:
                    break
            except PeerLostError as error:
                if stuck_since is None or trainer.furthest_step > furthest:
                    stuck_since, furthest = time.monotonic(), trainer.furthest_step
                is_stuck = time.monotonic() - stuck_since > settings.timeouts.startup
                if is_stuck or not _may_retry(job, task, trainer.members, error):
                    raise
                if in_cluster and check_children is not None:
                    check_children()  # they are started again only with the whole task
                if _is_trained(job) and (in_cluster or trainer.members is None):
                    return None
                logger.warning("%s %s waits for the job to form again.", str(error), task.name)
                lost = error.ranks
            alive = trainer.members and [rank for rank in trainer.members if rank not in lost]
            admission = dataclasses.replace(admission, survivors=alive)
        if outcome.interruption is not None:
            logger.info("%s exits, since the job was interrupted.", task.name)
            raise outcome.interruption
    return outcome


def _may_retry(
    job: TrainingJob, task: Task, members: list[int] | None, error: PeerLostError
) -> bool:
    left = [rank for rank in members or () if rank not in error.ranks]
    can_shrink = job.min_replicas is not None and 0 in left and len(left) >= job.min_replicas
    if isinstance(error, StalledError):
        return can_shrink and bool(error.ranks)
    return not isinstance(error, AbsentPeerError) and (
        task.launcher.restarts_one_task or can_shrink
    )


def _describe(job: TrainingJob, task: Task) -> dict[str, Any]:
    """What all trainers of one job have in common."""
    identify = ensure_model_dir_id if task.is_chief else read_model_dir_id
    return {
        "the number of trainers": task.world_size,
        "min_replicas": job.min_replicas,
        **dataclasses.asdict(job.limits),
        "the id of model_dir": identify(job.model_dir) if saves_checkpoints(job.config) else None,
    }


def _is_trained(job: TrainingJob) -> bool:
    if finished_span(job.model_dir, job.limits.span):
        return True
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
    is_evaluated = job.evaluator is None or job.evaluator.is_complete()
    is_settled = not (any(later_than(job.model_dir, step)) or has_moves(job.model_dir))
    return is_evaluated and is_settled


def _finished_result(job: TrainingJob, owns_folder: bool = False) -> Any:
    """Returns the result of a job that has been trained, once that proves to be this job's."""
    newest = open_latest(job.model_dir, verify=(MODEL, STATE))
    assert newest is not None
    with context.entered(Strategy()), seeds.preserved(), defer_table_allocation():
        check_fit(job.factories.build_model(job.config, seed_of(newest)), newest)
    if owns_folder:
        set_aside_later(job.model_dir, newest.step)
    if job.config.is_chief:
        if span := finished_span(job.model_dir, job.limits.span):
            report_finished(job, span)
        else:
            message = "Nothing to train: %s has reached max_steps=%s."
            logger.info(message, job.model_dir, job.limits.max_steps)
        warn_of_changes(newest, job.factories.params)
    if job.evaluator is None:
        return None
    job.evaluator.complete(job.heartbeat)
    return job.evaluator.result()
