"""Running the user's job for a few steps, each time in a fresh process and a scratch folder."""

import contextlib
import copy
import dataclasses
import functools
import logging
import os
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torchest.cluster.launch.processes import Process, pack
from torchest.cluster.topology.task import Task
from torchest.core.errors import InputError
from torchest.core.model_fn import read_model_fn
from torchest.core.ranking import Criterion
from torchest.core.tracebacks import describe
from torchest.distribute.strategy import Strategy
from torchest.estimator.estimator import Estimator, context_of, with_context
from torchest.estimator.hooks import Hook
from torchest.estimator.input_fn import Input, InputFn
from torchest.estimator.run_config import as_task
from torchest.export.receivers import ReceiverFn
from torchest.state.call_state import TrainLimits
from torchest.training.specs import EvalSpec
from torchest.verification.evaluating import check_evaluation
from torchest.verification.exporting import check_export
from torchest.verification.recorder import Enough, StepRecorder, Trace, WarningLog
from torchest.verification.report import EVALUATION

_NEVER_SECS = 1e9
# A trial is a job of its own, even if `verify` runs in a task of a cluster.
_LAUNCHERS_VARIABLES = ("TF_CONFIG", "RANK", "WORLD_SIZE", "LOCAL_", "PET_", "TORCHELASTIC_")


@dataclass(frozen=True)
class VerifiedJob:
    """The parts of the user's job that affect its result."""

    estimator: Estimator
    input_fn: Input
    hooks: Sequence[Hook]
    limits: TrainLimits
    criterion: Criterion | None
    receiver_fn: ReceiverFn | None
    eval_specs: Sequence[EvalSpec]

    @property
    def is_sharded(self) -> bool:
        """Whether the user's own code decides which rows a replica reads."""
        return InputFn(self.input_fn).is_sharded


@dataclass(frozen=True)
class Trial:
    """One way to run a job.

    Attributes:
        folder: The name of its `model_dir`. A trial in an earlier one's folder resumes that.
        steps: How many steps it takes.
        strategy: The training strategy.
        settings: Further changes to the job's `RunConfig`.
        save_after: It saves one checkpoint, after so many steps.
        dry: Whether it computes gradients without noise and never applies them. Two such trials
            keep the same weights, so that rounding cannot grow from step to step.
        checks: With `export` or `evaluation` among them, it goes on to check that checkpoint.
        interpreter: Different numbers give different `hash(str)` seeds, as two real runs have.
    """

    folder: str
    steps: int
    strategy: Strategy
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    save_after: int | None = None
    dry: bool = False
    checks: Sequence[str] = ()
    interpreter: int = 0


class Trials(contextlib.AbstractContextManager["Trials"]):
    """Runs trials of `job` in `scratch`, with `threads` each. On exit it kills running trials."""

    def __init__(self, job: VerifiedJob, scratch: str, threads: int) -> None:
        self._packed = pack(functools.partial(_run, job, threads))
        self._scratch = scratch
        self._is_closed = False

    def run(self, trial: Trial) -> Trace:
        """Waits for `trial`. Several threads may call it at once."""
        if self._is_closed:
            return Trace(error="It was interrupted.")
        environ = {k: v for k, v in os.environ.items() if not k.startswith(_LAUNCHERS_VARIABLES)}
        with open(os.devnull, "wb") as nowhere:
            process = Process(
                "The trial",
                self._packed,
                (trial, os.path.join(self._scratch, trial.folder)),
                environ=environ,
                output=(nowhere.fileno(), nowhere.fileno()),
                interpreter=trial.interpreter,
            )
        with contextlib.closing(process):
            while process.wait(0.1) is None:
                if self._is_closed:
                    return Trace(error="It was interrupted.")
            failure = process.failure()
        return Trace(error=failure.message) if failure else pickle.loads(process.reply)

    def __exit__(self, *exception: object) -> None:
        self._is_closed = True


def _run(job: VerifiedJob, threads: int, trial: Trial, folder: str) -> Trace:
    """Runs in the trial's own process."""
    estimator = _in_scratch(job.estimator, trial, folder, threads)
    factories = copy.copy(context_of(estimator).factories)
    recorder = StepRecorder(factories.model_fn, job.hooks, trial.steps, trial.save_after, trial.dry)
    trace, factories.model_fn = recorder.trace, read_model_fn(recorder.model_fn)
    logging.getLogger("torchest").addHandler(WarningLog(trace))
    try:
        recorded = dataclasses.replace(context_of(estimator), factories=factories)
        hooks = [*job.hooks, recorder]
        recorded.train(job.input_fn, job.limits, hooks, (), criterion=job.criterion, dry=trial.dry)
    except Enough:
        pass
    except Exception as error:
        trace.error, trace.is_refused = describe(error), isinstance(error, InputError)
        return trace
    if "export" in trial.checks:
        trace.results["export"] = check_export(estimator, job.input_fn, job.receiver_fn)
    if EVALUATION in trial.checks:
        trace.results[EVALUATION] = check_evaluation(estimator, job.eval_specs)
    return trace


def _in_scratch(estimator: Estimator, trial: Trial, folder: str, threads: int) -> Estimator:
    config = as_task(estimator.config, Task()).replace(
        model_dir=folder,
        random_seed=estimator.config.random_seed or 0,
        save_summary_steps=None,
        save_checkpoints_steps=None,
        save_checkpoints_epochs=None,
        save_checkpoints_secs=None if trial.save_after is None else _NEVER_SECS,
        experimental_distribute=None,
        train_distribute=trial.strategy,
        eval_distribute=None,
        num_cores=threads,
        compile=False,
        trackers=(),
        **trial.settings,
    )
    return with_context(estimator, config=config)
