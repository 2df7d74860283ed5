"""The `input` of a job file: a pipeline over files, written as keys."""

import functools
import inspect
import operator
import re
from collections.abc import Callable
from typing import Any

from torchest import data
from torchest.cli.document import KeyPath
from torchest.cli.job_canned import CannedBuilder
from torchest.cli.schema import InputSection
from torchest.core.errors import ConfigError, suggest
from torchest.data import Dataset
from torchest.feature_column import FeatureEncoder

_FORMATS = {  # by a word in the files' names
    "csv": "csv",
    "tsv": "csv",
    "jsonl": "jsonl",
    "ndjson": "jsonl",
    "parquet": "parquet",
    "tfrecord": "tfrecord",
    "tfrecords": "tfrecord",
}
_FEATURES = {
    kind.__name__: kind
    for kind in (data.FixedLenFeature, data.FixedLenSequenceFeature, data.VarLenFeature)
}
_TEXT = ("files", "label", "label_vocabulary", "columns", "column_names", "na_values")


def build_input(
    builder: CannedBuilder, section: InputSection, path: KeyPath, encoder: FeatureEncoder | None
) -> Callable[[], Dataset]:
    """The `input_fn` that `section` describes. It opens no file until it is called.

    The columns of a ready-made estimator's `encoder` give the types that the section leaves open.
    """
    document = builder.document
    given = functools.reduce(operator.getitem, path, document.data)
    for name in given.keys() & _TEXT:
        if name != "label_vocabulary" or any(isinstance(word, str) for word in given[name] or ()):
            builder.keep_as_text(given[name], (*path, name))
    files = given["files"] if isinstance(given["files"], list) else [given["files"]]
    if not files or not all(isinstance(pattern, str) for pattern in files):
        message = f"must be a path or a pattern, or a list of them, but is {given['files']!r}."
        raise document.error((*path, "files"), message)
    with document.with_location(*path, "format"):
        reader = getattr(Dataset, f"from_{section.format or _format_of(files)}")
    options = {name: given[name] for name in section.model_extra or ()}
    taken = inspect.signature(reader).parameters
    for name in options.keys() - taken.keys():
        hint = suggest(name, {**InputSection.model_fields, **taken}, 30)
        raise document.error((*path, name), f"unknown key. {hint}")
    if "features" in options:
        options["features"] = _features(builder, options["features"], (*path, "features"))
    if encoder is not None and section.map is None and "label" in taken:
        options |= _types_from(encoder, options, "features" in taken)
    functions = {
        name: builder.import_ref(call, (*path, name))
        for name, call in (("filter", section.filter), ("map", section.map))
        if call is not None
    }
    with document.with_location(*path):
        _pipeline(Dataset.range, 0, {}, section, functions)  # checks the numbers
    return functools.partial(_pipeline, reader, files, options, section, functions)


def _pipeline(
    reader: Callable[..., Dataset],
    files: Any,
    options: dict[str, Any],
    section: InputSection,
    functions: dict[str, Any],
) -> Dataset:
    rows = reader(files, **options)
    if section.ignore_errors or section.max_errors is not None:
        rows = rows.ignore_errors(section.max_errors)
    if "filter" in functions:
        rows = rows.filter(functions["filter"])
    if section.shuffle_buffer is not None:
        rows = rows.shuffle(section.shuffle_buffer)
    batches = rows.batch(section.batch_size, section.drop_remainder)
    if "map" in functions:
        batches = batches.map(functions["map"], section.num_parallel_calls)
    elif section.num_parallel_calls is not None:
        raise ConfigError("num_parallel_calls is for a map. Files are read ahead without it.")
    return batches.prefetch(section.prefetch)


def _format_of(files: list[str]) -> str:
    words = (
        word
        for pattern in files
        for word in re.findall(r"\.([a-z]+)[^./]*(?=[^/]*$)", pattern.lower())
    )
    if len(found := {_FORMATS[word] for word in words if word in _FORMATS}) != 1:
        raise ConfigError("the names of the files do not tell their format. Add this key.")
    return found.pop()


def _features(builder: CannedBuilder, given: Any, path: KeyPath) -> dict[str, Any]:
    """A dtype alone stands for one value of it."""
    if not isinstance(given, dict):
        raise builder.document.error(path, f"must hold `name: dtype` lines, but is {given!r}.")
    features = {}
    for name, value in given.items():
        own = value if isinstance(value, dict) else {"dtype": value}
        own = own if "type" in own else {"type": "FixedLenFeature", "shape": [], **own}
        features[str(name)] = builder.call(own, (*path, name), _FEATURES)
    return features


def _types_from(
    encoder: FeatureEncoder, options: dict[str, Any], is_tfrecord: bool
) -> dict[str, Any]:
    if is_tfrecord:
        return {"features": {**encoder.feature_spec, **options.get("features", {})}}
    spec = encoder.feature_spec
    defaults = {name: getattr(feature, "default_value", None) for name, feature in spec.items()}
    numbers = {name: value for name, value in defaults.items() if isinstance(value, int | float)}
    return {
        "dtypes": {**encoder.dtypes, **(options.get("dtypes") or {})},
        "defaults": {**numbers, **(options.get("defaults") or {})},
    }
