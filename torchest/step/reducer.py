"""`Reducer`: how one replica's gradients are combined with those of the others."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from torchest.core.estimator_spec import EstimatorSpec
from torchest.nn.row_access import ReadRows, read_local_rows

Forward = Callable[..., EstimatorSpec]


class StepFlags(NamedTuple):
    """What one replica reports along with its gradients. Reduced, each is a count of replicas."""

    has_batch: float = 0
    halt: float = 0  # a stop was requested before this step began, so the step does not count
    stop: float = 0
    checkpoint: float = 0
    preempt: float = 0
    regroup: float = 0  # a replica that was away is waiting to join
    has_findings: float = 0  # of `SplitChecks`


@dataclass
class LossTotals:
    """What the calls of `model_fn` in one step add up to, on one replica or on all.

    The step's whole weight is known only when all micro-batches on all replicas have run. So each
    loss is scaled by `weight / nominal_weight`, and the summed gradients are corrected afterwards.

    Attributes:
        nominal_weight: The guess at the whole weight, or None if there is only one call.
        loss: The sum of the losses: each times its weight, unless they are `summed`.
        weight: The sum of their weights.
        summed: Whether the losses are sums and not means.
        optimize: The optimizers that were asked for.
        spec: This replica's last `EstimatorSpec`.
    """

    nominal_weight: float | None = None
    loss: Any = 0.0
    weight: float = 0.0
    summed: bool = False
    optimize: set[str] = field(default_factory=set)
    spec: EstimatorSpec | None = None

    @property
    def batch_loss(self) -> Any:
        """The loss that one call on all the rows would have returned."""
        return self.loss / self.weight if self.weight and not self.summed else self.loss


class Reducer:
    """The reducer of a replica that is alone, which has nothing to do. Strategies subclass it.

    Attributes:
        sums_replicas: Whether other replicas' gradients are added to this one's.
        is_local: Whether the loss and the gradients stay in this process.
    """

    sums_replicas = False
    is_local = True

    def wrap_forward(self, forward: Forward, may_overlap: bool) -> Forward:
        """What to call in this step. If `may_overlap`, reducing may start during backward."""
        return forward

    def backward_without_loss(
        self, loss: torch.Tensor, roots: list[torch.Tensor], has_rows: bool
    ) -> None:
        """Runs backward through a `loss` that does not count, to take part in its collectives."""
        torch.autograd.backward([loss * 0, *roots])

    def unscale(self, scaler: torch.amp.GradScaler, optimizer: torch.optim.Optimizer) -> None:
        """Takes the loss scale out of the reduced gradients, and has `scaler` note an overflow."""
        scaler.unscale_(optimizer)

    def norm(self, gradients: list[torch.Tensor]) -> torch.Tensor:
        """The norm of reduced `gradients` together."""
        return torch.nn.utils.get_total_norm(gradients)

    def reduce(self, totals: LossTotals, flags: StepFlags) -> StepFlags:
        """Sums the gradients and `totals` in place, and returns the sum of `flags`."""
        return flags

    def all_gather(self, value: Any) -> list[Any]:
        """The `value` of each replica whose gradients are summed."""
        return [value]

    def remote_gradients(self, optimizers: Sequence[str] | None = None) -> list[torch.Tensor]:
        """The gradients that are on no local parameter: all, or those that `optimizers` apply."""
        return []

    def row_reader(self) -> ReadRows | None:
        """How a `Shortcut` reads the rows of tables, or None if it cannot."""
        return read_local_rows

    def check_replicas(self, step: int) -> None:
        """Raises if the replicas no longer hold the same weights. All call it together."""

    def close(self) -> None:
        """Leaves the model as it was without a reducer."""
