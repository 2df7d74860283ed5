"""Which server holds which parameter, as plain values that both sides can read."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from torchest.core.errors import ConfigError
from torchest.core.torch_internals import gradient_hooks
from torchest.data.source import Partition
from torchest.distribute.parameter_server.optimizer_config import OptimizerConfig, configure
from torchest.nn.dynamic.dynamic_embedding import dynamic_tables
from torchest.nn.embedding import sparse_tables
from torchest.state.model_state import frozen_keys


@dataclass(frozen=True)
class ParameterInfo:
    """One parameter.

    Attributes:
        keys: Its `state_dict` keys: several if it is tied. The first is its name.
        shape: Its whole shape.
        dtype: Its type.
        server: The server that holds it, or None for a table, which is sharded by row over all.
        is_frozen: Whether checkpoints are to share it for as long as it does not change.
        is_dynamic: Whether it is a table that is sharded by id. Its shape then has no rows.
    """

    keys: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype
    server: int | None
    is_frozen: bool = False
    is_dynamic: bool = False

    @property
    def name(self) -> str:
        """The name under which optimizers know it."""
        return self.keys[0]


@dataclass(frozen=True)
class Placement:
    """A model's trained parameters, spread over `servers` servers."""

    servers: int
    parameters: list[ParameterInfo]
    optimizers: dict[str, OptimizerConfig]

    @property
    def tables(self) -> list[ParameterInfo]:
        """The parameters that are sharded by row."""
        return [p for p in self.parameters if p.server is None and not p.is_dynamic]

    @property
    def dynamic_tables(self) -> list[ParameterInfo]:
        """The parameters that are sharded by id."""
        return [placed for placed in self.parameters if placed.is_dynamic]

    def dense_on(self, server: int) -> list[ParameterInfo]:
        """The parameters that `server` holds whole."""
        return [placed for placed in self.parameters if placed.server == server]

    def first_server_of(self, optimizer: str) -> int:
        """The lowest server on which `optimizer` has a parameter."""
        members = set().union(*self.optimizers[optimizer].members)
        return min(placed.server or 0 for placed in self.parameters if placed.name in members)

    def rows_on(self, table: ParameterInfo, server: int) -> tuple[int, int]:
        """Where the rows of `table` that `server` holds start and stop."""
        return Partition(server, self.servers).bounds(table.shape[0])

    def signature(self) -> dict[str, Any]:
        """What two processes must agree on in order to train together."""
        return {
            "the number of servers": self.servers,
            "the model": {p.name: (p.shape, str(p.dtype), p.server) for p in self.parameters},
            "the optimizer": {n: (o.kind.__name__, o.members) for n, o in self.optimizers.items()},
        }


def place(model: nn.Module, optimizers: Mapping[str, Optimizer], servers: int) -> Placement:
    """Shards the sparse tables, and assigns each other parameter to the least loaded server."""
    keys: dict[int, list[str]] = {}
    for key, parameter in model.named_parameters(remove_duplicate=False):
        keys.setdefault(id(parameter), []).append(key)
        if nn.parameter.is_lazy(parameter):
            raise ConfigError(
                f"{key} belongs to a lazy layer, but parameter servers need its shape before the "
                "first batch. Give the layer its size, or call the model once in the factory."
            )
    tables = dict(_table_shapes(model, keys))
    trained = {id(p) for o in optimizers.values() for g in o.param_groups for p in g["params"]}
    dense = [p for p in model.parameters() if id(p) in trained and id(p) not in tables]
    loads, owners = [0] * servers, {}
    for parameter in sorted(dense, key=lambda p: -p.nbytes):
        owners[id(parameter)] = server = loads.index(min(loads))
        loads[server] += parameter.nbytes
    shapes = {id(p): tuple(p.shape) for p in dense} | tables
    frozen, dynamic = frozen_keys(model, optimizers.values()), dynamic_tables(model)
    parameters = [
        ParameterInfo(
            tuple(keys[id(p)]),
            shapes[id(p)],
            p.dtype,
            owners.get(id(p)),
            keys[id(p)][0] in frozen,
            keys[id(p)][0] in dynamic,
        )
        for p in model.parameters()
        if id(p) in shapes
    ]
    names, held_by = {k: own[0] for k, own in keys.items()}, {p.name: p.server for p in parameters}
    configs = {k: configure(k, own, names, held_by, servers) for k, own in optimizers.items()}
    return Placement(servers, parameters, configs)


def _table_shapes(model: nn.Module, keys: dict[int, list[str]]) -> Iterator[tuple[int, Any]]:
    tables: dict[str, Any] = sparse_tables(model)
    for name, table in tables.items():
        owners = [model.get_submodule(key.rpartition(".")[0]) for key in keys[id(table.weight)]]
        tied = any(owner not in tables.values() for owner in owners)
        obstacles = {
            "is tied to a dense layer": tied,
            "has max_norm": getattr(table, "max_norm", None) is not None,
            "has a gradient hook": gradient_hooks(table.weight),
        }
        if cause := next((text for text, applies in obstacles.items() if applies), None):
            raise ConfigError(
                f"The sparse table {name!r} {cause}, so it cannot be sharded by row on parameter "
                "servers. Make it dense, with sparse=False."
            )
        yield id(table.weight), (getattr(table, "num_embeddings", 0), table.embedding_dim)
