"""The narrow interface between the training loop and a strategy."""

import abc
import enum
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from torchest.checkpoint.saver import Snapshot
from torchest.core.estimator_spec import EstimatorSpec
from torchest.distribute.input.replica_input import LocalBatch, ReplicaInput
from torchest.state.input_state import InputState
from torchest.step.train_step import Learner

T = TypeVar("T")


class StopReason(enum.Enum):
    """Why a call of `train` ended."""

    STEPS = "it reached its last step"
    INPUT = "its input ended"
    STOPPED = "a hook or a listener asked it to stop"
    PREEMPTED = "it received a signal"


@dataclass(frozen=True)
class StepPlan:
    """Where one call of `train` began, where it ends, and where it saves.

    A call that is resumed keeps its beginning, so a kill does not move the later checkpoints.
    """

    first_step: int
    first_epoch: int
    last_step: int | None
    end_epoch: int | None
    save_every_steps: int | None
    save_every_epochs: int | None

    def saves_at_step(self, step: int) -> bool:
        """Whether a checkpoint is due when `step` steps are complete."""
        every = self.save_every_steps
        return bool(every and (step - self.first_step) % every == 0)

    def saves_at_epoch(self, epoch: int) -> bool:
        """Whether a checkpoint is due when `epoch` passes are complete."""
        every = self.save_every_epochs
        return bool(every and (epoch - self.first_epoch) % every == 0)


@dataclass
class ControlFlags:
    """What this replica's hooks, timers and signal handlers have asked for."""

    stop: bool = False
    checkpoint: bool = False
    preempt: bool = False


class StepDecision(NamedTuple):
    """What happens after a round. Replicas that save together get the same one."""

    save: bool = False
    stop_reason: StopReason | None = None


class StepResult(NamedTuple):
    """A step whose gradients are ready.

    Attributes:
        loss: The loss of all the rows that the gradients come from. It is a tensor only if the
            engine itself sees to it that a NaN is not applied.
        optimize: The optimizers that are to step.
        spec: This replica's last `EstimatorSpec`, or None if it had no rows.
        curves: Further numbers for TensorBoard.
    """

    loss: Any
    optimize: tuple[str, ...]
    spec: EstimatorSpec | None
    curves: dict[str, float]


@dataclass
class EngineSetup:
    """What an engine starts from.

    Attributes:
        learner: The model and its optimizers, freshly built.
        inputs: The training input.
        plan: The limits of this call.
        step: The steps that are complete.
        position: Where the input goes on.
        checkpoint: The path of the checkpoint to restore, if any.
        state: That checkpoint's state.
        model_dir: Where checkpoints go.
        identity: The name by which all tasks can check that they see it, if they must.
        job: What must be equal on all trainers of one job, by the names that users know.
        synchronous_hooks: The names of the hooks that cannot work without synchronous steps.
    """

    learner: Learner
    inputs: ReplicaInput
    plan: StepPlan
    step: int
    position: InputState
    checkpoint: str | None
    state: dict[str, Any]
    model_dir: str
    identity: str | None
    job: dict[str, Any]
    synchronous_hooks: list[str]


class Engine(abc.ABC):
    """Takes the steps of one call of `train`, in rounds.

    A round is `next_batch`, `compute`, `apply` if that gave an update, and `end_step`. A round
    without an update finds out that an epoch has ended, or that someone has asked to stop.

    Attributes:
        step: The steps that are complete.
        epoch: The passes over the input that are complete.
        saves_here: Whether this process is among those that are told to save.
    """

    step: int
    epoch: int
    saves_here: bool = True

    @abc.abstractmethod
    def next_batch(self, control: ControlFlags) -> LocalBatch | None:
        """Starts a round, and returns this replica's rows in it, if it has any to work on."""

    @abc.abstractmethod
    def compute(self, batch: LocalBatch | None, control: ControlFlags) -> StepResult | None:
        """Runs forward and backward, and leaves the step's gradients on the parameters."""

    @abc.abstractmethod
    def apply(self, update: StepResult) -> None:
        """Updates the model, and counts the step."""

    @abc.abstractmethod
    def end_step(self, control: ControlFlags) -> StepDecision:
        """Ends the round."""

    @abc.abstractmethod
    def snapshot(self, tensors: bool = True) -> Snapshot:
        """What a checkpoint would hold now. Only the chief's is complete.

        The replicas that were told to save call it together. If not `tensors`, it is for amending
        the checkpoint of this step, and needs only the state.
        """

    def finish(self, result: T) -> T:
        """Ends the call, and returns the chief's `result`."""
        return result

    @abc.abstractmethod
    def close(self) -> None:
        """Lets go of the input."""
