"""What a checkpoint records of the call of `train` that saved it."""

import enum
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torchest.core.checks import check_int
from torchest.core.errors import ConfigError, ConfigTypeError


@dataclass(frozen=True)
class TrainLimits:
    """The arguments of `train` that say how long it runs."""

    steps: int | None = None
    max_steps: int | None = None
    epochs: int | None = 1
    resume_input: bool | None = None
    span: str | None = None

    def __post_init__(self) -> None:
        if self.steps is not None and self.max_steps is not None:
            raise ConfigError("Give steps (for this call) or max_steps (in total), but not both.")
        for name in ("steps", "max_steps", "epochs"):
            check_int(name, getattr(self, name), optional=True)
        if not isinstance(self.resume_input, bool | None):
            raise ConfigTypeError(
                f"resume_input must be True, False or None, but is {self.resume_input!r}."
            )
        if self.span is not None and not (isinstance(self.span, str) and self.span.strip()):
            raise ConfigError(f"span must be a name such as '2030-01-31', but is {self.span!r}.")


class TrainedSpan(NamedTuple):
    """The step at which a span's call ended, and the identity of its input, if that has one."""

    last_step: int
    data: str | None


class Phase(enum.IntEnum):
    """How far a call has come. It only moves forward, and may skip phases."""

    TRAINING = 0
    STOPPING = 1  # a stop has been requested, so a resume takes no further step
    ENDED = 2  # the last step is saved, and the final evaluation is still to come
    FINISHED = 3


@dataclass
class CallState:
    """One call of `train`. A call that is interrupted and resumed is still the same call.

    Attributes:
        id: Tells this call from all others.
        seed: The job's random seed.
        params: Checksums of the Estimator's `params`.
        since: When the job's first call began, in seconds since 1970.
        limits: The call's arguments.
        first_step: The global step at which it began.
        first_epoch: The pass over the input in which it began.
        last_evaluated: The last step whose evaluation the hooks and schedulers have been given.
        phase: How far it has come.
        stopped: Whether a hook or a listener ended it.
        data: The identity of its input, if that has one.
        history_from: The step from which evaluations count toward early stopping.
        span: The name of its data, if it or an earlier attempt at it was given one.
        earlier_spans: Those of all calls before it.
    """

    id: str
    seed: int
    params: dict[str, int]
    since: float
    limits: TrainLimits
    first_step: int = 0
    first_epoch: int = 0
    last_evaluated: int = 0
    phase: Phase = Phase.TRAINING
    stopped: bool = False
    data: str | None = None
    history_from: int = 0
    span: str | None = None
    earlier_spans: dict[str, TrainedSpan] = field(default_factory=dict)

    def advance(self, phase: Phase) -> None:
        """Moves to `phase`, unless the call is past it."""
        self.phase = max(self.phase, phase)

    def reads_other_data(self, data: str | None) -> bool:
        """Whether this call's input is known to differ from the one whose identity is `data`."""
        return None not in (data, self.data) and data != self.data

    def spans_at(self, step: int) -> dict[str, TrainedSpan]:
        """`earlier_spans`, and this call's own if it has trained anything by `step`."""
        if self.span is None or step == self.first_step:
            return dict(self.earlier_spans)
        return {**self.earlier_spans, self.span: TrainedSpan(step, self.data)}

    def finished_spans(self, step: int) -> dict[str, TrainedSpan]:
        """Those that are over, as of this call's checkpoint of `step`."""
        return self.spans_at(step) if self.phase >= Phase.ENDED else self.earlier_spans

    def to_state(self) -> dict[str, Any]:
        """Plain values for a checkpoint."""
        state = {**vars(self), "limits": vars(self.limits)}
        state["reviewed"], phase = state.pop("last_evaluated"), state.pop("phase")
        return state | {key: phase >= reached for key, reached in _STORED_PHASES.items()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "CallState":
        """The reverse of `to_state`."""
        fields = {key: value for key, value in state.items() if key not in _STORED_PHASES}
        fields["limits"] = TrainLimits(**state["limits"])
        spans = state.get("earlier_spans", {})
        fields["earlier_spans"] = {name: TrainedSpan(*own) for name, own in spans.items()}
        fields["last_evaluated"] = fields.pop("reviewed")
        reached = (phase for key, phase in _STORED_PHASES.items() if state[key])
        return cls(**fields, phase=max(reached, default=Phase.TRAINING))


_STORED_PHASES = {"stopping": Phase.STOPPING, "ended": Phase.ENDED, "finished": Phase.FINISHED}
