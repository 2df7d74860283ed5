"""The functions that make sequence columns, with TensorFlow's names and arguments."""

from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import torch

from torchest.core import files
from torchest.core.errors import ConfigTypeError
from torchest.feature_column import builders
from torchest.feature_column.columns import CategoricalColumn, FeatureColumn
from torchest.feature_column.sequence_columns import SequenceColumn, SequenceNumericColumn


def sequence_numeric_column(
    key: str,
    shape: Sequence[int] | int = (1,),
    default_value: float = 0.0,
    dtype: Any = torch.float32,
    normalizer_fn: Callable[[torch.Tensor], torch.Tensor] | None = None,
) -> FeatureColumn:
    """A feature with numbers at each step, for `SequenceFeatures`.

    Args:
        key: The feature's name.
        shape: The shape of one step's numbers.
        default_value: Fills the steps that have no numbers. It is not normalized.
        dtype: The type to parse.
        normalizer_fn: A function of a `[steps, *shape]` tensor that treats each step alone.
    """
    if not isinstance(default_value, Real):
        raise ConfigTypeError(
            f"The default_value of {key!r} must be one number, but is {default_value!r}."
        )
    step = builders.numeric_column(key, shape, None, dtype, normalizer_fn)
    return SequenceNumericColumn(step, float(default_value))


def sequence_categorical_column_with_identity(
    key: str, num_buckets: int, default_value: int | None = None
) -> CategoricalColumn:
    """`categorical_column_with_identity` at each step, for `SequenceFeatures`."""
    column = builders.categorical_column_with_identity(key, num_buckets, default_value)
    return SequenceColumn(column)


def sequence_categorical_column_with_hash_bucket(
    key: str, hash_bucket_size: int, dtype: Any = str
) -> CategoricalColumn:
    """`categorical_column_with_hash_bucket` at each step, for `SequenceFeatures`."""
    column = builders.categorical_column_with_hash_bucket(key, hash_bucket_size, dtype)
    return SequenceColumn(column)


def sequence_categorical_column_with_dynamic_ids(
    key: str,
    dtype: Any = str,
    min_count: int = 1,
    steps_to_live: int | None = None,
    max_rows: int | None = None,
) -> CategoricalColumn:
    """`categorical_column_with_dynamic_ids` at each step, for `SequenceFeatures`."""
    policy = min_count, steps_to_live, max_rows
    return SequenceColumn(builders.categorical_column_with_dynamic_ids(key, dtype, *policy))


def sequence_categorical_column_with_vocabulary_list(
    key: str,
    vocabulary_list: Sequence[str] | Sequence[int],
    dtype: Any = None,
    default_value: int = -1,
    num_oov_buckets: int = 0,
) -> CategoricalColumn:
    """`categorical_column_with_vocabulary_list` at each step, for `SequenceFeatures`."""
    column = builders.categorical_column_with_vocabulary_list(
        key, vocabulary_list, dtype, default_value, num_oov_buckets
    )
    return SequenceColumn(column)


def sequence_categorical_column_with_vocabulary_file(
    key: str,
    vocabulary_file: files.PathLike,
    vocabulary_size: int | None = None,
    num_oov_buckets: int = 0,
    default_value: int | None = None,
    dtype: Any = str,
) -> CategoricalColumn:
    """`categorical_column_with_vocabulary_file` at each step, for `SequenceFeatures`.

    Its last three arguments come in another order than that function's, as in TensorFlow.
    """
    column = builders.categorical_column_with_vocabulary_file(
        key, vocabulary_file, vocabulary_size, dtype, default_value, num_oov_buckets
    )
    return SequenceColumn(column)
