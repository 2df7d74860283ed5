"""Finding out by trial how an optimizer treats the rows of a table."""

from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from torchest.core.errors import ConfigError
from torchest.core.optimizer_copy import build_optimizer


class Slot(NamedTuple):
    """A part of an optimizer's state that has one value for each of a table's.

    Attributes:
        initial: Its value for a row that has had no gradient, as a tensor of its type.
        is_sparse: Whether the optimizer keeps it as a sparse tensor.
    """

    initial: torch.Tensor
    is_sparse: bool


class Traits(NamedTuple):
    """An optimizer's `slots` by name, and whether a step involves only rows with a gradient."""

    slots: dict[str, Slot]
    is_lazy: bool


def traits_of(
    optimizer: Optimizer, group: dict[str, Any], dtype: torch.dtype, table: str
) -> Traits:
    """Tries a copy of `optimizer`, with the settings of `group`, on a table of a few rows."""
    try:
        first, second = _trial(optimizer, group, dtype, rows=4)
        alone = _trial(optimizer, group, dtype, rows=2)[1]
        slots = {name: _slot(name, value) for name, value in second.items() if name}
    except Exception as error:
        raise ConfigError(
            f"{type(optimizer).__name__} cannot train {table}: {error}. A dynamic table has sparse "
            "gradients, and keeps the optimizer's state by row. Give it SGD, Adagrad, SparseAdam "
            "or Ftrl. To use another optimizer for the rest of the model, return a dict of both."
        ) from error
    idle = [0, 2, 3]
    is_lazy = all(
        torch.equal(first[name].to_dense()[idle], value.to_dense()[idle])
        and torch.allclose(alone[name].to_dense(), value.to_dense()[:2])
        for name, value in second.items()
    )
    return Traits(slots, is_lazy)


def _trial(
    optimizer: Optimizer, group: dict[str, Any], dtype: torch.dtype, rows: int
) -> list[dict[str, torch.Tensor]]:
    """The weight, as "", and the slots: after a step on row 0, and after one on row 1."""
    weight = torch.arange(1, 3 * rows + 1, dtype=dtype).view(rows, 3).clone().requires_grad_()
    settings = {key: value for key, value in group.items() if key != "param_names"}
    settings |= {"params": [weight], "lr": 0.5}  # a schedule may hold the real rate at 0
    copy, states = build_optimizer(type(optimizer), optimizer.defaults, [settings]), []
    for row in range(2):
        gradient = torch.zeros_like(weight)
        gradient[row] = 1
        weight.grad = gradient.to_sparse(1)
        copy.step()
        found = {"": weight, **copy.state.get(weight, {})}
        states.append({k: v.detach().clone() for k, v in found.items() if getattr(v, "ndim", 0)})
    return states


def _slot(name: str, value: torch.Tensor) -> Slot:
    if value.shape != (4, 3):
        raise ValueError(f"its {name!r} does not have one value per table entry")
    unused = value.to_dense()[2:]
    if not unused.eq(unused[0, 0]).all():
        raise ValueError(f"its {name!r} depends on the values of rows that have had no gradient")
    return Slot(unused[0, 0], value.is_sparse)
