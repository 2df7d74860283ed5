"""`torchest predict`."""

import collections
import contextlib
import csv
import io
import json
import logging
import sys
from collections.abc import Iterable, Iterator
from typing import IO, Any

import click
import numpy as np

from torchest.cli import options
from torchest.cli.job import Job
from torchest.cli.output import jsonable
from torchest.cli.predict_input import read_rows
from torchest.cli.progress import show_log
from torchest.core import files, nest
from torchest.core.errors import ConfigError, ModelFnError, listing, suggest
from torchest.export.tracing import by_name

logger = logging.getLogger(__name__)

Columns = dict[str, Any]


@click.command()
@options.job_file
@click.argument("file")
@options.overrides
@options.checkpoint
@click.option("-o", "--output", metavar="PATH", help="[default: standard output]")
@click.option(
    "--format",
    "form",
    type=click.Choice(["csv", "jsonl"]),
    help="[default: csv if PATH ends in .csv, and else jsonl]",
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
    keys: tuple[str, ...],
    keep: tuple[str, ...],
    read: tuple[str, ...],
    batch_size: int,
) -> None:
    """Predict for each row of FILE with the model of JOB.yaml, in order and a batch at a time.

    FILE is CSV, Parquet or TFRecord; a folder or a pattern will do. Its columns are the features.
    --key, --keep and --read can be repeated.

    \b
    Example:
      torchest predict job.yaml new.csv --keep id --key probabilities -o scored.csv
    """
    if output is not None and files.locate(output)[1] == files.locate(file)[1]:
        raise ConfigError(f"--output would replace the input, {file}. Give another path.")
    job = Job(job_file, overrides)
    show_log(everything=False)
    rows = read_rows(job, checkpoint, file, keep, read)
    copied: collections.deque[Columns] = collections.deque()

    def input_fn() -> Iterator[Columns]:
        for batch in rows.batch(batch_size):
            copied.append({name: _column(batch, name) for name in keep})
            yield batch

    batches = job.estimator.predict(input_fn, None, None, checkpoint, yield_single_examples=False)
    tables = (_table(copied.popleft(), by_name(batch), keys) for batch in batches)
    as_csv = form == "csv" if form else (output or "").lower().endswith(".csv")
    with _opened(output) as stream:
        (_write_csv if as_csv else _write_json_lines)(stream, _warning_of_nan(tables))


def _column(batch: Columns, name: str) -> Any:
    if name not in batch:
        raise ConfigError(f"--keep names no column: {name!r}. {suggest(name, batch)}")
    return batch[name].numpy() if hasattr(batch[name], "numpy") else batch[name]


def _table(copied: Columns, predictions: Columns, keys: tuple[str, ...]) -> Columns:
    for key in keys:
        if key not in predictions:
            raise ConfigError(f"--key names no prediction: {key!r}. {suggest(key, predictions)}")
    chosen = {key: predictions[key] for key in keys or predictions}
    if both := sorted(copied.keys() & chosen.keys()):
        raise ConfigError(f"{listing(both)} is both kept and predicted. Choose with --key.")
    table = copied | chosen
    rows, *others = set(map(nest.leaf_rows, table.values()))
    if rows is None or others:
        raise ModelFnError("Some predictions have no entry for each row. Choose others with --key.")
    return table


def _warning_of_nan(tables: Iterable[Columns]) -> Iterator[Columns]:
    """Passes `tables` on. A gap in the input reads as NaN, which would else go unnoticed."""
    rows, count, first = 0, 0, 0
    for table in tables:
        spoiled = np.zeros(len(next(iter(table.values()))), bool)
        for column in table.values():
            if isinstance(column, np.ndarray) and column.dtype.kind == "f":
                spoiled |= np.isnan(column).reshape(len(column), -1).any(1)
        if spoiled.any() and not count:
            first = rows + int(spoiled.argmax()) + 1
        rows, count = rows + len(spoiled), count + int(spoiled.sum())
        yield table
    if count:
        logger.warning(
            "%d of %d rows have NaN in their output; the first is row %d. If numbers are missing "
            "there, fill them in, or give --read 'defaults={COLUMN: VALUE}'.",
            count,
            rows,
            first,
        )


def _write_json_lines(stream: IO[str], tables: Iterable[Columns]) -> None:
    for table in tables:
        for row in zip(*map(jsonable, table.values()), strict=True):
            stream.write(json.dumps(dict(zip(table, row, strict=True))) + "\n")


def _write_csv(stream: IO[str], tables: Iterable[Columns]) -> None:
    writer, header = csv.writer(stream, lineterminator="\n"), None
    for table in tables:
        cells = {key: v for name, column in table.items() for key, v in _spread(name, column)}
        if header is None:
            writer.writerow(header := list(cells))
        if list(cells) != header:
            raise ConfigError("The predictions' widths differ between batches. Use --format jsonl.")
        writer.writerows(zip(*cells.values(), strict=True))


def _spread(name: str, column: Any) -> Iterator[tuple[str, Iterable[str]]]:
    """A CSV column for each value in a row of `column`. A ragged row is one cell, of JSON."""
    if isinstance(column, list):
        column = np.fromiter(column, object, len(column))
    flat = column.reshape(len(column), -1)
    for place, values in enumerate(flat.T):
        cells = map(_cell, values) if flat.dtype == object else values.astype(str)
        yield name if flat.shape[1] == 1 else f"{name}_{place}", cells


def _cell(value: Any) -> str:
    value = jsonable(value)
    return value if isinstance(value, str) else json.dumps(value)


@contextlib.contextmanager
def _opened(path: str | None) -> Iterator[IO[str]]:
    """Standard output, or a file that appears only if all of it was written."""
    if path is None:
        yield sys.stdout
        return
    fs, inner = files.locate(path)
    try:
        if fs.isdir(inner):
            raise ConfigError(f"--output must name a file, but {path} is a folder.")
        files.make_folder(files.split(path)[0])
        file = fs.open(inner, "wb", autocommit=False)
        try:
            with io.TextIOWrapper(file, "utf-8", "surrogateescape", newline="") as stream:
                yield stream
            file.commit()
        except BaseException:
            file.discard()
            raise
    except OSError as error:
        raise ConfigError(f"Could not write {path}: {error.strerror or error}.") from error
