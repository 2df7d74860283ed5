"""`torchest run`."""

import contextlib
import functools
from typing import Any

import click

from torchest.checkpoint.writing import naming_write_errors
from torchest.cli import options
from torchest.cli.job import Job
from torchest.cli.local_cluster import parse_cluster, run_local_cluster
from torchest.cli.output import print_result, reporting_errors, show_log
from torchest.cli.progress_bar import ProgressBar
from torchest.cli.step_profile import TRACE_FILE, StepProfile
from torchest.cluster.launch import processes
from torchest.cluster.topology.cluster_spec import EVALUATOR
from torchest.core import files
from torchest.core.errors import ConfigError
from torchest.distribute.strategy import runtime_of
from torchest.estimator.hooks import Hook, Run
from torchest.estimator.run_config import task_of
from torchest.estimator.stock_hooks import ProfilerHook
from torchest.training.specs import EvalSpec
from torchest.training.train_and_evaluate import train_and_evaluate

RESOLVED_JOB = "job.resolved.yaml"


class _ResolvedJobWriter(Hook):
    """Saves the resolved job once the checkpoint has been restored, and records the last step."""

    def __init__(self, text: str) -> None:
        self._text = text
        self.result: dict[str, Any] | None = None

    def begin(self, run: Run) -> None:
        if run.is_chief:
            with naming_write_errors(path := files.join(run.config.model_dir or "", RESOLVED_JOB)):
                files.publish(path, self._text.encode())

    def end(self, run: Run) -> None:
        self.result = {"global_step": run.global_step}


@click.command()
@options.job_file
@options.overrides
@click.option(
    "--cluster",
    metavar="ROLE=N,...",
    help="Run as a TF_CONFIG cluster on this machine, such as chief=1,worker=2,ps=2,evaluator=1.",
)
@click.option(
    "--profile",
    is_flag=True,
    help=f"Trace a few steps into {TRACE_FILE} in model_dir, and show what takes their time.",
)
def run(job_file: str, overrides: tuple[str, ...], cluster: str | None, profile: bool) -> None:
    """Train and evaluate the job in JOB.yaml, or resume it.

    Run the same command alone, under torchrun, or on each task of a TF_CONFIG cluster. Progress
    goes to standard error. The last line of standard output is the final metrics, as JSON.

    \b
    Example:
      torchest run job.yaml train.max_steps=500 run.model_dir=runs/b
    """
    job = Job(job_file, overrides)
    if cluster is None:
        _run(job, profile)
        return
    counts = parse_cluster(cluster)
    if job.config.model_dir is None:
        raise ConfigError(
            "The tasks of a cluster need a model_dir that they share. Set run.model_dir."
        )
    processes.warm_up()
    _ = job.estimator, job.train_spec, job.eval_spec  # fail here once, not in every task
    run_task = functools.partial(_run_task, job_file, overrides, profile)
    raise SystemExit(run_local_cluster(counts, run_task))


def _run_task(job_file: str, overrides: tuple[str, ...], profile: bool) -> None:
    with reporting_errors():
        _run(Job(job_file, overrides), profile)


def _run(job: Job, profile: bool) -> None:
    config, task = job.config, task_of(job.config)
    show_log(everything=config.is_chief or task.type == EVALUATOR)
    strategy = config.train_distribute
    if strategy is not None and task.is_trainer and len(runtime_of(strategy).processes(task)) > 1:
        processes.warm_up()  # it imports torch while we import the job's code
    estimator, spec, eval_spec = job.estimator, job.train_spec, job.eval_spec
    progress, writer = ProgressBar(), _ResolvedJobWriter(job.resolved())
    if profile and any(isinstance(hook, ProfilerHook) for hook in spec.hooks):
        raise ConfigError("torch runs one profiler at a time. Drop --profile, or the ProfilerHook.")
    spec.hooks = (*spec.hooks, writer, progress, *[StepProfile()] * profile)
    with contextlib.closing(progress):
        if isinstance(eval_spec, EvalSpec):
            result, _ = train_and_evaluate(estimator, spec, eval_spec)
        elif eval_spec is not None:
            results = train_and_evaluate(estimator, spec, eval_spec)
            result = {name: metrics for name, (metrics, _) in results.items()}
        else:
            estimator.train(**vars(spec))
            result = writer.result or {"global_step": estimator.get_variable_value("global_step")}
    if task.is_chief or (task.launcher.restarts_one_task and task.local_rank == 0):
        print_result(result, by_name=isinstance(eval_spec, list))
