"""A worker's side of a sharded table: it fetches the rows that a batch uses, and no others."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from torchest.core.errors import ModelFnError
from torchest.core.model_fn import FETCHED
from torchest.distribute.embedding import check_ids
from torchest.distribute.parameter_server.placement import Placed, Placement

Fetch = Callable[[int, str, torch.Tensor], Callable[[], torch.Tensor]]


class RemoteTable:
    """Stands behind the modules that share one table.

    Around each of their calls it lends them a small weight of the distinct rows that the call
    needs, and renumbers the ids to match. So they run their own `forward`, whatever class they are.
    """

    def __init__(
        self, placed: Placed, placement: Placement, modules: Sequence[nn.Module], fetch: Fetch
    ) -> None:
        self.name = placed.name
        self._placed, self._fetch = placed, fetch
        self._starts = [placement.rows_on(placed, server)[0] for server in range(placement.servers)]
        self._edges = torch.tensor(self._starts[1:], dtype=torch.int64)
        self._weight = modules[0].get_parameter("weight")
        self._weight.data = self._weight.new_empty(0, *placed.shape[1:])
        self._lent: list[tuple[torch.Tensor, torch.Tensor, int | None]] = []
        self._own_settings: tuple[Any, Any] | None = None
        for module in modules:
            module.register_forward_pre_hook(self._lend, with_kwargs=True)
            module.register_forward_hook(self._take_back, always_call=True)

    def forget(self) -> None:
        """Drops the rows of earlier calls."""
        self._lent = []

    def gradient(self) -> tuple[torch.Tensor, torch.Tensor] | None:
        """The sorted, distinct ids that were used since `forget`, and their gradients."""
        if self._weight.grad is not None:
            raise ModelFnError(
                f"The loss uses {self.name} directly, but its rows are on the parameter servers. "
                "Look rows up by calling the table, or make it dense with sparse=False."
            )
        parts = []
        for ids, rows, padding in self._lent:
            if rows.grad is not None:
                kept = slice(None) if padding is None else ids != padding
                parts.append((ids[kept], rows.grad.cpu()[kept]))
        if len(parts) < 2:
            return parts[0] if parts else None
        ids, places = torch.cat([ids for ids, _ in parts]).unique(return_inverse=True)
        values = torch.cat([values for _, values in parts])
        return ids, values.new_zeros(len(ids), *values.shape[1:]).index_add_(0, places, values)

    def by_server(self, ids: torch.Tensor) -> list[tuple[slice, torch.Tensor]]:
        """Each server's stretch of the sorted `ids`, and its own numbers for those rows."""
        cuts = torch.searchsorted(ids, self._edges).tolist() if len(self._starts) > 1 else []
        stretches = map(slice, [0, *cuts], [*cuts, len(ids)])
        return [(s, ids[s] - start) for s, start in zip(stretches, self._starts, strict=True)]

    def read(self, ids: torch.Tensor) -> torch.Tensor:
        """The rows of the sorted `ids`."""
        wanted = enumerate(self.by_server(ids))
        replies = [self._fetch(server, self.name, own) for server, (_, own) in wanted if len(own)]
        parts = [reply() for reply in replies] or [self._weight.detach().cpu()]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _lend(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = args[0] if args else kwargs["input"]
        ids, places = given.unique(return_inverse=True)
        ids = ids.to("cpu", torch.int64)
        if len(ids) and not 0 <= ids[0] <= ids[-1] < self._placed.shape[0]:
            check_ids(ids, self._placed.shape[0], f"the table {self.name}")
        rows = self.read(ids).to(self._weight.device)
        padding = module.padding_idx
        if torch.is_grad_enabled() and self._weight.requires_grad:
            setattr(rows.requires_grad_(), FETCHED, True)
            self._lent.append((ids, rows, padding))
        self._own_settings = module.padding_idx, module.sparse
        found = [] if padding is None else (ids == padding).nonzero().flatten().tolist()
        vars(module).update(padding_idx=found[0] if found else None, sparse=False)
        module._parameters["weight"] = rows
        places = places.to(given.dtype)
        return ((places, *args[1:]), kwargs) if args else (args, {**kwargs, "input": places})

    def _take_back(self, module: Any, args: Any, output: Any) -> None:
        if self._own_settings is not None:
            (padding, sparse), self._own_settings = self._own_settings, None
            vars(module).update(padding_idx=padding, sparse=sparse)
            module._parameters["weight"] = self._weight
