"""The narrow interface between the training loop and a strategy."""

import abc
import enum
import math
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from torchest.checkpoint.snapshot import Snapshot
from torchest.core.model_fn import ModelFnModule
from torchest.distribute.input.replica_input import ReplicaInput
from torchest.distribute.input.sync_iterator import SyncInputIterator
from torchest.state.train_state import TrainState
from torchest.step.local_batch import LocalBatch
from torchest.step.step_options import StepOptions
from torchest.step.train_step import StepResult

T = TypeVar("T")


class StopReason(enum.Enum):
    """Why a call of `train` ended."""

    STEPS = "it reached its last step"
    INPUT = "its input ended"
    STOPPED = "a hook or a listener asked it to stop"
    PREEMPTED = "it was interrupted"


class EvalSchedule(NamedTuple):
    """When an evaluation is due. It counts from the model's start, so a checkpoint alone tells."""

    steps: int | None = None
    epochs: int | None = None

    def includes_step(self, step: int) -> bool:
        """Whether it is due when `step` steps are complete."""
        return bool(self.steps and step % self.steps == 0)

    def includes_epoch(self, epoch: int | None) -> bool:
        """Whether it is due when `epoch` passes are complete. None is the middle of a pass."""
        return bool(self.epochs and epoch and epoch % self.epochs == 0)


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
    evaluations: tuple[EvalSchedule, ...] = ()

    def next_save(self, step: int) -> float:
        """The first step after `step` for which `saves_at_step` holds, or infinity."""
        cycles = [(self.save_every_steps, self.first_step)]
        cycles += [(schedule.steps, 0) for schedule in self.evaluations]
        return min((step + n - (step - first) % n for n, first in cycles if n), default=math.inf)

    def saves_at_step(self, step: int) -> bool:
        """Whether a checkpoint is due when `step` steps are complete."""
        if (every := self.save_every_steps) and (step - self.first_step) % every == 0:
            return True
        return any(schedule.includes_step(step) for schedule in self.evaluations)

    def saves_at_epoch(self, epoch: int) -> bool:
        """Whether a checkpoint is due when `epoch` passes are complete."""
        if (every := self.save_every_epochs) and (epoch - self.first_epoch) % every == 0:
            return True
        return any(schedule.includes_epoch(epoch) for schedule in self.evaluations)


@dataclass
class ControlFlags:
    """What this replica's hooks, timers and signal handlers have asked for.

    Attributes:
        overflow: Why a dynamic table needs the job to end. It then ends as if it were preempted.
    """

    stop: bool = False
    checkpoint: bool = False
    preempt: bool = False
    overflow: str | None = None


class StepDecision(NamedTuple):
    """What happens after a round. Replicas that save together get the same one."""

    save: bool = False
    stop_reason: StopReason | None = None
    regroup: bool = False  # whether to form the group again, with a replica that has returned


@dataclass
class EngineSetup:
    """What an engine starts from.

    Attributes:
        state: The training state, which has been restored.
        module: Its model, with `model_fn`.
        options: The settings of a step.
        inputs: The training input.
        plan: The limits of this call.
        saved: The checkpoint that was restored, without its tensors.
        model_dir: Where checkpoints go.
        model_dir_id: Set if each task must check that it sees the chief's `model_dir`.
        signature: What must be equal on all trainers of one job, by the names that users know.
        synchronous_hooks: The names of the hooks that cannot work without synchronous steps.
        is_recoverable: Whether a step that a fault interrupts must leave the state as it was.
        reader: The input, if it is being read already.
    """

    state: TrainState
    module: ModelFnModule
    options: StepOptions
    inputs: ReplicaInput
    plan: StepPlan
    saved: Snapshot | None
    model_dir: str
    model_dir_id: str | None
    signature: dict[str, Any]
    synchronous_hooks: list[str]
    is_recoverable: bool = False
    reader: SyncInputIterator | None = None


class Engine(abc.ABC):
    """Takes the steps of one call of `train`, in rounds.

    A round is `next_batch`, `compute`, `apply` if that gave a result, and `end_step`. A round
    without a result finds out that an epoch has ended, or that someone has asked to stop.

    Attributes:
        epoch: The passes over the input that are complete.
        saves_here: Whether this process is among those that are told to save.
    """

    epoch: int
    saves_here: bool = True

    @abc.abstractmethod
    def next_batch(self, control: ControlFlags) -> LocalBatch | None:
        """Starts a round, and returns this replica's rows in it, if it has any to work on."""

    @abc.abstractmethod
    def compute(self, batch: LocalBatch | None, control: ControlFlags) -> StepResult | None:
        """Runs forward and backward, and leaves the step's gradients on the parameters."""

    @abc.abstractmethod
    def apply(self, result: StepResult) -> None:
        """Updates the model, and counts the step."""

    @abc.abstractmethod
    def end_step(self, control: ControlFlags) -> StepDecision:
        """Ends the round."""

    def check(self) -> None:  # noqa: B027
        """Raises if the state must not be saved. The replicas call it together."""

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
        """Releases the input."""
