"""Making the tables of embedding columns, and looking encoded ids up in them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from torchest.core.whole_graph import is_traced
from torchest.feature_column.columns import EmbeddingSpec, FeatureColumn, dynamic_ids_of
from torchest.nn.dynamic.dynamic_embedding import DynamicEmbedding
from torchest.nn.embedding import Embedding, EmbeddingBag


def table_name(name: str) -> str:
    """`name` as a key of an `nn.ModuleDict`."""
    name = name.replace(".", "%2E")  # a dot would read as a submodule
    return f"{name}_embedding" if hasattr(nn.ModuleDict, name) else name


def initializer_of(vectors: EmbeddingSpec) -> Any:
    """The initializer of `vectors`, or the default one."""
    if vectors.initializer is not None:
        return vectors.initializer
    std = vectors.dimension**-0.5
    return functools.partial(nn.init.trunc_normal_, std=std, a=-2 * std, b=2 * std)


def make_dynamic_table(reader: FeatureColumn, width: int, initializer: Any) -> DynamicEmbedding:
    """A table that admits and evicts ids as the column `reader` asks."""
    column = dynamic_ids_of(reader)
    assert column is not None
    return DynamicEmbedding(width, *column.policy, initializer)


def make_table(padding: int, vectors: EmbeddingSpec, sparse: bool) -> nn.Module:
    """A table of a fixed size, whose last row is `padding`."""
    initializer = initializer_of(vectors)
    if isinstance(initializer, torch.Tensor):
        initializer = F.pad(initializer, (0, 0, 0, 1))
    make: Callable[..., nn.Module] = Embedding
    if vectors.max_norm is None:
        make = functools.partial(EmbeddingBag, mode="sum")
    shape = padding + 1, vectors.dimension
    table = make(*shape, padding_idx=padding, initializer=initializer, sparse=sparse)
    return table.requires_grad_(vectors.trainable)


def sum_rows(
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


def sum_dynamic(
    table: nn.Module, max_norm: float | None, ids: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """Looks up and sums the rows of an encoded `DynamicBlock`."""
    found = table(ids, weights != 0)
    found = found if max_norm is None else _clipped(found, max_norm)
    return (found * weights.unsqueeze(-1)).sum(1)


def _clipped(rows: torch.Tensor, max_norm: float) -> torch.Tensor:
    lengths = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
    return rows * (max_norm / lengths.clamp_min(max_norm))
