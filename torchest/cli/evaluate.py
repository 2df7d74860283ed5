"""`torchest evaluate`."""

import click

from torchest.cli import options
from torchest.cli.job import Job
from torchest.cli.output import print_result, show_log
from torchest.core.errors import ConfigError


@click.command()
@options.job_file
@options.overrides
@options.checkpoint
def evaluate(job_file: str, overrides: tuple[str, ...], checkpoint: str | None) -> None:
    """Evaluate a checkpoint as the `eval` section of JOB.yaml says, and print the metrics as JSON.

    A list of sets gives its results by name. They also go to TensorBoard. Nothing is exported.

    \b
    Example:
      torchest evaluate job.yaml eval.name=holdout --checkpoint runs/a/model.ckpt-500
    """
    job = Job(job_file, overrides)
    show_log(everything=False)
    if job.eval_spec is None:
        raise ConfigError(f"{job_file} has no `eval` section. Add one, with an input_fn.")
    results = {
        own.name: job.estimator.evaluate(
            own.input_fn, own.steps, own.hooks, checkpoint, own.name, slice_by=own.slice_by
        )
        for own in job.eval_specs
    }
    if job.config.is_chief:
        is_list = isinstance(job.eval_spec, list)
        print_result(results if is_list else results.popitem()[1], by_name=is_list)
