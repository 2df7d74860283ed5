"""`Joint`: a traced forward pass and its backward pass, as one function of tensors."""

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchest.step.compiled.table_lookups import TableLookups

Graph = Callable[..., Sequence[Tensor]]  # a forward graph returns the loss first


class UntraceableError(Exception):
    """A step cannot run as one graph, and nothing of it has run. The text completes "because"."""


class Gradient(NamedTuple):
    """The gradient of the input at `place`. A sparse one is two tensors: ids, and their rows."""

    place: int
    is_sparse: bool = False
    padding: int | None = None


class Joint:
    """Returns the outputs of `forward`, and then the gradients of the inputs at `trained`.

    Attributes:
        outputs: How many outputs `forward` has. A call sets it.
        gradients: What follows them. A call sets it.
    """

    def __init__(self, forward: Graph, trained: Sequence[int], has_tables: bool) -> None:
        self.outputs, self.gradients = 0, list[Gradient]()
        self._forward, self._trained, self._has_tables = forward, trained, has_tables

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        leaves = {place: inputs[place].detach().requires_grad_() for place in self._trained}
        lookups = TableLookups([*leaves.values()])
        with torch.enable_grad(), lookups if self._has_tables else contextlib.nullcontext():
            outputs = self._forward(*(leaves.get(place, x) for place, x in enumerate(inputs)))
        wanted = [*leaves.values(), *(lookup.rows for lookup in lookups.found)]
        found = torch.autograd.grad(outputs[0], wanted, allow_unused=True)
        of_rows = list(zip(lookups.found, found[len(leaves) :], strict=True))
        self.outputs, self.gradients = len(outputs), []
        results = [output.detach() for output in outputs]
        for (place, leaf), dense in zip(leaves.items(), found, strict=False):
            calls = [(own, rows) for own, rows in of_rows if own.table is leaf and rows is not None]
            paddings = {lookup.padding for lookup, _ in calls}
            if len(paddings) > 1 or (dense is not None and (calls or dense.is_sparse)):
                raise UntraceableError("a sparse gradient comes from more than plain lookups")
            if dense is not None:  # as autograd does, give it its own memory and the leaf's layout
                self.gradients.append(Gradient(place))
                results.append(torch.empty_like(leaf).copy_(dense))
            elif calls:
                self.gradients.append(Gradient(place, True, padding := paddings.pop()))
                ids = torch.cat([lookup.ids for lookup, _ in calls]).long()
                rows = torch.cat([rows for _, rows in calls])
                kept = rows if padding is None else torch.where((ids == padding)[:, None], 0, rows)
                results += [ids[None], kept]
        return results

    def set_gradients(
        self, inputs: Sequence[Tensor], results: Sequence[Tensor], exact: bool
    ) -> None:
        """Sets each parameter's `grad`. Unless `exact`, a sparse one may list its padding row."""
        parts = iter(results[self.outputs :])
        for place, is_sparse, padding in self.gradients:
            parameter, gradient = inputs[place], next(parts)
            if is_sparse:
                ids, rows = gradient, next(parts)
                if exact and padding is not None:
                    ids, rows = ids[:, kept := ids[0] != padding], rows[kept]
                gradient = torch.sparse_coo_tensor(
                    ids, rows, parameter.shape, check_invariants=False
                )
            parameter.grad = gradient
