"""`RunConfig`: how and where a job runs."""

import copy
import dataclasses
import enum
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypedDict

from typing_extensions import Unpack

from torchest.cluster.launch.environment import read_environment
from torchest.cluster.launch.tf_config import TfConfig
from torchest.cluster.topology.cluster_spec import (
    CHIEF,
    EVALUATOR,
    MASTER,
    PS,
    TRAINER_TYPES,
    ClusterSpec,
)
from torchest.cluster.topology.task import Task
from torchest.cluster.topology.timeouts import Timeouts
from torchest.core import files
from torchest.core.callables import takes_arguments_of
from torchest.core.checks import check_choice, check_int, check_number
from torchest.core.errors import ConfigError, ConfigTypeError, suggest
from torchest.core.model_fn import AUTOCAST_DTYPES
from torchest.distribute.replica import RuntimeSettings
from torchest.distribute.strategy import Strategy
from torchest.summary.tracker import Tracker

_UNSET: Any = object()
_SAVE_TRIGGERS = ("save_checkpoints_steps", "save_checkpoints_secs", "save_checkpoints_epochs")
_TENSORFLOW_ONLY = {
    "session_config": "Use num_cores and gpu_memory_fraction.",
    "device_fn": "The strategy places the model.",
    "protocol": "Use backend.",
    "session_creation_timeout_secs": "Use startup_timeout_secs.",
    "experimental_max_worker_delay_secs": "Workers start without a delay.",
    "checkpoint_save_graph_def": "A checkpoint holds no graph.",
}


class _TensorFlowAliases(TypedDict, total=False):
    tf_random_seed: int | None


class CoordinatorMode(str, enum.Enum):
    """How `train_and_evaluate` is spread over a cluster."""

    STANDALONE_CLIENT = "standalone_client"
    INDEPENDENT_WORKER = "independent_worker"


@dataclass(frozen=True)
class DistributeConfig:
    """Strategies for `RunConfig(experimental_distribute=...)`, and a cluster to send jobs to."""

    train_distribute: Strategy | None = None
    eval_distribute: Strategy | None = None
    remote_cluster: ClusterSpec | Mapping[str, Any] | None = None


