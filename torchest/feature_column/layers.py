"""The modules that turn features into a model's input, or straight into logits."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from torchest.core.checks import check_int
from torchest.core.whole_graph import is_traced
from torchest.feature_column.blocks import CategoricalBlock, DynamicBlock, NumericBlock
from torchest.feature_column.columns import (
    EmbeddingColumn,
    EmbeddingSpec,
    FeatureColumn,
    dynamic_ids_of,
)
from torchest.feature_column.feature_layer import FeatureLayer
from torchest.feature_column.table_layout import DenseLayout, LinearLayout
from torchest.nn.descriptions import RowRange
from torchest.nn.dynamic.dynamic_embedding import DynamicEmbedding
from torchest.nn.embedding import Embedding, EmbeddingBag


class Rows(NamedTuple):
    """Where a column's weights are: the `state_dict` key within its layer, and the rows there.

    The rows of a dynamic table have no numbers, so they are an empty slice.
    """

    parameter: str
    rows: slice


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
            if spec is None or (name := _table_name(spec.name)) in self.tables:
                continue
            if isinstance(block, CategoricalBlock):
                self.tables[name] = _make_table(block, spec, sparse)
            elif isinstance(block, DynamicBlock):
                table = _make_dynamic_table(block, spec.dimension, _initializer(spec))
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
                add_up: Any = _sum_dynamic if isinstance(source.block, DynamicBlock) else _sum_rows
                values = add_up(self.tables[_table_name(spec.name)], spec.max_norm, **leaves)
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
                parameter = f"tables.{_table_name(source.vectors.name)}.weight"
                found.update(zip(source.widths, _rows(parameter, source.block), strict=True))
        return found

    def named_rows(self) -> dict[str, RowRange]:
        names = {c.name: c.vectors.name for c in self.columns if isinstance(c, EmbeddingColumn)}
        return {names[n]: (key, r.start, r.stop) for n, (key, r) in self.weight_rows().items()}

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


def _table_name(name: str) -> str:
    name = name.replace(".", "%2E")  # a dot would read as a submodule
    return f"{name}_embedding" if hasattr(nn.ModuleDict, name) else name


def _rows(parameter: str, block: CategoricalBlock | DynamicBlock) -> list[Rows]:
    if isinstance(block, DynamicBlock):
        return [Rows(parameter, slice(0, 0))]
    stops = (bag.first_row + bag.column.num_buckets for bag in block.bags)
    return [Rows(parameter, slice(b.first_row, s)) for b, s in zip(block.bags, stops, strict=True)]


def _initializer(vectors: EmbeddingSpec) -> Any:
    if vectors.initializer is not None:
        return vectors.initializer
    std = vectors.dimension**-0.5
    return functools.partial(nn.init.trunc_normal_, std=std, a=-2 * std, b=2 * std)


def _make_dynamic_table(block: DynamicBlock, width: int, initializer: Any) -> DynamicEmbedding:
    column = dynamic_ids_of(block.column)
    assert column is not None
    return DynamicEmbedding(width, *column.policy, initializer)


def _make_table(block: CategoricalBlock, vectors: EmbeddingSpec, sparse: bool) -> nn.Module:
    initializer = _initializer(vectors)
    if isinstance(initializer, torch.Tensor):
        initializer = F.pad(initializer, (0, 0, 0, 1))
    make: Callable[..., nn.Module] = Embedding
    if vectors.max_norm is None:
        make = functools.partial(EmbeddingBag, mode="sum")
    shape = block.padding + 1, vectors.dimension
    table = make(*shape, padding_idx=block.padding, initializer=initializer, sparse=sparse)
    return table.requires_grad_(vectors.trainable)


def _sum_rows(
    table: nn.Module,
    max_norm: float | None,
    ids: torch.Tensor,
    weights: torch.Tensor | None = None,
    starts: torch.Tensor | None = None,
) -> torch.Tensor:
    """Looks up and sums the table rows of an encoded `CategoricalBlock`, for each column."""
    if is_traced() and starts is None and max_norm is None:
        return table(ids, None, weights)
    # With 2-D ids, torch's own offsets would make an export fail for a batch of one row.
    rows, width = ids.shape
    offsets = torch.arange(rows, device=ids.device) * width
    if starts is not None:
        offsets = (offsets[:, None] + starts).flatten()
    ids, weights = ids.flatten(), None if weights is None else weights.flatten()
    if max_norm is None:
        sums = table(ids, offsets, weights)
    else:
        found = _clipped(table(ids), max_norm)
        each = torch.arange(ids.shape[0], device=ids.device)
        sums = F.embedding_bag(each, found, offsets, mode="sum", per_sample_weights=weights)
    return sums if starts is None else sums.reshape(rows, starts.shape[1] * sums.shape[1])


def _sum_dynamic(
    table: nn.Module, max_norm: float | None, ids: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """Looks up and sums the rows of an encoded `DynamicBlock`."""
    found = table(ids, weights != 0)
    found = found if max_norm is None else _clipped(found, max_norm)
    return (found * weights.unsqueeze(-1)).sum(1)


def _clipped(rows: torch.Tensor, max_norm: float) -> torch.Tensor:
    lengths = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
    return rows * (max_norm / lengths.clamp_min(max_norm))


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
                    _table_name(name): _make_dynamic_table(block, units, nn.init.zeros_)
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
            output = output + _sum_rows(self.table, None, **next(encoded))
        for table in self.tables.values() if self._dynamic else ():
            output = output + _sum_dynamic(table, None, **next(encoded))
        return output

    def weight_rows(self) -> dict[str, Rows]:
        """Where the `[ids or width, units]` weights of each column are, by the column's name."""
        spans = self.dense.spans if self.dense is not None else {}
        found = {name: Rows("kernel", span) for name, span in spans.items()}
        if self._bags is not None:
            names = (column.name for column in self._bags.columns)
            found.update(zip(names, _rows("table.weight", self._bags), strict=True))
        for name, block in self._dynamic.items():
            (found[name],) = _rows(f"tables.{_table_name(name)}.weight", block)
        return dict(sorted(found.items()))

    def named_rows(self) -> dict[str, RowRange]:
        return {name: (key, r.start, r.stop) for name, (key, r) in self.weight_rows().items()}
