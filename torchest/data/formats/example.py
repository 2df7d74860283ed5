"""Parsing `tf.Example` and `tf.SequenceExample`, by the batch or one at a time."""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from torchest.core import nest
from torchest.core.errors import ConfigError, ConfigTypeError
from torchest.core.flat import FlatText, Ragged, flat_bytes
from torchest.data import whole_batch
from torchest.data.features import Feature, FixedLenSequenceFeature, VarLenFeature
from torchest.data.formats import example_native, example_numpy
from torchest.data.formats.example_schema import ParsedColumns, Spec, check_spec, filler
from torchest.data.formats.ragged_padding import padded
from torchest.data.formats.reader import FlatColumn, RowLocator, batch_of


def parse_example(
    serialized: Iterable[bytes],
    features: Spec,
    example_names: Iterable[str] | None = None,
    name: str | None = None,
) -> dict[str, Any]:
    """Parses a batch of serialized `tf.Example`s into a dict with the keys of `features`.

    Args:
        serialized: The records.
        features: What to read from each.
        example_names: What an error calls each record.
        name: Has no effect. In TensorFlow it names the operation.
    """
    check_spec(features)
    records = _batch(serialized, "parse_example", features)
    parsed = parse(records, features, None, _locator(example_names, len(records)))
    return batch_of(pad_columns(parsed.features, features), None)


def parse_single_example(
    serialized: bytes, features: Spec, example_names: str | None = None, name: str | None = None
) -> dict[str, Any]:
    """Parses one serialized `tf.Example` into values that have no batch axis.

    Parsing after `batch`, or in `Dataset.from_tfrecord`, is many times faster.
    """
    check_spec(features)
    return _single(serialized, "parse_single_example", example_names, features, None)[0]


