"""`verify`: which trials are run, and which are compared."""

import os
import tempfile
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import click
import torch

from torchest.cluster.launch import processes
from torchest.cluster.topology.task import Task
from torchest.core.checks import check_choice, check_int, instances
from torchest.core.errors import ConfigTypeError
from torchest.core.ranking import Criterion
from torchest.distribute.fully_sharded.strategy import FullyShardedRuntime, FullyShardedStrategy
from torchest.distribute.mirrored.strategy import MirroredRuntime, MirroredStrategy
from torchest.distribute.strategy import OneDeviceStrategy, Strategy, runtime_of
from torchest.estimator.early_stopping import _EarlyStopping
from torchest.estimator.estimator import Estimator, context_of
from torchest.estimator.hooks import Hook
from torchest.estimator.input_fn import Input
from torchest.estimator.stock_hooks import ProfilerHook, StepCounterHook, StopAtStepHook
from torchest.export.receivers import ReceiverFn
from torchest.state.call_state import TrainLimits
from torchest.training.exporters import StockExporter
from torchest.training.specs import EvalSpecs, TrainSpec, leading_spec, listed_specs
from torchest.verification.identical import check_repeat, check_resume
from torchest.verification.recorder import Trace
from torchest.verification.report import CHECKS, EVALUATION, Finding, Report, Result
from torchest.verification.splitting import check_split
from torchest.verification.trials import Trial, Trials, VerifiedJob

DEFAULT_STEPS = 6
_RESUMED_STEPS = 3
# These hooks cannot change a step's result, and some use files outside the scratch folders.
_LEFT_OUT = (_EarlyStopping, ProfilerHook, StepCounterHook, StopAtStepHook)
_UNREPEATABLE: Result = ("skip", "It needs a job that gives the same answer twice.")
_GATHERS: Result = (
    "skip",
    "model_fn combines rows with all_gather or all_reduce, and a micro-batch would see only its "
    "own. Leave micro_batch_size unset, as it is now.",
)


