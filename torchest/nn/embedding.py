"""Embedding tables that can be larger than any one process."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from torchest.core import seeds
from torchest.core.checks import check_choice, check_int
from torchest.core.errors import InputError

# Rows are initialised in blocks of about this many values, each with its own seed, so that any
# range of rows can be made alone. Changing it changes every table's initial values.
_BLOCK_VALUES = 2**18

Initializer = Callable[[torch.Tensor], Any] | torch.Tensor
_building = threading.local()


@contextlib.contextmanager
def defer_table_allocation() -> Iterator[None]:
    """Tables that are built inside allocate no rows, because parameter servers will hold them."""
    before = is_allocation_deferred()
    _building.deferred = True
    try:
        yield
    finally:
        _building.deferred = before


def is_allocation_deferred() -> bool:
    """Whether this thread is in `defer_table_allocation`."""
    return getattr(_building, "deferred", False)


def initialize(block: torch.Tensor, initializer: Callable[[torch.Tensor], Any]) -> None:
    """Has `initializer` fill `block`. If it returns new values instead, those are taken."""
    made = initializer(block.zero_())
    is_new = isinstance(made, torch.Tensor) and made is not block and made.shape == block.shape
    if is_new and not (block.is_meta or block.any()):
        block.copy_(made.detach())


@dataclass(frozen=True)
class InitialRows:
    """Generates any range of a table's initial rows, without allocating the others."""

    rows: int
    width: int
    dtype: torch.dtype
    initializer: Initializer
    seed: int
    padding_idx: int | None

    def make(self, start: int, stop: int) -> torch.Tensor:
        """Rows `start` to `stop`."""
        values = torch.empty(stop - start, self.width, dtype=self.dtype)
        size = max(1, _BLOCK_VALUES // self.width)
        with seeds.preserved():
            for first in range(start - start % size, stop, size):
                seeds.seed_all(seeds.derive(self.seed, first))
                block = torch.empty(min(size, self.rows - first), self.width, dtype=self.dtype)
                if isinstance(self.initializer, torch.Tensor):
                    block.copy_(self.initializer[first : first + size])
                else:
                    initialize(block, self.initializer)
                low, high = max(first, start), min(first + size, stop)
                values[low - start : high - start] = block[low - first : high - first]
        if self.padding_idx is not None and start <= self.padding_idx < stop:
            values[self.padding_idx - start] = 0
        return values


class RowlessWeight(nn.Parameter):
    """The parameter of a table whose rows are elsewhere, so that an edit of it is in vain.

    Such an edit shows only in torch's count of edits, which here includes those through `data`.
    """

    def _assign(self, values: torch.Tensor) -> None:
        is_conversion = (values.dtype, values.device) != (self.dtype, self.device)
        if not (values is self or is_conversion):  # `Module.to` makes those two
            torch.autograd.graph.increment_version(self)
        set_rows(self, values)

    data = property(torch.Tensor.detach, _assign)


def set_rows(weight: torch.Tensor, values: torch.Tensor) -> None:
    """`weight.data = values`, but not counted as an edit."""
    torch.Tensor.data.__set__(weight, values)  # type: ignore


def set_row_gradients(weight: torch.Tensor, rows: np.ndarray, values: torch.Tensor) -> None:
    """Gives `weight` a sparse `grad`, with `values` for its sorted and distinct `rows`."""
    weight.grad = torch.sparse_coo_tensor(
        torch.from_numpy(rows[None]),
        values,
        weight.shape,
        device=weight.device,
        check_invariants=False,
        is_coalesced=True,
    )


class Table(nn.Module):
    """What `Embedding` and `EmbeddingBag` share: the rows, and where they are."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        initializer: Initializer | None = None,
        sparse: bool = True,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_int("num_embeddings", num_embeddings)
        check_int("embedding_dim", embedding_dim)
        check_int("padding_idx", padding_idx, -num_embeddings, optional=True)
        self.num_embeddings = num_embeddings
        self.embedding_dim = embedding_dim
        self.padding_idx = None if padding_idx is None else range(num_embeddings)[padding_idx]
        self.sparse = sparse
        self.initial_rows = InitialRows(
            num_embeddings,
            embedding_dim,
            dtype or torch.get_default_dtype(),
            nn.init.normal_ if initializer is None else initializer,
            int(torch.randint(2**62, ())),
            self.padding_idx,
        )
        held = 0 if sparse and is_allocation_deferred() else num_embeddings
        self.weight = (nn.Parameter if held else RowlessWeight)(self.initial_rows.make(0, held))

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, sparse={self.sparse}"

    @contextlib.contextmanager
    def _naming_bad_ids(self, ids: torch.Tensor) -> Iterator[None]:
        try:
            yield
        except (IndexError, RuntimeError):
            if not torch.compiler.is_compiling():
                check_ids(ids, self.num_embeddings, repr(self))
            raise


def check_ids(ids: torch.Tensor, rows: int, table: str) -> None:
    """Refuses ids that a table of `rows` rows does not have."""
    outside = ids[(ids < 0) | (ids >= rows)]
    if outside.numel():
        raise InputError(
            f"Id {outside[0].item()} is out of range for {table}, which has rows 0 to {rows - 1}. "
            "Fix the input, or make the table larger."
        )


class Embedding(Table):
    """Like `nn.Embedding(sparse=True)`, but never allocated whole under parameter servers.

    Args:
        num_embeddings: The number of rows.
        embedding_dim: The width of a row.
        padding_idx: A row that starts at zero and gets no gradient.
        initializer: Fills a block of rows in place, as `nn.init.normal_` (the default) does, or is
            a tensor of all the rows. Use this and not `weight`, which holds no rows when they are
            on parameter servers.
        sparse: If False the gradient is dense, and the table is an ordinary parameter.
        dtype: The type of the values.
    """

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """The row of each id in `input`."""
        with self._naming_bad_ids(input):
            return F.embedding(input, self.weight, self.padding_idx, sparse=self.sparse)


class EmbeddingBag(Table):
    """Like `nn.EmbeddingBag(sparse=True)`, but never allocated whole under parameter servers.

    `mode` is `"mean"` or `"sum"`, and `include_last_offset` is torch's. See `Embedding` for the
    other arguments.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        initializer: Initializer | None = None,
        sparse: bool = True,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_choice("mode", mode, ("mean", "sum"))
        super().__init__(
            num_embeddings,
            embedding_dim,
            padding_idx,
            initializer=initializer,
            sparse=sparse,
            dtype=dtype,
        )
        self.mode = mode
        self.include_last_offset = include_last_offset

    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The mean or the sum of the rows in each bag."""
        with self._naming_bad_ids(input):
            return F.embedding_bag(
                input,
                self.weight,
                offsets,
                mode=self.mode,
                sparse=self.sparse,
                per_sample_weights=per_sample_weights,
                include_last_offset=self.include_last_offset,
                padding_idx=self.padding_idx,
            )


def sparse_tables(model: nn.Module) -> dict[str, nn.Module]:
    """The modules whose `weight` gets sparse gradients, by name."""
    return {
        name: module
        for name, module in model.named_modules()
        if getattr(module, "sparse", False) is True
        and isinstance(getattr(module, "weight", None), nn.Parameter)
    }
