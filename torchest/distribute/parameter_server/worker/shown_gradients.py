"""`ShownGradients`: lets hooks read and change the gradients of tables that are on servers."""

import numpy as np
import torch
from torch import nn

from torchest.distribute.parameter_server.placement import Placement
from torchest.distribute.parameter_server.worker.parameter_client import RowGradients
from torchest.distribute.parameter_server.worker.stand_ins import ShownWeight
from torchest.nn.dynamic.dynamic_table import IdGradients
from torchest.nn.embedding import RowlessWeight, set_row_gradients, set_rows


class ShownGradients:
    """From `show` to `take_back`, each table's `weight` has a sparse `grad`, as in one process.

    A gradient must have its parameter's shape, so the weight is one value, expanded, meanwhile.
    That is NaN, which no hook can take for the rows.
    """

    def __init__(self, model: nn.Module, placement: Placement) -> None:
        self._sizes = {table.name: table.shape[0] for table in placement.tables}
        names = [*self._sizes, *(table.name for table in placement.dynamic_tables)]
        self._weights = {name: model.get_parameter(name) for name in names}

    def show(self, rows: RowGradients, by_id: dict[str, IdGradients]) -> None:
        """Puts those of the fixed tables and of the dynamic ones on their parameters."""
        for name, (ids, values) in rows.items():
            self._show(name, ids, values, self._sizes[name])
        for name, (ids, _, values) in by_id.items():
            self._show(name, np.arange(len(ids)), values, len(ids))

    def take_back(self, rows: RowGradients, by_id: dict[str, IdGradients]) -> None:
        """Updates what `show` was given to what the hooks have left."""
        for name, weight in self._weights.items():
            weight.__class__ = RowlessWeight
            gradient = None if weight.grad is None else weight.grad.detach().cpu()
            weight.grad = None
            set_rows(weight, weight.new_empty(0, *weight.shape[1:]))
            if gradient is None:
                rows.pop(name, None)
                by_id.pop(name, None)
            elif name in by_id:
                by_id[name] = by_id[name]._replace(values=gradient.to_dense())
            else:
                sparse = gradient.coalesce() if gradient.is_sparse else gradient.to_sparse(1)
                rows[name] = sparse.indices()[0].numpy(), sparse.values()

    def _show(self, name: str, rows: np.ndarray, values: torch.Tensor, size: int) -> None:
        weight = self._weights[name]
        set_rows(weight, weight.new_full((), torch.nan).expand(size, *weight.shape[1:]))
        set_row_gradients(weight, rows, values)
        weight.__class__ = ShownWeight
