"""The kinds of column: immutable descriptions that hold no weights.

`builders` checks the arguments and makes them. Their field names are part of the stored format of
a `FeatureEncoder`.
"""

import abc
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from torchest.core.errors import InputError
from torchest.core.flat import FlatText
from torchest.core.logs import warn_once
from torchest.data.features import Feature, FixedLenFeature, VarLenFeature
from torchest.feature_column import crossing, hashing
from torchest.feature_column.feature_types import FeatureType, kind_of
from torchest.feature_column.flat_vocabulary import FlatVocabulary
from torchest.feature_column.raw import PaddedValues, RawBatch, as_objects

FeatureSpecs = Iterator[tuple[str, Feature]]


class Ids(NamedTuple):
    """The ids of each row, padded: three arrays of shape `[rows, width]`."""

    ids: np.ndarray
    present: np.ndarray
    weights: np.ndarray | None = None


class FeatureColumn(abc.ABC):
    """A description of how raw features become a model's input."""

    @property
    @abc.abstractmethod
    def name(self) -> str:
        """TensorFlow's name for the column. Layers arrange their columns by it."""

    @abc.abstractmethod
    def needs(self) -> FeatureSpecs:
        """The parse spec: each raw feature that the column reads, as a `tf.Example` holds it."""

    def walk(self) -> Iterator["FeatureColumn"]:
        """This column, and each that it is made of."""
        yield self
        inner = (getattr(self, name, None) for name in ("categorical_column", "source_column"))
        for part in (*inner, *getattr(self, "keys", ())):
            if isinstance(part, FeatureColumn):
                yield from part.walk()


class CategoricalColumn(FeatureColumn):
    """A column that gives each row any number of ids, which are meant to be below `num_buckets`."""

    num_buckets: int

    def ids(self, raw: RawBatch) -> Ids:
        """The column's ids for a batch."""
        return raw.cached(id(self), self._find_ids)

    @abc.abstractmethod
    def _find_ids(self, raw: RawBatch) -> Ids: ...


@dataclass(frozen=True)
class NumericColumn(FeatureColumn):
    """See `numeric_column`."""

    key: str
    shape: tuple[int, ...]
    default_value: Any
    dtype: str
    normalizer_fn: Callable[[torch.Tensor], torch.Tensor] | None

    @property
    def name(self) -> str:
        return self.key

    @property
    def width(self) -> int:
        """How many numbers a row has."""
        return math.prod(self.shape)

    @property
    def normalizer_dtype(self) -> torch.dtype:
        """What `normalizer_fn` is given: float32 would round a timestamp before it is shifted."""
        return torch.float32 if self.dtype == "float32" else torch.float64

    def needs(self) -> FeatureSpecs:
        yield self.key, FixedLenFeature(self.shape, self.dtype, self.default_value)

    def values(self, raw: RawBatch) -> torch.Tensor:
        """The column's numbers for a batch: float32 of shape `[rows, width]`."""
        return raw.cached(id(self), self._find_values)

    def _find_values(self, raw: RawBatch) -> torch.Tensor:
        values = raw.numbers(self.key)
        rows = values.shape[0]
        if values.numel() != rows * self.width:
            raise InputError(
                f"Feature {self.key!r} has rows of shape {tuple(values.shape[1:])}, but its column "
                f"has shape {self.shape}. Fix the input, or numeric_column's shape."
            )
        if self.normalizer_fn is not None:
            given = values.reshape(rows, *self.shape).to(self.normalizer_dtype, copy=True)
            values = self.normalizer_fn(given)
            if not isinstance(values, torch.Tensor) or values.numel() != given.numel():
                raise InputError(
                    f"The normalizer_fn of {self.key!r} must return a tensor of the shape that it "
                    f"is given, {tuple(given.shape)}, but returned {values!r}."
                )
        return values.reshape(rows, self.width).float()


@dataclass(frozen=True)
class BucketizedColumn(CategoricalColumn):
    """See `bucketized_column`."""

    source_column: NumericColumn
    boundaries: tuple[float, ...]

    @property
    def name(self) -> str:
        return f"{self.source_column.name}_bucketized"

    @property
    def num_buckets(self) -> int:  # type: ignore[override]
        return (len(self.boundaries) + 1) * self.source_column.width

    def needs(self) -> FeatureSpecs:
        return self.source_column.needs()

    def _find_ids(self, raw: RawBatch) -> Ids:
        values = self.source_column.values(raw).numpy(force=True)
        if np.isnan(values).any():
            warn_once(
                __name__,
                f"Feature {self.source_column.key!r} has missing values (NaN), which "
                f"{self.name!r} counts into its highest bucket. To choose their bucket, fill "
                "them in with a reader's defaults= or with a normalizer_fn.",
            )
        ids = np.array(self.boundaries, np.float32).searchsorted(values, side="right")
        if self.source_column.normalizer_fn is None and (np.abs(values) >= 2**24).any():
            self._warn_if_rounding_decides(raw, ids)
        ids += np.arange(0, self.num_buckets, len(self.boundaries) + 1)
        return Ids(ids, np.ones(ids.shape, bool))

    def _warn_if_rounding_decides(self, raw: RawBatch, ids: np.ndarray) -> None:
        key = self.source_column.key
        given = raw.numbers(key).double().numpy(force=True).reshape(ids.shape)
        exact = np.array(self.boundaries, np.float64).searchsorted(given, side="right")
        if ((exact != ids) & (np.abs(given) >= 2**24)).any():
            warn_once(
                __name__,
                f"{self.name!r} compares in float32, as TensorFlow does, and that rounds values of "
                f"{key!r} across a boundary. Give the numeric column the dtype int64 or float64 "
                "and a normalizer_fn that shifts it toward 0, and shift the boundaries alike.",
            )


