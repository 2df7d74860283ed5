"""Keeping equal what every replica holds whole, for the reducers of DDP and of FSDP."""

from collections.abc import Sequence

import torch
from torch import nn

from torchest.cluster.collectives.group import Group
from torchest.core.errors import ModelFnError
from torchest.core.torch_internals import sparse_parts
from torchest.nn.dynamic.dynamic_embedding import fixed_state
from torchest.nn.replica_variable import ReplicaVariable
from torchest.step.reducer import LossTotals, StepFlags


class Tally:
    """A step's totals and flags as numbers to sum. The sums also say whose buffers are kept."""

    def __init__(self, group: Group, model: nn.Module, optimizers: list[str]) -> None:
        self._group, self._optimizers = group, optimizers
        persistent = {id(value) for value in fixed_state(model, keep_vars=True).values()}
        self._buffers = [
            (module, name)
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if id(buffer) in persistent and not isinstance(module, ReplicaVariable)
        ]

    def buffers(self) -> list[torch.Tensor]:
        """The buffers that a checkpoint holds."""
        return [getattr(module, name) for module, name in self._buffers]

    def pack(self, totals: LossTotals, flags: StepFlags) -> list[float]:
        """This replica's numbers."""
        # Buffers come from the first replica that has run `model_fn`. If the step is called off,
        # they come from one that has not, which undoes the others' forward pass.
        offers = [0.0] * self._group.size
        offers[self._group.rank] = 2 if flags.halt else totals.spec is not None
        optimize = [name in totals.optimize for name in self._optimizers]
        return [totals.loss, totals.weight, totals.summed, *flags, *optimize, *offers]

    def unpack(self, numbers: Sequence[float], totals: LossTotals) -> StepFlags:
        """Puts the summed `numbers` into `totals`, and gives all replicas the same buffers."""
        totals.loss, totals.weight, summed, *sums = numbers
        count, size = len(StepFlags._fields), self._group.size
        optimize, offers = sums[count:-size], sums[-size:]
        totals.summed = bool(summed)
        totals.optimize = {n for n, votes in zip(self._optimizers, optimize, strict=True) if votes}
        if any(offers) and self._buffers:
            self._group.broadcast_(self.buffers(), offers.index(max(offers)))
        return StepFlags._make(sums[:count])


def check_same_model(model: nn.Module, group: Group) -> None:
    """Raises unless the replicas have built the same tensors."""
    stored = fixed_state(model).keys()
    tensors = [*model.named_parameters(), *(b for b in model.named_buffers() if b[0] in stored)]
    if any(nn.parameter.is_lazy(tensor) for _, tensor in tensors):
        raise ModelFnError(
            "The model has lazy parameters, which replicas cannot share. Give the layers "
            "their sizes, or run the model once on an example in its factory."
        )
    everyone = group.all_gather([(name, t.shape, t.dtype, t.requires_grad) for name, t in tensors])
    if others := [rank for rank, other in enumerate(everyone) if other != everyone[0]]:
        raise ModelFnError(
            f"Ranks 0 and {others[0]} built different models. Give every task the same code "
            "and the same params."
        )


def sum_by_gathering(parameters: list[nn.Parameter], group: Group) -> None:
    """For sparse gradients, which NCCL cannot reduce, and for parameters unfrozen later."""
    own = [
        p.grad.coalesce() if p.grad is not None and p.grad.is_sparse else p.grad for p in parameters
    ]
    columns = zip(*group.all_gather(own), strict=True)
    for parameter, column in zip(parameters, columns, strict=True):
        parts = [part.to(parameter.device) for part in column if part is not None]
        if all(part.is_sparse for part in parts):
            indices, values = zip(*map(sparse_parts, parts), strict=True)
            total = torch.sparse_coo_tensor(
                torch.cat(indices, 1),
                torch.cat(values),
                parameter.shape,
                check_invariants=False,
            )
            parameter.grad = total.coalesce()
        else:
            total = torch.stack([part.to_dense() for part in parts]).sum(0)
            # A fused optimizer pairs values by address, so the layouts must be the same.
            parameter.grad = torch.empty_like(parameter).copy_(total)
