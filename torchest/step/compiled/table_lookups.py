"""Tracing the lookups in sparse tables, since a compiled graph cannot hold a sparse gradient."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchest.core.torch_internals import assert_on_device


class TracedLookup(NamedTuple):
    """One call of `table`. The gradient of its `rows`, with its flat `ids`, is the table's."""

    table: Tensor
    ids: Tensor
    rows: Tensor
    padding: int | None


class TableLookups(TorchFunctionMode):
    """Copies the rows that each lookup in one of `leaves` reads, and makes that copy a leaf."""

    def __init__(self, leaves: Sequence[Tensor]) -> None:
        super().__init__()
        self.found: list[TracedLookup] = []
        self._leaves = {id(leaf) for leaf in leaves}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func not in (F.embedding, F.embedding_bag):
            return func(*args, **kwargs or {})
        call = inspect.signature(func).bind(*args, **kwargs or {})
        call.apply_defaults()
        given = call.arguments
        ids, table, padding = given["input"].flatten(), given["weight"], given["padding_idx"]
        # Compiled code would count a negative id from the table's end.
        assert_on_device(((ids >= 0) & (ids < len(table))).all(), "An id is out of range.")
        ids = ids.clamp(0, len(table) - 1)
        is_plain = given["max_norm"] is None and not given["scale_grad_by_freq"]
        if not (given["sparse"] and is_plain and id(table) in self._leaves):
            return func(**{**given, "input": ids.view(given["input"].shape)})
        rows = F.embedding(ids, table.detach()).requires_grad_()
        padding = None if padding is None else padding % len(table)
        self.found.append(TracedLookup(table, ids, rows, padding))
        if func is F.embedding:
            return rows.clone().view(*given["input"].shape, -1)
        counts = (ids != (-1 if padding is None else padding))[:, None]
        factors = given["per_sample_weights"]
        weighted = rows if factors is None else rows * factors.reshape(-1, 1)
        sums = _sum_bags(torch.where(counts, weighted, 0), given)
        if given["mode"] == "sum":
            return sums
        if given["mode"] != "mean" or factors is not None:
            raise NotImplementedError(f"A sparse EmbeddingBag has the mode {given['mode']!r}.")
        return sums / _sum_bags(counts.to(rows.dtype), given).clamp_min(1)


def _sum_bags(rows: Tensor, given: dict[str, Any]) -> Tensor:
    if given["input"].ndim == 2:
        return rows.view(*given["input"].shape, -1).sum(1)
    offsets = given["offsets"]
    bags = torch.bucketize(torch.arange(len(rows)).to(offsets), offsets, right=True) - 1
    sums = rows.new_zeros(len(offsets), rows.shape[1]).index_add(0, bags, rows)
    return sums[:-1] if given["include_last_offset"] else sums
