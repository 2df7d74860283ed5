"""Reading the file that `torchest predict` is given, in the types that the model needs."""

import codecs
import inspect
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from ruamel.yaml import YAML, YAMLError

from torchest.cli.predict_output import Columns, Kept
from torchest.cli.predictors import Predictor
from torchest.core import files
from torchest.core.errors import ConfigError, InputError, suggest
from torchest.core.nest import object_array
from torchest.data import Dataset, FixedLenFeature
from torchest.data.formats import example, storage
from torchest.data.ops.scan import Scan
from torchest.data.streaming import StreamingPipeline
from torchest.export.serving.protocol import bytes_to_json

logger = logging.getLogger(__name__)

FORMATS = ("csv", "jsonl", "parquet", "tfrecord")

_READERS: dict[str, Callable[..., Dataset]] = {
    "csv": Dataset.from_csv,
    "jsonl": Dataset.from_jsonl,
    "parquet": Dataset.from_parquet,
}
_JSON_NAME = re.compile(r"\.(jsonl?|ndjson)(\.gz)?$")
_TEXT_OPTIONS = ("comment", "delimiter", "decimal", "thousands", "encoding", "compression_type")
_LIST_OPTIONS = ("columns", "column_names", "na_values")
_NOT_OPTIONS = ("files", "features", "label", "cycle_length")  # the last would mix the rows
_ESCAPE = re.compile(r"\\(t|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|[0-7]{3})")
_SAMPLED_RECORDS = 1000

Batches = Iterator[tuple[Columns, Columns]]


def read_rows(
    model: Predictor,
    path: str,
    form: str | None,
    keep: Sequence[str],
    options: Sequence[str],
    batch_size: int,
) -> Batches:
    """Each batch of `path`, and its columns in `keep`. `options` are the reader's, as `a=b`."""
    spec, first = model.spec, storage.find(path)[0]
    name = files.split(first.path)[1].lower()
    if form == "tfrecord" or (form is None and ".tfrecord" in name):
        if not spec:
            raise ConfigError(
                "Only feature columns or an export say how to parse TFRecord. Use CSV, JSON Lines "
                "or Parquet."
            )
        return _examples(path, spec, keep, options, batch_size)
    if form is None and first.head(4) == b"PAR1":
        form = "parquet"
    elif form is None and _JSON_NAME.search(name):
        form = "jsonl"
    defaults = {name: getattr(feature, "default_value", None) for name, feature in spec.items()}
    settings: dict[str, Any] = {
        "dtypes": model.dtypes,
        "defaults": {name: v for name, v in defaults.items() if isinstance(v, int | float)},
    }
    if not model.reads_others:
        settings["columns"] = list(spec)
    try:
        rows = _call(_READERS[form or "csv"], path, settings, options)
    except InputError as error:
        if form or re.search(r"\.(csv|tsv|txt)", name):
            raise
        raise InputError(f"{error} It was read as CSV; --input-format chooses another.") from None
    return _tables(rows, keep, batch_size, as_text=form in (None, "csv"))


def _tables(rows: Dataset, keep: Sequence[str], batch_size: int, *, as_text: bool) -> Batches:
    """Reads the kept columns separately, so that no dtype or default changes them."""
    from pyarrow import ArrowException

    assert isinstance(rows.pipeline, StreamingPipeline)
    assert isinstance(rows.pipeline.stream, Scan)
    reader: Any = rows.pipeline.stream.reader
    cursor = reader.stored(keep)
    for number, batch in enumerate(rows.batch(batch_size)):
        try:
            table = cursor.read(number * batch_size, (number + 1) * batch_size) if keep else {}
        except ArrowException as error:
            raise InputError(f"A kept column's type differs between files: {error}.") from None
        numeric = {name: as_text and torch.is_tensor(batch.get(name)) for name in keep}
        yield batch, {name: Kept(table[name].combine_chunks(), numeric[name]) for name in keep}
    if place := getattr(reader, "blank_row", None):
        logger.warning(
            "%s: this row is empty and has no prediction, so the output has fewer rows than the "
            "input. To predict for such rows too, give --read skip_blank_rows=false.",
            place,
        )


def _examples(
    path: str, spec: Columns, keep: Sequence[str], options: Sequence[str], batch_size: int
) -> Batches:
    """The type of a kept feature that no column reads is inferred from the first records."""
    records = list(_call(Dataset.from_tfrecord, path, {}, options).take(_SAMPLED_RECORDS))
    features = dict(spec)
    for name in [name for name in keep if name not in spec and records]:
        features[name] = example.infer_feature(records, name, lambda row: f"{path}, record {row}")
        if features[name] is None:
            raise ConfigError(f"--keep names no feature of the first records in {path}: {name!r}.")
    examples = _call(Dataset.from_tfrecord, path, {"features": features}, options)
    for batch in examples.batch(batch_size):
        for name in keep:
            if name not in spec and features[name] == FixedLenFeature((), bytes):
                batch[name] = object_array(list(map(_text_if_utf8, batch[name])))
        yield batch, {n: batch[n].numpy() if torch.is_tensor(batch[n]) else batch[n] for n in keep}


def _text_if_utf8(value: bytes) -> str | bytes:
    return text if isinstance(text := bytes_to_json(value), str) else value


def _call(
    reader: Callable[..., Dataset], path: str, settings: dict[str, Any], options: Sequence[str]
) -> Dataset:
    taken = inspect.signature(reader).parameters
    known = [name for name in taken if not name.startswith(_NOT_OPTIONS)]
    for option in options:
        name, equals, text = option.partition("=")
        if not equals or name not in known:
            raise ConfigError(f"--read takes OPTION=VALUE, not {option!r}. {suggest(name, known)}")
        value = _value(name, text)
        settings[name] = settings.get(name, {}) | value if isinstance(value, dict) else value
    return reader(path, **settings)


def _value(name: str, text: str) -> Any:
    if name == "quote":
        return None if text.lower() in ("", "none", "null") else text
    if name in _TEXT_OPTIONS:
        return _ESCAPE.sub(lambda match: codecs.decode(match[0], "unicode_escape"), text)
    if name in _LIST_OPTIONS:
        return [item.strip().strip("'\"") for item in text.strip("[]").split(",")]
    try:
        return YAML(typ="safe", pure=True).load(text)
    except YAMLError:
        raise ConfigError(f"--read {name} must be YAML, such as {{a: 1}}, not {text!r}.") from None
