"""`Shortcut`: a quicker way to a step's gradients than calling `model_fn` under autograd."""

import abc
from typing import Any

from torch import nn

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


class HasShortcut(abc.ABC):
    """A `model_fn` that knows its own gradients."""

    @abc.abstractmethod
    def shortcut(self, model: nn.Module, read_rows: ReadRows) -> Shortcut | None:
        """The shortcut for `model`, in float32 on the CPU, or None if there is none."""
