"""Summing the gradients of mirrored replicas.

The loss and the `StepFlags` travel with the dense gradients, so they cost no collective of their
own. So does a flag for each parameter that got a gradient. That does the work of DDP's
`find_unused_parameters`, which needs a second all-reduce and a walk over the graph on every step.
"""

import abc
from typing import Any

import torch
from torch import nn

from torchest.cluster.collectives.group import ProcessGroup
from torchest.core.errors import ModelFnError
from torchest.core.torch_internals import foreach
from torchest.distribute.mirrored.drift_check import DriftCheck
from torchest.distribute.mirrored.replicated import Tally, check_same_model, sum_by_gathering
from torchest.nn.embedding import sparse_tables
from torchest.step.reducer import LossTotals, Reducer, StepFlags


class GradientSum(Reducer, abc.ABC):
    """Sums the gradients of `model` over `group`. All replicas start from rank 0's weights."""

    sums_replicas = True
    is_local = False

    def __init__(self, group: ProcessGroup, model: nn.Module, optimizers: list[str]) -> None:
        self._group, self._tally = group, Tally(group, model, optimizers)
        self._parameters = dict(model.named_parameters())
        parameters = list(self._parameters.values())
        check_same_model(model, group)
        group.broadcast_([*parameters, *self._tally.buffers()])
        self._drift_check = DriftCheck(model, group)
        sparse = {id(table.weight) for table in sparse_tables(model).values()}
        self._dense = [p for p in parameters if p.requires_grad and id(p) not in sparse]
        self._is_dense = {id(parameter) for parameter in self._dense}
        double = any(parameter.dtype == torch.float64 for parameter in self._dense)
        count = len(self._tally.pack(LossTotals(), StepFlags())) + len(parameters)
        self._numbers = torch.zeros(count, dtype=torch.float64 if double else torch.float32)

    def reduce(self, totals: LossTotals, flags: StepFlags) -> StepFlags:
        """A parameter that no replica has a gradient for is left without one."""
        numbers = self._tally.pack(totals, flags)
        touched = [self._has_gradient(*named) for named in self._parameters.items()]
        sums, others = self._sum_dense([*numbers, *touched]), []
        for parameter, count in zip(self._parameters.values(), sums[len(numbers) :], strict=True):
            if not count:
                parameter.grad = None
            elif id(parameter) not in self._is_dense:
                others.append(parameter)
        if others:
            sum_by_gathering(others, self._group)
        return self._tally.unpack(sums[: len(numbers)], totals)

    def all_gather(self, value: Any) -> list[Any]:
        return self._group.all_gather(value)

    def check_replicas(self, step: int) -> None:
        self._drift_check(step)

    @abc.abstractmethod
    def _sum_dense(self, numbers: list[float]) -> list[float]:
        """Gives each dense parameter the sum of its gradients, and returns that of `numbers`."""

    def _has_gradient(self, name: str, parameter: nn.Parameter) -> bool:
        if (gradient := parameter.grad) is None:
            return False
        if gradient.is_sparse and id(parameter) in self._is_dense:
            raise ModelFnError(
                f"{name} has a sparse gradient, which replicas can sum only for an Embedding or an "
                "EmbeddingBag with sparse=True. Use one of those, or pass sparse=False."
            )
        return True


class SharedMemorySum(GradientSum):
    """For CPU replicas on one machine, where no sum could overlap with backward."""

    def __init__(self, group: ProcessGroup, model: nn.Module, optimizers: list[str]) -> None:
        super().__init__(group, model, optimizers)
        tensors, views, self._flats = [*self._dense, self._numbers], {}, []
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
            alike = [tensor for tensor in tensors if tensor.dtype == dtype]
            sizes = [tensor.numel() for tensor in alike]
            self._flats.append(flat := torch.empty(sum(sizes), dtype=dtype))
            for tensor, part in zip(alike, flat.split(sizes), strict=True):
                views[id(tensor)] = part.view(tensor.shape)
        *self._views, self._numbers = (views[id(tensor)] for tensor in tensors)

    @torch.no_grad()
    def _sum_dense(self, numbers: list[float]) -> list[float]:
        for parameter in self._dense:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        gradients = [parameter.grad for parameter in self._dense]
        self._numbers.numpy()[:] = numbers
        if gradients:
            foreach("copy_", self._views, gradients)
        for flat in self._flats:
            self._group.all_reduce_(flat)
        if gradients:
            foreach("copy_", gradients, self._views)
        return self._numbers.tolist()
