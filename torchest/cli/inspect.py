"""`torchest inspect`."""

import datetime
import math
from collections.abc import Iterator
from typing import Any

import click

from torchest.checkpoint import layout
from torchest.checkpoint.folder import latest_checkpoint
from torchest.checkpoint.inspection import variables_in
from torchest.checkpoint.reading import Checkpoint
from torchest.cli.output import print_json
from torchest.cli.tables import titled_table
from torchest.core import files
from torchest.core.errors import CheckpointError, ConfigError, ExportError
from torchest.estimator.train.set_aside import evaluation_names
from torchest.export import export_dir
from torchest.export.signature import Signature, signatures_in
from torchest.operations.model_dirs import kept_steps
from torchest.summary.event_reader import read_scalars

Row = dict[str, Any]


@click.command()
@click.argument("model_dir")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object in place of tables.")
def inspect(model_dir: str, as_json: bool) -> None:
    """Show the checkpoints, variables, evaluations and exports in MODEL_DIR.

    Given an export, or a folder of them, it shows the signatures and the files of the newest.

    The variables are those of the newest checkpoint. No weights are read, and no code is run.

    \b
    Example:
      torchest inspect runs/a
    """
    report = {
        "checkpoints": list(_checkpoints(model_dir)),
        "variables": list(_variables(model_dir)),
        "evaluations": list(_evaluations(model_dir)),
        "exports": list(_exports(model_dir)),
    }
    if not any(report.values()) and (
        export_dir.is_export(model_dir) or export_dir.list_exports(model_dir)
    ):
        report = _one_export(export_dir.find_export(model_dir))
    if not any(report.values()):
        is_one = layout.is_complete(model_dir)
        what = "is one checkpoint" if is_one else "holds no checkpoint or export"
        raise ConfigError(f"{model_dir} {what}. Give a job's model_dir{', its parent' * is_one}.")
    if as_json:
        print_json(report)
    else:
        click.echo("\n\n".join(titled_table(title, rows) for title, rows in report.items()))


def _checkpoints(model_dir: str) -> Iterator[Row]:
    for step in kept_steps(model_dir):
        path = layout.checkpoint_path(model_dir, step)
        try:
            checkpoint = Checkpoint(path)
        except CheckpointError as error:
            yield {"step": step, "path": path, "error": str(error)}
            continue
        saved = datetime.datetime.fromtimestamp(checkpoint.created).astimezone()
        size = sum(file["bytes"] for file in checkpoint.index.files.values())
        yield {"step": step, "saved": saved.isoformat(" ", "seconds"), "bytes": size, "path": path}


def _variables(model_dir: str) -> Iterator[Row]:
    path = latest_checkpoint(model_dir)
    try:
        entries = variables_in(Checkpoint(path)) if path else {}
    except CheckpointError:  # it is shown among the checkpoints
        return
    for name, entry in entries.items():
        shape = entry["shape"]
        yield {"name": name, "dtype": entry["dtype"], "shape": shape, "values": math.prod(shape)}


def _evaluations(model_dir: str) -> Iterator[Row]:
    for name in evaluation_names(model_dir):
        for step, scalars in read_scalars(files.join(model_dir, name)).items():
            yield {"name": name, "step": step, **dict(sorted(scalars.items()))}


def _exports(model_dir: str) -> Iterator[Row]:
    for name in files.list_names(files.join(model_dir, "export")):
        for path in export_dir.list_exports(files.join(model_dir, "export", name)):
            try:
                step = export_dir.read_signature(path)["global_step"]
                yield {"name": name, "step": step, "path": path}
            except ExportError as error:
                yield {"name": name, "path": path, "error": str(error)}


def _one_export(path: str) -> dict[str, list[Row]]:
    saved = export_dir.read_signature(path)
    signatures = {name: Signature.from_json(own) for name, own in signatures_in(saved).items()}
    about = {"step": saved["global_step"], "version": saved["version"], "torch": saved["torch"]}
    return {
        "exports": [{**about, "path": path}],
        "inputs": [
            {"signature": title, "name": name, **vars(own)}
            for title, signature in signatures.items()
            for name, own in signature.inputs.items()
        ],
        "outputs": [
            {"signature": title, "name": name, "dtype": own.dtype, "shape": own.shape}
            for title, signature in signatures.items()
            for name, own in signature.outputs.items()
        ],
        "files": [{"name": name, "bytes": own["bytes"]} for name, own in saved["files"].items()],
    }
