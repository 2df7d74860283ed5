"""The one rule for whether an evaluation is better than another."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torchest.core.checks import check_choice
from torchest.core.errors import ConfigError, ConfigTypeError, listing, suggest

_LOSSES = ("loss", "average_loss")


@dataclass(frozen=True)
class Criterion:
    """A metric, and whether its `"min"` or its `"max"` is best."""

    metric: str = "loss"
    mode: str = "min"

    @classmethod
    def of(cls, metric: str, mode: str | None, prefix: str = "") -> "Criterion":
        """Checks the user's arguments `<prefix>metric` and `<prefix>mode`."""
        if not isinstance(metric, str):
            raise ConfigTypeError(f'{prefix}metric must be a name such as "loss", not {metric!r}.')
        if mode is None and metric not in _LOSSES:
            raise ConfigError(
                f"{prefix}metric {metric!r} needs a {prefix}mode: 'max' if more is better, or "
                "'min'."
            )
        check_choice(f"{prefix}mode", mode or "min", ("min", "max"))
        return cls(metric, mode or "min")

    def value(self, metrics: Mapping[str, Any], reader: str) -> float:
        """The metric's value in an evaluation's result. `reader` names the caller in errors."""
        what = f"{reader} compares the metric {self.metric!r}"
        if self.metric not in metrics:
            if not is_measured(metrics):
                return math.nan  # an empty evaluation has no metrics
            # The two hints are one, unless a name is near enough to be suggested.
            hints = suggest(self.metric, metrics, 100), f"Choose from: {listing(metrics, 100)}."
            raise ConfigError(f"{what}, which evaluation lacks. {' '.join(dict.fromkeys(hints))}")
        try:
            value = float(metrics[self.metric])
        except (TypeError, ValueError):
            raise ConfigError(f"{what}, which is not one number. Choose another.") from None
        return value if self.metric == "loss" or is_measured(metrics) else math.nan

    def is_better(self, value: float, best: float | None) -> bool:
        """Whether `value` beats `best`. A tie does not, and nor does a value that is not finite."""
        if not math.isfinite(value):
            return False
        if best is None or not math.isfinite(best):
            return True
        return value > best if self.mode == "max" else value < best


def is_measured(metrics: Mapping[str, Any]) -> bool:
    """Whether an evaluation had rows to measure, and found a finite loss on them."""
    return math.isfinite(metrics.get("loss", 0.0))