@dataclass(frozen=True)
class _KeyedColumn(CategoricalColumn):
    """A categorical column that reads one feature, of text or of integers."""

    key: str
    dtype: str

    @property
    def name(self) -> str:
        return self.key

    def needs(self) -> FeatureSpecs:
        yield self.key, VarLenFeature(self.dtype)

    def _find_ids(self, raw: RawBatch) -> Ids:
        cells = raw.categories(self.key, kind_of(self.dtype))
        return Ids(self._ids_of(cells, raw), cells.present)

    @abc.abstractmethod
    def _ids_of(self, cells: PaddedValues, raw: RawBatch) -> np.ndarray:
        """The id of each cell. Those of cells that are not present mean nothing."""


@dataclass(frozen=True)
class IdentityColumn(_KeyedColumn):
    """See `categorical_column_with_identity`."""

    num_buckets: int
    default_value: int | None

    def _ids_of(self, cells: PaddedValues, raw: RawBatch) -> np.ndarray:
        values = cells.values
        if self.default_value is None:
            return values
        return np.where((values < 0) | (values >= self.num_buckets), self.default_value, values)


@dataclass(frozen=True)
class HashedColumn(_KeyedColumn):
    """See `categorical_column_with_hash_bucket`."""

    num_buckets: int

    def _ids_of(self, cells: PaddedValues, raw: RawBatch) -> np.ndarray:
        return hashing.bucket(raw.hashes(self.key), self.num_buckets)


@dataclass(frozen=True)
class DynamicIdsColumn(_KeyedColumn):
    """See `categorical_column_with_dynamic_ids`. Any int64 is one of its ids."""

    min_count: int
    steps_to_live: int | None
    max_rows: int | None
    num_buckets = 0

    @property
    def policy(self) -> tuple[int, int | None, int | None]:
        """How its table admits and evicts ids."""
        return self.min_count, self.steps_to_live, self.max_rows

    def _ids_of(self, cells: PaddedValues, raw: RawBatch) -> np.ndarray:
        return raw.hashes(self.key).view(np.int64) if cells.kind == "text" else cells.values


def dynamic_ids_of(column: FeatureColumn) -> DynamicIdsColumn | None:
    """The column of dynamic ids that `column` is, or is made of."""
    return next((part for part in column.walk() if isinstance(part, DynamicIdsColumn)), None)


@dataclass(frozen=True)
class VocabularyColumn(_KeyedColumn):
    """See `categorical_column_with_vocabulary_list`."""

    vocabulary: tuple[str | int, ...] = field(repr=False)
    default_value: int
    num_oov_buckets: int

    @property
    def num_buckets(self) -> int:  # type: ignore[override]
        return len(self.vocabulary) + self.num_oov_buckets

    @functools.cached_property
    def _index(self) -> dict[Any, int]:
        return {word: number for number, word in enumerate(self.vocabulary)}

    @functools.cached_property
    def _trimmed(self) -> frozenset[str]:
        """The entries that have spaces around them, without those."""
        words = (word for word in self.vocabulary if isinstance(word, str))
        return frozenset(word.strip() for word in words if word != word.strip())

    @functools.cached_property
    def _flat_index(self) -> FlatVocabulary:
        return FlatVocabulary(self._index)

    def _ids_of(self, cells: PaddedValues, raw: RawBatch) -> np.ndarray:
        values, pending, *_ = cells
        if isinstance(values, FlatText):
            ids, unsure = self._flat_index.find(values, hashes := raw.hashes(self.key))
            ids, pending = np.where(ids < 0, self._unknown_ids(hashes), ids), pending & unsure
        else:
            ids = np.zeros(pending.shape, np.int64)
        if pending.any():
            ids[pending] = self._look_up(as_objects(values[pending]))
        return ids

    def _look_up(self, values: np.ndarray) -> np.ndarray:
        found = map(self._index.get, values.tolist(), itertools.repeat(-1))
        ids = np.fromiter(found, np.int64, len(values))
        if not (unknown := ids < 0).any():
            return ids
        if values.dtype == object:
            self._warn_if_spaces_differ(values[unknown].tolist())
        if self.num_oov_buckets:
            ids[unknown] = self._unknown_ids(hashing.fingerprints(values[unknown]))
        else:
            ids[unknown] = self.default_value
        return ids

    def _unknown_ids(self, hashes: np.ndarray) -> np.ndarray | int:
        if not self.num_oov_buckets:
            return self.default_value
        return len(self.vocabulary) + hashing.bucket(hashes, self.num_oov_buckets)

    def _warn_if_spaces_differ(self, unknown: list[str]) -> None:
        trimmed = set(map(str.strip, unknown))
        if not (self._index.keys().isdisjoint(trimmed) and self._trimmed.isdisjoint(trimmed)):
            warn_once(
                __name__,
                f"Feature {self.key!r} has values that count as unknown, but that differ from an "
                "entry of its vocabulary only in the spaces around them. Trim both or neither: a "
                "reader trims cells unless it has trim=False, and nothing else does.",
            )


