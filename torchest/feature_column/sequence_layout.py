"""How the columns of a `SequenceFeatures` are arranged into blocks. No weights are made here."""

from collections.abc import Iterable

from torchest.core.errors import ConfigError
from torchest.feature_column.blocks import Bag, CategoricalBlock, DynamicBlock
from torchest.feature_column.columns import (
    EmbeddingColumn,
    FeatureColumn,
    IndicatorColumn,
    dynamic_ids_of,
)
from torchest.feature_column.sequence_blocks import AnyBlock, SequenceBlock, StepBag
from torchest.feature_column.sequence_columns import (
    SequenceColumn,
    SequenceNumericColumn,
    is_sequence,
)
from torchest.feature_column.table_layout import (
    as_columns,
    by_name,
    check_readers,
    check_table_names,
    stacked,
)


class SequenceLayout:
    """The columns of a `SequenceFeatures`.

    Attributes:
        columns: The sequence columns, sorted by name.
        context: The context columns, sorted by name.
        embedded: The embedding columns among both.
        blocks: One for all of `columns`, and then one for each of `context`.
        spans: Where each of `columns` is on the output's last axis, by name.
        context_spans: The same for `context`.
    """

    def __init__(
        self, feature_columns: Iterable[FeatureColumn], context_columns: Iterable[FeatureColumn]
    ) -> None:
        self.columns = by_name(feature_columns)
        context = as_columns(context_columns)
        self.context = list(map(_checked_context, by_name(context))) if context else []
        steps = SequenceBlock(tuple(map(_part, self.columns)))
        self.blocks: list[AnyBlock] = [steps, *map(_context_block, self.context)]
        both = by_name([*self.columns, *self.context])
        self.embedded = [column for column in both if isinstance(column, EmbeddingColumn)]
        check_table_names({column.vectors for column in self.embedded})
        check_readers(self.embedded)
        self.spans, self.context_spans = _spans(self.columns), _spans(self.context)


def _part(column: FeatureColumn) -> StepBag | SequenceNumericColumn:
    if not is_sequence(column):
        raise ConfigError(
            f"SequenceFeatures takes sequence columns, and {column.name!r} is not one. Make it "
            "with a sequence_* function, or give it to DenseFeatures. If it shares its vectors "
            "with a sequence column, list it in context_columns."
        )
    if isinstance(column, SequenceNumericColumn):
        return column
    if not isinstance(column, (EmbeddingColumn, IndicatorColumn)):
        raise ConfigError(
            f"The column {column.name!r} is categorical, and SequenceFeatures needs numbers. "
            "Wrap it in embedding_column or indicator_column."
        )
    assert isinstance(column.categorical_column, SequenceColumn)
    if isinstance(column, IndicatorColumn):
        return StepBag(column.categorical_column, "sum", strict=False)
    return StepBag(column.categorical_column, column.combiner, strict=True)


def _checked_context(column: FeatureColumn) -> EmbeddingColumn:
    if is_sequence(column) or not isinstance(column, EmbeddingColumn):
        raise ConfigError(
            f"context_columns takes embeddings that are not sequences, and {column.name!r} is not "
            "one. Give a sequence column as one of feature_columns, and others to DenseFeatures."
        )
    return column


def _context_block(column: EmbeddingColumn) -> CategoricalBlock | DynamicBlock:
    if dynamic_ids_of(column):
        return DynamicBlock(column.categorical_column, column.combiner)
    bag = Bag(column.categorical_column, 0, column.combiner)
    return CategoricalBlock((bag,), column.vectors.count)


def _spans(columns: Iterable[FeatureColumn]) -> dict[str, slice]:
    widths = {column.name: _width(column) for column in columns}
    return dict(zip(widths, stacked(widths.values()), strict=True))


def _width(column: FeatureColumn) -> int:
    if isinstance(column, SequenceNumericColumn):
        return column.source_column.width
    if isinstance(column, IndicatorColumn):
        return column.categorical_column.num_buckets
    assert isinstance(column, EmbeddingColumn)
    return column.vectors.dimension
