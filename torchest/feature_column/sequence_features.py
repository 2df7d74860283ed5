"""`SequenceFeatures`: the module that turns sequence columns into a padded tensor."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from torchest.core.errors import ConfigError
from torchest.feature_column import lookups
from torchest.feature_column.columns import (
    EmbeddingColumn,
    FeatureColumn,
    IndicatorColumn,
    dynamic_ids_of,
)
from torchest.feature_column.feature_layer import FeatureLayer, Rows
from torchest.feature_column.sequence_blocks import SequenceBlock
from torchest.feature_column.sequence_columns import SequenceNumericColumn
from torchest.feature_column.sequence_layout import SequenceLayout


class SequenceFeatures(FeatureLayer):
    """The values of sequence columns side by side at each step, sorted by the columns' names.

    Args:
        feature_columns: Sequence numeric columns, and embeddings and indicators of sequence
            categorical columns.
        context_columns: Embeddings that are not sequences, for `context`. List here those that
            `shared_embeddings` made together with a sequence column, so that one table serves both.
        sparse: As for `DenseFeatures`.

    Attributes:
        out_features: The width of a step.
        spans: Where each column is in a step, by name.
        context_features: The width of the output of `context`.
        context_spans: Where each context column is in that output, by name.
    """

    def __init__(
        self,
        feature_columns: Iterable[FeatureColumn],
        context_columns: Iterable[FeatureColumn] = (),
        *,
        sparse: bool = True,
    ) -> None:
        layout = SequenceLayout(feature_columns, context_columns)
        columns = sorted([*layout.columns, *layout.context], key=lambda column: column.name)
        super().__init__(columns, layout.blocks)
        self.layout, self.spans, self.context_spans = layout, layout.spans, layout.context_spans
        self.out_features = max(span.stop for span in self.spans.values())
        self.context_features = max((span.stop for span in self.context_spans.values()), default=0)
        self.tables = nn.ModuleDict()
        for column in layout.embedded:
            if (name := lookups.table_name(column.vectors.name)) not in self.tables:
                self.tables[name] = _make_table(column, sparse)
        self._dynamic = {column.name for column in layout.embedded if dynamic_ids_of(column)}

    def forward(self, features: Mapping[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
        """A padded `[rows, steps, out_features]` tensor, and the int64 length of each row.

        `steps` depends on the other rows at hand, so mask whatever lies beyond a row's length.
        """
        (leaves,) = self.encoded(features, slice(1))
        mask, pieces = leaves["mask"], []
        for number, column in enumerate(self.layout.columns):
            if isinstance(column, (EmbeddingColumn, IndicatorColumn)):
                own = (leaves[f"{name}{number}"] for name in ("ids", "weights", "steps"))
                pieces.append(self._by_step(column, mask, *own))
            else:
                pieces.append(leaves[f"values{number}"])
        return torch.cat(pieces, 2), mask.sum(1)

    def context(self, features: Mapping[str, Any]) -> torch.Tensor:
        """The `context_columns` side by side, sorted by name: `[rows, context_features]`."""
        if not self.layout.context:
            raise ConfigError("This SequenceFeatures has no context. Give it context_columns.")
        pieces = []
        encoded = self.encoded(features, slice(1, None))
        for column, leaves in zip(self.layout.context, encoded, strict=True):
            pieces.append(self._add_up(column, **leaves))
        return torch.cat(pieces, 1)

    def _add_up(self, column: EmbeddingColumn, **leaves: torch.Tensor) -> torch.Tensor:
        add_up: Any = lookups.sum_dynamic if column.name in self._dynamic else lookups.sum_rows
        table = self.tables[lookups.table_name(column.vectors.name)]
        return add_up(table, column.vectors.max_norm, **leaves)

    def _by_step(
        self,
        column: EmbeddingColumn | IndicatorColumn,
        mask: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        steps: torch.Tensor,
    ) -> torch.Tensor:
        rows, width = mask.shape
        if isinstance(column, IndicatorColumn):
            size = column.categorical_column.num_buckets
            places = steps * size + ids.clamp(max=size - 1)  # the padding adds its weight of 0
            counts = weights.new_zeros(rows, width * size).scatter_add_(1, places, weights)
            return counts.view(rows, width, size)
        size = column.vectors.dimension
        found = self._add_up(column, ids=ids.reshape(-1, 1), weights=weights.reshape(-1, 1))
        cells = steps + torch.arange(rows, device=steps.device)[:, None] * width
        sums = found.new_zeros(rows * width, size).index_add_(0, cells.flatten(), found)
        return sums.view(rows, width, size)

    def weight_rows(self) -> dict[str, Rows]:
        """Where the vectors of each embedding column are, by the column's name."""
        return {
            column.name: Rows(
                f"tables.{lookups.table_name(column.vectors.name)}.weight",
                slice(0, column.vectors.count),
            )
            for column in self.layout.embedded
        }

    def extra_repr(self) -> str:
        return ", ".join([*self.spans, *self.context_spans])


def step_leaves(model: nn.Module) -> dict[str, list[str]]:
    """The encoded features whose second axis is steps, each with the raw ones that size it."""
    return {
        f"{key}/{leaf}": [column.name for column in block.columns]
        for key, block in _sequence_blocks(model).items()
        for leaf in block.step_leaves
    }


def step_sizes(model: nn.Module) -> dict[str, int]:
    """How many numbers make one step, for each raw feature that is a sequence of numbers."""
    parts = (part for block in _sequence_blocks(model).values() for part in block.parts)
    return {p.name: p.source_column.width for p in parts if isinstance(p, SequenceNumericColumn)}


def _sequence_blocks(model: nn.Module) -> dict[str, SequenceBlock]:
    layers = (layer for layer in model.modules() if isinstance(layer, SequenceFeatures))
    return {k: own for layer in layers for k, own in layer.blocks if isinstance(own, SequenceBlock)}


def _make_table(column: EmbeddingColumn, sparse: bool) -> nn.Module:
    vectors = column.vectors
    if not dynamic_ids_of(column):
        return lookups.make_table(vectors.count, vectors, sparse)
    table = lookups.make_dynamic_table(column, vectors.dimension, lookups.initializer_of(vectors))
    return table.requires_grad_(vectors.trainable)
