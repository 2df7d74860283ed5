"""`MirroredStrategy`: synchronous replicas that each hold the whole model."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator

import torch

from torchest.cluster.collectives.connection import join_group
from torchest.cluster.collectives.group import ProcessGroup
from torchest.cluster.launch.environment import read_environment
from torchest.cluster.launch.launchers import TORCHRUN
from torchest.cluster.topology.cluster_spec import WORKER
from torchest.cluster.topology.task import Task
from torchest.core.checks import check_int
from torchest.core.errors import ConfigError
from torchest.core.polling import CancelCheck
from torchest.distribute.engine import Engine, EngineSetup
from torchest.distribute.mirrored.ddp_reducer import DDPReducer
from torchest.distribute.mirrored.gradient_sum import SharedMemorySum
from torchest.distribute.replica import Replica, RuntimeSettings, pick_gpu, running_replica
from torchest.distribute.runtime import Runtime
from torchest.distribute.strategy import OneDeviceStrategy, Strategy, runtime_of
from torchest.nn.replica_variable import variables_of
from torchest.state.train_state import TrainState
from torchest.step.reducer import Reducer

logger = logging.getLogger(__name__)


class MirroredStrategy(Strategy):
    """Every replica holds the whole model, and all of them take each step together.

    Under torchrun or `TF_CONFIG` the launcher's processes are the replicas. From a plain script
    the strategy starts them itself, on this machine.

    Args:
        num_replicas: How many to start when no launcher has. By default, one per GPU.
        num_gpus: The GPUs to use on each machine, with one replica on each. 0 means the CPU. By
            default, all of them. A `TF_CONFIG` task without torchrun starts one process per GPU.
        min_replicas: While the chief lives and there are this many replicas with it included, they
            train on the same global batches without the others, and take them back when they
            return. By default they wait for every replica.
    """

    def __init__(
        self,
        num_replicas: int | None = None,
        *,
        num_gpus: int | None = None,
        min_replicas: int | None = None,
    ) -> None:
        check_int("min_replicas", min_replicas, optional=True)
        check_int("num_replicas", num_replicas, optional=True)
        check_int("num_gpus", num_gpus, 0, optional=True)
        if num_gpus and num_replicas not in (None, num_gpus):
            raise ConfigError(
                f"Each replica needs its own GPU, but num_replicas is {num_replicas} and num_gpus "
                f"is {num_gpus}. Give only one of the two."
            )
        self._num_replicas, self._num_gpus = num_replicas, num_gpus
        self._min_replicas = min_replicas

    @property
    def num_replicas_in_sync(self) -> int:
        replica = running_replica(self)
        return replica.group.size if replica else self._own_task().world_size

    @property
    def worker_devices(self) -> tuple[str, ...]:
        task = self._own_task()
        on_gpu, ranks = self._runtime.uses_gpus(task), range(task.world_size)
        return tuple(f"cuda:{rank % task.local_size}" if on_gpu else "cpu" for rank in ranks)

    def __repr__(self) -> str:
        given = {"num_replicas": self._num_replicas, "num_gpus": self._num_gpus}
        given["min_replicas"] = self._min_replicas
        return (
            f"MirroredStrategy({', '.join(f'{k}={v}' for k, v in given.items() if v is not None)})"
        )

    @property
    def _runtime(self) -> "MirroredRuntime":
        return MirroredRuntime(self, self._num_replicas, self._num_gpus, self._min_replicas)

    def _own_task(self) -> Task:
        replica = running_replica(self)
        return replica.task if replica else self._runtime.processes(read_environment().task)[0]


@dataclasses.dataclass(frozen=True)
class MirroredRuntime(Runtime):
    """Forms a process group of all trainers."""

    num_replicas: int | None
    num_gpus: int | None
    min_replicas: int | None

    def min_replicas_for(self, task: Task) -> int | None:
        if self.min_replicas is None or not task.is_trainer:
            return None
        if self.min_replicas > (size := self.processes(task)[0].world_size):
            raise ConfigError(
                f"min_replicas is {self.min_replicas}, but the job has {size} replica(s) in all. "
                "Lower it, or add workers."
            )
        if task.launcher == TORCHRUN:
            raise ConfigError(
                "min_replicas cannot work under torchrun, which ends all ranks when one fails. "
                "Remove it, and give torchrun a range, as in --nnodes=2:4."
            )
        return self.min_replicas

    def uses_gpus(self, task: Task) -> bool:
        """Whether the replicas on the machine of `task` each have a GPU."""
        if self.num_gpus is not None:
            return self.num_gpus > 0
        return torch.cuda.device_count() >= task.local_size

    def processes(self, task: Task) -> list[Task]:
        gpus = torch.cuda.device_count() if self.num_gpus is None else self.num_gpus
        return task.launcher.processes(task, {WORKER: self.num_replicas or gpus}, gpus)

    def device(self, task: Task) -> torch.device:
        return pick_gpu(task.local_rank, task) if self.uses_gpus(task) else torch.device("cpu")

    @contextlib.contextmanager
    def connect(
        self, settings: RuntimeSettings, device: torch.device, check: CancelCheck
    ) -> Iterator[Replica]:
        task, backend = settings.task, settings.backend
        if not task.is_trainer:
            raise ConfigError(
                f"{task.name} is not a trainer, so it has no replica in {self.strategy!r}."
            )
        if backend == "auto":
            backend = "nccl" if device.type == "cuda" else "gloo"
        elif backend == "nccl" and device.type != "cuda":
            raise ConfigError('backend="nccl" needs one GPU per replica. Use "auto" or "gloo".')
        if task.is_chief and self.num_replicas not in (None, task.world_size):
            message = "Running the %d replicas that %s describes, not num_replicas=%d."
            logger.warning(message, task.world_size, task.launcher.name, self.num_replicas)
        with join_group(
            task, backend, settings.timeouts, settings.admission, check, settings.fast_paths
        ) as group:
            yield Replica(self.strategy, task, device, group)

    def make_engine(self, replica: Replica, setup: EngineSetup) -> Engine:
        own = [k for k, v in variables_of(setup.state.model).items() if not v.combines_writes]
        if self.min_replicas is not None and (setup.inputs.sharded or own):
            what, fix = "its shard of the input", "Take input_context out of the input_fn"
            if not setup.inputs.sharded:
                what, fix = f"its copy of the variable {own[0]!r}", "Combine that ON_WRITE"
            raise ConfigError(
                f"With min_replicas, a worker that is away would take {what} with it. {fix}, or "
                "remove min_replicas."
            )
        return super().make_engine(replica, setup)

    def make_reducer(self, replica: Replica, state: TrainState) -> Reducer:
        group, model, optimizers = replica.group, state.model, list(state.optimizers)
        if not isinstance(group, ProcessGroup):
            return Reducer()
        if group.memory is not None and replica.device.type == "cpu":
            return SharedMemorySum(group, model, optimizers)
        return DDPReducer(group, model, optimizers, replica.device)

    def for_evaluation(self, task: Task, is_chosen: bool) -> Runtime:
        if is_chosen or task.launcher.has_launched:
            return self
        # One process gives the same answer, and no other has to be started for it.
        return runtime_of(OneDeviceStrategy("cpu" if self.num_gpus == 0 else None))
