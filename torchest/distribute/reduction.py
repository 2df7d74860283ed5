"""Combining the values that the replicas hold."""

import enum
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from torchest.cluster.group import Group
from torchest.core import nest
from torchest.core.errors import ConfigError, suggest

E = TypeVar("E", bound=enum.Enum)


class ReduceOp(str, enum.Enum):
    """How values are combined."""

    SUM = "SUM"
    MEAN = "MEAN"


def read_member(kind: type[E], value: E | str, name: str) -> E:
    """A member of the enumeration `kind`, given as itself or by its name in any case."""
    if isinstance(value, kind):
        return value
    if str(value).upper() not in kind.__members__:
        hint = suggest(str(value).upper(), kind.__members__)
        raise ConfigError(f"{name} cannot be {value!r}. {hint}")
    return kind[str(value).upper()]


def reduce(group: Group, op: ReduceOp | str, value: Any, axis: int | None) -> Any:
    """The sum or the mean over the replicas, and also along `axis` unless that is None."""
    mean = read_member(ReduceOp, op, "reduce_op") is ReduceOp.MEAN

    def combine(tensor: torch.Tensor, shapes: list[tuple[int, ...]]) -> torch.Tensor:
        _check_shapes("reduce", shapes, axis)
        total = tensor.long() if tensor.dtype == torch.bool else tensor
        total = (
            total.clone(memory_format=torch.contiguous_format) if axis is None else total.sum(axis)
        )
        group.all_reduce_(total)
        if not mean:
            return total
        count = len(shapes) if axis is None else sum(shape[axis] for shape in shapes)
        return (total if total.is_floating_point() else total.double()) / count

    return _each_tensor(group, combine, value)


def gather(group: Group, value: Any, axis: int) -> Any:
    """The replicas' values, joined along `axis` in the order of their ranks."""

    def combine(tensor: torch.Tensor, shapes: list[tuple[int, ...]]) -> torch.Tensor:
        _check_shapes("gather", shapes, axis)
        return torch.cat([part.to(tensor.device) for part in group.all_gather(tensor)], axis)

    return _each_tensor(group, combine, value)


def _each_tensor(group: Group, combine: Callable[..., torch.Tensor], value: Any) -> Any:
    def visit(fn: Callable[[torch.Tensor], Any]) -> Any:
        def leaf(item: Any) -> Any:
            if isinstance(item, list) and any(isinstance(one, torch.Tensor) for one in item):
                return [leaf(one) for one in item]  # a list of gradients, say
            return None if item is None else fn(torch.as_tensor(item).detach().to_dense())

        return nest.map_leaves(leaf, value)

    # gloo aborts the process if sizes differ, so the replicas compare them first.
    own: list[tuple[str, tuple[int, ...]]] = []
    visit(lambda tensor: own.append((str(tensor.dtype), tuple(tensor.shape))))
    everyone = group.all_gather(own)
    dtypes = [[dtype for dtype, _ in replica] for replica in everyone]
    if any(other != dtypes[0] for other in dtypes):
        raise ConfigError(f"All replicas must pass values of the same types, but passed {dtypes}.")
    shapes = iter([[shape for _, shape in column] for column in zip(*everyone, strict=True)])
    return visit(lambda tensor: combine(tensor, next(shapes)))


def _check_shapes(verb: str, shapes: list[tuple[int, ...]], axis: int | None) -> None:
    if axis is not None and not all(-len(shape) <= axis < len(shape) for shape in shapes):
        fix = "Pass axis=None" if verb == "reduce" else "Add one with value[None]"
        raise ConfigError(f"Cannot {verb} along axis {axis}: the shapes are {shapes}. {fix}.")
    others = {
        shape if axis is None else shape[:axis] + shape[axis:][1:] + (len(shape),)
        for shape in shapes
    }
    if len(others) > 1:
        raise ConfigError(
            f"Cannot {verb} values of shapes {shapes} with axis={axis}: they may differ only "
            "along that axis. For batches of unequal size, pass axis=0."
        )
