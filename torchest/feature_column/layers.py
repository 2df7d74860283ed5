"""The modules that turn features into a model's input, or straight into logits."""

import itertools
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any

import torch
from torch import nn

from torchest.core.checks import check_int
from torchest.feature_column.blocks import CategoricalBlock, DynamicBlock, NumericBlock
from torchest.feature_column.columns import FeatureColumn
from torchest.feature_column.feature_layer import FeatureLayer, Rows
from torchest.feature_column.lookups import (
    initializer_of,
    make_dynamic_table,
    make_table,
    sum_dynamic,
    sum_rows,
    table_name,
)
from torchest.feature_column.table_layout import DenseLayout, LinearLayout
from torchest.nn.embedding import EmbeddingBag


class DenseFeatures(FeatureLayer):
    """The values of dense columns side by side, sorted by the columns' names.

    Args:
        feature_columns: Numeric, bucketized, indicator and embedding columns.
        sparse: Whether embeddings have sparse gradients, and are sharded on parameter servers.
            Pass False for an optimizer that needs dense ones, such as `torch.optim.Adam`.

    Attributes:
        out_features: The width of the output.
        spans: Where each column is in the output, by name.
        layout: How the columns are packed into blocks and tables.
    """

    def __init__(self, feature_columns: Iterable[FeatureColumn], *, sparse: bool = True) -> None:
        layout = DenseLayout(feature_columns)
        super().__init__(layout.columns, layout.blocks)
        self.layout, self.spans = layout, layout.spans
        self.out_features = sum(sum(source.widths.values()) for source in layout.sources)
        self.tables = nn.ModuleDict()
        for block, _, spec in layout.sources:
            if spec is None or (name := table_name(spec.name)) in self.tables:
                continue
            if isinstance(block, CategoricalBlock):
                self.tables[name] = make_table(block.padding, spec, sparse)
            elif isinstance(block, DynamicBlock):
                table = make_dynamic_table(block.column, spec.dimension, initializer_of(spec))
                self.tables[name] = table.requires_grad_(spec.trainable)
        self._order, self._sizes = _concat_plan(layout)

    def forward(
        self,
        features: Mapping[str, Any],
        cols_to_output_tensors: MutableMapping[FeatureColumn, torch.Tensor] | None = None,
    ) -> torch.Tensor:
        """A `[rows, out_features]` tensor. `cols_to_output_tensors` is given each column's part."""
        pieces = []
        sources = zip(self.layout.sources, self.encoded(features), self._sizes, strict=True)
        for source, leaves, sizes in sources:
            if isinstance(source.block, NumericBlock):
                values = leaves["values"]
            elif (spec := source.vectors) is not None:
                add_up: Any = sum_dynamic if isinstance(source.block, DynamicBlock) else sum_rows
                values = add_up(self.tables[table_name(spec.name)], spec.max_norm, **leaves)
            elif isinstance(source.block, CategoricalBlock):
                values = self._count(source.block, **leaves)
            pieces.append(values.split_with_sizes(sizes, 1) if len(sizes) > 1 else (values,))
        output = torch.cat([pieces[source][run] for source, run in self._order], 1)
        if cols_to_output_tensors is not None:
            for column in self.columns:
                cols_to_output_tensors[column] = output[:, self.spans[column.name]]
        return output

    def _count(
        self, block: CategoricalBlock, ids: torch.Tensor, weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        shape, dtype = (ids.shape[0], block.padding + 1), self._device_and_dtype.dtype
        counts = ids.new_zeros(shape, dtype=dtype)
        weights = counts.new_ones(ids.shape) if weights is None else weights
        return counts.scatter_add_(1, ids, weights)[:, :-1]

    def weight_rows(self) -> dict[str, Rows]:
        """Where the vectors of each embedding column are, by the column's name."""
        found: dict[str, Rows] = {}
        for source in self.layout.sources:
            if source.vectors is not None and not isinstance(source.block, NumericBlock):
                parameter = f"tables.{table_name(source.vectors.name)}.weight"
                found.update(zip(source.widths, _rows(parameter, source.block), strict=True))
        return found

    def extra_repr(self) -> str:
        return ", ".join(self.spans)


def _concat_plan(layout: DenseLayout) -> tuple[list[tuple[int, int]], list[list[int]]]:
    """Plans how to concatenate the blocks' outputs in name order, with the fewest splits.

    Returns the (source, piece) pairs in the output's order, and the sizes of each source's pieces.
    """
    owner = {name: i for i, source in enumerate(layout.sources) for name in source.widths}
    order: list[tuple[int, int]] = []
    sizes: list[list[int]] = [[] for _ in layout.sources]
    for i, names in itertools.groupby(layout.spans, owner.__getitem__):
        order.append((i, len(sizes[i])))
        sizes[i].append(sum(layout.sources[i].widths[name] for name in names))
    return order, sizes


def _rows(parameter: str, block: CategoricalBlock | DynamicBlock) -> list[Rows]:
    if isinstance(block, DynamicBlock):
        return [Rows(parameter, slice(0, 0))]
    stops = (bag.first_row + bag.column.num_buckets for bag in block.bags)
    return [Rows(parameter, slice(b.first_row, s)) for b, s in zip(block.bags, stops, strict=True)]


class LinearModel(FeatureLayer):
    """A weighted sum of the columns, plus a bias. All weights start at zero.

    Args:
        feature_columns: Columns of any kind. The categorical ones share one table, except for
            those of dynamic ids.
        units: The width of the output.
        sparse_combiner: How to combine a row's ids within a column; see `embedding_column`.
        sparse: As for `DenseFeatures`.
    """

    def __init__(
        self,
        feature_columns: Iterable[FeatureColumn],
        units: int = 1,
        sparse_combiner: str = "sum",
        *,
        sparse: bool = True,
    ) -> None:
        check_int("units", units)
        layout = LinearLayout(feature_columns, sparse_combiner)
        blocks = layout.categorical_blocks
        columns = [column for block in blocks for column in block.columns]
        super().__init__(columns, blocks, sparse_combiner=sparse_combiner)
        self._bags = layout.bags
        self.bias = nn.Parameter(torch.zeros(units))
        self.table = self.dense = None
        if layout.bags:
            self.table = EmbeddingBag(
                layout.bags.padding + 1,
                units,
                mode="sum",
                padding_idx=layout.bags.padding,
                initializer=nn.init.zeros_,
                sparse=sparse,
            )
        self._dynamic = {own.column.name: own for own in layout.dynamic}
        if layout.dynamic:
            self.tables = nn.ModuleDict(
                {
                    table_name(name): make_dynamic_table(block.column, units, nn.init.zeros_)
                    for name, block in self._dynamic.items()
                }
            )
        if layout.dense:
            self.dense = DenseFeatures(layout.dense, sparse=sparse)
            self.dense.refuses_non_finite = True
            self.kernel = nn.Parameter(torch.zeros(self.dense.out_features, units))

    def forward(self, features: Mapping[str, Any]) -> torch.Tensor:
        """A `[rows, units]` tensor."""
        output: torch.Tensor = self.bias
        if self.dense is not None:
            output = torch.addmm(output, self.dense(features), self.kernel)
        encoded = iter(self.encoded(features) if self.blocks else ())
        if self.table is not None:
            output = output + sum_rows(self.table, None, **next(encoded))
        for table in self.tables.values() if self._dynamic else ():
            output = output + sum_dynamic(table, None, **next(encoded))
        return output

    def weight_rows(self) -> dict[str, Rows]:
        """Where the `[ids or width, units]` weights of each column are, by the column's name."""
        spans = self.dense.spans if self.dense is not None else {}
        found = {name: Rows("kernel", span) for name, span in spans.items()}
        if self._bags is not None:
            names = (column.name for column in self._bags.columns)
            found.update(zip(names, _rows("table.weight", self._bags), strict=True))
        for name, block in self._dynamic.items():
            (found[name],) = _rows(f"tables.{table_name(name)}.weight", block)
        return dict(sorted(found.items()))