@dataclass(frozen=True)
class CrossedColumn(CategoricalColumn):
    """See `crossed_column`. Nested crosses are already flattened in `keys`."""

    keys: tuple[str | CategoricalColumn, ...]
    num_buckets: int
    hash_key: int

    @property
    def name(self) -> str:
        return "_X_".join(sorted(key if isinstance(key, str) else key.name for key in self.keys))

    def needs(self) -> FeatureSpecs:
        for key in self.keys:
            yield from [(key, VarLenFeature(str))] if isinstance(key, str) else key.needs()

    def order(self, types: Mapping[str, FeatureType]) -> list[int]:
        """The order in which the keys are hashed. TensorFlow takes dense plain keys last."""
        dense = [isinstance(k, str) and k in types and not types[k].ragged for k in self.keys]
        return sorted(range(len(dense)), key=dense.__getitem__)

    def _find_ids(self, raw: RawBatch) -> Ids:
        parts = [_raw_ids(raw, key) if isinstance(key, str) else key.ids(raw) for key in self.keys]
        parts = [parts[place] for place in self.order(raw.types)]
        hashes = hashing.cross([part.ids.view(np.uint64) for part in parts], self.hash_key)
        present = functools.reduce(_both_present, [part.present for part in parts])
        return Ids(hashing.bucket(hashes, self.num_buckets), present)


def _raw_ids(raw: RawBatch, key: str) -> Ids:
    return raw.cached(("crossed", key), lambda _: Ids(*crossing.read_key(raw, key)))


def _both_present(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    pairs = left[:, :, None] & right[:, None, :]
    return pairs.reshape(len(left), left.shape[1] * right.shape[1])


@dataclass(frozen=True)
class WeightedColumn(CategoricalColumn):
    """See `weighted_categorical_column`."""

    categorical_column: CategoricalColumn
    weight_feature_key: str
    dtype: str

    @property
    def name(self) -> str:
        return f"{self.categorical_column.name}_weighted_by_{self.weight_feature_key}"

    @property
    def num_buckets(self) -> int:  # type: ignore[override]
        return self.categorical_column.num_buckets

    def needs(self) -> FeatureSpecs:
        yield from self.categorical_column.needs()
        yield self.weight_feature_key, VarLenFeature(self.dtype)

    def _find_ids(self, raw: RawBatch) -> Ids:
        ids, present, _ = self.categorical_column.ids(raw)
        if not present.any():
            return Ids(ids, present, np.zeros(ids.shape, np.float32))
        key, weights = self.weight_feature_key, raw.cells(self.weight_feature_key)
        kind = kind_of(self.dtype)
        if weights.kind != kind and not (weights.ragged and weights.kind == "integers"):
            raise InputError(
                f"Feature {key!r} holds {weights.kind}, but the weights of {self.name!r} must be "
                f"{kind}. Convert the feature, or change weighted_categorical_column's dtype."
            )
        if weights.values.shape != ids.shape or (present & ~weights.present).any():
            raise InputError(
                f"Feature {key!r} must hold one weight for each value of "
                f"{self.categorical_column.name!r}, in the same place, but their rows differ."
            )
        if not np.isfinite(weights.values[present]).all():
            raise InputError(
                f"Feature {key!r} holds NaN or infinity as a weight of {self.name!r}. Fill it in."
            )
        return Ids(ids, present, weights.values.astype(np.float32))


@dataclass(frozen=True)
class IndicatorColumn(FeatureColumn):
    """See `indicator_column`."""

    categorical_column: CategoricalColumn

    @property
    def name(self) -> str:
        return f"{self.categorical_column.name}_indicator"

    def needs(self) -> FeatureSpecs:
        return self.categorical_column.needs()


@dataclass(frozen=True, eq=False)
class EmbeddingSpec:
    """An embedding table's settings. Columns that hold the same object share their weights.

    Attributes:
        readers: How many columns were made to share them.
    """

    name: str
    count: int
    dimension: int
    initializer: Callable[[torch.Tensor], Any] | torch.Tensor | None = field(repr=False)
    max_norm: float | None
    trainable: bool
    readers: int = 1


@dataclass(frozen=True)
class EmbeddingColumn(FeatureColumn):
    """See `embedding_column` and `shared_embeddings`."""

    categorical_column: CategoricalColumn
    vectors: EmbeddingSpec
    combiner: str
    shared: bool = False

    @property
    def name(self) -> str:
        return f"{self.categorical_column.name}{'_shared' * self.shared}_embedding"

    def needs(self) -> FeatureSpecs:
        return self.categorical_column.needs()
