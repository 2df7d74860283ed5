"""Deciding where a call of `train` starts and ends, from its arguments and the last checkpoint."""

import time
import uuid
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from torchest.checkpoint.reading import Checkpoint
from torchest.core import seeds
from torchest.core.checks import check_int
from torchest.core.errors import ConfigError, ConfigTypeError
from torchest.distribute.engine import StepPlan
from torchest.estimator.hooks import Hook
from torchest.estimator.run_config import RunConfig
from torchest.estimator.train.changed_params import param_checksums, warn_of_changes
from torchest.estimator.warm_start.start import WarmStart
from torchest.state.input_state import InputState


@dataclass(frozen=True)
class TrainLimits:
    """The arguments of `train` that say how long it goes on."""

    steps: int | None = None
    max_steps: int | None = None
    epochs: int | None = 1
    resume_input: bool | None = None

    def __post_init__(self) -> None:
        if self.steps is not None and self.max_steps is not None:
            raise ConfigError("Give steps (for this call) or max_steps (in total), but not both.")
        for name in ("steps", "max_steps", "epochs"):
            check_int(name, getattr(self, name), optional=True)
        if not isinstance(self.resume_input, bool | None):
            raise ConfigTypeError(
                f"resume_input must be True, False or None, but is {self.resume_input!r}."
            )


@dataclass
class ResumePlan:
    """Where a call starts. The chief decides, and every trainer is told.

    Attributes:
        seed: The job's random seed.
        step: The steps that are complete.
        position: Where the input goes on.
        plan: The call's limits.
        checkpoint: The path of the checkpoint to restore, if any.
        state: The state in that checkpoint.
        call: What checkpoints record of this call.
        identity: The name of `model_dir`, for tasks that must check that they see the same one.
        inherited: Whether the checkpoint is another job's, so that this step is not saved yet.
    """

    seed: int
    step: int
    position: InputState
    plan: StepPlan
    checkpoint: str | None = None
    state: dict[str, Any] = field(default_factory=dict)
    call: dict[str, Any] = field(default_factory=dict)
    inherited: bool = False
    identity: str | None = None

    def carries_on_with_other(self, data: str | None) -> bool:
        """Whether this finishes an interrupted call, between two passes, on other `data`."""
        before = self.state.get("call", {})
        is_other = None not in (data, before.get("data")) and data != before["data"]
        return is_other and before["id"] == self.call["id"] and not self.position.is_mid_pass


def plan_resume(
    limits: TrainLimits,
    config: RunConfig,
    params: Any,
    checkpoint: Checkpoint | None,
    warm_start: WarmStart | None = None,
    retried: Collection[str | None] = (),
) -> ResumePlan:
    """Plans a call that goes on from `checkpoint`, or else from the training state of another."""
    source = warm_start.whole_checkpoint() if warm_start and not checkpoint else None
    checkpoint = checkpoint or source
    keys = ("training", "input", "hooks", "call", "flags")
    state = {key: checkpoint.state(key) for key in keys} if checkpoint else {}
    if source is not None:
        _check_room(limits, source)
        state["call"].update(finished=True, since=time.time())
        state["hooks"], state["flags"] = [{}], None
    before: dict[str, Any] = state.get("call", {})
    step = checkpoint.step if checkpoint else 0
    position = InputState.from_state(state["input"]) if checkpoint else InputState()
    is_retry = bool(before) and before["id"] in retried
    interrupted = is_retry or (bool(before) and not before["finished"])
    if interrupted and before["ended"] and before["limits"] != vars(limits):
        interrupted = False  # only its last evaluation was missing, and this is another call
    if not is_retry and not (interrupted if limits.resume_input is None else limits.resume_input):
        interrupted = False
        position = InputState(position.epoch + position.is_mid_pass)

    position.insisted = limits.resume_input is True

    # An interrupted call is finished, unless another number of steps shows that this is a new one.
    continued = interrupted and before["limits"]["steps"] == limits.steps
    first_step = before["first_step"] if continued else step
    first_epoch = before["first_epoch"] if interrupted else position.epoch
    plan = StepPlan(
        first_step,
        first_epoch,
        limits.max_steps if limits.steps is None else first_step + limits.steps,
        None if limits.epochs is None else max(first_epoch + limits.epochs, position.epoch + 1),
        config.save_checkpoints_steps,
        config.save_checkpoints_epochs,
    )
    seed = config.random_seed if config.random_seed is not None else before.get("seed")
    call = {
        "seed": seeds.new_seed() if seed is None else int(seed),
        "params": param_checksums(params),
        "since": before.get("since", time.time()),
        "id": before["id"] if interrupted else uuid.uuid4().hex,
        "limits": vars(limits),
        "first_step": first_step,
        "first_epoch": first_epoch,
        "ended": False,
        "stopped": False,
        "finished": False,
        "stopping": interrupted and (before["stopping"] or before["ended"]),
        "reviewed": before["reviewed"] if interrupted else step,
    }
    if checkpoint is not None:
        warn_of_changes(checkpoint, params)
    path = checkpoint.path if checkpoint else None
    return ResumePlan(call["seed"], step, position, plan, path, state, call, source is not None)


def _check_room(limits: TrainLimits, source: Checkpoint) -> None:
    if limits.max_steps is not None and limits.max_steps <= source.step:
        raise ConfigError(
            f"max_steps is {limits.max_steps}, but it counts the {source.step} steps that come "
            f"with the training state of {source.path}. Raise it, or give epochs instead."
        )


def settle_history(
    resume: ResumePlan, limits: TrainLimits, data: str | None, evaluates: bool
) -> int:
    """Records which data the call reads, and returns the step from which its evaluations count.

    A call has its own early-stopping patience, unless it carries the last one's work on: it
    finishes that call, repeats a job that was stopped, or has no evaluations of its own.
    """
    call, before = resume.call, resume.state.get("call")
    call["data"], call["history_from"] = data, call["first_step"]
    if before is None or resume.inherited:
        return int(call["history_from"])
    is_same_data = None in (data, before.get("data")) or data == before["data"]
    is_repeat = before["limits"] == vars(limits) and (
        limits.max_steps is not None or (before.get("stopped") and data is not None)
    )
    if before["id"] == call["id"] or (is_same_data and (is_repeat or not evaluates)):
        call["history_from"] = before.get("history_from", 0)
    return int(call["history_from"])


def clip_to_stop_hooks(plan: StepPlan, hooks: Iterable[Hook]) -> StepPlan:
    """`plan`, ending at the first step at which one of `hooks` is going to stop it."""
    ends = (plan.last_step, *(hook._stops_at(plan.first_step) for hook in hooks))
    return replace(plan, last_step=min((end for end in ends if end is not None), default=None))


def seed_of(checkpoint: Checkpoint | WarmStart) -> int:
    """The random seed of the job that saved `checkpoint`."""
    if isinstance(checkpoint, WarmStart):
        return checkpoint.seed
    return int(checkpoint.state("call")["seed"])
