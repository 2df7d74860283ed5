"""`Tracker`: a place that parameters, summaries and metrics go to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torchest.summary.entries import LogEntry

Ending = Literal["finished", "interrupted", "failed"]


@dataclass(frozen=True)
class TrackedRun:
    """The job that a tracker is given the entries of.

    Attributes:
        id: Kept in `model_dir`, so it is the same on every task and after every restart.
        model_dir: The job's folder.
        trains: False on an evaluator task, and in a call of `evaluate`. Those may report at the
            same time as the chief does.
        params: The Estimator's `params` and the config's settings, as flat and plain values.
    """

    id: str
    model_dir: str
    trains: bool
    params: Mapping[str, Any]


class Tracker:
    """Takes what a job reports. Override the methods that you need.

    They run on a pickled copy, in a process of its own, so they can neither delay nor break the
    job. Each call of `train`, `evaluate` or `train_and_evaluate` makes a new copy.

    Attributes:
        timeout_secs: How long the end of a call waits for the tracker to catch up.
    """

    timeout_secs: float = 60.0

    def begin(self, run: TrackedRun) -> None:
        """Opens or resumes the run. If it raises, a new copy tries again later."""

    def write(self, entries: Sequence[LogEntry]) -> None:
        """Takes the next entries, in order. If it raises, they count as lost."""

    def end(self, ending: Ending) -> None:
        """Closes the run. `ending` is `"finished"`, `"interrupted"` or `"failed"`."""
