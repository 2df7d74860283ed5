"""How a layer's columns are arranged into blocks and tables. No weights are made here."""

import collections
import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from torchest.core.checks import check_choice
from torchest.core.errors import ConfigError, ConfigTypeError
from torchest.feature_column.blocks import Bag, Block, CategoricalBlock, DynamicBlock, NumericBlock
from torchest.feature_column.builders import COMBINERS
from torchest.feature_column.columns import (
    BucketizedColumn,
    CategoricalColumn,
    EmbeddingColumn,
    EmbeddingSpec,
    FeatureColumn,
    IndicatorColumn,
    NumericColumn,
    dynamic_ids_of,
)
from torchest.feature_column.sequence_columns import is_sequence


def as_columns(feature_columns: Iterable[FeatureColumn] | FeatureColumn) -> list[FeatureColumn]:
    """`feature_columns` as a list. Raises if an item is not a column."""
    if isinstance(feature_columns, FeatureColumn):
        return [feature_columns]
    many = isinstance(feature_columns, Iterable) and not isinstance(feature_columns, (str, Mapping))
    columns = list(feature_columns) if many else [feature_columns]
    for column in columns:
        if not isinstance(column, FeatureColumn):
            raise ConfigTypeError(
                f"Expected a list of columns from te.feature_column, but found {column!r}."
            )
    return columns  # type: ignore[return-value]


def by_name(feature_columns: Iterable[FeatureColumn]) -> list[FeatureColumn]:
    """The columns, sorted. There must be some, and their names must differ."""
    columns = sorted(as_columns(feature_columns), key=lambda column: column.name)
    if not columns:
        raise ConfigError("feature_columns is empty. Give at least one column.")
    for first, second in itertools.pairwise(columns):
        if first.name == second.name:
            raise ConfigError(
                f"Two columns are named {first.name!r}. Remove one, or copy its feature to "
                "another key."
            )
    return columns


def _without_sequences(columns: list[FeatureColumn]) -> list[FeatureColumn]:
    for column in filter(is_sequence, columns):
        raise ConfigError(
            f"{column.name!r} is a sequence column, which DenseFeatures, LinearModel and the "
            "ready-made estimators cannot take. Give it to a SequenceFeatures in a model of your "
            "own. To ignore the order of its values, use the function without sequence_."
        )
    return columns


def stacked(sizes: Iterable[int]) -> list[slice]:
    """Where parts of these sizes lie when each follows the one before."""
    edges = itertools.accumulate(sizes, initial=0)
    return list(itertools.starmap(slice, itertools.pairwise(edges)))


def _one_table(
    columns: list[CategoricalColumn], combiner: str, *, strict: bool
) -> CategoricalBlock:
    rows = stacked(column.num_buckets for column in columns)
    bags = (Bag(column, own.start, combiner) for column, own in zip(columns, rows, strict=True))
    return CategoricalBlock(tuple(bags), rows[-1].stop, strict=strict)


class BlockOutput(NamedTuple):
    """A block, and the dense columns whose values it yields, side by side.

    Attributes:
        vectors: For embedding columns, the spec of the first embedding in their table.
    """

    block: Block
    widths: dict[str, int]
    vectors: EmbeddingSpec | None = None


class DenseLayout:
    """The columns of a `DenseFeatures`.

    Attributes:
        columns: The columns, sorted by name.
        sources: One for the numbers, one for the indicators, one for each embedding table of a
            fixed size, and one for each column of dynamic ids.
        spans: Where each column is in the output, by name.
    """

    def __init__(self, feature_columns: Iterable[FeatureColumn]) -> None:
        self.columns = _without_sequences(by_name(feature_columns))
        numeric: list[NumericColumn] = []
        counted: dict[str, CategoricalColumn] = {}
        tables: dict[object, list[EmbeddingColumn]] = collections.defaultdict(list)
        for column in self.columns:
            if isinstance(column, NumericColumn):
                numeric.append(column)
            elif isinstance(column, BucketizedColumn):
                counted[column.name] = column
            elif isinstance(column, IndicatorColumn):
                counted[column.name] = column.categorical_column
            elif isinstance(column, EmbeddingColumn):
                tables[_table_kind(column.vectors)].append(column)
            else:
                raise ConfigError(
                    f"The column {column.name!r} is categorical, and a dense layer needs numbers. "
                    "Wrap it in embedding_column or indicator_column."
                )
        check_table_names({column.vectors for columns in tables.values() for column in columns})
        self.sources = [source for columns in tables.values() for source in _embedded(columns)]
        if numeric:
            widths = {column.name: column.width for column in numeric}
            self.sources.append(BlockOutput(NumericBlock(tuple(numeric)), widths))
        if counted:
            block = _one_table(list(counted.values()), "sum", strict=False)
            widths = {name: column.num_buckets for name, column in counted.items()}
            self.sources.append(BlockOutput(block, widths))
        widths = dict(sorted(item for source in self.sources for item in source.widths.items()))
        self.spans = dict(zip(widths, stacked(widths.values()), strict=True))
        self.blocks = [source.block for source in self.sources]


