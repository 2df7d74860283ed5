"""`torchest check`."""

import click

from torchest.cli import options
from torchest.cli.job import Job
from torchest.cluster.topology.cluster_spec import EVALUATOR
from torchest.cluster.topology.task import Task
from torchest.core.errors import ConfigError, listing
from torchest.distribute.strategy import OneDeviceStrategy, Strategy, runtime_of
from torchest.estimator.estimator import context_of
from torchest.estimator.run_config import task_of

_MOST_PEERS = 32


@click.command()
@options.job_file
@options.overrides
def check(job_file: str, overrides: tuple[str, ...]) -> None:
    """Look for mistakes in JOB.yaml, and print this task's role, rank, devices and peers.

    It imports the code that the job names, and reads TF_CONFIG and torchrun's variables as `run`
    would. It builds no model, reads no input, writes nothing and contacts no other task.

    \b
    Example:
      torchest check job.yaml strategy=mirrored strategy.num_replicas=2
    """
    job = Job(job_file, overrides)
    estimator = job.estimator_without_folder()
    _ = job.train_spec, job.eval_spec
    launched, strategy = task_of(job.config), context_of(estimator).train_strategy()
    launched.check()
    task, *started = runtime_of(strategy).processes(launched)
    _check_fit(job, strategy, task)
    facts = {
        "strategy": type(strategy).__name__,
        "launcher": task.launcher.name,
        "role": f"{task.type}:{task.index}{' (the chief)' if task.is_chief else ''}",
        "rank": f"{task.rank} of {task.world_size}" if task.is_trainer else "none",
        "devices": ", ".join(_device(strategy, own) for own in (task, *started)),
        "peers": listing(_peers(task), _MOST_PEERS) or "none",
        "model_dir": job.config.model_dir or "a temporary folder",
    }
    if task.store is not None:
        facts["meets at"] = str(task.store)
    report = "".join(f"\n{name + ':':<11}{value}" for name, value in facts.items())
    click.echo(f"{job_file} is valid.{report}")  # one write: torchrun's processes share a terminal


def _check_fit(job: Job, strategy: Strategy, task: Task) -> None:
    """Raises the errors that would otherwise appear only when the tasks connect."""
    if isinstance(strategy, OneDeviceStrategy) and task.world_size > 1:
        raise ConfigError(
            f"This job has {task.world_size} trainers, but `strategy: one_device` trains alone. "
            "Use `mirrored` or `auto`."
        )
    if task.type == EVALUATOR and job.eval_spec is None:
        raise ConfigError("This task is an evaluator, but the job has no `eval` section. Add one.")


def _device(strategy: Strategy, task: Task) -> str:
    if task.type == EVALUATOR:
        return str(runtime_of(strategy).for_evaluation(Task(), is_chosen=False).device(Task()))
    return str(runtime_of(strategy).device(task)) if task.is_trainer else "cpu"


def _peers(task: Task) -> list[str]:
    if task.cluster:
        names = {(job, i): f"{job}:{i} at {task.address_of(job, i)}" for job, i in task.listed}
    else:
        names = {(job, i): f"{job}:{i}" for job, n in task.counts.items() for i in range(n)}
    return [name for peer, name in names.items() if peer != (task.type, task.index)]
