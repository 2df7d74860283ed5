"""`Estimator`: the front door."""

import copy
import dataclasses
import logging
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from torchest import checkpoint as checkpoints
from torchest.checkpoint.best import BEST
from torchest.checkpoint.folder import open_checkpoint
from torchest.checkpoint.layout import MODEL, STATE, is_complete
from torchest.checkpoint.reading import Checkpoint
from torchest.cluster.topology.cluster_spec import EVALUATOR, PS
from torchest.cluster.topology.task import Launcher, Task
from torchest.core import files, seeds
from torchest.core.checks import instances
from torchest.core.errors import ConfigError, ConfigTypeError
from torchest.core.estimator_spec import EstimatorSpec, ModeKeys
from torchest.core.model_fn import ModelFnModule
from torchest.distribute import context
from torchest.distribute.input.input_options import InputContext
from torchest.distribute.mirrored.strategy import MirroredStrategy
from torchest.distribute.parameter_server.strategy import ParameterServerStrategy
from torchest.distribute.replica import Replica
from torchest.distribute.strategy import OneDeviceStrategy, Strategy
from torchest.estimator.evaluation import EvalTarget, Evaluation, eval_dir
from torchest.estimator.factories import Factory, ModelFactories
from torchest.estimator.hooks import CheckpointSaverListener, Hook, Hooks, Run
from torchest.estimator.input_fn import InputFn
from torchest.estimator.job.recovery import run_with_recovery
from torchest.estimator.prediction import predict_batches, single_examples
from torchest.estimator.run_config import CoordinatorMode, RunConfig
from torchest.estimator.train.loop import EvalCallback, TrainingJob
from torchest.estimator.train.resume import TrainLimits, seed_of
from torchest.estimator.warm_start.settings import WarmStartSettings
from torchest.estimator.warm_start.start import WarmStart
from torchest.export.receivers import ReceiverFn
from torchest.export.write_export import Assets, dry_run_export, write_export
from torchest.nn.embedding import defer_table_allocation
from torchest.state.model_state import restore_model

logger = logging.getLogger(__name__)

_CPU = torch.device("cpu")

T = TypeVar("T")
Input = Callable[..., Iterable[Any]] | Iterable[Any]
Weights = Checkpoint | WarmStart


