"""`Shortcut`: a quicker way to a step's gradients than calling `model_fn` under autograd."""

import abc
from typing import Any, Protocol

from torch import Tensor, nn

from torchest.core.estimator_spec import EstimatorSpec
from torchest.nn.row_access import ReadRows


class Shortcut(abc.ABC):
    """Runs forward and backward on a local batch that is not cut into micro-batches.

    Attributes:
        has_updated: Whether the last `run` has also made the optimizers' update.
        yields_to_checks: Whether the steps that `SplitChecks` inspects must go the usual way. That
            way must then give the same bits, since a resumed job inspects other steps.
    """

    has_updated = False
    yields_to_checks = False

    @abc.abstractmethod
    def run(self, features: Any, labels: Any, step: int) -> EstimatorSpec | None:
        """Sets the parameters' `grad`. Returns None, having done nothing, if it cannot."""


class ReadyMadeModelFn(abc.ABC):
    """A `model_fn` of torchest's own, of which more is known than tracing could find out."""

    @abc.abstractmethod
    def by_hand(self, model: nn.Module, read_rows: ReadRows) -> Shortcut | None:
        """A hand-written backward pass for `model`, in float32 on the CPU, if there is one."""

    @abc.abstractmethod
    def as_tensors(self, model: nn.Module) -> "AsTensors | None":
        """None, unless the loss of `model` is a function of its parameters and of such tensors."""


class AsTensors(Protocol):
    """Turns a batch into tensors whose widths never vary, or returns None if it cannot."""

    def __call__(self, features: Any, labels: Any) -> tuple[dict[str, Tensor], Tensor] | None: ...
