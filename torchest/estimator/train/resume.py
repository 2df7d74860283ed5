"""Deciding where a call of `train` starts and ends, from its arguments and the last checkpoint.

`decide_start` is the state machine. Nothing here writes a file or talks to another process.
"""

import enum
import time
import uuid
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from torchest.checkpoint.snapshot import SavedState, Snapshot
from torchest.core import seeds
from torchest.core.errors import ConfigError
from torchest.distribute.engine import EvalSchedule, StepPlan
from torchest.estimator.run_config import RunConfig
from torchest.estimator.train.changed_params import param_checksums
from torchest.state.call_state import CallState, Phase, TrainedSpan, TrainLimits
from torchest.state.input_state import InputState


class Start(enum.Enum):
    """How a call relates to the one that saved the last checkpoint."""

    RESUME = "It finishes that call."
    SAME_PASS = "It is a new call, and reads on from where that one stopped."
    NEW_PASS = "It is a new call, and starts a new pass over its input."


def decide_start(before: CallState | None, limits: TrainLimits, is_retry: bool = False) -> Start:
    """How a call with `limits` follows `before`. If `is_retry`, `before` is this very call."""
    if is_retry:
        return Start.RESUME
    if limits.resume_input is False:
        return Start.NEW_PASS
    # If only the final evaluation is missing, other limits show that this is another call.
    if before and (
        before.phase < Phase.ENDED or (before.phase, before.limits) == (Phase.ENDED, limits)
    ):
        return Start.RESUME
    return Start.SAME_PASS if limits.resume_input else Start.NEW_PASS


@dataclass
class ResumePlan:
    """Where a call starts. The chief decides, and every trainer is told.

    Attributes:
        start: How it relates to `before`.
        call: What checkpoints will record of this call.
        before: What the checkpoint records of its call, unless that is another job's.
        position: Where the input resumes.
        plan: Where the call ends, and where it saves.
        saved: The checkpoint to restore, without its tensors. A late parameter-server worker
            cannot read that from disk, because it may have been pruned.
        model_dir_id: Set if each task must check that it sees the chief's `model_dir`.
    """

    start: Start
    call: CallState
    before: CallState | None
    position: InputState
    plan: StepPlan
    saved: Snapshot | None
    model_dir_id: str | None = None

    @property
    def step(self) -> int:
        """The steps that are complete."""
        return self.saved.step if self.saved else 0

    def resumes_on_other_data(self, data: str | None) -> bool:
        """Whether this finishes an interrupted call, between two passes, on other `data`."""
        is_other = self.before is not None and self.before.reads_other_data(data)
        return is_other and self.start is Start.RESUME and not self.position.is_mid_pass

    def record_data(self, data: str | None, evaluates: bool) -> None:
        """Records which data the call reads, and from which step its evaluations count.

        A call has its own early-stopping patience, unless it continues the last one's work: it
        finishes that call, repeats a job that was stopped, or has no evaluations of its own.
        """
        call, before = self.call, self.before
        call.data, call.history_from = data, call.first_step
        if before is None:
            return
        is_repeat = before.limits == call.limits and (
            call.limits.max_steps is not None or (before.stopped and data is not None)
        )
        continues = (is_repeat or not evaluates) and not before.reads_other_data(data)
        if self.start is Start.RESUME or continues:
            call.history_from = before.history_from


def plan_resume(
    limits: TrainLimits,
    config: RunConfig,
    params: Any,
    checkpoint: SavedState | None,
    *,
    is_inherited: bool = False,
    retried: Collection[str | None] = (),
    evaluations: tuple[EvalSchedule, ...] = (),
) -> ResumePlan:
    """Plans a call that follows `checkpoint`.

    `is_inherited` says that the checkpoint is another job's, given for a warm start. `retried` has
    the ids of the calls that any trainer is retrying after it has lost a peer.
    """
    saved, last, position, step = None, None, InputState(), 0
    if checkpoint is not None:
        keys, step = ("training", "input", "hooks", "call", "flags"), checkpoint.step
        values = {key: checkpoint.state(key) for key in keys}
        saved = Snapshot(step, values=values, path=checkpoint.path)
        last = CallState.from_state(values["call"])
        position = InputState.from_state(values["input"])
        if is_inherited and limits.max_steps is not None and limits.max_steps <= step:
            raise ConfigError(
                f"max_steps is {limits.max_steps}, but it counts the {step} steps that come with "
                f"the training state of {checkpoint.path}. Raise it, or give epochs instead."
            )
    before = None if is_inherited else last
    start = decide_start(before, limits, before is not None and before.id in retried)
    spans = _earlier_spans(last, limits, step, is_inherited) if last else {}
    if start is Start.NEW_PASS:
        position = InputState(position.epoch + position.is_mid_pass)
    position.insisted = limits.resume_input is True

    seed = last.seed if last and config.random_seed is None else config.random_seed
    call = CallState(
        id=uuid.uuid4().hex,
        seed=seeds.new_seed() if seed is None else int(seed),
        params=param_checksums(params),
        since=before.since if before else time.time(),
        limits=limits,
        first_step=step,
        first_epoch=position.epoch,
        last_evaluated=step,
        span=limits.span,
        earlier_spans=spans,
    )
    if before is not None and start is Start.RESUME:
        call = replace(
            call,
            id=before.id,
            # Another number of steps counts from here.
            first_step=before.first_step if before.limits.steps == limits.steps else step,
            first_epoch=before.first_epoch,
            last_evaluated=before.last_evaluated,
            phase=min(before.phase, Phase.STOPPING),
            span=limits.span or before.span,
            earlier_spans=before.earlier_spans,
        )
    epochs = limits.epochs
    plan = StepPlan(
        call.first_step,
        call.first_epoch,
        limits.max_steps if limits.steps is None else call.first_step + limits.steps,
        None if epochs is None else max(call.first_epoch + epochs, position.epoch + 1),
        config.save_checkpoints_steps,
        config.save_checkpoints_epochs,
        evaluations,
    )
    return ResumePlan(start, call, before, position, plan, saved)


def _earlier_spans(
    last: CallState, limits: TrainLimits, step: int, is_inherited: bool
) -> dict[str, TrainedSpan]:
    """The spans before a new call that follows `last`. Refuses to mix two, or to repeat one."""
    spans, is_unfinished = last.spans_at(step), last.phase < Phase.ENDED
    if limits.span is None:
        return spans
    if limits.span == last.span and is_unfinished and not is_inherited:
        return last.earlier_spans
    if limits.span in spans:
        raise ConfigError(
            f"The model has been trained on the span {limits.span!r} already, by step "
            f"{spans[limits.span].last_step}. Give the name of the new data."
        )
    adopts = limits.resume_input and last.span is None
    if is_unfinished and limits.resume_input is not False and not adopts:
        what = "A call without a span" if last.span is None else f"The span {last.span!r}"
        raise ConfigError(
            f"{what} was interrupted at step {step}, so {limits.span!r} cannot begin. Run that "
            "again first, or pass resume_input=False to leave the rest of it untrained."
        )
    return spans
