"""How long a task waits for the others, and the error when they do not appear."""

from dataclasses import dataclass

from torchest.cluster.topology.task import Task
from torchest.core.errors import AbsentPeerError, listing


@dataclass(frozen=True)
class Timeouts:
    """How long to wait for tasks to appear, and how long one may then be silent, in seconds."""

    startup: float = 600.0
    silence: float = 300.0


def startup_timeout_error(names: list[str], task: Task, timeouts: Timeouts) -> AbsentPeerError:
    """The error for tasks that `task` has waited for in vain."""
    return AbsentPeerError(
        f"{task.name} waited {timeouts.startup:g} s, but {listing(names, 8)} did not appear. "
        "Check that it is running with the same cluster, or raise startup_timeout_secs."
    )