class RunConfig:
    """How and where a job runs. It is read-only: see `replace`.

    The task's identity comes from `TF_CONFIG` and torchrun's variables when the config is built.

    Args:
        model_dir: Where checkpoints and events go: a path or an fsspec URL.
        random_seed: Decides initial weights, dropout and shuffling. If None, one is made up and
            kept in the checkpoint. It may be spelled `tf_random_seed`.
        save_summary_steps: Steps between summaries. 0 or None writes none.
        save_checkpoints_steps: Steps between checkpoints.
        save_checkpoints_secs: Seconds between checkpoints: 600 if no interval is given. Give at
            most one interval. If it is None or 0, nothing is saved at all.
        save_checkpoints_epochs: Epochs between checkpoints.
        keep_checkpoint_max: How many checkpoints stay. 0 or None keeps all.
        keep_checkpoint_every_n_hours: One checkpoint per this span stays for good.
        log_step_count_steps: Steps between reports of the loss and the speed.
        train_distribute: The strategy that trains. By default the cluster chooses.
        eval_distribute: The strategy for `evaluate` and for an evaluator task.
        experimental_distribute: Another way to give those two, and a remote cluster.
        master: Overrides the `master` property.
        num_cores: The threads that each process computes with. 0 shares the machine's out.
        gpu_memory_fraction: The share of its GPU's memory that each process may take.
        backend: `"gloo"`, `"nccl"`, or `"auto"`: NCCL on CUDA and gloo otherwise.
        precision: `"fp32"`, or `"bf16"` or `"fp16"` for autocast. fp16 scales the loss.
        compile: Whether training runs `model_fn` under `torch.compile`.
        clip_grad_norm: The largest norm that a step's gradients may have together.
        micro_batch_size: The most rows for one call of `model_fn`. Larger batches accumulate
            their gradients within the step, so the result stays the same.
        fast_paths: Whether to take shortcuts, such as a fused Adam and reducing through shared
            memory on one machine. The results differ only by float rounding.
        startup_timeout_secs: How long to wait for the other tasks to appear.
        timeout_secs: How long a task's heartbeat may be silent. Slow work is not silence.
        step_timeout_secs: A task that makes no progress for this long, in a step, a save or a
            batch of an evaluation, logs its stacks and exits with 200. If None, it only warns,
            every five minutes.
        max_restarts_without_progress: After this many starts from one checkpoint with no newer
            one, the next start fails on every task.
        cuda_graphs: Whether to replay forward and backward as a CUDA graph. A step that cannot
            be replayed unchanged runs as usual, and one log line says why.
        deterministic: Whether to allow only deterministic kernels, so that a run on a GPU repeats
            and resumes bit for bit. An operation that has none raises an error.
        gpu_fast_paths: Whether to copy batches and checkpoints on side streams, and to read an
            evaluation's statistics only at its end. It needs `fast_paths`. Not yet run on a GPU.
        ema_decay: Keeps a moving average of the weights with this decay for each step, such as
            0.999. Evaluation, prediction and exports use the averages.
        sync_batch_norm: Whether BatchNorm takes its statistics from the rows of all replicas.
        max_table_bytes: The most memory that the dynamic tables of one process may take. Near it,
            or when the machine's memory runs low, the job saves and raises `TableFullError`.
        trackers: Where parameters, summaries and metrics go, beside the event files in
            `model_dir`: instances of `te.summary.Tracker`.
    """

    def __init__(
        self,
        model_dir: files.PathLike | None = None,
        random_seed: int | None = None,
        save_summary_steps: int | None = 100,
        save_checkpoints_steps: int | None = _UNSET,
        save_checkpoints_secs: float | None = _UNSET,
        *,
        save_checkpoints_epochs: int | None = _UNSET,
        keep_checkpoint_max: int | None = 5,
        keep_checkpoint_every_n_hours: float = 10000,
        log_step_count_steps: int | None = 100,
        train_distribute: Strategy | None = None,
        eval_distribute: Strategy | None = None,
        experimental_distribute: DistributeConfig | None = None,
        master: str | None = None,
        num_cores: int = 0,
        gpu_memory_fraction: float = 1.0,
        backend: str = "auto",
        precision: str = "fp32",
        compile: bool = False,
        clip_grad_norm: float | None = None,
        micro_batch_size: int | None = None,
        fast_paths: bool = True,
        startup_timeout_secs: float = Timeouts.startup,
        timeout_secs: float = Timeouts.silence,
        step_timeout_secs: float | None = None,
        max_restarts_without_progress: int | None = None,
        cuda_graphs: bool = False,
        deterministic: bool = False,
        gpu_fast_paths: bool = False,
        ema_decay: float | None = None,
        sync_batch_norm: bool = False,
        max_table_bytes: int | None = None,
        trackers: Iterable[Tracker] | None = None,
        **others: Unpack[_TensorFlowAliases],
    ) -> None:
        self._environment = read_environment()
        self.model_dir = _agreed_model_dir(model_dir, self._environment.model_dir)
        self.random_seed = _one_seed(random_seed, others.pop("tf_random_seed", None))
        self.save_summary_steps = save_summary_steps
        triggers = (save_checkpoints_steps, save_checkpoints_secs, save_checkpoints_epochs)
        steps, secs, epochs = (None if given is _UNSET else given for given in triggers)
        self.save_checkpoints_steps: int | None = steps  # type: ignore[assignment]
        self.save_checkpoints_secs = 600 if all(given is _UNSET for given in triggers) else secs
        self.save_checkpoints_epochs: int | None = epochs  # type: ignore[assignment]
        self.keep_checkpoint_max = keep_checkpoint_max
        self.keep_checkpoint_every_n_hours = keep_checkpoint_every_n_hours
        self.log_step_count_steps = log_step_count_steps
        self.experimental_distribute = experimental_distribute
        self._train_distribute = train_distribute
        self._eval_distribute = eval_distribute
        self._master = master
        self.num_cores = num_cores
        self.gpu_memory_fraction = gpu_memory_fraction
        self.backend = backend
        self.precision = precision
        self.compile = compile
        self.clip_grad_norm = clip_grad_norm
        self.micro_batch_size = micro_batch_size
        self.fast_paths = fast_paths
        self.startup_timeout_secs = startup_timeout_secs
        self.timeout_secs = timeout_secs
        self.step_timeout_secs = step_timeout_secs
        self.max_restarts_without_progress = max_restarts_without_progress
        self.cuda_graphs = cuda_graphs
        self.deterministic = deterministic
        self.gpu_fast_paths = gpu_fast_paths
        self.ema_decay = ema_decay
        self.sync_batch_norm = sync_batch_norm
        self.max_table_bytes = max_table_bytes
        self.trackers = _checked_trackers(trackers)
        for name in others:
            raise self._unknown(name, ConfigTypeError)
        self._check()
        self._built = True

    @takes_arguments_of(__init__)
    def replace(self, **changes: Any) -> "RunConfig":
        """A copy with `changes`. Setting one checkpoint interval clears the others."""
        if "tf_random_seed" in changes:
            seed = changes.pop("tf_random_seed")
            changes["random_seed"] = _one_seed(changes.get("random_seed"), seed)
        if "model_dir" in changes:
            changes["model_dir"] = _agreed_model_dir(changes["model_dir"], None)
        if "trackers" in changes:
            changes["trackers"] = _checked_trackers(changes["trackers"])
        if any(changes.get(name) is not None for name in _SAVE_TRIGGERS):
            changes = {**dict.fromkeys(_SAVE_TRIGGERS), **changes}
        other = copy.copy(self)
        for name, value in changes.items():
            if name not in self._settings():
                raise self._unknown(name, ConfigError)
            vars(other)[name if name in vars(self) else f"_{name}"] = value
        RunConfig._check(other)
        return other

    @property
    def tf_random_seed(self) -> int | None:
        """TensorFlow's name for `random_seed`."""
        return self.random_seed

    @property
    def train_distribute(self) -> Strategy | None:
        """The strategy that was given for training."""
        return self._train_distribute or self._distribute.train_distribute

    @property
    def eval_distribute(self) -> Strategy | None:
        """The strategy that was given for evaluation."""
        return self._eval_distribute or self._distribute.eval_distribute

    @property
    def coordinator_mode(self) -> CoordinatorMode | None:
        """Whether this process sends its job to a cluster, is a task of one, or neither."""
        if self._distribute.remote_cluster:
            return CoordinatorMode.STANDALONE_CLIENT
        cluster = self._task.cluster
        if self.train_distribute is not None and cluster and MASTER not in cluster.jobs:
            return CoordinatorMode.INDEPENDENT_WORKER
        return None

    @property
    def task_type(self) -> str:
        """This task's role: chief, master, worker, ps or evaluator."""
        return self._task.type

    @property
    def task_id(self) -> int:
        """This task's index among those of its role."""
        return self._task.index

    @property
    def is_chief(self) -> bool:
        """Whether this is the one process that writes checkpoints and exports."""
        return self._task.is_chief

    @property
    def cluster_spec(self) -> ClusterSpec:
        """The cluster of `TF_CONFIG`. As in TensorFlow, it is empty on an evaluator."""
        return ClusterSpec() if self.task_type == EVALUATOR else self._task.cluster

    @property
    def num_worker_replicas(self) -> int:
        """The number of tasks that train, the chief among them."""
        return 0 if self.task_type == EVALUATOR else sum(map(self._task.count, TRAINER_TYPES))

    @property
    def num_ps_replicas(self) -> int:
        """The number of parameter servers."""
        return 0 if self.task_type == EVALUATOR else self._task.count(PS)

    @property
    def global_id_in_cluster(self) -> int | None:
        """A number for this task: the chief first, then jobs by name, and servers last."""
        task = self._task
        if task.type == EVALUATOR:
            return None
        sizes = {job: len(task.cluster.job_tasks(job)) for job in task.cluster.jobs} or task.counts

        def order(job: str) -> tuple[bool, bool, str]:
            return job not in (CHIEF, MASTER), job == PS, job

        return task.index + sum(n for job, n in sizes.items() if order(job) < order(task.type))

    @property
    def master(self) -> str:
        """This task's own `host:port`, or `""` if it is alone or outside the cluster."""
        if self._master is not None:
            return self._master
        if self._environment.session_master is not None:
            return self._environment.session_master
        cluster, task = self.cluster_spec, self._task
        alone = len(cluster.jobs) == 1 and cluster.num_tasks(task.type) == 1
        if alone or task.problem or task.index not in cluster.task_indices(task.type):
            return ""
        return cluster.task_address(task.type, task.index)

    @property
    def evaluation_master(self) -> str:
        """`eval_session_master` of `TF_CONFIG`, or `""`."""
        return self._environment.eval_session_master or ""

    @property
    def environment(self) -> str:
        """`environment` of `TF_CONFIG`: `"local"` unless a launcher says `"cloud"`."""
        return self._environment.environment

    @property
    def service(self) -> dict[str, Any] | None:
        """`service` of `TF_CONFIG`."""
        return self._environment.service

    if not TYPE_CHECKING:  # to a type checker, `__setattr__` would make every name valid

        def __setattr__(self, name: str, value: Any) -> None:
            if "_built" in vars(self):
                raise AttributeError(f"A RunConfig is read-only. Use config.replace({name}=...).")
            super().__setattr__(name, value)

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={getattr(self, name)!r}" for name in self._settings())
        return f"RunConfig({settings})"

    @property
    def _task(self) -> Task:
        return self._environment.task

    @property
    def _distribute(self) -> DistributeConfig:
        return self.experimental_distribute or DistributeConfig()

    def _settings(self) -> list[str]:
        return [name.lstrip("_") for name in vars(self) if name not in ("_environment", "_built")]

    def _unknown(self, name: str, error: type[Exception]) -> Exception:
        if name in _TENSORFLOW_ONLY:
            return ConfigError(f"{name} means nothing in torchest. {_TENSORFLOW_ONLY[name]}")
        return error(f"RunConfig has no setting {name!r}. {suggest(name, self._settings(), 30)}")

    def _check(self) -> None:
        check_int("random_seed", self.random_seed, None, optional=True)
        counts = ("save_summary_steps", "keep_checkpoint_max", "num_cores")
        for name in (*counts, "save_checkpoints_steps", "save_checkpoints_epochs"):
            check_int(name, getattr(self, name), 0, optional=True)
        check_number("save_checkpoints_secs", self.save_checkpoints_secs, zero=True, optional=True)
        for name in ("log_step_count_steps", "micro_batch_size", "max_restarts_without_progress"):
            check_int(name, getattr(self, name), optional=True)
        spans = ("keep_checkpoint_every_n_hours", "startup_timeout_secs", "timeout_secs")
        for name in (*spans, "gpu_memory_fraction"):
            check_number(name, getattr(self, name))
        if self.gpu_memory_fraction > 1:
            raise ConfigError(f"gpu_memory_fraction is at most 1, not {self.gpu_memory_fraction}.")
        for name in ("clip_grad_norm", "step_timeout_secs"):
            check_number(name, getattr(self, name), optional=True)
        check_int("max_table_bytes", self.max_table_bytes, optional=True)
        check_number("ema_decay", self.ema_decay, zero=True, optional=True)
        if (self.ema_decay or 0) >= 1:
            raise ConfigError(f"ema_decay must be below 1, such as 0.999, not {self.ema_decay}.")
        if self.sync_batch_norm and self.micro_batch_size is not None:
            raise ConfigError(
                "sync_batch_norm needs all of a batch's rows at once, but micro_batch_size runs "
                "them in turn. Drop one of the two."
            )
        check_choice("backend", self.backend, ("auto", "gloo", "nccl"))
        check_choice("precision", self.precision, AUTOCAST_DTYPES)
        if len(given := [name for name in _SAVE_TRIGGERS if getattr(self, name) is not None]) > 1:
            raise ConfigError(f"Give only one of {' and '.join(given)}.")
        self._check_strategies()

    def _check_strategies(self) -> None:
        if not isinstance(self._distribute, DistributeConfig):
            raise ConfigTypeError(
                f"experimental_distribute must be a te.DistributeConfig, not {self._distribute!r}."
            )
        ClusterSpec(self._distribute.remote_cluster)
        for name in ("train_distribute", "eval_distribute"):
            if getattr(self, f"_{name}") and getattr(self._distribute, name):
                raise ConfigError(
                    f"{name} is given both directly and in DistributeConfig. Drop one."
                )
            if not isinstance(getattr(self, name), Strategy | None):
                raise ConfigTypeError(
                    f"{name} must be a strategy, such as te.distribute.MirroredStrategy(), but is "
                    f"{getattr(self, name)!r}."
                )


