"""`torchest predict`."""

import collections
import itertools
import logging
import os
from collections.abc import Iterable, Iterator

import click
import numpy as np

from torchest.cli import options, predict_input, predict_output
from torchest.cli.output import show_log
from torchest.cli.predict_output import Columns
from torchest.cli.predict_parts import OutputParts
from torchest.cli.predictors import Predictor, open_predictor
from torchest.cluster.collectives.group import Group
from torchest.cluster.launch.environment import read_environment
from torchest.core import files, progress
from torchest.core.errors import ConfigError, ModelFnError, listing, suggest
from torchest.data.formats import storage
from torchest.distribute import MirroredStrategy
from torchest.distribute.replica import RuntimeSettings
from torchest.distribute.strategy import runtime_of
from torchest.version import __version__

logger = logging.getLogger(__name__)


@click.command()
@click.argument("job_file", metavar="JOB.yaml|EXPORT")
@click.argument("file")
@options.overrides
@options.checkpoint
@click.option("--signature", metavar="NAME", help="One of an export's.  [default: its default one]")
@click.option("-o", "--output", metavar="PATH", help="[default: standard output]")
@click.option(
    "--format",
    "form",
    type=click.Choice(predict_output.FORMATS),
    help="[default: as PATH ends, and else jsonl]",
)
@click.option(
    "--input-format",
    type=click.Choice(predict_input.FORMATS),
    help="[default: tfrecord or jsonl as the name says, parquet if FILE is, and else csv]",
)
@click.option(
    "--raw-cells", is_flag=True, help="Put no ' before CSV cells that start like formulas."
)
@click.option("--key", "keys", multiple=True, help="A prediction to write.  [default: all]")
@click.option("--keep", multiple=True, metavar="COLUMN", help="A column of FILE to copy: an id.")
@click.option(
    "--read",
    multiple=True,
    metavar="OPTION=VALUE",
    help="An option of the reader, such as delimiter=';' or column_names=[age,city].",
)
@click.option("--batch-size", default=1024, type=click.IntRange(1), show_default=True)
def predict(
    job_file: str,
    file: str,
    overrides: tuple[str, ...],
    checkpoint: str | None,
    signature: str | None,
    output: str | None,
    form: str | None,
    input_format: str | None,
    raw_cells: bool,
    keys: tuple[str, ...],
    keep: tuple[str, ...],
    read: tuple[str, ...],
    batch_size: int,
) -> None:
    """Predict for each row of FILE with the model of JOB.yaml or with an export, in order.

    FILE is CSV, JSON Lines, Parquet or TFRecord; a folder or a pattern will do. Its columns are the
    features. --key, --keep and --read can be repeated. Under torchrun the processes share the
    rows. A run that was killed goes on where it stopped, if it wrote to a file.

    \b
    Example:
      torchest predict job.yaml new.csv --keep id --key probabilities -o scored.csv
    """
    show_log(everything=False)
    writer = predict_output.PredictionWriter(output, form, escape_formulas=not raw_cells)
    inputs = storage.find(file)
    if output is not None:
        _refuse_to_replace(output, [job_file, *(found.path for found in inputs)])
    model = open_predictor(job_file, overrides, checkpoint, signature)
    rows = predict_input.read_rows(model, file, input_format, keep, read, batch_size)
    settings = form, input_format, raw_cells, keys, keep, read, batch_size
    identity = model.identity, inputs, settings, __version__

    def score(group: Group) -> None:
        parts = (
            OutputParts(output, identity) if output and group.rank == 0 and writer.is_file else None
        )
        done = group.broadcast(parts.done if parts else 0)
        scored = _score(model, itertools.islice(rows, done, None), group)
        tables = (_table(kept, predictions, keys) for kept, predictions in scored)
        if group.rank:
            collections.deque(scored, maxlen=0)
        elif parts is None:
            writer.write(_warn_if_nan(tables, keep, 0))
        else:
            parts.write(writer, _warn_if_nan(tables, keep, done * batch_size))
        group.all_gather(None)  # no process succeeds before the output is whole

    task = read_environment().task
    if task.cluster or task.world_size == 1:
        score(Group())
    else:
        runtime = runtime_of(MirroredStrategy(num_gpus=0))
        runtime.execute(RuntimeSettings(task), lambda replica: score(replica.group))


def _score(
    model: Predictor, rows: predict_input.Batches, group: Group
) -> Iterator[tuple[Columns, Columns]]:
    """Each batch's kept columns and predictions. The processes take the batches in turn."""
    while batches := list(itertools.islice(rows, group.size)):
        progress.tick()
        own = model(batches[group.rank][0]) if group.rank < len(batches) else {}
        yield from zip((kept for _, kept in batches), group.all_gather(own), strict=False)


def _refuse_to_replace(output: str, inputs: list[str]) -> None:
    def identity(path: str) -> object:
        fs, inner = files.locate(path)
        if files.is_local(path) and os.path.exists(inner):
            status = os.stat(inner)  # the same through any link
            return status.st_dev, status.st_ino
        return fs.unstrip_protocol(inner)

    target = identity(output)
    if same := next((path for path in inputs if identity(path) == target), None):
        raise ConfigError(f"--output would replace the input, {same}. Give another path.")


def _table(copied: Columns, predictions: Columns, keys: tuple[str, ...]) -> Columns:
    for key in keys:
        if key not in predictions:
            raise ConfigError(f"--key names no prediction: {key!r}. {suggest(key, predictions)}")
    chosen = {key: predictions[key] for key in keys or predictions}
    if both := sorted(copied.keys() & chosen.keys()):
        raise ConfigError(f"{listing(both)} is both kept and predicted. Choose with --key.")
    table = copied | chosen
    rows, *others = set(map(predict_output.count_rows, table.values()))
    if rows is None or others:
        raise ModelFnError("Some predictions have no entry for each row. Choose others with --key.")
    return table


def _warn_if_nan(
    tables: Iterable[Columns], kept: tuple[str, ...], skipped: int
) -> Iterator[Columns]:
    """Yields `tables`, and warns of NaN predictions, which missing input values cause."""
    rows, count, first = 0, 0, 0
    for table in tables:
        predictions = [column for name, column in table.items() if name not in kept]
        has_nan = np.zeros(len(predictions[0]), bool)
        for column in predictions:
            if isinstance(column, np.ndarray) and column.dtype.kind == "f":
                has_nan |= np.isnan(column).reshape(len(column), -1).any(1)
        if has_nan.any() and not count:
            first = skipped + rows + int(has_nan.argmax()) + 1
        rows, count = rows + len(has_nan), count + int(has_nan.sum())
        yield table
    if count:
        logger.warning(
            "%d of %d rows have NaN in their output; the first is row %d. If numbers are missing "
            "there, fill them in, or give --read 'defaults={COLUMN: VALUE}'.",
            count,
            rows,
            first,
        )
