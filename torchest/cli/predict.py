"""`torchest predict`."""

import collections
import logging
import os
from collections.abc import Iterable, Iterator

import click
import numpy as np

from torchest.cli import options, predict_input, predict_output
from torchest.cli.job import Job
from torchest.cli.output import show_log
from torchest.cli.predict_output import Columns
from torchest.core import files
from torchest.core.errors import ConfigError, ModelFnError, listing, suggest
from torchest.data.formats import storage
from torchest.export.tracing import flatten_predictions

logger = logging.getLogger(__name__)


@click.command()
@options.job_file
@click.argument("file")
@options.overrides
@options.checkpoint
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
    output: str | None,
    form: str | None,
    input_format: str | None,
    raw_cells: bool,
    keys: tuple[str, ...],
    keep: tuple[str, ...],
    read: tuple[str, ...],
    batch_size: int,
) -> None:
    """Predict for each row of FILE with the model of JOB.yaml, in order and a batch at a time.

    FILE is CSV, JSON Lines, Parquet or TFRecord; a folder or a pattern will do. Its columns are the
    features. --key, --keep and --read can be repeated.

    \b
    Example:
      torchest predict job.yaml new.csv --keep id --key probabilities -o scored.csv
    """
    show_log(everything=False)
    writer = predict_output.PredictionWriter(output, form, escape_formulas=not raw_cells)
    if output is not None:
        _refuse_to_replace(output, [job_file, *(found.path for found in storage.find(file))])
    job = Job(job_file, overrides)
    rows = predict_input.read_rows(job, checkpoint, file, input_format, keep, read, batch_size)
    copied: collections.deque[Columns] = collections.deque()

    def input_fn() -> Iterator[Columns]:
        for features, kept in rows:
            copied.append(kept)
            yield features

    batches = job.estimator.predict(input_fn, None, None, checkpoint, yield_single_examples=False)
    tables = (_table(copied.popleft(), flatten_predictions(batch), keys) for batch in batches)
    writer.write(_warn_if_nan(tables, keep))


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


def _warn_if_nan(tables: Iterable[Columns], kept: tuple[str, ...]) -> Iterator[Columns]:
    """Yields `tables`, and warns of NaN predictions, which missing input values cause."""
    rows, count, first = 0, 0, 0
    for table in tables:
        predictions = [column for name, column in table.items() if name not in kept]
        has_nan = np.zeros(len(predictions[0]), bool)
        for column in predictions:
            if isinstance(column, np.ndarray) and column.dtype.kind == "f":
                has_nan |= np.isnan(column).reshape(len(column), -1).any(1)
        if has_nan.any() and not count:
            first = rows + int(has_nan.argmax()) + 1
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
