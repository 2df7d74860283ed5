"""A worker's side of a sharded table: it fetches the rows that a batch uses, and no others."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from torchest.core.errors import ModelFnError
from torchest.core.model_fn import FETCHED
from torchest.core.torch_internals import OUR_FORWARD, uncompiled
from torchest.distribute.parameter_server.placement import ParameterInfo, Placement
from torchest.distribute.parameter_server.server.parameter_shard import RowRequest
from torchest.distribute.parameter_server.worker.lookahead import Lookahead, Lookup, Origin, fit
from torchest.distribute.parameter_server.worker.stand_ins import GradlessWeight
from torchest.nn.embedding import RowlessWeight, check_ids, set_rows
from torchest.nn.row_access import UsedRows

_Rows = tuple[np.ndarray, torch.Tensor]  # ids, and a row of values for each
Fetch = Callable[[int, RowRequest], Callable[[], torch.Tensor]]


class RemoteTable:
    """Serves the rows of one table to the modules that share it.

    For each call, a module's weight is replaced with just the distinct rows that the call needs,
    and the ids are renumbered to match. The module's own `forward` runs unchanged, whatever its
    class. It is wrapped and not hooked, since a hook on any layer rules out a `Shortcut`.
    """

    def __init__(
        self,
        placed: ParameterInfo,
        placement: Placement,
        modules: Sequence[nn.Module],
        fetch: Fetch,
    ) -> None:
        self.name = placed.name
        self.lookahead = Lookahead(functools.partial(Lookup.within, placed.shape[0]))
        self._placed, self._fetch = placed, fetch
        self._starts = [placement.rows_on(placed, server)[0] for server in range(placement.servers)]
        self._weight = modules[0].get_parameter("weight")
        set_rows(self._weight, self._weight.new_empty(0, *placed.shape[1:]))
        self._weight.__class__ = RowlessWeight
        self._fetched: list[tuple[np.ndarray, torch.Tensor, int | None]] = []
        self._gradients: list[_Rows] = []  # those that a `Shortcut` has given
        self.modules = modules
        for module in modules:
            wrapper = uncompiled(functools.partial(self._forward, module, module.forward))
            if "forward" not in vars(module):
                setattr(module, OUR_FORWARD, wrapper)
            module.forward = wrapper

    def begin_step(self, leaves: Sequence[Any], expected: dict[Origin, Lookup]) -> None:
        """Drops the rows of earlier calls. See `Lookahead.begin_step` for the arguments."""
        self._fetched, self._gradients = [], []
        self.lookahead.begin_step(leaves, expected)

    def gradient(self) -> _Rows | None:
        """The sorted, distinct ids that this step has used, and their gradients."""
        if torch.Tensor.grad.__get__(self._weight) is not None:  # type: ignore[union-attr]
            raise ModelFnError(
                f"The loss uses {self.name} directly, but its rows are on the parameter servers. "
                "Look rows up by calling the table, or make it dense with sparse=False."
            )
        parts = list(self._gradients)
        for ids, rows, padding in self._fetched:
            if rows.grad is not None and padding is None:
                parts.append((ids, rows.grad.cpu()))
            elif rows.grad is not None:  # the padding row gets no gradient
                kept = np.arange(len(ids)) != padding
                parts.append((ids[kept], rows.grad.cpu()[torch.from_numpy(kept)]))
        if len(parts) < 2:
            return parts[0] if parts else None
        merged = Lookup.of(np.concatenate([ids for ids, _ in parts]), self._placed.shape[0])
        values = torch.cat([values for _, values in parts])
        sums = values.new_zeros(len(merged.ids), *values.shape[1:])
        return merged.ids, sums.index_add_(0, torch.from_numpy(merged.inverse), values)

    def warn_of_hidden_gradient(self) -> None:
        """From now on, reading the weight's `grad` after backward gets a warning."""
        self._weight.__class__ = GradlessWeight
        vars(self._weight)["has_gradient"] = lambda: any(
            rows.grad is not None for _, rows, _ in self._fetched
        )

    def own_numbers(self, ids: np.ndarray) -> list[np.ndarray]:
        """Splits the sorted `ids` by server, as row indices within that server's shard."""
        if len(self._starts) == 1:
            return [ids]
        parts = np.split(ids, ids.searchsorted(self._starts[1:]))
        return [own - start for own, start in zip(parts, self._starts, strict=True)]

    def requests(self, ids: np.ndarray) -> list[RowRequest]:
        """What to ask each server for, to get the rows of the sorted `ids`."""
        return [RowRequest(self.name, own) for own in self.own_numbers(ids)]

    def by_server(self, ids: np.ndarray, values: torch.Tensor) -> list[_Rows]:
        """Each server's `own_numbers`, with its rows of `values`."""
        numbers = self.own_numbers(ids)
        if len(numbers) == 1:
            return [(ids, values)]
        parts = values.split([len(own) for own in numbers])
        return [(own, part.clone()) for own, part in zip(numbers, parts, strict=True)]

    def read(self, ids: np.ndarray) -> torch.Tensor:
        """The rows of the sorted `ids`."""
        wanted = enumerate(self.requests(ids))
        replies = [self._fetch(server, request) for server, request in wanted if len(request.rows)]
        parts = [reply() for reply in replies] or [self._weight.detach().cpu()]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def used_rows(self, given: np.ndarray) -> UsedRows:
        """As `read_local_rows`, for a `Shortcut`."""
        lookup = self._look_up(given)
        assert lookup.rows is not None
        ids, values = lookup.ids, lookup.rows.numpy()
        if ids[-1] == self.modules[0].padding_idx:
            ids, values[-1] = ids[:-1], 0

        def set_gradient(gradient: np.ndarray) -> None:
            self._gradients.append((ids, torch.from_numpy(gradient[: len(ids)])))

        return UsedRows(values, lookup.inverse, set_gradient)

    def _look_up(self, given: np.ndarray) -> Lookup:
        if (lookup := self.lookahead.take(given)) is None:
            if not fit(given, size := self._placed.shape[0]):
                check_ids(torch.from_numpy(given), size, f"the table {self.name}")
            lookup = Lookup.of(given, size)
            lookup.rows = self.read(lookup.ids)
            self.lookahead.learn(given)
        return lookup

    def _forward(
        self, module: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        given = args[0] if args else kwargs["input"]
        values = given.numpy(force=True)
        lookup = self._look_up(values.ravel())
        assert lookup.rows is not None
        ids, rows, padding = lookup.ids, lookup.rows.to(self._weight.device), None
        if module.padding_idx is not None and (found := (ids == module.padding_idx)).any():
            padding = int(found.argmax())
        if torch.is_grad_enabled() and self._weight.requires_grad:
            setattr(rows.requires_grad_(), FETCHED, True)
            self._fetched.append((ids, rows, padding))
        inverse = torch.from_numpy(lookup.inverse.reshape(values.shape)).to(given)
        own_settings = {"padding_idx": module.padding_idx, "sparse": module.sparse}
        vars(module).update(padding_idx=padding, sparse=False, weight=rows)  # hides the parameter
        try:
            return (
                forward(inverse, *args[1:], **kwargs)
                if args
                else forward(**{**kwargs, "input": inverse})
            )
        finally:
            vars(module).update(own_settings)
            del vars(module)["weight"]
