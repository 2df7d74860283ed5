"""Ending a task the way that its launcher expects."""

import atexit
import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from torchest.cluster.topology.task import Launcher, Task
from torchest.cluster.transport import store
from torchest.cluster.transport.addresses import Address
from torchest.core.errors import ClusterError, ConfigError, PeerLostError
from torchest.core.polling import poll

_LAST_SECS = 30.0


@contextlib.contextmanager
def with_exit_code() -> Iterator[None]:
    """If a `PeerLostError` from the block is never caught, the exit code asks for a restart."""
    try:
        yield
    except PeerLostError:
        if not isinstance(sys.excepthook, _RetryableExit):
            sys.excepthook = _RetryableExit(sys.excepthook)
        raise


class _RetryableExit:
    def __init__(self, show: Any) -> None:
        self._show = show

    def __call__(self, kind: type, error: BaseException, traceback: Any) -> None:
        self._show(kind, error, traceback)
        if isinstance(error, PeerLostError) and not hasattr(sys, "ps1"):
            raise SystemExit(error.exit_code)


def hold_port(task: Task) -> None:
    """Listens on the task's cluster port until the process ends, so that others can see when."""
    if task.launcher is Launcher.TF_CONFIG and task.local_rank == 0:
        with contextlib.suppress(ClusterError, ConfigError):  # a task that needs its port says so
            store.serve(task.address_of(task.type, task.index), task.name)


def exit_last(task: Task) -> None:
    """Has the chief wait at exit for the other tasks: an operator ends the job when it is gone."""
    if task.launcher is Launcher.TF_CONFIG and task.is_chief:
        atexit.unregister(_wait_for)
        others = []
        for job in task.cluster.jobs:
            for index in task.cluster.task_indices(job):
                with contextlib.suppress(ConfigError):
                    if (job, index) != (task.type, task.index):
                        others.append(task.address_of(job, index))
        atexit.register(_wait_for, others)


def _wait_for(others: list[Address]) -> None:
    def all_gone() -> bool:
        while others and not store.is_listening(others[-1]):
            others.pop()
        return not others

    poll(all_gone, _LAST_SECS)
