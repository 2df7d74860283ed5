"""`torchest init`."""

import importlib.resources
import importlib.util
import os
import shlex
from pathlib import Path

import click

from torchest.core.errors import ConfigError, listing

_JOB = """\
# Train it:                 torchest run job.yaml
# Change a key for a run:   torchest run job.yaml train.max_steps=1000
# Look for mistakes:        torchest check job.yaml
version: 1

estimator:
  model_fn: model:model_fn  # model.py, beside this file
  model: model:model
  optimizer: model:optimizer
  params:  # given to each function that has an argument named params
    hidden: 128
    lr: 3e-3
    batch_size: 64

run:
  model_dir: runs/init  # checkpoints and TensorBoard events, below the working folder
  random_seed: 0
  save_checkpoints_steps: 200

strategy: auto  # or {type: mirrored, num_replicas: 2}

train:
  input_fn: model:input_fn
  max_steps: 600

eval:
  input_fn: model:input_fn
"""


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
def init(folder: Path) -> None:
    """Write a job to start from: DIR/job.yaml, and DIR/model.py for handwritten digits.

    DIR is made if need be. If it has either file already, nothing is written.

    \b
    Example:
      torchest init first
      torchest run first/job.yaml
    """
    model = importlib.resources.files("torchest.examples").joinpath("digits.py").read_bytes()
    _write_all({folder / "job.yaml": _JOB.encode(), folder / "model.py": model})
    click.echo(f"Wrote job.yaml and model.py into {folder}. Next:")
    if importlib.util.find_spec("sklearn") is None:
        click.echo("  pip install scikit-learn  # it holds the digits")
    click.echo(f"  torchest run {shlex.quote(str(folder / 'job.yaml'))}")


def _write_all(contents: dict[Path, bytes]) -> None:
    """Writes all of these new files, or none."""
    if taken := [path for path in contents if os.path.lexists(path)]:
        raise ConfigError(f"This would overwrite {listing(taken)}. Choose another folder.")
    written = []
    try:
        for path, data in contents.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as file:
                written.append(path)
                file.write(data)
    except OSError as error:
        for ours in written:
            ours.unlink()
        raise ConfigError(
            f"Cannot write {path}: {error.strerror}. Choose another folder."
        ) from None
