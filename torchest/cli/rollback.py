"""`torchest rollback`."""

import click

from torchest import operations
from torchest.cli.output import show_log
from torchest.cli.tables import cell
from torchest.core import files
from torchest.core.errors import listing


@click.command()
@click.argument("model_dir")
@click.option("--to", metavar="STEP", help="A checkpoint's step, or the name of a span.")
@click.option("--undo", is_flag=True, help="Bring back what the last rollback set aside.")
@click.option("--restore", metavar="FOLDER", help="Bring back that folder of MODEL_DIR/abandoned.")
def rollback(model_dir: str, to: str | None, undo: bool, restore: str | None) -> None:
    """Make the job in MODEL_DIR go on from an earlier checkpoint.

    Later checkpoints, results and exports are moved into MODEL_DIR/abandoned, and none is deleted.
    The job must not be running.

    \b
    Example:
      torchest rollback runs/a --to 5000
    """
    if undo + (to is not None) + (restore is not None) != 1:
        raise click.UsageError("Give one of --to STEP, --undo and --restore FOLDER.")
    show_log(everything=False)
    if to is None:
        done = operations.undo_rollback(model_dir, restore)
    else:
        done = operations.rollback(model_dir, to)
    click.echo(f"The job goes on from step {done.step}.")
    if done.folder is not None:
        aside = files.join(model_dir, done.folder)
        click.echo(cell(f"Set aside in {aside}: {listing(done.set_aside, 12)}."))
    if done.restored:
        click.echo(cell(f"Brought back: {listing(done.restored, 12)}."))