def environment_of(config: RunConfig) -> TfConfig:
    """What the environment said when `config` was built."""
    return config._environment  # noqa: SLF001


def task_of(config: RunConfig) -> Task:
    """The process that `config` describes."""
    return environment_of(config).task


def as_task(config: RunConfig, task: Task) -> RunConfig:
    """`config` as another process of the same job sees it."""
    other = copy.copy(config)
    vars(other)["_environment"] = dataclasses.replace(environment_of(config), task=task)
    return other


def saves_checkpoints(config: RunConfig) -> bool:
    """Whether `config` has a checkpoint interval."""
    return any(getattr(config, name) for name in _SAVE_TRIGGERS)


def takes_gpu_fast_paths(config: RunConfig) -> bool:
    """Whether `gpu_fast_paths` is in effect."""
    return config.fast_paths and config.gpu_fast_paths


def runtime_settings(config: RunConfig) -> RuntimeSettings:
    """The settings of `config` that a strategy needs."""
    return RuntimeSettings(
        task_of(config),
        config.backend,
        Timeouts(config.startup_timeout_secs, config.timeout_secs, config.step_timeout_secs),
        config.num_cores,
        config.gpu_memory_fraction,
        config.fast_paths,
        has_steps=True,
        deterministic=config.deterministic,
    )


def _checked_trackers(given: Any) -> tuple[Tracker, ...]:
    trackers = tuple(given) if isinstance(given, Iterable) else () if given is None else (given,)
    if not all(isinstance(tracker, Tracker) for tracker in trackers):
        raise ConfigTypeError(f"trackers must be instances of te.summary.Tracker, not {given!r}.")
    for tracker in trackers:
        check_number("A tracker's timeout_secs", tracker.timeout_secs)
    return trackers


def _one_seed(seed: int | None, other_spelling: int | None) -> int | None:
    if None not in (seed, other_spelling) and seed != other_spelling:
        raise ConfigError("random_seed and tf_random_seed are one setting. Give only one of them.")
    return other_spelling if seed is None else seed


def _agreed_model_dir(given: files.PathLike | None, from_environment: str | None) -> str | None:
    if not isinstance(given, str | os.PathLike | None) or "" in (given, from_environment):
        raise ConfigError(f"model_dir must be a path or a URL, but is {given or ''!r}.")
    path = None if given is None else os.fspath(given)
    if None not in (path, from_environment) and path != from_environment:
        raise ConfigError(
            f"model_dir is {path!r} here, but {from_environment!r} in TF_CONFIG. Drop one."
        )
    return path or from_environment
