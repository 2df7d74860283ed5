"""Starting the other processes of a job from the first one."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torchest.cluster.launch.processes import Process, pack
from torchest.cluster.topology.task import Task
from torchest.cluster.transport import store
from torchest.cluster.transport.addresses import LOOPBACK, Address
from torchest.core.errors import PeerLostError
from torchest.core.torch_internals import import_compiler

_EXIT_SECS = 30.0


@contextlib.contextmanager
def start_local_tasks(
    tasks: Sequence[Task], run: Callable[[Task], Any]
) -> Iterator[tuple[Task, Callable[[], None]]]:
    """Runs `run(task)` in a new process for each of `tasks` but the first, which is the caller.

    Yields the caller's task, and a function that raises if any of the others has failed. No process
    is left when the block ends.
    """
    children: list[Process] = []

    def check() -> None:
        # One that a signal killed, with its negative code, is the cause of the others' errors.
        for child in sorted(children, key=lambda child: child.wait(0) or 0):
            if (failure := child.failure()) is not None:
                raise failure.error()

    with contextlib.ExitStack() as stack:
        if len(tasks) > 1 and not tasks[0].launcher.is_external:
            address = store.serve(Address(LOOPBACK, 0), tasks[0].name)
            stack.callback(store.stop_serving, address)
            tasks = [task.replace(store=address) for task in tasks]
        if len(tasks) > 1:
            packed = pack(functools.partial(_without_result, run))
            for task in tasks[1:]:
                children.append(Process(task.name, packed, (task,)))
                stack.callback(children[-1].close)
            import_compiler()  # while the children start

        try:
            yield tasks[0], check
        except PeerLostError:
            check()  # which may know how it died
            raise
        for child in children:
            child.wait(_EXIT_SECS)


def _without_result(run: Callable[[Task], Any], task: Task) -> None:
    run(task)  # the caller has its own copy of it
