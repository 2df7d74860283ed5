"""`torchest rollback`."""

import click

from torchest import operations
from torchest.cli.tables import cell
from torchest.core import files
from torchest.core.errors import listing


@click.command()
@click.argument("model_dir")
@click.option("--to", metavar="STEP", help="A checkpoint's step, or the name of a span.")
@click.option("--undo", is_flag=True, help="Bring back what the last rollback set aside.")
def rollback(model_dir: str, to: str | None, undo: bool) -> None:
    """Make the job in MODEL_DIR go on from an earlier checkpoint.

    Later checkpoints, results and exports are moved into MODEL_DIR/abandoned, and none is deleted.
    The job must not be running.

    \b
    Example:
      torchest rollback runs/a --to 5000
    """
    if undo == (to is not None):
        raise click.UsageError("Give either --to STEP or --undo.")
    done = operations.undo_rollback(model_dir) if to is None else operations.rollback(model_dir, to)
    click.echo(f"The job goes on from step {done.step}.")
    if done.folder is not None:
        aside = files.join(model_dir, done.folder)
        click.echo(cell(f"Set aside in {aside}: {listing(done.set_aside, 12)}."))
    if done.restored:
        click.echo(cell(f"Brought back: {listing(done.restored, 12)}."))
