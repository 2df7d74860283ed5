"""`Estimator`: the public methods, each a thin layer over `JobContext`."""

import copy
import dataclasses
import logging
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from torch import nn

from torchest import checkpoint as checkpoints
from torchest.cluster.topology.cluster_spec import EVALUATOR
from torchest.core import files, seeds
from torchest.core.checks import instances
from torchest.core.determinism import deterministic_kernels
from torchest.core.errors import ConfigError, ConfigTypeError
from torchest.core.estimator_spec import EstimatorSpec, ModeKeys
from torchest.distribute.context import InputContext
from torchest.estimator.evaluation import eval_dir
from torchest.estimator.factories import Factory, ModelFactories
from torchest.estimator.hooks import CheckpointSaverListener, Hook, Hooks, Run
from torchest.estimator.input_fn import Input, InputFn
from torchest.estimator.job.job_context import JobContext
from torchest.estimator.prediction import predict_batches, single_examples
from torchest.estimator.run_config import CoordinatorMode, RunConfig, task_of
from torchest.estimator.warm_start.settings import WarmStartSettings
from torchest.estimator.warm_start.start import WarmStart, seed_of
from torchest.export.entry_points import Signatures
from torchest.export.receivers import ReceiverFn
from torchest.export.write_export import Assets
from torchest.state.call_state import TrainLimits

logger = logging.getLogger(__name__)


