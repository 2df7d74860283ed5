"""What a column means, as the plain data that a checkpoint stores and a restore compares."""

import functools
import hashlib
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from torchest.feature_column import columns
from torchest.feature_column.feature_types import kind_of
from torchest.feature_column.normalizers import sample_normalizer
from torchest.feature_column.sequence_columns import SequenceColumn, SequenceNumericColumn


def describe(column: columns.FeatureColumn) -> dict[str, Any]:
    """The settings that decide what the weights of `column` stand for.

    A setting that is absent may be added later. For example, adding a `default_value` affects only
    values that were refused before.
    """
    match column:
        case columns.NumericColumn():
            own: dict[str, Any] = {"kind": "numeric", "shape": str(list(column.shape))}
            if column.normalizer_fn is None:
                own["normalizer_fn"] = "none"
            elif (answers := sample_normalizer(column)) is not None:
                # A normalizer that only replaces NaN may be added to a running job.
                own["normalizer_fn"] = "none" if answers == _unchanged(column.shape) else answers
            default = column.default_value
            return own if default is None else own | {"default_value": _numbers(default)}
        case columns.BucketizedColumn():
            own = {"kind": "bucketized", "boundaries": _numbers(column.boundaries)}
            return describe(column.source_column) | own
        case columns.IdentityColumn():
            own = {"kind": "identity", "num_buckets": column.num_buckets}
            default = column.default_value
            return own if default is None else own | {"default_value": default}
        case columns.HashedColumn():
            return {"kind": "hashed", "hash_bucket_size": column.num_buckets}
        case columns.DynamicIdsColumn():
            return {"kind": "dynamic ids", "dtype": kind_of(column.dtype)}
        case columns.VocabularyColumn():
            return {
                "kind": "vocabulary",
                "vocabulary": summarize(column.vocabulary),
                "num_oov_buckets": column.num_oov_buckets,
                "default_value": column.default_value,
            }
        case SequenceColumn():
            own = describe(column.categorical_column)
            return own | {"kind": f"sequence of {own['kind']}"}
        case SequenceNumericColumn():
            own = {"kind": "sequence of numeric", "default_value": _numbers(column.padding)}
            return describe(column.source_column) | own
        case columns.CrossedColumn():
            return _describe_cross(column)
        case columns.WeightedColumn() | columns.IndicatorColumn():
            return describe(column.categorical_column)
        case columns.EmbeddingColumn():
            vectors = column.vectors
            return describe(column.categorical_column) | {
                "dimension": vectors.dimension,
                "combiner": column.combiner,
                "max_norm": vectors.max_norm and float(vectors.max_norm),
            }
    return {"kind": type(column).__name__}


def summarize(items: Sequence[Any]) -> str:
    """A short text that differs for any other items, and for any other order of them."""
    text = json.dumps(list(items))
    if len(text) <= 60:
        return text
    digest = hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
    return f"{text[:30]}... ({len(items)} entries, checksum {digest})"


@functools.cache
def _unchanged(shape: tuple[int, ...]) -> list[float] | None:
    return sample_normalizer(columns.NumericColumn("", shape, None, "float32", torch.clone))


def _numbers(values: Any) -> str:
    return summarize([float(f"{value:.9g}") for value in np.ravel(values).astype(float)])


def _describe_cross(cross: columns.CrossedColumn) -> dict[str, Any]:
    names = [key if isinstance(key, str) else f"column {key.name}" for key in cross.keys]
    own = {"kind": "crossed", "keys": ", ".join(names), "hash_key": cross.hash_key}
    own["hash_bucket_size"] = cross.num_buckets
    for key in cross.keys:
        if not isinstance(key, str):
            own |= {f"{name} of {key.name!r}": value for name, value in describe(key).items()}
    return own
