"""Reading `TF_CONFIG`, in the dialects of TensorFlow, Kubeflow, Vertex AI and SageMaker."""

import json
import logging
from dataclasses import dataclass, field
from typing import Any

from torchest.cluster.launch import launchers
from torchest.cluster.topology.cluster_spec import (
    CHIEF,
    EVALUATOR,
    MASTER,
    PS,
    TRAINER_TYPES,
    WORKER,
    ClusterSpec,
)
from torchest.cluster.topology.task import Task
from torchest.core.errors import ConfigError, ConfigTypeError, listing

logger = logging.getLogger(__name__)

_EXAMPLE = '{"cluster": {"worker": ["host:2222"]}, "task": {"type": "worker", "index": 0}}'


@dataclass(frozen=True)
class TfConfig:
    """The task that `TF_CONFIG` describes, and the other settings that it may carry."""

    task: Task = field(default_factory=Task)
    node: Task = field(default_factory=Task)  # an evaluator's rank among its own processes
    has_task_type: bool = False
    environment: str = "local"
    model_dir: str | None = None
    service: dict[str, Any] | None = None
    session_master: str | None = None
    eval_session_master: str | None = None


def parse_tf_config(text: str | None) -> TfConfig:
    """Reads the value of `TF_CONFIG`. Empty means unset."""
    text = (text or "").lstrip("\ufeff").strip()
    if not text:
        return TfConfig()
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(
            f"TF_CONFIG is not JSON ({error}): {text[:200]!r}. Mind the shell's quoting, and "
            f"write it like '{_EXAMPLE}'."
        ) from None
    if not isinstance(data, dict):
        raise ConfigError(f"TF_CONFIG must be an object like {_EXAMPLE}, but is {text[:200]}.")
    task = _field(data, "task", dict) or {}
    try:
        cluster = ClusterSpec(data.get("cluster") or data.get("sparseCluster"))
    except (ConfigError, ConfigTypeError) as error:
        raise type(error)(f"In TF_CONFIG: {error}") from None
    return TfConfig(
        task=_task_in(cluster, task) if cluster else _lone_task(task),
        has_task_type=bool(task.get("type")),
        environment=str(data.get("environment", "local")).lower(),
        model_dir=_field(data, "model_dir", str),
        service=_field(data, "service", dict),
        session_master=_field(data, "session_master", str),
        eval_session_master=_field(data, "eval_session_master", str),
    )


def _field(data: dict[str, Any], key: str, kind: type) -> Any:
    value = data.get(key)
    if value is not None and not isinstance(value, kind):
        wanted = "an object" if kind is dict else "a string"
        raise ConfigTypeError(f"In TF_CONFIG, {key} must be {wanted}, but is {value!r}.")
    return value


def _index(value: Any) -> int:
    try:
        index = -1 if isinstance(value, bool) else int(value)
    except (TypeError, ValueError, OverflowError):
        index = -1
    if index < 0:
        raise ConfigError(f"In TF_CONFIG, task.index must be 0 or more, but is {value!r}.")
    if isinstance(value, float) and value != index:
        logger.warning("In TF_CONFIG, task.index is %s. It is read as %d.", value, index)
    return index


def _lone_task(task: dict[str, Any]) -> Task:
    type, index = str(task.get("type") or WORKER).lower(), _index(task.get("index", 0))
    if type == EVALUATOR or (type in TRAINER_TYPES and index == 0):
        return Task(type, index, counts={type: 1})
    problem = f"TF_CONFIG names task {type}:{index}, but no cluster. Add one: {_EXAMPLE}."
    return Task(type, index, problem=problem)


def _task_in(cluster: ClusterSpec, task: dict[str, Any]) -> Task:
    if cluster.task_indices(CHIEF) + cluster.task_indices(MASTER) not in ([], [0]):
        raise ConfigError(
            f"A cluster has at most one chief or master, but TF_CONFIG lists "
            f"{cluster.num_tasks(CHIEF)} and {cluster.num_tasks(MASTER)}. Make the others workers."
        )
    if not task:
        problem = f"TF_CONFIG has a cluster, but does not say which task this is: {_EXAMPLE}."
        return Task(cluster=cluster, launcher=launchers.TF_CONFIG, problem=problem)
    if not task.get("type") or task.get("index") is None:
        raise ConfigError(f"In TF_CONFIG, task needs a type and an index, but is {task}.")
    type, index = str(task["type"]).lower(), _index(task["index"])

    if not any(cluster.num_tasks(job) for job in TRAINER_TYPES):
        return _task_without_trainers(cluster, type, index)
    if type == EVALUATOR and cluster.num_tasks(MASTER):
        raise ConfigError(
            "TF_CONFIG names an evaluator, but the cluster has a master, which evaluates by "
            "itself. Rename the master to chief, or drop the evaluator."
        )
    if type != EVALUATOR and index not in cluster.task_indices(type):
        raise ConfigError(
            f"TF_CONFIG names task {type}:{index}, but the cluster lists {cluster.describe(type)}. "
            "Fix task.type and task.index, or add the task's address."
        )
    return Task(type, index, cluster, launchers.TF_CONFIG)


def _task_without_trainers(cluster: ClusterSpec, type: str, index: int) -> Task:
    """Kubeflow's dynamic workers: a server is told only its own address, and the chief none."""
    if type == PS and cluster.num_tasks(PS) == 1:
        (address,) = filter(None, cluster.job_tasks(PS))
        cluster = ClusterSpec({**cluster.as_dict(), PS: {index: address}})
    if type == PS and index in cluster.task_indices(PS):
        return Task(type, index, cluster, launchers.TF_CONFIG)
    if any(cluster.num_tasks(job) for job in cluster.jobs):
        raise ConfigError(
            f"TF_CONFIG's cluster has nothing that trains: it lists {listing(cluster.jobs)}. "
            "Name a job chief or worker."
        )
    problem = None
    if type != EVALUATOR:
        problem = (
            f"TF_CONFIG gives {type}:{index} a cluster without addresses, so it cannot find the "
            "parameter servers. With Kubeflow's enableDynamicWorker, have no chief: worker 0 leads."
        )
    return Task(type, index, cluster, launchers.TF_CONFIG, problem=problem)
