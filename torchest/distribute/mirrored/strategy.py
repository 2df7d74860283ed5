"""`MirroredStrategy`: synchronous replicas on DistributedDataParallel."""

import contextlib
import logging
from collections.abc import Iterator

import torch

from torchest.cluster.collectives.group import join_group
from torchest.cluster.launch.environment import read_environment
from torchest.cluster.topology.cluster_spec import WORKER
from torchest.cluster.topology.task import Launcher, Task
from torchest.core.checks import check_int
from torchest.core.errors import ConfigError
from torchest.distribute.replica import Replica, RuntimeSettings, pick_gpu
from torchest.distribute.strategy import Check, OneDeviceStrategy, Strategy

logger = logging.getLogger(__name__)


class MirroredStrategy(Strategy):
    """Every replica holds the whole model, and all of them take each step together.

    Under torchrun or `TF_CONFIG` the launcher's processes are the replicas. From a plain script
    the strategy starts them itself, on this machine.

    Args:
        num_replicas: How many to start when no launcher has. By default, one per GPU.
        num_gpus: The GPUs to use on each machine, with one replica on each. 0 means the CPU. By
            default, all of them. A `TF_CONFIG` task without torchrun starts one process per GPU.
    """

    def __init__(self, num_replicas: int | None = None, *, num_gpus: int | None = None) -> None:
        check_int("num_replicas", num_replicas, optional=True)
        check_int("num_gpus", num_gpus, 0, optional=True)
        if num_gpus and num_replicas not in (None, num_gpus):
            raise ConfigError(
                f"Each replica needs its own GPU, but num_replicas is {num_replicas} and num_gpus "
                f"is {num_gpus}. Give only one of the two."
            )
        self._num_replicas, self._num_gpus = num_replicas, num_gpus

    @property
    def num_replicas_in_sync(self) -> int:
        if self._replica is not None:
            return self._replica.group.size
        return self._tasks(read_environment().task)[0].world_size

    @property
    def worker_devices(self) -> tuple[str, ...]:
        task = self._replica.task if self._replica else self._tasks(read_environment().task)[0]
        on_gpu = self._uses_gpus(task)
        ranks = range(task.world_size)
        return tuple(f"cuda:{rank % task.local_size}" if on_gpu else "cpu" for rank in ranks)

    def __repr__(self) -> str:
        given = {"num_replicas": self._num_replicas, "num_gpus": self._num_gpus}
        return (
            f"MirroredStrategy({', '.join(f'{k}={v}' for k, v in given.items() if v is not None)})"
        )

    def _uses_gpus(self, task: Task) -> bool:
        if self._num_gpus is not None:
            return self._num_gpus > 0
        return torch.cuda.device_count() >= task.local_size

    def _tasks(self, task: Task) -> list[Task]:
        gpus = torch.cuda.device_count() if self._num_gpus is None else self._num_gpus
        if task.launcher is Launcher.NONE and (size := self._num_replicas or gpus) > 1:
            local = Task(launcher=Launcher.SELF, local_size=size, counts={WORKER: size})
            return [local.replace(index=rank, local_rank=rank) for rank in range(size)]
        if task.launcher is Launcher.TF_CONFIG and task.local_size == 1 and gpus > 1:
            return [task.replace(local_rank=rank, local_size=gpus) for rank in range(gpus)]
        return [task]

    def _device(self, task: Task) -> torch.device:
        return pick_gpu(task.local_rank, task) if self._uses_gpus(task) else torch.device("cpu")

    @contextlib.contextmanager
    def _join(
        self, settings: RuntimeSettings, device: torch.device, check: Check
    ) -> Iterator[Replica]:
        task, backend = settings.task, settings.backend
        if not task.is_trainer:
            raise ConfigError(f"{task.name} is not a trainer, so it has no replica in {self!r}.")
        if backend == "auto":
            backend = "nccl" if device.type == "cuda" else "gloo"
        elif backend == "nccl" and device.type != "cuda":
            raise ConfigError('backend="nccl" needs one GPU per replica. Use "auto" or "gloo".')
        if task.is_chief and self._num_replicas not in (None, task.world_size):
            message = "Running the %d replicas that %s describes, not num_replicas=%d."
            logger.warning(message, task.world_size, task.launcher.value, self._num_replicas)
        with join_group(task, backend, settings.timeouts, check, settings.fast_paths) as group:
            yield Replica(self, task, device, group)

    def _for_evaluation(self, task: Task, chosen: bool) -> Strategy:
        if chosen or task.launcher is not Launcher.NONE:
            return self
        # The answer is the same, and no process has to be started for it.
        return OneDeviceStrategy("cpu" if self._num_gpus == 0 else None)
