"""`torchest verify`."""

import click

from torchest.cli import options
from torchest.cli.job import Job
from torchest.cluster.launch import processes
from torchest.verification import verifier
from torchest.verification.report import CHECKS, EVALUATION


@click.command()
@options.job_file
@options.overrides
@click.option(
    "--steps",
    type=click.IntRange(2),
    default=verifier.DEFAULT_STEPS,
    show_default=True,
    help="The steps of each run.",
)
@click.option(
    "--skip", type=click.Choice([*CHECKS, EVALUATION]), multiple=True, help="Leave a check out."
)
def verify(job_file: str, overrides: tuple[str, ...], steps: int, skip: tuple[str, ...]) -> None:
    """Check that the job in JOB.yaml is reproducible, and exit with 1 if it is not.

    It compares the same run twice, one replica with two, whole batches with micro-batches, an
    interrupted run with an uninterrupted one, and the export with predict. It also tries each
    evaluation set. Each run takes a few steps in a scratch folder, and the job's model_dir and
    trackers are left alone.

    \b
    Example:
      torchest verify job.yaml --skip export
    """
    job = Job(job_file, overrides)
    for interpreter in range(2):
        processes.warm_up(interpreter)  # they import torch while we import the job's code
    estimator = job.estimator_without_folder()
    if not verifier.verify(estimator, job.train_spec, job.eval_spec, steps=steps, skip=skip):
        raise SystemExit(1)
