"""The variables of a model that a warm start can fill, and the names that they go by."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from torchest.nn.descriptions import column_rows
from torchest.nn.dynamic.dynamic_embedding import DynamicEmbedding, dynamic_tables, fixed_state
from torchest.nn.embedding import Table

OtherNames = Callable[[str], Sequence[str]]


@dataclass(frozen=True, eq=False)
class Target:
    """A tensor of the model, or the rows of one that belong to a feature column.

    Attributes:
        names: Its own name, and then others: those of tied weights, and TensorFlow's.
        key: The tensor's `state_dict` key.
        tensor: The tensor.
        owner: The module that holds it.
        rows: A column's rows, or None for the whole tensor.
    """

    names: tuple[str, ...]
    key: str
    tensor: torch.Tensor
    owner: nn.Module | None
    rows: range | None = None

    @property
    def remote_table(self) -> Table | None:
        """The table that it is in, if parameter servers hold that table's rows."""
        owner = self.owner
        is_weight = isinstance(owner, Table) and owner.weight is self.tensor
        return owner if is_weight and not len(self.tensor) else None  # type: ignore[return-value]

    @property
    def is_dynamic(self) -> bool:
        """Whether it is a dynamic table."""
        return isinstance(self.owner, DynamicEmbedding)

    @property
    def whole_shape(self) -> tuple[int, ...]:
        """The shape of the tensor, wherever its rows are."""
        table = self.remote_table
        return (table.num_embeddings, table.embedding_dim) if table else tuple(self.tensor.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of its part of the tensor."""
        return self.whole_shape if self.rows is None else (len(self.rows), *self.whole_shape[1:])

    @property
    def is_table(self) -> bool:
        """Whether it is an embedding, or a bare parameter that may be used as one."""
        if self.rows is not None:
            return isinstance(self.owner, Table | DynamicEmbedding)
        tables = (Table, DynamicEmbedding, nn.Embedding, nn.EmbeddingBag)
        containers = (nn.ParameterDict, nn.ParameterList)
        is_layer = type(self.owner).__module__.startswith(("torch.", "torchest."))
        return isinstance(self.owner, (*tables, *containers)) or not is_layer

    @property
    def is_kernel(self) -> bool:
        """Whether TensorFlow would have its axes in another order."""
        transposed = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
        layers = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, *transposed)
        return isinstance(self.owner, layers) and self.owner.weight is self.tensor


def targets_of(model: nn.Module, other_names: OtherNames) -> Iterator[Target]:
    """Each dense tensor of `model` once. A tensor that feature columns share is split by column."""
    state = fixed_state(model, keep_vars=True)
    state |= {key: link.table.weight for key, link in dynamic_tables(model).items()}
    modules = dict(model.named_modules(remove_duplicate=False))
    columns: dict[str, dict[str, range]] = {}
    for name, (key, start, stop) in column_rows(model).items():
        columns.setdefault(key, {})[name] = range(start, stop)
    tied: dict[int, list[str]] = {}
    for key, value in state.items():
        if isinstance(value, torch.Tensor) and not (value.is_sparse or "_extra_state" in key):
            tied.setdefault(id(value), []).append(key)
    for keys in tied.values():
        key = keys[0]
        tensor, owner = state[key], modules.get(key.rpartition(".")[0])
        parts = columns.get(key, {})
        for name, rows in parts.items():
            yield Target((name, *other_names(name)), key, tensor, owner, rows)
        if not parts:
            yield Target((*keys, *other_names(key)), key, tensor, owner)
