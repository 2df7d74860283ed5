"""Blocks and their columns as JSON values."""

import dataclasses
import hashlib
import json
from collections.abc import Callable
from typing import Any

from torchest.feature_column import blocks, columns, sequence_blocks, sequence_columns
from torchest.feature_column.normalizers import Standardize, TracedNormalizer, sample_normalizer

# These names and the fields of these classes are the stored format.
_TYPES: dict[str, type] = {
    "numbers": blocks.NumericBlock,
    "bags": blocks.CategoricalBlock,
    "bag": blocks.Bag,
    "dynamic_bag": blocks.DynamicBlock,
    "sequences": sequence_blocks.SequenceBlock,
    "step_bag": sequence_blocks.StepBag,
    "sequence": sequence_columns.SequenceColumn,
    "sequence_numeric": sequence_columns.SequenceNumericColumn,
    "numeric": columns.NumericColumn,
    "bucketized": columns.BucketizedColumn,
    "identity": columns.IdentityColumn,
    "hashed": columns.HashedColumn,
    "dynamic_ids": columns.DynamicIdsColumn,
    "vocabulary": columns.VocabularyColumn,
    "crossed": columns.CrossedColumn,
    "weighted": columns.WeightedColumn,
    "standardize": Standardize,
}
_NAMES = {kind: name for name, kind in _TYPES.items()}


def to_json(value: Any, store: Callable[[columns.NumericColumn], str]) -> Any:
    """`value` as plain data. `store` saves a column's function, and returns its file name."""
    if isinstance(value, tuple):
        return [item if isinstance(item, (str, int)) else to_json(item, store) for item in value]
    if type(value) not in _NAMES:
        return value.item() if hasattr(value, "item") else value
    data: dict[str, Any] = {"type": _NAMES[type(value)]}
    for field in dataclasses.fields(value):
        item = getattr(value, field.name)
        is_code = callable(item) and type(item) not in _NAMES
        data[field.name] = (
            {"type": "function", "asset": store(value)} if is_code else to_json(item, store)
        )
    return data


def from_json(data: Any, fetch: Callable[[str], TracedNormalizer]) -> Any:
    """The inverse of `to_json`. `fetch` reads a traced function."""
    if isinstance(data, list):
        return tuple(from_json(item, fetch) for item in data)
    if not isinstance(data, dict):
        return data
    if data["type"] == "function":
        return fetch(data["asset"])
    fields = {name: from_json(item, fetch) for name, item in data.items() if name != "type"}
    return _TYPES[data["type"]](**fields)


def key_of(block: sequence_blocks.AnyBlock, version: int = 2) -> str:
    """A key for a block's encoded features, hashed from its columns' settings.

    An encoder and a layer that were built separately, from equal columns, thus agree on where the
    encoded features are, and features that were encoded for other columns are never taken.
    Encoders of version 1 left a `normalizer_fn` out of the name.
    """

    def identify(column: columns.NumericColumn) -> str:
        answers = sample_normalizer(column) if version > 1 else None
        return " ".join(f"{answer:.6g}" for answer in answers or ())

    text = json.dumps(to_json(block, identify))
    return f"encoded/{hashlib.blake2b(text.encode(), digest_size=6).hexdigest()}"
