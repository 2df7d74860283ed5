"""Evaluation: each replica goes through its rows alone, and they merge their statistics once."""

import contextlib
import functools
import itertools
import logging
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from torchest.core import files, progress, seeds
from torchest.core.checks import check_int
from torchest.core.errors import ConfigError, ConfigTypeError, InputError
from torchest.core.estimator_spec import EstimatorSpec, ModeKeys
from torchest.core.model_fn import ModelFnModule
from torchest.distribute.context import InputContext
from torchest.distribute.input.replica_input import ReplicaInput
from torchest.distribute.input.sync_iterator import SyncInputIterator, different_lengths
from torchest.distribute.lockstep import LockstepBatcher
from torchest.distribute.replica import Replica
from torchest.estimator.eval_totals import EvalTotals, heads_had_no_weight, results_of
from torchest.estimator.hooks import Hook, Hooks, Run
from torchest.estimator.input_fn import InputFn
from torchest.estimator.run_config import RunConfig, takes_gpu_fast_paths
from torchest.estimator.slices import SLICES, SliceBy, SliceTotals, feature_names, slice_results
from torchest.estimator.tracking.reports import report
from torchest.metrics.readback import Readback
from torchest.state.input_state import InputState
from torchest.step.local_batch import LocalBatch
from torchest.summary import values
from torchest.summary.entries import LogEntry
from torchest.summary.recording import recording

logger = logging.getLogger(__name__)

_SUSPICIOUS_BATCHES = 100_000
_AT_ONCE = contextlib.nullcontext()


@dataclass(frozen=True)
class EvalTarget:
    """A model as it is at one step, on one of the replicas that will evaluate it.

    Attributes:
        checkpoint: Returns the path of that step's checkpoint, once it is committed, or None.
        abandoned: Says whether the job has been told to end, so that the result is not wanted.
        weights_id: See `Checkpoint.weights_id`. It is set if the model was loaded from one.
        ended_epoch: In training, the number of complete passes, if this step has ended one.
    """

    module: ModelFnModule
    replica: Replica
    config: RunConfig
    step: int
    seed: int
    checkpoint: Callable[[], str | None]
    abandoned: Callable[[], bool] = bool
    weights_id: str | None = None
    ended_epoch: int | None = None

    @property
    def is_writer(self) -> bool:
        """Whether this is the process that writes the results."""
        return self.replica.group.rank == 0 and (
            self.config.is_chief or self.config.task_type == "evaluator"
        )


def eval_dir(model_dir: str, name: str | None) -> str:
    """The folder for the events of the evaluation `name`."""
    if not isinstance(name, str | None):
        raise ConfigTypeError(f"An evaluation's name must be a string, but is {name!r}.")
    if name and any(character in name for character in "/\\\0"):
        raise ConfigError(f"An evaluation's name becomes a folder's, so it cannot be {name!r}.")
    return files.join(model_dir, f"eval_{name}" if name else "eval")


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Puts `model` into eval mode, without gradients, and then back as it was."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad(), seeds.preserved():
            yield
    finally:
        model.train(modes[0][1])
        for module, training in modes:
            module.training = training


