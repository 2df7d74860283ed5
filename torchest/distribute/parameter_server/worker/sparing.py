"""`Sparing`: which servers need not hear of a step."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from torchest.distribute.parameter_server.placement import Placement
from torchest.distribute.parameter_server.server.parameter_shard import Lookups
from torchest.optim.adagrad import Adagrad
from torchest.optim.ftrl import Ftrl

# A gradient without rows changes nothing in these. Others count their steps, or have momentum.
_BY_ROW = (Adagrad, Ftrl, torch.optim.SGD)


class Sparing:
    """Spares a server that holds no dense parameter, and none of the rows that a step needs."""

    def __init__(self, placement: Placement, is_allowed: bool) -> None:
        tables = {table.name for table in placement.tables}
        self._of_tables = {
            name: optimizer.kind
            for name, optimizer in placement.optimizers.items()
            if any(tables.intersection(members) for members in optimizer.members)
        }
        is_allowed &= not placement.dynamic_tables  # their rows age with every step
        is_allowed &= all(kind in _BY_ROW for kind in self._of_tables.values())
        self._servers = placement.servers
        self._bare = [n for n in range(self._servers) if is_allowed and not placement.dense_on(n)]
        self._sent_to_all: set[tuple[str, ...]] = set()

    def choose(
        self,
        settings: Mapping[str, list[dict[str, Any]]],
        gradients: Mapping[str, Sequence[tuple[np.ndarray, torch.Tensor]]],
        lookups: Sequence[Lookups],
        needs_first: bool,
    ) -> tuple[int, ...]:
        """The servers to leave out of a push. It goes to one at least, which keeps its record.

        Args:
            settings: Those of the optimizers that are to step.
            gradients: For each table, each server's rows and their gradients.
            lookups: The rows that are wanted from each server.
            needs_first: Whether the first server is to be called in any case.
        """
        if not self._bare:
            return ()
        # An optimizer makes a table's state at its first step, and a checkpoint needs every slice.
        if (kind := (*settings, "", *gradients)) not in self._sent_to_all:
            self._sent_to_all.add(kind)
            return ()
        if any(group.get("momentum") for n in self._of_tables for group in settings.get(n, ())):
            return ()
        spared = tuple(
            server
            for server in self._bare
            if not (needs_first and server == 0)
            and not any(len(parts[server][0]) for parts in gradients.values())
            and not any(len(request.rows) for request in lookups[server])
        )
        return spared[1:] if len(spared) == self._servers else spared

    def forget(self) -> None:
        """Notes that a push was refused."""
        self._sent_to_all.clear()