class Estimator:
    """Trains, evaluates and predicts with one `model_fn`, in one process or on a cluster.

    Each callable is passed only the arguments that it accepts.

    Args:
        model_fn: Returns an `EstimatorSpec` for one batch. It takes `features`, and may take
            `labels`, `mode`, `params`, `config`, `model` and `global_step`.
        model_dir: Where checkpoints and events go. By default the config's, or a temporary folder.
        config: How and where the job runs.
        params: Hyperparameters, for the callables that ask for them.
        warm_start_from: Where the weights come from while `model_dir` has no checkpoint: a path,
            or `WarmStartSettings`.
        model: Builds the `nn.Module`. It may take `params` and `config`; a class will do.
        optimizer: Builds an optimizer, or a dict of them. It may take `model`, `params` and
            `config`.
        lr_scheduler: Builds a scheduler, and is called for each optimizer. It may take
            `optimizer`, `params` and `total_steps`.
        lr_scheduler_interval: Whether schedulers step with each `"step"` or each `"epoch"`.
    """

    def __init__(
        self,
        model_fn: Callable[..., EstimatorSpec],
        model_dir: files.PathLike | None = None,
        config: RunConfig | None = None,
        params: Any = None,
        warm_start_from: files.PathLike | WarmStartSettings | None = None,
        *,
        model: Factory | None = None,
        optimizer: Factory | None = None,
        lr_scheduler: Factory | None = None,
        lr_scheduler_interval: str = "step",
    ) -> None:
        params = {} if params is None else copy.copy(params)
        factories = ModelFactories(
            model_fn, model, optimizer, lr_scheduler, lr_scheduler_interval, params
        )
        if not isinstance(config, RunConfig | None):
            raise ConfigTypeError(f"config must be a te.RunConfig, but is {config!r}.")
        config = config or RunConfig()
        config = config.replace(model_dir=_choose_model_dir(model_dir, config))
        warm_start = None
        if warm_start_from is not None:
            warm_start = WarmStart(warm_start_from, self._other_names, config.random_seed)
        self._job_context = JobContext(factories, config, warm_start)

    @property
    def model_dir(self) -> str:
        """Where checkpoints and events go."""
        return self._job_context.model_dir

    @property
    def config(self) -> RunConfig:
        """How and where the job runs."""
        return self._job_context.config

    @property
    def params(self) -> Any:
        """A copy of the hyperparameters."""
        return copy.copy(self._job_context.factories.params)

    @property
    def model_fn(self) -> Callable[..., EstimatorSpec]:
        """The `model_fn` that was given."""
        return self._job_context.factories.model_fn.fn

    def train(
        self,
        input_fn: Input,
        hooks: Iterable[Hook] | None = None,
        steps: int | None = None,
        max_steps: int | None = None,
        saving_listeners: Iterable[CheckpointSaverListener] | None = None,
        *,
        epochs: int | None = 1,
        resume_input: bool | None = None,
        span: str | None = None,
    ) -> "Estimator":
        """Trains from the newest checkpoint until the first limit is reached. Returns self.

        All trainers of a cluster call it together.

        Args:
            input_fn: Returns an iterable of batches, and may take `mode`, `params`, `config` and
                `input_context`. A re-iterable, such as a `DataLoader`, is accepted too.
            hooks: Run around each step.
            steps: The most steps for this call.
            max_steps: The most steps in the model's lifetime.
            saving_listeners: Run around each checkpoint.
            epochs: The most passes over the input for this call. None repeats it.
            resume_input: Whether to resume from the checkpoint's input position. By default it
                resumes if the last call was interrupted, and otherwise starts a new pass.
            span: A name for this call's data, such as its date. A span that has been trained is
                not trained again, and one that was interrupted is finished before another begins.
        """
        limits = TrainLimits(steps, max_steps, epochs, resume_input, span)
        if self.config.coordinator_mode is CoordinatorMode.STANDALONE_CLIENT:
            logger.warning("train() runs here. Only train_and_evaluate goes to the remote_cluster.")
        self._job_context.train(input_fn, limits, hooks, saving_listeners)
        return self

    def evaluate(
        self,
        input_fn: Input,
        steps: int | None = None,
        hooks: Iterable[Hook] | None = None,
        checkpoint_path: files.PathLike | None = None,
        name: str | None = None,
        *,
        slice_by: str | Sequence[str] | None = None,
    ) -> dict[str, Any]:
        """Returns the metrics, `loss` and `global_step` of a checkpoint: by default the newest.

        Each row counts once. All trainers of a cluster call it together. It reads all of the
        input, or `steps` batches, and writes events into `eval_dir(name)`. Here and in the other
        methods, `checkpoint_path="best"` is the best checkpoint by `EvalSpec.best_metric`.

        With `slice_by`, the result's `"slices"` has all metrics for each value of those features.
        """
        evaluation = self._job_context.evaluation(input_fn, steps, hooks, name, slice_by)
        results = self._job_context.with_target(checkpoint_path, evaluation)
        assert results is not None  # only an evaluation during training can be abandoned
        return results

    def predict(
        self,
        input_fn: Input,
        predict_keys: Sequence[str] | None = None,
        hooks: Iterable[Hook] | None = None,
        checkpoint_path: files.PathLike | None = None,
        yield_single_examples: bool = True,
    ) -> Iterator[Any]:
        """Yields NumPy predictions in input order, by row or by batch. It runs in this process.

        The model is loaded once per checkpoint, so many small calls are cheap.
        """
        source, hooks = InputFn(input_fn), instances("hooks", hooks, Hook)
        mode, params, config = ModeKeys.PREDICT, self._job_context.factories.params, self.config
        with seeds.preserved(), deterministic_kernels(config.deterministic):
            checkpoint, module = self._job_context.load_for_prediction(checkpoint_path)
            seed = seeds.derive(seed_of(checkpoint), "predict")
            inputs = source.open(mode, params, config, seed, module.device, InputContext())
        run = Run(mode, config, module.model, checkpoint.step)
        by_row = yield_single_examples
        batches = predict_batches(
            module, inputs, run, Hooks(hooks, run, True), predict_keys, by_row
        )
        return (row for batch in batches for row in single_examples(batch)) if by_row else batches

    def export_saved_model(
        self,
        export_dir_base: files.PathLike,
        serving_input_receiver_fn: ReceiverFn | None = None,
        assets_extra: Assets | None = None,
        *,
        checkpoint_path: files.PathLike | None = None,
        signatures: Signatures | None = None,
    ) -> str | None:
        """Exports a checkpoint, by default the newest, for `te.export.load`. Returns its folder.

        In a cluster the chief writes it, and so may an evaluator. Other tasks return None.

        Args:
            export_dir_base: The export is a new folder in this one, named by the time.
            serving_input_receiver_fn: From `te.export`; it says what the export takes. By default
                that is the raw features which the model's feature columns read.
            assets_extra: Files to copy into the export's `assets.extra`, by their names there.
            checkpoint_path: The checkpoint to export.
            signatures: More entry points over the same weights, by name. Each is a
                `te.export.EntryPoint`, or a receiver function with which `model_fn` is traced.
        """
        task = task_of(self.config)
        if not (task.is_chief or (task.type == EVALUATOR and task.local_rank == 0)):
            return None
        weights = self._job_context.open_weights(checkpoint_path)
        return self._job_context.export(
            export_dir_base, weights, serving_input_receiver_fn, assets_extra, signatures
        )

    def load_model(
        self, checkpoint_path: files.PathLike | None = None, *, use_ema: bool = True
    ) -> nn.Module:
        """A new, plain module with a checkpoint's weights, on the CPU and in eval mode.

        If the checkpoint has moving averages, those are the weights, unless `use_ema` is False.
        """
        weights = self._job_context.open_weights(checkpoint_path)
        return self._job_context.load_model(weights, use_ema).cpu()

    def latest_checkpoint(self) -> str | None:
        """The path of the newest checkpoint, or None."""
        return checkpoints.latest_checkpoint(self.model_dir)

    def get_variable_names(self) -> list[str]:
        """The model's `state_dict` keys in the newest checkpoint, and `"global_step"`."""
        return [name for name, _ in checkpoints.list_variables(self.model_dir)]

    def get_variable_value(self, name: str) -> np.ndarray:
        """The value of one of `get_variable_names` in the newest checkpoint."""
        return checkpoints.load_variable(self.model_dir, name)

    def eval_dir(self, name: str | None = None) -> str:
        """The folder for the events of the evaluation `name`."""
        return eval_dir(self.model_dir, name)

    @staticmethod
    def _other_names(name: str) -> Sequence[str]:
        """The aliases that a warm start accepts for the variable `name`."""
        return ()


def context_of(estimator: Estimator) -> JobContext:
    """The `JobContext` of `estimator`. This is a function to keep it out of the public API."""
    return estimator._job_context  # noqa: SLF001


def with_context(estimator: Estimator, **changes: Any) -> Estimator:
    """A copy of `estimator`, with `changes` to its `JobContext`."""
    other = copy.copy(estimator)
    vars(other)["_job_context"] = dataclasses.replace(context_of(estimator), **changes)
    return other


def _choose_model_dir(given: files.PathLike | None, config: RunConfig) -> str:
    path = config.replace(model_dir=given).model_dir if given is not None else config.model_dir
    if path is not None and config.model_dir not in (None, path):
        raise ConfigError(
            f"model_dir is {path!r} in the Estimator, but {config.model_dir!r} in its RunConfig. "
            "Give only one."
        )
    if path is not None:
        if files.is_local(path) and os.path.isfile(path):
            raise ConfigError(f"model_dir must be a folder, but {path} is a file.")
        return path
    if task_of(config).launcher.has_launched and task_of(config).world_size > 1:
        raise ConfigError("The tasks of a cluster need a model_dir that they share. Give one.")
    path = tempfile.mkdtemp(prefix="torchest-")
    logger.warning("No model_dir was given. Using the temporary folder %s.", path)
    return path