def parse_sequence_example(
    serialized: Iterable[bytes],
    context_features: Spec | None = None,
    sequence_features: Spec | None = None,
    example_names: Iterable[str] | None = None,
    name: str | None = None,
) -> tuple[dict[str, Any], dict[str, Any], dict[str, torch.Tensor]]:
    """Parses a batch of serialized `tf.SequenceExample`s.

    Args:
        serialized: The records.
        context_features: What to read from the context, as for `parse_example`.
        sequence_features: What to read from the feature lists. A `FixedLenSequenceFeature` gives
            the shape `[rows, steps, *shape]`, padded to the most steps in the batch. A
            `VarLenFeature` gives, for each row, a list of values for each step.
        example_names: What an error calls each record.
        name: Has no effect.

    Returns:
        The context, the feature lists, and the steps in each row of each padded feature list.
    """
    context, lists = _sequence_specs(context_features, sequence_features)
    records = _batch(serialized, "parse_sequence_example", context, lists)
    parsed = parse(records, context, lists, _locator(example_names, len(records)))
    lengths = {
        key: torch.from_numpy(rows.lengths // math.prod(feature.shape))
        for key, feature, rows in _sequences(parsed.feature_lists, lists)
    }
    return (
        batch_of(pad_columns(parsed.features, context), None),
        batch_of(pad_columns(parsed.feature_lists, lists), None),
        lengths,
    )


def parse_single_sequence_example(
    serialized: bytes,
    context_features: Spec | None = None,
    sequence_features: Spec | None = None,
    example_name: str | None = None,
    name: str | None = None,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Parses one serialized `tf.SequenceExample` into its context and its feature lists.

    The values are those of `parse_sequence_example`, with no batch axis and no padding.
    """
    specs = _sequence_specs(context_features, sequence_features)
    return _single(serialized, "parse_single_sequence_example", example_name, *specs)


def parse(
    records: FlatText, features: Spec, feature_lists: Spec | None, where: RowLocator
) -> ParsedColumns:
    """The columns of `records`, which are SequenceExamples unless `feature_lists` is None."""
    regular = example_native.parse(records, features, feature_lists)
    return regular or example_numpy.parse(records, features, feature_lists, where)


def infer_feature(records: list[bytes], name: str, where: RowLocator) -> Feature | None:
    """The spec that reads `name` from `records` as it is stored, or None if they all lack it."""
    return example_numpy.infer_feature(flat_bytes(records), name, where)


def pads(features: Spec) -> bool:
    """Whether a batch of `features` depends on its longest row."""
    return any(isinstance(feature, FixedLenSequenceFeature) for feature in features.values())


def pad_columns(columns: Mapping[str, FlatColumn], features: Spec) -> dict[str, FlatColumn]:
    """`columns`, with each `FixedLenSequenceFeature` padded to its longest row."""
    result = dict(columns)
    for name, feature, rows in _sequences(columns, features):
        dense = padded(rows, item := filler(feature))
        result[name] = dense.reshape(len(rows), dense.shape[1] // len(item), *feature.shape)
    return result


def unpadded_columns(columns: Mapping[str, FlatColumn], features: Spec) -> dict[str, FlatColumn]:
    """`columns`, with an array or a tensor for each row of each `FixedLenSequenceFeature`."""
    result = dict(columns)
    for name, feature, rows in _sequences(columns, features):
        values, offsets = rows.values, rows.offsets.tolist()
        items = values.to_objects() if isinstance(values, FlatText) else torch.from_numpy(values)
        spans = itertools.pairwise(offsets)
        result[name] = nest.object_array([items[a:b].reshape(-1, *feature.shape) for a, b in spans])
    return result


def _sequences(
    columns: Mapping[str, Any], features: Spec
) -> list[tuple[str, FixedLenSequenceFeature, Ragged]]:
    entries = features.items()
    return [(k, v, columns[k]) for k, v in entries if isinstance(v, FixedLenSequenceFeature)]


def _sequence_specs(context: Spec | None, lists: Spec | None) -> tuple[Spec, Spec]:
    if not context and not lists:
        raise ConfigError("There is nothing to parse. Give context_features or sequence_features.")
    if context:
        check_spec(context, "context_features")
    if lists:
        check_spec(lists, "sequence_features", FixedLenSequenceFeature | VarLenFeature)
    return context or {}, lists or {}


def _batch(serialized: Any, function: str, *specs: Spec) -> FlatText:
    several = isinstance(serialized, Iterable) and not isinstance(serialized, (bytes, str))
    records: list[Any] = list(serialized) if several else [None]
    if not all(issubclass(kind, (bytes, bytearray)) for kind in set(map(type, records))):
        raise ConfigTypeError(
            f"{function} takes a list of bytes, one for each example, not {serialized!r:.60}. For "
            f"one example, use {function.replace('parse', 'parse_single')}."
        )
    if any(map(pads, specs)):
        whole_batch.require()
    return flat_bytes(records)


def _locator(names: Iterable[str] | None, rows: int) -> RowLocator:
    if names is None:
        return "Example {} of the batch".format
    if len(listed := list(names)) != rows:
        raise ConfigError(
            f"example_names has {len(listed)} names for {rows} examples. Give one each."
        )
    return lambda row: f"Example {listed[row]!r}"


def _single(
    record: Any, function: str, name: str | None, features: Spec, lists: Spec | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    if not isinstance(record, (bytes, bytearray)):
        raise ConfigTypeError(
            f"{function} takes the bytes of one example, not {record!r:.60}. For a batch, use "
            f"{function.replace('_single', '')}."
        )
    if regular := example_native.parse_single(bytes(record), features, lists):
        return regular
    where = "The example" if name is None else f"Example {name!r}"
    parsed = example_numpy.parse(flat_bytes([bytes(record)]), features, lists, lambda _: where)
    return _only_row(parsed.features, features), _only_row(parsed.feature_lists, lists or {})


def _only_row(columns: Mapping[str, FlatColumn], features: Spec) -> dict[str, Any]:
    return {name: own[0] for name, own in batch_of(pad_columns(columns, features), None).items()}