@dataclass(eq=False)
class Evaluation:
    """One input to evaluate on, any number of times. Its `input_fn` is called once if it can be."""

    input_fn: InputFn
    params: Any
    steps: int | None
    hooks: Sequence[Hook]
    folder: str
    slice_by: SliceBy = None

    def __post_init__(self) -> None:
        check_int("steps", self.steps, optional=True)
        self._slice_by = feature_names(self.slice_by)
        self._inputs: ReplicaInput | None = None
        self._reader: Replica | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_inputs": None, "_reader": None}

    def open(self, replica: Replica, config: RunConfig, seed: int) -> ReplicaInput:
        """The input, as `replica` reads it. Opening it early finds mistakes early."""
        if self._inputs is None or self._reader is not replica:
            context = InputContext(replica.group.size, replica.group.rank, replica.group.size)
            seed = seeds.derive(seed, "eval")
            with seeds.preserved():
                inputs = self.input_fn.open(
                    ModeKeys.EVAL, self.params, config, seed, replica.device, context
                )
            if inputs.source.endless and self.steps is None:
                raise InputError(
                    "The evaluation input never ends. Remove its repeat(), or give steps."
                )
            self._inputs, self._reader = inputs, replica
            replica.on_exit.callback(inputs.source.close)
        return self._inputs

    def identity(self) -> str | None:
        """Tells the data that was evaluated from other data, if that can be told."""
        inputs = self._inputs
        if inputs is None or inputs.sharded or inputs.identity is None:
            return None
        return f"{inputs.identity}/{self.steps or 'all'}"

    def __call__(self, target: EvalTarget, quiet: bool = False) -> dict[str, Any] | None:
        """Evaluates. Returns None if it was abandoned. If `quiet`, no hook or event sees it."""
        inputs = self.open(target.replica, target.config, target.seed)
        group = target.replica.group
        run = Run(ModeKeys.EVAL, target.config, target.module.model, target.step)
        hooks = Hooks(() if quiet else self.hooks, run, target.is_writer)
        summaries: dict[str, Any] = {}
        with seeds.claimed(), evaluating(target.module):
            hooks.begin()
            batcher = LockstepBatcher(target.replica, run.model, target.config.micro_batch_size)
            slices = SliceTotals(self._slice_by)
            own = self._accumulate(inputs, target, batcher, run, hooks, summaries, slices)
            batcher.checks.report()
            all_totals = group.all_gather(own)
            if any(totals.abandoned for totals in all_totals):
                return None
            ended = {totals.batches for totals in all_totals if not totals.stopped}
            if len(ended) > 1 and not inputs.sharded:
                raise different_lengths()
            results = {**results_of(all_totals), "global_step": target.step}
            if slices.names:
                results[SLICES] = slice_results(group.all_gather(slices))
            if target.is_writer and not quiet:
                _warn_unless_measured(results, all_totals)
                self._write(results, summaries, target)
            hooks.after_evaluate(dict(results))
            hooks.end()
        return results

    def _accumulate(
        self,
        inputs: ReplicaInput,
        target: EvalTarget,
        batcher: LockstepBatcher,
        run: Run,
        hooks: Hooks,
        summaries: dict[str, Any],
        slices: SliceTotals,
    ) -> EvalTotals:
        replica, totals = target.replica, EvalTotals()
        reader = SyncInputIterator(inputs, replica.group, InputState())
        defers = (
            replica.device.type != "cpu"
            and takes_gpu_fast_paths(target.config)
            and not slices.names
        )
        readback = Readback(replica.device) if defers else None
        for number in itertools.islice(itertools.count(), self.steps):
            progress.tick()
            batch = None if totals.stopped else reader.next()
            if batch is not None:
                seeds.seed_all(seeds.derive(inputs.seed, number, replica.group.rank))
                hooks.before_step()
            micro_batches = batcher.micro_batches(batch, reader.template)
            is_split = replica.group.size > 1 or len(micro_batches or ()) > 1
            if batch is not None:
                run.spec = None
            with batcher, readback or _AT_ONCE:
                for place, (features, labels, rows) in enumerate(batcher.run(micro_batches or [])):
                    with recording(summaries if target.is_writer and not number else None):
                        spec = target.module(features, labels, ModeKeys.EVAL, target.step)
                    if rows:
                        run.spec = spec
                        totals.add(spec, rows, (number, replica.group.rank, place))
                        if is_split:
                            batcher.checks.check_batch(spec, features, labels)
                        if is_split or number:
                            batcher.checks.check_count(spec, batch)
                    if rows and slices.names:
                        _check_sliceable(batch, batcher)
                        at = number, replica.group.rank, place
                        slices.add(functools.partial(_call_again, target), features, labels, at)
            if micro_batches is None or (batch is None and not batcher.keeps_in_step):
                break
            if batch is not None:
                totals.batches += 1
                hooks.after_step()
            if readback is not None and readback.is_full:
                readback.read()
            totals.abandoned = target.abandoned()
            totals.stopped = run.stop_requested or totals.abandoned
            if number == _SUSPICIOUS_BATCHES and not self.steps and inputs.source.length is None:
                logger.warning("Evaluated %d batches. If the input is endless, give steps.", number)
        totals.compact(readback)
        return totals

    def _write(
        self, results: dict[str, Any], summaries: dict[str, Any], target: EvalTarget
    ) -> None:
        step, path, model_dir = target.step, target.checkpoint(), target.config.model_dir or ""
        scalars = {k: v for k, v in results.items() if isinstance(v, numbers.Real)}
        del scalars["global_step"]
        summaries.update({name: values.scalar(name, value) for name, value in scalars.items()})
        if path is not None:
            summaries["checkpoint_path"] = values.text("checkpoint_path", path)
        report(model_dir, LogEntry(step, summaries, source=files.split(self.folder)[1]))
        shown = ", ".join(f"{name} {value:.6g}" for name, value in scalars.items())
        logger.info("Evaluated step %d: %s", step, shown)


def _call_again(target: EvalTarget, features: Any, labels: Any) -> EstimatorSpec:
    with recording(None):
        return target.module(features, labels, ModeKeys.EVAL, target.step)


def _check_sliceable(batch: LocalBatch | None, batcher: LockstepBatcher) -> None:
    if batcher.has_combined:
        raise ConfigError(
            "slice_by needs each row's result to depend on that row alone, but model_fn gathers "
            "or reduces over the batch. Remove slice_by, or do not do that in mode EVAL."
        )
    if batch is not None and batch.layout is not None:
        batch.layout.require_sliceable()


def _warn_unless_measured(results: dict[str, Any], all_totals: list[EvalTotals]) -> None:
    if math.isfinite(results["loss"]):
        return
    if not any(totals.batches for totals in all_totals):
        cause = "The evaluation input is empty"
    elif not any(totals.weight for totals in all_totals) or heads_had_no_weight(all_totals):
        cause = "No row of the evaluation input has any weight"
    else:
        cause = "The evaluation input, or the model's output on it, has values that are not finite"
    logger.warning(
        "%s, so the loss of step %d is %s. Such a result is never ranked best or exported.",
        cause,
        results["global_step"],
        results["loss"],
    )
