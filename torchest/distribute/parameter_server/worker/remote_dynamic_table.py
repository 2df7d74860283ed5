"""A worker's side of a dynamic table, whose ids are spread over the servers by a hash."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from torchest.core.keyed.id_index import owners
from torchest.distribute.parameter_server.server.parameter_shard import RowRequest
from torchest.distribute.parameter_server.worker.lookahead import Lookahead, Lookup, Origin
from torchest.distribute.parameter_server.worker.remote_table import Fetch
from torchest.nn.dynamic.dynamic_embedding import FoundRows, TableLink
from torchest.nn.dynamic.dynamic_table import IdGradients, distinct_ids


class RemoteDynamicTable:
    """Serves the rows of the table `name` to the module behind `link`."""

    def __init__(self, name: str, link: TableLink, servers: int, fetch: Fetch) -> None:
        self.name, self.lookahead = name, Lookahead(self._plan)
        self._servers, self._fetch, self._width = servers, fetch, link.table.weight.shape[1]
        link.fetch = self._read

    def begin_step(self, leaves: Sequence[Any], expected: dict[Origin, Lookup]) -> None:
        """See `Lookahead.begin_step`."""
        self.lookahead.begin_step(leaves, expected)

    def requests(self, ids: np.ndarray, trains: bool = True) -> list[RowRequest]:
        """What to ask each server for, to get the rows of the `ids` of a `Lookup`."""
        starts = owners(ids, self._servers).searchsorted(np.arange(1, self._servers))
        return [RowRequest(self.name, own, trains) for own in np.split(ids, starts)]

    def by_server(self, gradients: IdGradients) -> list[IdGradients]:
        """Each server's part of `gradients`."""
        owner = owners(gradients.ids, self._servers)
        return [gradients.where(owner == server) for server in range(self._servers)]

    def _plan(self, given: np.ndarray) -> Lookup:
        ids, places = distinct_ids(given.astype(np.int64, copy=False))
        order = owners(ids, self._servers).astype(np.uint16).argsort(kind="stable")
        moved = np.empty_like(order)
        moved[order] = np.arange(len(order))
        return Lookup(ids[order], moved[places])

    def _read(self, given: np.ndarray, trains: bool) -> FoundRows:
        if (lookup := self.lookahead.take(given) if trains else None) is None:
            lookup = self._plan(given)
            wanted = enumerate(self.requests(lookup.ids, trains))
            replies = [self._fetch(server, request) for server, request in wanted]
            lookup.rows = torch.cat([reply() for reply in replies])
            if trains:
                self.lookahead.learn(given)
        assert lookup.rows is not None
        if lookup.rows.shape[1] == self._width:
            return FoundRows(lookup.ids, lookup.inverse, lookup.rows)
        rows, waiting = lookup.rows.split([self._width, 1], 1)  # see `DynamicShard.read`
        return FoundRows(lookup.ids, lookup.inverse, rows.contiguous(), waiting.bool())
