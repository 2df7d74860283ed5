"""`JobContext`: the object behind an `Estimator`, which the rest of torchest works with."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from torchest.checkpoint.best import BEST
from torchest.checkpoint.folder import latest_checkpoint, open_checkpoint
from torchest.checkpoint.layout import MODEL, STATE, is_complete
from torchest.checkpoint.reading import Checkpoint
from torchest.cluster.launch import exit_codes
from torchest.cluster.topology.cluster_spec import PS
from torchest.cluster.topology.task import Task
from torchest.core import files, outages, seeds
from torchest.core.checks import instances
from torchest.core.estimator_spec import ModeKeys
from torchest.core.model_fn import ModelFnModule
from torchest.distribute import context
from torchest.distribute.mirrored.strategy import MirroredStrategy
from torchest.distribute.parameter_server.strategy import ParameterServerStrategy
from torchest.distribute.replica import Replica
from torchest.distribute.strategy import OneDeviceStrategy, Strategy, runtime_of
from torchest.distribute.sync_batch_norm import synchronize_batch_norms
from torchest.estimator.evaluation import EvalTarget, Evaluation, eval_dir
from torchest.estimator.factories import ModelFactories
from torchest.estimator.hooks import CheckpointSaverListener, Hook
from torchest.estimator.input_fn import Input, InputFn
from torchest.estimator.job.recovery import run_with_recovery
from torchest.estimator.run_config import RunConfig, as_task, runtime_settings, task_of
from torchest.estimator.slices import SliceBy
from torchest.estimator.tracking.reports import tracking
from torchest.estimator.train.training_job import EvalCallback, TrainingJob
from torchest.estimator.warm_start.start import WarmStart, seed_of
from torchest.export.entry_points import Signatures
from torchest.export.receivers import ReceiverFn
from torchest.export.write_export import Assets, dry_run_export, write_export
from torchest.nn.embedding import defer_table_allocation
from torchest.state.call_state import TrainLimits
from torchest.state.model_state import restore_model

_CPU = torch.device("cpu")

T = TypeVar("T")
Weights = Checkpoint | WarmStart


@dataclasses.dataclass
class JobContext:
    """A model, its settings and its folder, and the operations on them.

    Attributes:
        factories: Build the model and its optimizers.
        config: The settings. Its `model_dir` is set.
        warm_start: Where weights come from while there is no checkpoint.
        prepare_input: Wraps an `input_fn` for a mode, as ready-made estimators do to encode it.
    """

    factories: ModelFactories
    config: RunConfig
    warm_start: WarmStart | None = None
    prepare_input: Callable[[Input, ModeKeys], Input] | None = None
    _loaded: tuple[Any, tuple[Weights, ModelFnModule]] | None = dataclasses.field(
        default=None, init=False
    )

    @property
    def model_dir(self) -> str:
        """Where checkpoints and events go."""
        assert self.config.model_dir is not None
        return self.config.model_dir

    @property
    def task(self) -> Task:
        """This process, as its launcher describes it."""
        return task_of(self.config)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_loaded": None}

    def train_strategy(self) -> Strategy:
        """`train_distribute`, or else the strategy that suits the cluster."""
        if self.config.train_distribute is not None:
            return self.config.train_distribute
        if self.task.count(PS):
            return ParameterServerStrategy()
        return MirroredStrategy() if self.task.world_size > 1 else OneDeviceStrategy()

    def train(
        self,
        input_fn: Input,
        limits: TrainLimits,
        hooks: Iterable[Hook] | None,
        listeners: Iterable[CheckpointSaverListener] | None,
        evaluator: EvalCallback | None = None,
        **options: Any,
    ) -> Any:
        """Takes this task's part in training. `options` are further fields of `TrainingJob`."""
        job = TrainingJob(
            self.factories,
            self.config,
            self.model_dir,
            self._input(input_fn, ModeKeys.TRAIN),
            limits,
            instances("hooks", hooks, Hook),
            instances("saving_listeners", listeners, CheckpointSaverListener),
            evaluator,
            self.warm_start,
            **{"criterion": evaluator and evaluator.criterion, **options},
        )
        return run_with_recovery(job, runtime_of(self.train_strategy()))

    def evaluation(
        self,
        input_fn: Input,
        steps: int | None,
        hooks: Iterable[Hook] | None,
        name: str | None,
        slice_by: SliceBy = None,
    ) -> Evaluation:
        """An evaluation that can be run on any number of checkpoints."""
        given, checked = self._input(input_fn, ModeKeys.EVAL), instances("hooks", hooks, Hook)
        folder = eval_dir(self.model_dir, name)
        return Evaluation(given, self.factories.params, steps, checked, folder, slice_by)

    def with_target(
        self, path: files.PathLike | None, use: Callable[[EvalTarget], T], alone: bool = False
    ) -> T:
        """Calls `use` with a checkpoint's model on each evaluating replica, or here `alone`."""

        def job(replica: Replica) -> T:
            config = self.config if alone else as_task(self.config, replica.task)
            with exit_codes.with_exit_code(), outages.waiting(config.timeout_secs):
                weights = replica.from_chief(lambda: self.open_weights(path))
                return use(self.eval_target(weights, config, replica))

        settings = runtime_settings(self.config)
        alone = alone or not settings.task.is_trainer
        if alone:
            settings = dataclasses.replace(settings, task=Task())
        chosen = None if alone else self.config.eval_distribute
        runtime = runtime_of(chosen or self.train_strategy())
        with tracking(self.config, self.factories.params, trains=False):
            return runtime.for_evaluation(settings.task, chosen is not None).execute(settings, job)

    def eval_target(
        self, weights: Weights, config: RunConfig, replica: Replica, model: nn.Module | None = None
    ) -> EvalTarget:
        """`weights` on `replica`, loaded into `model` or else into a new one."""
        model = self._restored(weights, config, replica, model)
        if config.sync_batch_norm and replica.group.size > 1:
            synchronize_batch_norms(model)  # one without running statistics needs it here too
        module, seed = self.factories.wrap(model, config, replica.device), seed_of(weights)
        target = EvalTarget(module, replica, config, weights.step, seed, lambda: weights.path)
        return dataclasses.replace(target, weights_id=weights.weights_id)

    def open_weights(
        self, path: files.PathLike | None, verify: Sequence[str] = (MODEL, STATE)
    ) -> Weights:
        """The checkpoint at `path`. By default that is the newest, or else the warm start."""
        if not path and self.warm_start is not None and not latest_checkpoint(self.model_dir):
            return self.warm_start.whole_checkpoint() or self.warm_start
        if path and os.fspath(path) == BEST and not is_complete(BEST):
            path = files.join(self.model_dir, BEST)
        return open_checkpoint(path or self.model_dir, verify)

    def load_model(self, weights: Weights, averaged: bool = True) -> nn.Module:
        """A new model with `weights`, in eval mode and outside any strategy."""
        with context.entered(Strategy()):
            return self._restored(weights, self.config, averaged=averaged)

    def load_for_prediction(self, path: files.PathLike | None) -> tuple[Weights, ModelFnModule]:
        """A checkpoint and its model on this process's device. The last one is cached."""
        newest = self.open_weights(path, verify=())
        key = (newest.path, newest.weights_id)
        if self._loaded is None or self._loaded[0] != key:
            self._loaded = None  # frees the old model first
            weights = self.open_weights(path)
            runtime = runtime_of(self.train_strategy()).for_evaluation(Task(), is_chosen=False)
            device = runtime.device(self.task)
            module = self.factories.wrap(self.load_model(weights), self.config, device)
            self._loaded = key, (weights, module.eval())
        return self._loaded[1]

    def export(
        self,
        base: files.PathLike,
        weights: Weights,
        receiver_fn: ReceiverFn | None,
        assets: Assets | None,
        signatures: Signatures | None = None,
    ) -> str:
        """Writes an export of `weights` into a new folder in `base`, and returns that."""
        with context.entered(Strategy()):
            module = self.factories.wrap(self._restored(weights, self.config), self.config, _CPU)
            step, weights_id = weights.step, weights.weights_id
            return write_export(
                base, module.eval(), step, weights_id, receiver_fn, assets, signatures
            )

    def dry_run_export(
        self,
        receiver_fn: ReceiverFn | None,
        assets: Assets | None,
        signatures: Signatures | None = None,
    ) -> None:
        """Raises what `export` would, before there is anything to export."""
        with context.entered(Strategy()), seeds.preserved():
            with defer_table_allocation():
                model = self.factories.build_model(self.config, seed=0)
            module = self.factories.wrap(model, self.config, _CPU)
            dry_run_export(module.eval(), receiver_fn, assets, signatures)

    def _input(self, input_fn: Input, mode: ModeKeys) -> InputFn:
        return InputFn(self.prepare_input(input_fn, mode) if self.prepare_input else input_fn)

    def _restored(
        self,
        weights: Weights,
        config: RunConfig,
        replica: Replica | None = None,
        model: nn.Module | None = None,
        averaged: bool = True,
    ) -> nn.Module:
        if model is None:
            with seeds.preserved():
                model = self.factories.build_model(config, seed_of(weights))
        if isinstance(weights, WarmStart):
            weights.apply(model, weights.seed, replica.group.rank if replica else 0)
        else:
            restore_model(model, weights, replica.group if replica else None, averaged=averaged)
        return model.eval()
