"""`status`: what a job is doing, from the files that it keeps. Nothing is written or locked."""

import dataclasses
import time
from dataclasses import dataclass
from typing import Any

import psutil

from torchest.checkpoint.folder import open_latest
from torchest.cluster.health import task_reports as reports
from torchest.cluster.health.task_reports import TaskReport
from torchest.cluster.topology.cluster_spec import EVALUATOR, PS
from torchest.core import files
from torchest.estimator.train.call_record import read_call
from torchest.operations.model_dirs import check_model_dir, kept_steps
from torchest.state.call_state import CallState, Phase

LOST, ABSENT = "lost", "absent"
_SILENT_SECS = 30.0
_SLOWER = 1.1  # than the fastest, to be called the slowest


@dataclass(frozen=True)
class JobStatus:
    """What `status` finds.

    Attributes:
        model_dir: Where the job is.
        state: `starting`, `running`, `stalled`, `failed`, `interrupted` or `finished`.
        message: Why it has failed, stalled or been interrupted.
        step: The global step that it has reached.
        last_step: Where training will end, if that is known.
        steps_per_sec: How fast it goes, while it runs.
        secs_left: How long training will then take.
        slowest: The trainer whose own work takes longest, if they differ by a tenth.
        tasks: Each of its processes.
        checkpoints: The steps that have one.
        spans: The step at which each finished span ended.
        unfinished_span: The one that it is training, or was interrupted in.
        parameters: What its last call was run with, by dotted name: `params`, settings,
            optimizers, layers, versions and the identity of its data.
    """

    model_dir: str
    state: str
    message: str | None
    step: int | None
    last_step: int | None
    steps_per_sec: float | None
    secs_left: float | None
    slowest: str | None
    tasks: list[TaskReport]
    checkpoints: list[int]
    spans: dict[str, int]
    unfinished_span: str | None
    parameters: dict[str, Any]


def status(model_dir: files.PathLike) -> JobStatus:
    """The state of the job in `model_dir`, from any machine that sees it. It only reads."""
    model_dir = check_model_dir(model_dir)
    tasks, newest = tasks_of(model_dir), open_latest(model_dir, verify=())
    call = CallState.from_state(newest.state("call")) if newest else None
    state, message = _state_of(tasks, call)
    is_live, saved_step = state in reports.LIVE, newest.step if newest else None
    trainers = [task for task in tasks if task.step is not None and task.state in reports.LIVE]
    step = max((task.step or 0 for task in trainers), default=saved_step)
    call_id = next((task.call_id for task in trainers), call.id if call else None)
    last_step = next((own.last_step for own in tasks if own.call_id == call_id), None)
    rates = [task.steps_per_sec for task in trainers if task.steps_per_sec]
    rate = max(rates) if rates and state == reports.RUNNING else None
    spans = call.finished_spans(newest.step) if newest and call else {}
    parameters = read_call(model_dir, call_id)
    unfinished = parameters.get("train.span") or (call.span if call else None)
    return JobStatus(
        model_dir,
        state,
        message,
        step,
        last_step,
        rate,
        max(0, last_step - (step or 0)) / rate if rate and last_step is not None else None,
        _slowest(trainers if is_live else tasks),
        tasks,
        kept_steps(model_dir),
        {name: span.last_step for name, span in spans.items()},
        unfinished if unfinished not in spans else None,
        parameters,
    )


def tasks_of(model_dir: str) -> list[TaskReport]:
    """The processes of the last job in `model_dir`, the chief first, as they are now."""
    found = {report.name: _as_it_is(report) for report in reports.read_reports(model_dir)}
    chiefs = [report for report in found.values() if report.peers]
    names = max(chiefs, key=lambda own: own.started or 0).peers if chiefs else list(found)
    names += [
        name for name, own in found.items() if name not in names and own.state in reports.LIVE
    ]
    return [found.get(name) or TaskReport(name, ABSENT) for name in names]


def _as_it_is(report: TaskReport) -> TaskReport:
    """`report`, unless its process has died or frozen since it was written."""
    if report.state not in reports.LIVE:
        return report
    silence = time.time() - (report.time or 0)
    if report.pid_namespace == reports.pid_namespace():
        try:
            process = psutil.Process(report.pid)
            is_same = process.create_time() <= (report.started or 0) + _SILENT_SECS
            state = process.status() if is_same else psutil.STATUS_DEAD
        except psutil.NoSuchProcess:
            state = psutil.STATUS_DEAD
        if state in (psutil.STATUS_DEAD, psutil.STATUS_ZOMBIE):
            return dataclasses.replace(report, state=LOST, message="Its process has been killed.")
        if state == psutil.STATUS_STOPPED:
            return dataclasses.replace(
                report, state=reports.STALLED, message="Its process is stopped."
            )
    if silence > _SILENT_SECS:
        message = f"It has not reported for {silence:.0f} s, so it is dead, frozen or cut off."
        return dataclasses.replace(report, state=LOST, message=message)
    return report


def _state_of(tasks: list[TaskReport], call: CallState | None) -> tuple[str, str | None]:
    def first(*states: str) -> TaskReport | None:
        return next((task for task in tasks if task.state in states), None)

    def because(state: str, task: TaskReport | None) -> tuple[str, str | None]:
        if task is None or task.message is None:
            return state, None
        return (
            state,
            task.message if task.state == reports.FAILED else f"{task.name}: {task.message}",
        )

    if first(*reports.LIVE):
        if stuck := first(reports.STALLED):
            return because(reports.STALLED, stuck)
        needed = [tasks[0], *(task for task in tasks if _role(task) == PS)]
        if gone := [task for task in needed if task.state in (LOST, reports.FAILED)]:
            return because(reports.STALLED, gone[0])
        if (waiting := first(reports.WAITING)) and not _is_anyone_working(tasks, call):
            return because(reports.STALLED, first(LOST) or waiting)
        is_starting = tasks[0].state in (reports.STARTING, ABSENT)
        return because(reports.STARTING if is_starting else reports.RUNNING, first(LOST))
    if tasks and tasks[0].state != reports.FINISHED and (failed := first(reports.FAILED)):
        return because(reports.FAILED, failed)
    if (
        call is not None
        and call.phase >= Phase.ENDED
        and (not tasks or tasks[0].state == reports.FINISHED)
    ):
        return reports.FINISHED, None
    return because(reports.INTERRUPTED, first(LOST) or first(reports.INTERRUPTED))


def _role(task: TaskReport) -> str:
    return task.name.partition(":")[0]


def _is_anyone_working(tasks: list[TaskReport], call: CallState | None) -> bool:
    """A server only works for others, and trainers wait for an evaluator only at the end."""
    idle = (PS,) if call is not None and call.phase >= Phase.ENDED else (PS, EVALUATOR)
    return any(task.state == reports.RUNNING and _role(task) not in idle for task in tasks)


def _slowest(tasks: list[TaskReport]) -> str | None:
    secs = {task.name: task.own_step_secs for task in tasks if task.own_step_secs is not None}
    if not secs or max(secs.values()) <= _SLOWER * min(secs.values()):
        return None
    return max(secs, key=secs.__getitem__)
