"""`Strategy.reduce` and `gather`. Gradients are summed in `mirrored/gradient_sum.py`."""

import enum
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from torchest.cluster.collectives.group import Group
from torchest.core import nest
from torchest.core.errors import ConfigError, suggest
from torchest.core.model_fn import FETCHED

E = TypeVar("E", bound=enum.Enum)
# A collective that is given a tape is differentiable, and appends its backward handle to it.
Tape = list[torch.Tensor]
_Map = Callable[[torch.Tensor], torch.Tensor]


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


def reduce(
    group: Group, op: ReduceOp | str, value: Any, axis: int | None, tape: Tape | None = None
) -> Any:
    """The sum or the mean over the replicas, and also along `axis` unless that is None."""
    mean = read_member(ReduceOp, op, "reduce_op") is ReduceOp.MEAN

    def summed(tensor: torch.Tensor) -> torch.Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        group.all_reduce_(total)
        return total

    def combine(tensor: torch.Tensor, shapes: list[tuple[int, ...]]) -> torch.Tensor:
        _check_shapes("reduce", shapes, axis)
        own = tensor.long() if tensor.dtype == torch.bool else tensor
        total = _run(group, own if axis is None else own.sum(axis), summed, lambda all: all, tape)
        if not mean:
            return total
        count = len(shapes) if axis is None else sum(shape[axis] for shape in shapes)
        return (total if total.is_floating_point() else total.double()) / count

    return _each_tensor(group, combine, value, tape is not None)


def gather(group: Group, value: Any, axis: int, tape: Tape | None = None) -> Any:
    """The replicas' values, joined along `axis` in the order of their ranks."""

    def joined(tensor: torch.Tensor) -> torch.Tensor:
        parts = group.all_gather(tensor.detach()) if group.size > 1 else [tensor]
        return torch.cat([part.to(tensor.device) for part in parts], axis)

    def combine(tensor: torch.Tensor, shapes: list[tuple[int, ...]]) -> torch.Tensor:
        _check_shapes("gather", shapes, axis)
        start, length = sum(shape[axis] for shape in shapes[: group.rank]), tensor.shape[axis]
        return _run(group, tensor, joined, lambda all: all.narrow(axis, start, length), tape)

    return _each_tensor(group, combine, value, tape is not None)


def _run(
    group: Group, tensor: torch.Tensor, collective: _Map, own_part: _Map, tape: Tape | None
) -> torch.Tensor:
    if group.size == 1 or not tensor.requires_grad:
        return collective(tensor)
    result, handle = _Differentiable.apply(tensor, group, collective, own_part)
    assert tape is not None  # or the tensor would have been detached
    tape.append(handle)
    return result


class _Differentiable(torch.autograd.Function):
    """A differentiable collective, whose result is the same on all replicas.

    Backward sums the result's gradients over the replicas, and returns this replica's slice. The
    second output is a handle: a replica that has no loss runs backward from it to join that sum.
    """

    @staticmethod
    def forward(
        ctx: Any, tensor: torch.Tensor, group: Group, collective: _Map, own_part: _Map
    ) -> tuple[torch.Tensor, torch.Tensor]:
        result = collective(tensor)
        ctx.group, ctx.own_part, ctx.like = group, own_part, result.new_empty(0)
        ctx.shape = result.shape
        ctx.set_materialize_grads(False)
        return result, result.new_zeros(())

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[torch.Tensor | None, None, None, None]:
        gradient = gradients[0]
        if not any(ctx.group.all_gather(gradient is not None)):
            return None, None, None, None
        total = ctx.like.new_zeros(ctx.shape)
        if gradient is not None:
            total.copy_(gradient)
        if total.numel():
            ctx.group.all_reduce_(total)
        return ctx.own_part(total), None, None, None


def _each_tensor(
    group: Group, combine: Callable[..., torch.Tensor], value: Any, differentiable: bool
) -> Any:
    def visit(fn: Callable[[torch.Tensor], Any]) -> Any:
        def leaf(item: Any) -> Any:
            if isinstance(item, list) and any(isinstance(one, torch.Tensor) for one in item):
                return [leaf(one) for one in item]  # a list of gradients, say
            if item is None:
                return None
            tensor = torch.as_tensor(item).to_dense()
            return fn(tensor if differentiable and torch.is_grad_enabled() else tensor.detach())

        return nest.map_leaves(leaf, value)

    # gloo aborts the process if sizes differ, so the replicas compare them first.
    own: list[tuple[str, tuple[int, ...], bool]] = []
    visit(lambda tensor: own.append((str(tensor.dtype), tuple(tensor.shape), tensor.requires_grad)))
    everyone = group.all_gather(own)
    dtypes = [[described[0] for described in replica] for replica in everyone]
    if any(other != dtypes[0] for other in dtypes):
        raise ConfigError(f"All replicas must pass values of the same types, but passed {dtypes}.")
    columns = zip(*everyone, strict=True)

    def combined(tensor: torch.Tensor) -> torch.Tensor:
        _, shapes, needs_gradient = zip(*next(columns), strict=True)
        if any(needs_gradient) and not tensor.requires_grad:  # every replica must join backward
            tensor = tensor.detach().requires_grad_()
            setattr(tensor, FETCHED, True)
        return combine(tensor, list(shapes))

    return visit(combined)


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
