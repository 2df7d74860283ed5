"""Finding this process's task and rank from `TF_CONFIG`, torchrun's variables, or both."""

import dataclasses
import os
from collections.abc import Mapping

from torchest.cluster.launch import launchers
from torchest.cluster.launch.tf_config import TfConfig, parse_tf_config
from torchest.cluster.topology.cluster_spec import EVALUATOR, WORKER
from torchest.cluster.topology.task import Task
from torchest.cluster.transport.addresses import Address
from torchest.core.errors import ConfigError

_PET_SIZES = ("PET_NNODES", "PET_NPROC_PER_NODE")
_USE_TORCHRUN = "Make torchrun the command, as in: torchrun -m torchest run job.yaml."


def read_environment(environ: Mapping[str, str] | None = None) -> TfConfig:
    """What the environment says about this process. It opens no socket."""
    environ = os.environ if environ is None else environ
    config = parse_tf_config(environ.get("TF_CONFIG"))
    task = config.task
    under_torchrun = bool(environ.get("RANK") and environ.get("WORLD_SIZE"))
    if task.type == EVALUATOR and under_torchrun:
        config = dataclasses.replace(config, node=_torchrun_task(environ))
    if task.cluster or task.problem or not task.is_trainer:
        rank, size = _rank_and_size(environ, "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        task = task.replace(local_rank=rank, local_size=size, launcher=launchers.TF_CONFIG)
    elif under_torchrun:
        task = _torchrun_task(environ)
    elif any(environ.get(name, "1") not in ("1", "1:1") for name in _PET_SIZES):
        problem = f"The PET_* variables describe a job that nothing has started. {_USE_TORCHRUN}"
        task = task.replace(problem=problem)
    elif (world := environ.get("WORLD_SIZE", "").strip()) not in ("", "0", "1"):
        task = task.replace(
            problem=f"WORLD_SIZE is {world}, but RANK is unset, so each process would train alone. "
            f"Set RANK, or unset WORLD_SIZE. {_USE_TORCHRUN}"
        )
    return dataclasses.replace(config, task=task)


def _torchrun_task(environ: Mapping[str, str]) -> Task:
    rank, size = _rank_and_size(environ, "RANK", "WORLD_SIZE")
    local_rank, local_size = _rank_and_size(environ, "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    store, problem = None, None
    if environ.get("MASTER_ADDR") and environ.get("MASTER_PORT"):
        address = f"{environ['MASTER_ADDR']}:{environ['MASTER_PORT']}"
        store = Address.parse(address, "MASTER_ADDR and MASTER_PORT")
    elif size > 1:
        problem = f"WORLD_SIZE is {size}, but MASTER_ADDR or MASTER_PORT is unset. {_USE_TORCHRUN}"
    if local_size > size:
        problem = (
            f"LOCAL_WORLD_SIZE and LOCAL_RANK put {local_size} processes on this machine, but "
            f"WORLD_SIZE is {size} for all machines. {_USE_TORCHRUN}"
        )
    pods = environ.get("PET_NNODES", "")
    bounds = [int(bound) for bound in pods.split(":") if bound.isdecimal()]  # it may be MIN:MAX
    if "LOCAL_RANK" not in environ and bounds and not bounds[0] <= size <= bounds[-1]:
        # Kubeflow's PyTorchJob numbers pods in RANK, but counts processes in WORLD_SIZE.
        problem = f"WORLD_SIZE is {size}, but there are {pods} pods of one process. {_USE_TORCHRUN}"
    return Task(
        WORKER,
        rank,
        launcher=launchers.TORCHRUN,
        local_rank=local_rank,
        local_size=local_size,
        counts={WORKER: size},
        store=store,
        store_is_served=environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
        problem=problem,
    )


def _rank_and_size(environ: Mapping[str, str], rank_name: str, size_name: str) -> tuple[int, int]:
    rank = environ.get(rank_name, "").strip() or "0"
    size = environ.get(size_name, "").strip()
    if not rank.isdecimal() or (size and not (size.isdecimal() and int(rank) < int(size))):
        raise ConfigError(
            f"{rank_name} must be a whole number below {size_name}, but they are {rank!r} and "
            f"{size!r}. Let torchrun set them."
        )
    return int(rank), int(size or int(rank) + 1)
