"""The functions that make columns, with TensorFlow's names and arguments."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch

from torchest.core import files
from torchest.core.checks import check_choice, check_int, check_number
from torchest.core.errors import ConfigError, ConfigTypeError, listing
from torchest.data.features import FixedLenFeature, as_dtype, dtype_name
from torchest.feature_column import columns, hashing
from torchest.feature_column.columns import CategoricalColumn, FeatureColumn
from torchest.feature_column.feature_types import kind_of
from torchest.feature_column.sequence_columns import is_sequence
from torchest.feature_column.vocabulary import check_vocabulary, read_vocabulary
from torchest.nn.dynamic.dynamic_embedding import check_policy

COMBINERS = ("mean", "sqrtn", "sum")
Initializer = Callable[[torch.Tensor], Any] | torch.Tensor | np.ndarray


def numeric_column(
    key: str,
    shape: Sequence[int] | int = (1,),
    default_value: Any = None,
    dtype: Any = torch.float32,
    normalizer_fn: Callable[[torch.Tensor], torch.Tensor] | None = None,
) -> columns.NumericColumn:
    """A feature of numbers, which a model sees as float32.

    Args:
        key: The feature's name.
        shape: The shape of one row's numbers.
        default_value: Used where a `tf.Example` or a request lacks the feature. It does not
            replace NaN.
        dtype: The type to parse.
        normalizer_fn: A function of a `[rows, *shape]` tensor that treats each row alone.
    """
    _check_key(key)
    name = _dtype(key, dtype, "integers", "floats")
    if normalizer_fn is not None and not callable(normalizer_fn):
        raise ConfigTypeError(f"normalizer_fn must be a function, but is {normalizer_fn!r}.")
    if isinstance(default_value, float) and kind_of(name) == "integers":
        raise ConfigTypeError(
            f"The default_value of {key!r} is {default_value}, which does not fit dtype {name}."
        )
    spec = FixedLenFeature(shape, name, default_value)
    return columns.NumericColumn(key, spec.shape, spec.default_value, name, normalizer_fn)


def bucketized_column(
    source_column: columns.NumericColumn, boundaries: Sequence[float]
) -> columns.BucketizedColumn:
    """The range that a number falls in. Each range includes its lower boundary.

    It is categorical, and `DenseFeatures` also takes it as it is, one-hot.
    """
    if not isinstance(source_column, columns.NumericColumn) or len(source_column.shape) > 1:
        raise ConfigError(
            f"bucketized_column takes a numeric_column of one axis, but got {source_column!r}."
        )
    edges = list(boundaries) if isinstance(boundaries, Iterable) else []
    numbers = bool(edges) and all(isinstance(edge, Real) and edge == edge for edge in edges)
    if not numbers or any(low >= high for low, high in itertools.pairwise(edges)):
        raise ConfigError(
            f"The boundaries of {source_column.name!r} must be a list of numbers, each above the "
            f"one before, but are {boundaries!r}."
        )
    return columns.BucketizedColumn(source_column, tuple(map(float, edges)))


def categorical_column_with_identity(
    key: str, num_buckets: int, default_value: int | None = None
) -> CategoricalColumn:
    """A feature whose integers are ids already.

    `default_value` replaces those outside `range(num_buckets)`.
    """
    _check_key(key)
    check_int("num_buckets", num_buckets)
    check_int("default_value", default_value, 0, optional=True)
    if default_value is not None and default_value >= num_buckets:
        raise ConfigError(
            f"The default_value of {key!r} must be below {num_buckets}, but is {default_value}."
        )
    default = None if default_value is None else int(default_value)
    return columns.IdentityColumn(key, "int64", int(num_buckets), default)


def categorical_column_with_hash_bucket(
    key: str, hash_bucket_size: int, dtype: Any = str
) -> CategoricalColumn:
    """A feature of text or of integers, hashed into `hash_bucket_size` ids."""
    _check_key(key)
    check_int("hash_bucket_size", hash_bucket_size)
    return columns.HashedColumn(key, _dtype(key, dtype, "text", "integers"), int(hash_bucket_size))


def categorical_column_with_dynamic_ids(
    key: str,
    dtype: Any = str,
    min_count: int = 1,
    steps_to_live: int | None = None,
    max_rows: int | None = None,
) -> CategoricalColumn:
    """A feature of text or of integers, each of whose values gets a row of its own in training.

    It is for embeddings and linear models. Text is keyed by its 64-bit fingerprint, so among four
    billion texts, two may share a row. See `te.distribute.DynamicEmbedding` for the last three
    arguments.
    """
    _check_key(key)
    check_policy(min_count, steps_to_live, max_rows)
    limits = (limit and int(limit) for limit in (steps_to_live, max_rows))
    name = _dtype(key, dtype, "text", "integers")
    return columns.DynamicIdsColumn(key, name, int(min_count), *limits)


def categorical_column_with_vocabulary_list(
    key: str,
    vocabulary_list: Sequence[str] | Sequence[int],
    dtype: Any = None,
    default_value: int = -1,
    num_oov_buckets: int = 0,
) -> CategoricalColumn:
    """A feature whose ids are indices into a list.

    Args:
        key: The feature's name.
        vocabulary_list: Distinct strings, or distinct integers.
        dtype: The type to parse. By default that of the list.
        default_value: The id of a value that is not listed. -1 leaves such a value out.
        num_oov_buckets: Instead, hash such values into this many ids, which follow the list's.
    """
    _check_key(key)
    vocabulary = check_vocabulary(f"The vocabulary of {key!r}", vocabulary_list)
    own = "string" if isinstance(vocabulary[0], str) else "int64"
    name = own if dtype is None else _dtype(key, dtype, kind_of(own))
    check_int("default_value", default_value, None)
    check_int("num_oov_buckets", num_oov_buckets, 0)
    if num_oov_buckets and default_value != -1:
        raise ConfigError(f"{key!r} has both default_value and num_oov_buckets. Give only one.")
    return columns.VocabularyColumn(key, name, vocabulary, int(default_value), int(num_oov_buckets))


def categorical_column_with_vocabulary_file(
    key: str,
    vocabulary_file: files.PathLike,
    vocabulary_size: int | None = None,
    dtype: Any = str,
    default_value: int | None = None,
    num_oov_buckets: int = 0,
) -> CategoricalColumn:
    """A feature whose ids are line numbers in a file, from 0. The file is read now.

    `vocabulary_size` keeps only the first lines. The other arguments are those of
    `categorical_column_with_vocabulary_list`.
    """
    check_int("vocabulary_size", vocabulary_size, optional=True)
    integers = kind_of(_dtype(key, dtype, "text", "integers")) == "integers"
    vocabulary = read_vocabulary(vocabulary_file, vocabulary_size, integers=integers)
    default = -1 if default_value is None else default_value
    return categorical_column_with_vocabulary_list(key, vocabulary, dtype, default, num_oov_buckets)


def crossed_column(
    keys: Sequence[str | CategoricalColumn], hash_bucket_size: int, hash_key: int | None = None
) -> CategoricalColumn:
    """Each combination of one value from every key, hashed into `hash_bucket_size` ids.

    Args:
        keys: Two or more names of raw features, or categorical columns other than hashed and
            weighted ones.
        hash_bucket_size: The number of ids.
        hash_key: Seeds the hash.
    """
    check_int("hash_bucket_size", hash_bucket_size)
    check_int("hash_key", hash_key, None, optional=True)
    if not isinstance(keys, (list, tuple)) or len(keys) < 2:
        raise ConfigError(f"crossed_column takes a list of two or more keys, but got {keys!r}.")
    flat: list[str | CategoricalColumn] = []
    for key in keys:
        if isinstance(key, columns.HashedColumn):
            raise ConfigError(
                f"The hashed column {key.name!r} cannot be crossed, since hashing twice only adds "
                f"collisions. Cross the raw feature: write {key.name!r} as the key."
            )
        if isinstance(key, columns.WeightedColumn):
            raise ConfigError(f"A cross has no weights, so it cannot take {key.name!r}.")
        if not isinstance(key, str):
            _check_categorical("crossed_column", key)
            _refuse_sequence("crossed_column", key)
            _refuse_dynamic(
                "crossed_column", key, "Cross the raw feature: write its name as the key."
            )
        flat += key.keys if isinstance(key, columns.CrossedColumn) else [key]
    seed = int(hash_key or hashing.DEFAULT_CROSS_KEY) % 2**64
    return columns.CrossedColumn(tuple(flat), int(hash_bucket_size), seed)


def weighted_categorical_column(
    categorical_column: CategoricalColumn, weight_feature_key: str, dtype: Any = torch.float32
) -> CategoricalColumn:
    """A categorical column whose values are weighted by the matching values of a feature."""
    _check_categorical("weighted_categorical_column", categorical_column)
    _refuse_sequence("weighted_categorical_column", categorical_column)
    _check_key(weight_feature_key)
    name = _dtype(weight_feature_key, dtype, "integers", "floats")
    return columns.WeightedColumn(categorical_column, weight_feature_key, name)


def indicator_column(categorical_column: CategoricalColumn) -> FeatureColumn:
    """How often each id occurs in a row, or the sum of its weights: one-hot, for a single value."""
    _check_categorical("indicator_column", categorical_column)
    _refuse_dynamic("indicator_column", categorical_column, "Use embedding_column.")
    return columns.IndicatorColumn(categorical_column)


def embedding_column(
    categorical_column: CategoricalColumn,
    dimension: int,
    combiner: str = "mean",
    initializer: Initializer | None = None,
    *,
    max_norm: float | None = None,
    trainable: bool = True,
) -> FeatureColumn:
    """A learned vector for each id, combined over a row's ids. A row with none gets zeros.

    Args:
        categorical_column: Gives the ids.
        dimension: The length of a vector.
        combiner: Divides the weighted sum by the sum of the weights (`"mean"`), by the root of the
            sum of their squares (`"sqrtn"`), or by nothing (`"sum"`).
        initializer: The vectors, as `[num_buckets, dimension]` values, or a function that fills a
            block of them in place. By default a truncated normal of deviation `dimension ** -0.5`.
        max_norm: Scales longer vectors down to this length, before they are combined.
        trainable: Whether training changes the vectors.
    """
    _check_categorical("embedding_column", categorical_column)
    check_choice("combiner", combiner, COMBINERS)
    name = f"{categorical_column.name}_embedding"
    vectors = _vectors(name, [categorical_column], dimension, initializer, max_norm, trainable)
    return columns.EmbeddingColumn(categorical_column, vectors, combiner)


def shared_embeddings(
    categorical_columns: Sequence[CategoricalColumn],
    dimension: int,
    combiner: str = "mean",
    initializer: Initializer | None = None,
    shared_embedding_collection_name: str | None = None,
    *,
    max_norm: float | None = None,
    trainable: bool = True,
) -> list[FeatureColumn]:
    """An `embedding_column` for each of several columns, all with the same vectors.

    They go into one layer together. If some are sequences, that is a `SequenceFeatures`, and the
    others are its `context_columns`. `shared_embedding_collection_name` names their table.
    """
    check_choice("combiner", combiner, COMBINERS)
    if not isinstance(categorical_columns, (list, tuple)) or not categorical_columns:
        raise ConfigError(
            f"shared_embeddings takes a list of columns, but got {categorical_columns!r}."
        )
    for column in categorical_columns:
        _check_categorical("shared_embeddings", column)
    dynamic = map(columns.dynamic_ids_of, categorical_columns)
    if len({own and (kind_of(own.dtype), own.policy) for own in dynamic}) > 1:
        raise ConfigError(
            "Columns that share vectors with one of dynamic ids must all have dynamic ids, and "
            "the same dtype, min_count, steps_to_live and max_rows."
        )
    if len({column.num_buckets for column in categorical_columns}) > 1:
        sizes = listing(f"{c.name!r} has {c.num_buckets}" for c in categorical_columns)
        raise ConfigError(f"Columns that share vectors need equally many ids, but {sizes}.")
    names = sorted(column.name for column in categorical_columns)
    name = shared_embedding_collection_name or "_".join([*names, "shared_embedding"])
    vectors = _vectors(name, categorical_columns, dimension, initializer, max_norm, trainable)
    return [columns.EmbeddingColumn(c, vectors, combiner, True) for c in categorical_columns]


def _vectors(
    name: str,
    readers: Sequence[CategoricalColumn],
    dimension: int,
    initializer: Any,
    max_norm: float | None,
    trainable: bool,
) -> columns.EmbeddingSpec:
    check_int("dimension", dimension)
    check_number("max_norm", max_norm, optional=True)
    shape = (readers[0].num_buckets, int(dimension))
    if isinstance(initializer, (torch.Tensor, np.ndarray, list)):
        _refuse_dynamic("An array as the initializer", readers[0], "Use warm_start_from.")
        initializer = torch.as_tensor(initializer, dtype=torch.float32).detach()
        if initializer.shape != shape:
            raise ConfigError(
                f"The initializer of {name!r} must have shape {shape}, one vector for each id, "
                f"but has shape {tuple(initializer.shape)}."
            )
    elif initializer is not None and not callable(initializer):
        raise ConfigTypeError(
            f"The initializer of {name!r} must be an array of vectors, or a function such as "
            f"torch.nn.init.normal_, but is {initializer!r}."
        )
    return columns.EmbeddingSpec(name, *shape, initializer, max_norm, bool(trainable), len(readers))


def _check_key(key: object) -> None:
    if not isinstance(key, str) or not key:
        raise ConfigError(f"A column's key is the name of a feature, but this one is {key!r}.")


def _check_categorical(function: str, column: object) -> None:
    if not isinstance(column, CategoricalColumn):
        what = f"the column {column.name!r}" if isinstance(column, FeatureColumn) else repr(column)
        raise ConfigError(
            f"{function} takes a categorical column, but got {what}. Make one with "
            "bucketized_column, crossed_column or a categorical_column_with_* function."
        )


def _refuse_sequence(function: str, column: CategoricalColumn) -> None:
    if is_sequence(column):
        raise ConfigError(
            f"{function} cannot take the sequence column {column.name!r}. Give that to "
            "embedding_column, shared_embeddings or indicator_column."
        )


def _refuse_dynamic(what: str, column: CategoricalColumn, fix: str) -> None:
    if columns.dynamic_ids_of(column):
        raise ConfigError(
            f"{what} needs a fixed number of ids, but {column.name!r} has dynamic ones. {fix}"
        )


def _dtype(key: str, dtype: Any, *kinds: str) -> str:
    name = "string" if as_dtype(dtype) is str else dtype_name(as_dtype(dtype))  # as it is stored
    if kind_of(name) not in kinds:
        raise ConfigError(
            f"The column for {key!r} takes {' or '.join(kinds)}, so its dtype cannot be {name}."
        )
    return name