def check_table_names(tables: set[EmbeddingSpec]) -> None:
    """Refuses tables that would have one name."""
    for name, count in collections.Counter(vectors.name for vectors in tables).items():
        if count > 1:
            raise ConfigError(
                f"{count} groups of embeddings are named {name!r}. Give each its own "
                "shared_embedding_collection_name, or make all their columns in one call of "
                "shared_embeddings, so that they share their vectors."
            )


def _table_kind(vectors: EmbeddingSpec) -> object:
    """Embeddings with the same key share one table, so one lookup serves all their columns."""
    if vectors.initializer is not None or not vectors.count:  # as dynamic ids have
        return vectors
    return vectors.dimension, vectors.max_norm, vectors.trainable


def check_readers(columns: list[EmbeddingColumn]) -> None:
    """Refuses the embeddings of a layer if they share vectors with columns that it lacks."""
    for vectors, count in collections.Counter(column.vectors for column in columns).items():
        if count != vectors.readers:
            raise ConfigError(
                f"{vectors.readers} columns share the vectors {vectors.name!r}, but this layer has "
                f"{count} of them, and layers do not share weights. Give one layer all of them, "
                "and take their outputs apart with cols_to_output_tensors. If some are sequences, "
                "give the others to their SequenceFeatures as context_columns."
            )


def _embedded(columns: list[EmbeddingColumn]) -> list[BlockOutput]:
    check_readers(columns)
    readers = list(dict.fromkeys(column.vectors for column in columns))
    if dynamic_ids_of(columns[0]):
        return [
            BlockOutput(
                DynamicBlock(c.categorical_column, c.combiner),
                {c.name: c.vectors.dimension},
                c.vectors,
            )
            for c in columns
        ]
    rows = dict(zip(readers, stacked(vectors.count for vectors in readers), strict=True))
    bags = tuple(Bag(c.categorical_column, rows[c.vectors].start, c.combiner) for c in columns)
    block = CategoricalBlock(bags, sum(vectors.count for vectors in readers), apart=len(bags) > 1)
    return [BlockOutput(block, {c.name: c.vectors.dimension for c in columns}, columns[0].vectors)]


class LinearLayout:
    """The columns of a `LinearModel`.

    Attributes:
        bags: The categorical columns of a fixed size, all in one table, if there are any.
        dynamic: Those of dynamic ids, which have a table each.
        dense: The other columns.
    """

    def __init__(self, feature_columns: Iterable[FeatureColumn], sparse_combiner: str) -> None:
        check_choice("sparse_combiner", sparse_combiner, COMBINERS)
        columns = _without_sequences(by_name(feature_columns))
        categorical = [column for column in columns if isinstance(column, CategoricalColumn)]
        self.dense = [column for column in columns if not isinstance(column, CategoricalColumn)]
        self.dynamic = [DynamicBlock(c, sparse_combiner) for c in categorical if dynamic_ids_of(c)]
        fixed = [column for column in categorical if not dynamic_ids_of(column)]
        self.bags = _one_table(fixed, sparse_combiner, strict=True) if fixed else None

    @property
    def categorical_blocks(self) -> list[Block]:
        """`bags`, and then `dynamic`."""
        return [self.bags, *self.dynamic] if self.bags else [*self.dynamic]

    @property
    def blocks(self) -> list[Block]:
        """All that has to be encoded for the layer."""
        dense = DenseLayout(self.dense).blocks if self.dense else []
        return [*self.categorical_blocks, *dense]
