"""The tools that start a job's tasks: torchrun, and any operator that sets `TF_CONFIG`."""

import atexit
import contextlib
from collections.abc import Iterator

from torchest.cluster.topology.cluster_spec import PS, WORKER
from torchest.cluster.topology.task import Launcher, Task
from torchest.cluster.transport import ports, store
from torchest.cluster.transport.addresses import Address, is_loopback
from torchest.core.errors import ClusterError, ConfigError
from torchest.core.polling import poll

_CHIEF_EXIT_SECS = 30.0  # how long the chief waits for the other tasks to exit first


class _Torchrun(Launcher):
    """Every process is a rank, and all of them are restarted together."""

    def processes(self, task: Task, wanted: dict[str, int], per_trainer: int) -> list[Task]:
        if not (servers := wanted.get(PS)):
            return [task]
        if (workers := task.world_size - servers) < 1:
            raise ConfigError(
                f"torchrun started {task.world_size} processes, which num_ps={servers} leaves no "
                "worker of. Start more processes."
            )
        type, index = (WORKER, task.rank) if task.rank < workers else (PS, task.rank - workers)
        return [task.replace(type=type, index=index, counts={WORKER: workers, PS: servers})]

    def processes_per_pipeline(self, task: Task) -> int:
        return 1

    def peer_hosts(self, task: Task) -> list[str]:
        is_one_machine = task.local_size == sum(task.counts.values())
        return [] if is_one_machine or task.store is None else [task.store.host]


class _Operator(Launcher):
    """Each task has an address and is restarted alone. It may run one process for each GPU."""

    def processes(self, task: Task, wanted: dict[str, int], per_trainer: int) -> list[Task]:
        has_servers = task.cluster.task_indices(PS) == list(range(task.count(PS) or 1))
        if PS in wanted and task.type != PS and not has_servers:
            raise ConfigError(
                f"{task.name} needs the address of every parameter server, but TF_CONFIG lists "
                f"{task.cluster.describe(PS)}. Add them, or use MirroredStrategy."
            )
        if task.is_trainer and task.local_size == 1 and per_trainer > 1:
            return [task.replace(local_rank=r, local_size=per_trainer) for r in range(per_trainer)]
        return [task]

    def processes_per_task(self, task: Task) -> int:
        return task.local_size

    def processes_on_machine(self, task: Task) -> int:
        hosts = [task.cluster.task_address(*other).rpartition(":")[0] for other in task.listed]
        return task.local_size * (len(hosts) if hosts and all(map(is_loopback, hosts)) else 1)

    def peer_hosts(self, task: Task) -> list[str]:
        return [task.address_of(*other).host for other in task.listed]

    def hold_port(self, task: Task, with_store: bool = True) -> None:
        if task.local_rank == 0:
            with contextlib.suppress(ClusterError, ConfigError):  # raised where the port is used
                hold = store.serve if with_store else ports.hold
                hold(task.address_of(task.type, task.index), task.name)

    @contextlib.contextmanager
    def running(self, task: Task, with_store: bool = True) -> Iterator[None]:
        """Has the chief exit last, because an operator ends the whole job when the chief exits."""
        self.hold_port(task, with_store)
        yield
        if task.is_chief:
            atexit.unregister(_wait_for_exits)
            atexit.register(_wait_for_exits, task)


TORCHRUN = _Torchrun("torchrun", has_launched=True, is_external=True)
TF_CONFIG = _Operator("TF_CONFIG", has_launched=True, is_external=True, restarts_one_task=True)


def _wait_for_exits(chief: Task) -> None:
    others: list[Address] = []
    for other in set(chief.listed) - {(chief.type, chief.index)}:
        with contextlib.suppress(ConfigError):
            others.append(chief.address_of(*other))

    def all_gone() -> bool:
        while others and not store.is_listening(others[-1]):
            others.pop()
        return not others

    poll(all_gone, _CHIEF_EXIT_SECS)
