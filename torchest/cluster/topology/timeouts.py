"""How long a task waits for the others, and the error when they do not appear."""

from dataclasses import dataclass

from torchest.cluster.topology.task import Task
from torchest.core.errors import AbsentPeerError, listing


@dataclass(frozen=True)
class Timeouts:
    """Limits in seconds.

    Attributes:
        startup: How long to wait for a task to appear, or to return.
        silence: How long its heartbeat may be missing.
        step: How long it may make no progress. None means that a stall only gives warnings.
    """

    startup: float = 600.0
    silence: float = 300.0
    step: float | None = None


def startup_timeout_error(names: list[str], task: Task, timeouts: Timeouts) -> AbsentPeerError:
    """The error for tasks that `task` has waited for in vain."""
    return AbsentPeerError(
        f"{task.name} waited {timeouts.startup:g} s, but {listing(names, 8)} did not appear. "
        "Check that it is running with the same cluster, or raise startup_timeout_secs."
    )