def verify(
    estimator: Estimator,
    input_fn: Input | TrainSpec,
    eval_spec: EvalSpecs | None = None,
    *,
    hooks: Iterable[Hook] | None = None,
    serving_input_receiver_fn: ReceiverFn | None = None,
    steps: int = DEFAULT_STEPS,
    skip: Iterable[str] = (),
) -> Report:
    """Checks that a job repeats, splits, resumes and exports correctly. Prints a line per check.

    The job runs for a few steps, several times, in other processes and in scratch folders. Its
    `model_dir` is neither read nor written, and nothing is reported to its trackers.

    Args:
        estimator: The job's estimator.
        input_fn: Its training input, or its `TrainSpec`.
        eval_spec: Its `EvalSpec`, or a list of them.
        hooks: Its training hooks, in addition to those of a `TrainSpec`.
        serving_input_receiver_fn: What the export takes. By default that is what the first
            exporter's does, or else features like those of the input.
        steps: The steps of each run. More of them reach the end of a pass, or a late hook.
        skip: The checks to leave out: `repeat`, `replicas`, `micro_batches`, `resume`, `export`,
            `evaluation`.
    """
    check_int("steps", steps, 2)
    skipped = [skip] if isinstance(skip, str) else list(skip)
    for name in skipped:
        check_choice("skip", name, (*CHECKS, EVALUATION))
    job = _job(estimator, input_fn, eval_spec, hooks, serving_input_receiver_fn, steps)
    strategy = _like_own_strategy(estimator)
    at_once = 2 if runtime_of(strategy).device(Task()).type == "cpu" else 1
    threads = max(1, min(torch.get_num_threads(), os.cpu_count() or 1) // 2)
    findings, names = {}, (*CHECKS, EVALUATION) if job.eval_specs else CHECKS
    with (
        tempfile.TemporaryDirectory(prefix="torchest-verify-") as scratch,
        ThreadPoolExecutor(at_once) as pool,
        Trials(job, scratch, threads) as trials,
    ):
        processes.warm_up(interpreter=1)
        checks = _Checks(job, strategy, steps, [name for name in names if name not in skipped])
        checks.start(trials, pool)
        for name in names:
            result = ("skip", "You asked to skip it.") if name in skipped else checks.result(name)
            findings[name] = Finding(name, *result)  # type: ignore[arg-type]
            click.echo(findings[name])
        said = " ".join(finding.text for finding in findings.values())
        warnings = tuple(dict.fromkeys(text for text in checks.warnings() if text not in said))
    for warning in warnings:
        click.echo(f"Warning: {warning}")
    return Report(findings, warnings)


def _job(
    estimator: Estimator,
    input_fn: Input | TrainSpec,
    eval_spec: EvalSpecs | None,
    hooks: Iterable[Hook] | None,
    receiver_fn: ReceiverFn | None,
    steps: int,
) -> VerifiedJob:
    if not isinstance(estimator, Estimator):
        raise ConfigTypeError(f"estimator must be a te.Estimator, but is {estimator!r}.")
    sets = [] if eval_spec is None else listed_specs(eval_spec)
    spec = input_fn if isinstance(input_fn, TrainSpec) else TrainSpec(input_fn)
    given = [*spec.hooks, *instances("hooks", hooks, Hook)]
    criterion = None
    if sets:
        leading = leading_spec(sets)
        criterion = Criterion.of(leading.best_metric or "loss", leading.best_mode)
        stock = (own for one in sets for own in one.exporters if isinstance(own, StockExporter))
        receiver_fn = receiver_fn or next((own.serving_input_receiver_fn for own in stock), None)
    limits = TrainLimits(None if spec.max_steps else steps, spec.max_steps, None, None)
    kept = [hook for hook in given if not isinstance(hook, _LEFT_OUT)]
    return VerifiedJob(estimator, spec.input_fn, kept, limits, criterion, receiver_fn, sets)


def _like_own_strategy(estimator: Estimator) -> Strategy:
    """The job's strategy on at most two replicas, or on one device if it is asynchronous."""
    own, task = context_of(estimator).train_strategy(), context_of(estimator).task
    if isinstance(runtime := runtime_of(own), MirroredRuntime):
        if runtime.processes(task)[0].world_size > 1:
            has_gpus = runtime.uses_gpus(task) and torch.cuda.device_count() > 1
            return _on_two_replicas(own, 2 if has_gpus else 0)
        if not runtime.uses_gpus(task):
            return OneDeviceStrategy("cpu")
    return own if isinstance(own, OneDeviceStrategy) else OneDeviceStrategy()


def _on_two_replicas(own: Strategy, gpus: int) -> Strategy:
    if isinstance(runtime := runtime_of(own), FullyShardedRuntime):
        return FullyShardedStrategy(2, num_gpus=gpus, shard_modules=runtime.shard_modules)
    return MirroredStrategy(2, num_gpus=gpus)


class _Checks:
    """Runs the trials that the `wanted` checks need, and compares their traces."""

    def __init__(self, job: VerifiedJob, strategy: Strategy, steps: int, wanted: list[str]) -> None:
        self._job, self._strategy, self._wanted = job, strategy, wanted
        self._steps = min(steps, job.limits.max_steps or steps)
        self._queued: dict[str, Future[Trace]] = {}

    def start(self, trials: Trials, pool: ThreadPoolExecutor) -> None:
        """Queues the trials: the longest first, and each after those that it waits for."""
        steps, strategy, wanted, queued = self._steps, self._strategy, self._wanted, self._queued
        saved, cpu = steps - min(_RESUMED_STEPS, steps // 2), OneDeviceStrategy("cpu")

        def dry(name: str, strategy: Strategy, size: int | None = None) -> Trace:
            settings: dict[str, Any] = {
                "precision": "fp32",
                "backend": "auto",
                "micro_batch_size": size,
            }
            if size is not None:
                settings["sync_batch_norm"] = False
            return trials.run(Trial(name, steps, strategy, settings, dry=True))

        def halves() -> Trace:
            size = self._micro_batch_size(self._trace("whole"))
            return dry("halves", cpu, size) if size else Trace()

        def resumed() -> Trace:
            trial = Trial("saving", steps - saved, strategy, interpreter=1)
            return Trace() if self._trace("saving").error else trials.run(trial)

        saving = Trial("saving", steps, strategy, save_after=saved, checks=wanted)
        queued["saving"] = pool.submit(trials.run, saving)
        queued["plain"] = pool.submit(trials.run, Trial("plain", steps, strategy, interpreter=1))
        if "replicas" in wanted or "micro_batches" in wanted:
            queued["whole"] = pool.submit(dry, "whole", cpu)
            queued["halves"] = pool.submit(halves)
        if "replicas" in wanted and not self._job.is_sharded:
            queued["mirrored"] = pool.submit(dry, "mirrored", _on_two_replicas(strategy, 0))
        if "resume" in wanted:
            queued["resumed"] = pool.submit(resumed)

    def result(self, name: str) -> Result:
        """Waits for the check `name`."""
        plain, saving = self._trace("plain"), self._trace("saving")
        if (error := plain.error or saving.error) or not plain.steps:
            if name != self._wanted[0]:
                return "skip", "It needs a job that runs."
            return "FAIL", f"The job does not run. {error or 'It trains no step.'}"
        if name in ("export", EVALUATION):
            return saving.results.get(name) or (
                "skip",
                "The job ended before it saved a checkpoint.",
            )
        repeat = check_repeat(plain, saving)
        if name == "repeat" or repeat[0] != "ok":
            return repeat if name in ("repeat", self._wanted[0]) else _UNREPEATABLE
        return self._resume(saving) if name == "resume" else self._split(name)

    def warnings(self) -> list[str]:
        """What the trials have logged."""
        # If the job cannot have micro-batches, their warnings are about another job.
        is_other = self._job.estimator.config.sync_batch_norm or self._gathers_whole_batches()
        other = "halves" if is_other else None
        done = (own.result() for name, own in self._queued.items() if own.done() and name != other)
        return [text for trace in done for _, text in trace.warnings]

    def _resume(self, saving: Trace) -> Result:
        if len(saving.steps) < max(self._steps, 2):
            return "skip", f"The job ended after {len(saving.steps)} step(s)."
        if (resumed := self._trace("resumed")).error is not None:
            return "FAIL", f"The job cannot be resumed. {resumed.error}"
        return check_resume(saving, resumed)

    def _split(self, name: str) -> Result:
        if (whole := self._trace("whole")).error is not None:
            return "skip", f"The job does not run on the CPU in whole batches. {whole.error}"
        if (size := self._micro_batch_size(whole)) is None:
            return "skip", "A batch of one row cannot be split."
        if name == "micro_batches" and self._job.estimator.config.sync_batch_norm:
            return "skip", "sync_batch_norm cannot be used with micro-batches."
        halves = self._trace("halves")
        if name == "micro_batches":
            result = check_split(whole, halves, f"in micro-batches of {size}")
            return _GATHERS if result[0] == "FAIL" and self._gathers_whole_batches() else result
        if self._job.is_sharded:
            return "skip", "The input_fn takes input_context, so it decides what a replica reads."
        return check_split(whole, self._trace("mirrored"), "on 2 replicas", halves)

    def _gathers_whole_batches(self) -> bool:
        is_whole = self._job.estimator.config.micro_batch_size is None
        return is_whole and "whole" in self._queued and self._trace("whole").combines_rows

    def _micro_batch_size(self, whole: Trace) -> int | None:
        rows = max((sum(step.rows) for step in whole.steps), default=0)
        half = -(-rows // 2)
        return min(self._job.estimator.config.micro_batch_size or half, half) if rows > 1 else None

    def _trace(self, name: str) -> Trace:
        return self._queued[name].result()
