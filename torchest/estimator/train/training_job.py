"""The description of one call of `train`, which every process of the job gets."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from torchest.cluster.health.status_file import HeartbeatWriter
from torchest.cluster.health.task_reports import TaskReporter
from torchest.core.ranking import Criterion
from torchest.distribute.engine import EvalSchedule
from torchest.estimator.evaluation import EvalTarget
from torchest.estimator.factories import ModelFactories
from torchest.estimator.hooks import CheckpointSaverListener, Hook
from torchest.estimator.input_fn import InputFn
from torchest.estimator.run_config import RunConfig
from torchest.estimator.warm_start.start import WarmStart
from torchest.state.call_state import TrainLimits


class EvalCallback(Protocol):
    """What `train_and_evaluate` does with each checkpoint.

    Attributes:
        criterion: What ranks its evaluations.
        schedules: When it needs a checkpoint, beside the config's intervals.
    """

    criterion: Criterion
    schedules: tuple[EvalSchedule, ...]

    def begin(self, target: EvalTarget | None, heartbeat: HeartbeatWriter | None) -> None:
        """Called before the first step, or without a `target` on joining a running call."""

    def __call__(
        self, target: EvalTarget, final: bool, last_seen_step: int
    ) -> list[dict[str, Any]]:
        """Evaluates and exports. Returns the results of the steps after `last_seen_step`."""

    def is_complete(self) -> bool:
        """Whether the newest checkpoint has had its final call, in this process or another."""

    def complete(self, heartbeat: HeartbeatWriter | None) -> None:
        """Makes that final call, outside any training, or checks the result that it gave."""

    def result(self) -> Any:
        """What the job returns, after the final call."""

    def stored_result(self, step: int) -> Any:
        """What the job returned when it ended at `step`."""

    def is_pinned(self, step: int) -> bool:
        """Whether the checkpoint of `step` is still needed."""


@dataclass
class RetryState:
    """What a process remembers when it goes back to a checkpoint after losing a peer."""

    call_id: str | None = None


@dataclass(frozen=True)
class TrainingJob:
    """One call of `train`, as every process of the job gets it.

    Attributes:
        criterion: What ranks the job's evaluations, if it has any.
        dry: Whether its steps leave the update out, as some of `verify`'s do.
        min_replicas: The fewest replicas that it continues with, if that is not all of them.
        reporter: Tells `status` of this process.
    """

    factories: ModelFactories
    config: RunConfig
    model_dir: str
    input_fn: InputFn
    limits: TrainLimits
    hooks: Sequence[Hook] = ()
    listeners: Sequence[CheckpointSaverListener] = ()
    evaluator: EvalCallback | None = None
    warm_start: WarmStart | None = None
    criterion: Criterion | None = None
    dry: bool = False
    min_replicas: int | None = None
    heartbeat: HeartbeatWriter | None = None
    reporter: TaskReporter | None = None
    retry: RetryState = field(default_factory=RetryState)


class TrainOutcome(NamedTuple):
    """How a call ended: with its evaluation's result, or with an exception to raise."""

    result: Any
    token: str | None  # of the chief's status file
    interruption: BaseException | None = None