class Estimator:
    """Trains, evaluates and predicts with one `model_fn`, in one process or on a cluster.

    Each callable is given the arguments that it names.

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
        self._factories = ModelFactories(
            model_fn, model, optimizer, lr_scheduler, lr_scheduler_interval, params
        )
        if not isinstance(config, RunConfig | None):
            raise ConfigTypeError(f"config must be a te.RunConfig, but is {config!r}.")
        config = config or RunConfig()
        self._model_dir = _choose_model_dir(model_dir, config)
        self._config = config.replace(model_dir=self._model_dir)
        self._loaded: tuple[Any, tuple[Weights, ModelFnModule]] | None = None
        self._warm_start: WarmStart | None = None
        if warm_start_from is not None:
            self._warm_start = WarmStart(warm_start_from, self._other_names, config.random_seed)

    @property
    def model_dir(self) -> str:
        """Where checkpoints and events go."""
        return self._model_dir

    @property
    def config(self) -> RunConfig:
        """How and where the job runs."""
        return self._config

    @property
    def params(self) -> Any:
        """A copy of the hyperparameters."""
        return copy.copy(self._factories.params)

    @property
    def model_fn(self) -> Callable[..., EstimatorSpec]:
        """The `model_fn` that was given."""
        return self._factories.model_fn.fn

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
    ) -> "Estimator":
        """Trains from the newest checkpoint until the first limit is reached. Returns self.

        All trainers of a cluster call it together.

        Args:
            input_fn: Returns an iterable of batches, and may take `mode`, `params`, `config` and
                `input_context`. A re-iterable, such as a `DataLoader`, may stand in its place.
            hooks: Run around each step.
            steps: The most steps for this call.
            max_steps: The most steps in the model's lifetime.
            saving_listeners: Run around each checkpoint.
            epochs: The most passes over the input for this call. None repeats it.
            resume_input: Whether to go on from the checkpoint's place in the input. By default
                it does if the last call was interrupted, and starts a new pass if not.
        """
        limits = TrainLimits(steps, max_steps, epochs, resume_input)
        if self._config.coordinator_mode is CoordinatorMode.STANDALONE_CLIENT:
            logger.warning("train() runs here. Only train_and_evaluate goes to the remote_cluster.")
        self._train(self._training_job(input_fn, limits, hooks, saving_listeners))
        return self

    def evaluate(
        self,
        input_fn: Input,
        steps: int | None = None,
        hooks: Iterable[Hook] | None = None,
        checkpoint_path: files.PathLike | None = None,
        name: str | None = None,
    ) -> dict[str, Any]:
        """Returns the metrics, `loss` and `global_step` of a checkpoint: by default the newest.

        Each row counts once. All trainers of a cluster call it together. It reads all of the
        input, or `steps` batches, and writes events into `eval_dir(name)`. Here and in the other
        methods, `checkpoint_path="best"` is the best checkpoint by `EvalSpec.best_metric`.
        """
        evaluation = self._evaluation(input_fn, steps, hooks, name)
        results = self._with_target(checkpoint_path, evaluation)
        assert results is not None  # only a training loop abandons one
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
        checkpoint, module = self._load_for_prediction(checkpoint_path)
        with seeds.preserved():
            seed = seeds.derive(seed_of(checkpoint), "predict")
            inputs = source.open(
                ModeKeys.PREDICT,
                self._factories.params,
                self._config,
                seed,
                module.device,
                InputContext(),
            )
        run = Run(ModeKeys.PREDICT, self._config, module.model, checkpoint.step)
        batches = predict_batches(
            module, inputs, run, Hooks(hooks, run, True), predict_keys, yield_single_examples
        )
        if not yield_single_examples:
            return batches
        return (row for batch in batches for row in single_examples(batch))

    def export_saved_model(
        self,
        export_dir_base: files.PathLike,
        serving_input_receiver_fn: ReceiverFn | None = None,
        assets_extra: Assets | None = None,
        *,
        checkpoint_path: files.PathLike | None = None,
    ) -> str | None:
        """Exports a checkpoint, by default the newest, for `te.export.load`. Returns its folder.

        In a cluster the chief writes it, and so may an evaluator. Other tasks return None.

        Args:
            export_dir_base: The export is a new folder in this one, named by the time.
            serving_input_receiver_fn: From `te.export`; it says what the export takes. By default
                that is the raw features which the model's feature columns read.
            assets_extra: Files to copy into the export's `assets.extra`, by their names there.
            checkpoint_path: The checkpoint to export.
        """
        task = self._config._task
        if not (task.is_chief or (task.type == EVALUATOR and task.local_rank == 0)):
            return None
        checkpoint = self._open(checkpoint_path)
        with context.entered(Strategy()):
            module = self._factories.wrap(
                self._restored(checkpoint, self._config), self._config, _CPU
            )
            return write_export(
                export_dir_base, module.eval(), checkpoint, serving_input_receiver_fn, assets_extra
            )

    def load_model(self, checkpoint_path: files.PathLike | None = None) -> nn.Module:
        """A new, plain module with a checkpoint's weights, on the CPU and in eval mode."""
        with context.entered(Strategy()):
            return self._restored(self._open(checkpoint_path), self._config).cpu()

    def latest_checkpoint(self) -> str | None:
        """The path of the newest checkpoint, or None."""
        return checkpoints.latest_checkpoint(self._model_dir)

    def get_variable_names(self) -> list[str]:
        """The model's `state_dict` keys in the newest checkpoint, and `"global_step"`."""
        return [name for name, _ in checkpoints.list_variables(self._model_dir)]

    def get_variable_value(self, name: str) -> np.ndarray:
        """The value of one of `get_variable_names` in the newest checkpoint."""
        return checkpoints.load_variable(self._model_dir, name)

    def eval_dir(self, name: str | None = None) -> str:
        """The folder for the events of the evaluation `name`."""
        return eval_dir(self._model_dir, name)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_loaded": None}

    # `train_and_evaluate` builds on what follows.

    def _train_strategy(self) -> Strategy:
        if self._config.train_distribute is not None:
            return self._config.train_distribute
        if self._config._task.count(PS):
            return ParameterServerStrategy()
        return MirroredStrategy() if self._config._task.world_size > 1 else OneDeviceStrategy()

    def _training_job(
        self,
        input_fn: Input,
        limits: TrainLimits,
        hooks: Iterable[Hook] | None,
        listeners: Iterable[CheckpointSaverListener] | None,
        review: EvalCallback | None = None,
    ) -> TrainingJob:
        return TrainingJob(
            self._factories,
            self._config,
            self._model_dir,
            InputFn(input_fn),
            limits,
            instances("hooks", hooks, Hook),
            instances("saving_listeners", listeners, CheckpointSaverListener),
            review,
            self._warm_start,
            review.criterion if review else None,
        )

    def _train(self, job: TrainingJob) -> Any:
        return run_with_recovery(job, self._train_strategy())

    def _evaluation(
        self, input_fn: Input, steps: int | None, hooks: Iterable[Hook] | None, name: str | None
    ) -> Evaluation:
        checked = instances("hooks", hooks, Hook)
        return Evaluation(
            InputFn(input_fn), self._factories.params, steps, checked, self.eval_dir(name)
        )

    def _with_target(
        self, path: files.PathLike | None, use: Callable[[EvalTarget], T], alone: bool = False
    ) -> T:
        """Calls `use` with the model of a checkpoint, on each replica that evaluates."""

        def job(replica: Replica) -> T:
            config = self._config if alone else self._config._as_task(replica.task)
            checkpoint = replica.from_chief(lambda: self._open(path))
            model = self._restored(checkpoint, config, replica)
            module = self._factories.wrap(model, config, replica.device)
            step, seed = checkpoint.step, seed_of(checkpoint)
            return use(EvalTarget(module, replica, config, step, seed, lambda: checkpoint.path))

        settings = self._config._strategy_settings()
        alone = alone or not settings.task.is_trainer
        if alone:
            settings = dataclasses.replace(settings, task=Task())
        chosen = None if alone else self._config.eval_distribute
        strategy = chosen or self._train_strategy()
        return strategy._for_evaluation(settings.task, chosen is not None)._execute(settings, job)

    def _dry_run_export(self, receiver_fn: ReceiverFn | None, assets: Assets | None) -> None:
        with context.entered(Strategy()), seeds.preserved():
            with defer_table_allocation():
                model = self._factories.build_model(self._config, seed=0)
            dry_run_export(
                self._factories.wrap(model, self._config, _CPU).eval(), receiver_fn, assets
            )

    @staticmethod
    def _other_names(name: str) -> Sequence[str]:
        """What else a warm start may call the variable `name`."""
        return ()

    def _open(self, path: files.PathLike | None, verify: Sequence[str] = (MODEL, STATE)) -> Weights:
        if not path and self._warm_start is not None and self.latest_checkpoint() is None:
            return self._warm_start.whole_checkpoint() or self._warm_start
        if path == BEST and not is_complete(BEST):
            path = files.join(self._model_dir, BEST)
        return open_checkpoint(path or self._model_dir, verify)

    def _restored(
        self, checkpoint: Weights, config: RunConfig, replica: Replica | None = None
    ) -> nn.Module:
        with seeds.preserved():
            model = self._factories.build_model(config, seed_of(checkpoint))
        if isinstance(checkpoint, WarmStart):
            checkpoint.apply(model, checkpoint.seed, replica.group.rank if replica else 0)
        else:
            restore_model(model, checkpoint, replica.group if replica else None)
        return model.eval()

    def _load_for_prediction(self, path: files.PathLike | None) -> tuple[Weights, ModelFnModule]:
        newest = self._open(path, verify=())
        key = (newest.path, newest.weights_id)
        if self._loaded is None or self._loaded[0] != key:
            self._loaded = None
            checkpoint = self._open(path)
            strategy = self._train_strategy()._for_evaluation(Task(), chosen=False)
            with context.entered(Strategy()):
                model = self._restored(checkpoint, self._config)
            module = self._factories.wrap(model, self._config, strategy.device)
            self._loaded = key, (checkpoint, module.eval())
        return self._loaded[1]


def _choose_model_dir(given: files.PathLike | None, config: RunConfig) -> str:
    path = config.replace(model_dir=given).model_dir if given is not None else config.model_dir
    if path is not None and config.model_dir not in (None, path):
        raise ConfigError(
            f"model_dir is {path!r} in the Estimator, but {config.model_dir!r} in its RunConfig. "
            "Give only one."
        )
    if path is not None and files.is_local(path) and os.path.isfile(path):
        raise ConfigError(f"model_dir must be a folder, but {path} is a file.")
    if path is not None:
        return path
    if config._task.launcher is not Launcher.NONE and config._task.world_size > 1:
        raise ConfigError("The tasks of a cluster need a model_dir that they share. Give one.")
    path = tempfile.mkdtemp(prefix="torchest-")
    logger.warning("No model_dir was given. Using the temporary folder %s.", path)
    return path
