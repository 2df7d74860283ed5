"""`RowReducer`: the reducer of a parameter-server worker."""

from collections.abc import Sequence

import torch

from torchest.distribute.parameter_server.placement import Placement
from torchest.distribute.parameter_server.worker.parameter_client import (
    ParameterClient,
    RowGradients,
)
from torchest.nn.row_access import ReadRows, read_local_rows
from torchest.step.reducer import LossTotals, Reducer, StepFlags


class RowReducer(Reducer):
    """Sums the gradients of the table rows that a step has fetched. No other worker takes part.

    Attributes:
        rows: This step's row gradients, by table.
    """

    is_local = False

    def __init__(self, client: ParameterClient, placement: Placement) -> None:
        self.rows: RowGradients = {}
        self._client = client
        self._members = {
            name: set().union(*recipe.members) for name, recipe in placement.optimizers.items()
        }

    def reduce(self, totals: LossTotals, flags: StepFlags) -> StepFlags:
        self.rows = self._client.row_gradients()
        return flags

    def row_reader(self) -> ReadRows:
        remote = {module: table for table in self._client.tables for module in table.modules}
        return lambda table, ids: (
            remote[table].used_rows(ids) if table in remote else read_local_rows(table, ids)
        )

    def remote_gradients(self, optimizers: Sequence[str] | None = None) -> list[torch.Tensor]:
        return [
            gradient
            for table, (_, gradient) in sorted(self.rows.items())
            if optimizers is None or any(table in self._members[name] for name in optimizers)
        ]
