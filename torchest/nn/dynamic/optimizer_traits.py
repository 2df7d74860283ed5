"""Finding out by trial how an optimizer treats the rows of a table."""

from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from torchest.core.errors import ConfigError
from torchest.core.optimizer_copy import arguments_of, build_optimizer


class Slot(NamedTuple):
    """A part of an optimizer's state that has one value for each of a table's.

    Attributes:
        initial: Its value for a row that has had no gradient, as a tensor of its type.
        is_sparse: Whether the optimizer keeps it as a sparse tensor.
    """

    initial: torch.Tensor
    is_sparse: bool


class Traits(NamedTuple):
    """What an optimizer does with a table.

    Attributes:
        slots: Its state for each row, by name.
        is_lazy: Whether a step involves only the rows that have a gradient.
        takes_dense: Whether it treats those alike if their gradient is dense, which is quicker.
    """

    slots: dict[str, Slot]
    is_lazy: bool = True
    takes_dense: bool = False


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
    return Traits(slots, is_lazy, is_lazy and _takes_dense(optimizer, group, dtype))


def _takes_dense(optimizer: Optimizer, group: dict[str, Any], dtype: torch.dtype) -> bool:
    gradients = [torch.tensor([[0.0, 1, -2], [3, 0.5, 0]], dtype=dtype)] * 2
    sparse = _steps(optimizer, group, [gradient.to_sparse(1) for gradient in gradients])[-1]
    try:
        dense = _steps(optimizer, group, gradients)[-1]
        return all(torch.allclose(dense[name], value) for name, value in sparse.items())
    except Exception:  # as SparseAdam raises
        return False


def _trial(
    optimizer: Optimizer, group: dict[str, Any], dtype: torch.dtype, rows: int
) -> list[dict[str, torch.Tensor]]:
    """The weight, as "", and the slots: after a step on row 0, and after one on row 1."""
    gradients = torch.eye(2, rows, dtype=dtype)[:, :, None].expand(2, rows, 3)
    return _steps(optimizer, group, [gradient.to_sparse(1) for gradient in gradients])


def _steps(
    optimizer: Optimizer, group: dict[str, Any], gradients: list[torch.Tensor]
) -> list[dict[str, torch.Tensor]]:
    like = gradients[0]
    weight = (torch.arange(like.numel()).view(like.shape) + 1).to(like.dtype).requires_grad_()
    settings = {key: value for key, value in group.items() if key != "param_names"}
    settings |= {"params": [weight], "lr": 0.5}  # a schedule may hold the real rate at 0
    copy, states = build_optimizer(type(optimizer), arguments_of(optimizer), [settings]), []
    for gradient in gradients:
        weight.grad = gradient.clone()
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
