"""`torchest export`."""

import click

from torchest.cli import options
from torchest.cli.job import Job
from torchest.cli.output import show_log
from torchest.core import files
from torchest.core.errors import ConfigError, suggest
from torchest.training.exporters import StockExporter, export_like


@click.command()
@options.job_file
@options.overrides
@options.checkpoint
@click.option("-o", "--output", metavar="DIR", help="[default: <model_dir>/export/manual]")
@click.option(
    "--like",
    metavar="NAME",
    help="Take the signatures and the assets of this exporter.  [default: the job's first]",
)
def export(
    job_file: str,
    overrides: tuple[str, ...],
    checkpoint: str | None,
    output: str | None,
    like: str | None,
) -> None:
    """Export a checkpoint of the job in JOB.yaml into a new folder in DIR, and print its path.

    Without an exporter in the job, the export takes what a ready-made estimator's columns read, or
    else features like those of the job's input.

    \b
    Example:
      torchest serve $(torchest export job.yaml -o models/churn)
    """
    job = Job(job_file, overrides)
    show_log(everything=False)
    given = [exporter for spec in job.eval_specs for exporter in spec.exporters]
    exporters = {one.name: one for one in given if isinstance(one, StockExporter)}
    if like is not None and like not in exporters:
        hint = suggest(like, exporters) if exporters else "Leave --like out."
        raise ConfigError(f"{job_file} has no exporter {like!r}. {hint}")
    estimator = job.estimator
    chosen = exporters[like] if like else next(iter(exporters.values()), None)
    exporter = chosen or StockExporter("manual", job.default_receiver_fn)
    base = output or files.join(estimator.model_dir, "export", "manual")
    if (path := export_like(exporter, estimator, base, checkpoint)) is not None:
        click.echo(path)
