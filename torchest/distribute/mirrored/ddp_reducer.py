"""Summing gradients over the replicas with DistributedDataParallel.

The loss and the `StepFlags` travel as the gradient of one extra parameter, the control tensor, so
they cost no collective of their own. It also has a flag for each parameter that got a gradient.
That does the work of DDP's `find_unused_parameters`, which needs a second all-reduce and a walk
over the graph on every step.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from torchest.cluster.collectives.group import ProcessGroup
from torchest.core.errors import ModelFnError
from torchest.core.estimator_spec import EstimatorSpec
from torchest.core.torch_internals import sparse_parts
from torchest.distribute.mirrored.drift_check import DriftCheck
from torchest.nn.embedding import sparse_tables
from torchest.nn.replica_variable import ReplicaVariable
from torchest.step.reducer import Forward, LossTotals, Reducer, StepFlags


class _ReducedParameters(nn.Module):
    """Shows DDP the parameters that it is to reduce, and no buffers."""

    def __init__(self, shown: list[nn.Parameter]) -> None:
        super().__init__()
        self.shown = nn.ParameterList(shown)

    def forward(self, run: Forward | None = None, *arguments: Any) -> EstimatorSpec | None:
        return None if run is None else run(*arguments)


class DDPReducer(Reducer):
    """Sums the gradients of `model` over `group`. All replicas start from rank 0's weights."""

    sums_replicas = True
    is_local = False

    def __init__(
        self, group: ProcessGroup, model: nn.Module, optimizers: list[str], device: torch.device
    ) -> None:
        self._group, self._optimizers = group, optimizers
        self._parameters = list(model.parameters())
        persistent = {id(value) for value in model.state_dict(keep_vars=True).values()}
        self._buffers = [
            (module, name)
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if id(buffer) in persistent and not isinstance(module, ReplicaVariable)
        ]
        self._broadcast_model(model)
        self._drift_check = DriftCheck(model, group)
        sparse = {id(table.weight) for table in sparse_tables(model).values()}
        self._dense = [p for p in self._parameters if p.requires_grad and id(p) not in sparse]
        self._is_dense = {id(parameter) for parameter in self._dense}
        double = any(parameter.dtype == torch.float64 for parameter in self._dense)
        size = len(self._pack(LossTotals(), StepFlags())) + len(self._parameters)
        self._control_tensor = nn.Parameter(
            torch.zeros(size, dtype=torch.float64 if double else torch.float32, device=device)
        )
        self._ddp = DistributedDataParallel(
            _ReducedParameters([self._control_tensor, *self._dense]),
            process_group=group.handle,
            init_sync=False,
        )
        self._ddp.register_comm_hook(group, _sum_bucket)
        self._overlaps = False
        self._fix_buckets()

    def wrap_forward(self, forward: Forward, may_overlap: bool) -> Forward:
        self._overlaps = may_overlap
        return functools.partial(self._ddp, forward) if may_overlap else forward

    def reduce(self, totals: LossTotals, flags: StepFlags) -> StepFlags:
        totals.loss, totals.weight, summed, *sums = self._all_reduce(self._pack(totals, flags))
        optimize, offers = sums[len(flags) : -self._group.size], sums[-self._group.size :]
        totals.summed = bool(summed)
        totals.optimize = {n for n, count in zip(self._optimizers, optimize, strict=True) if count}
        if any(offers) and self._buffers:
            self._group.broadcast_(self._buffer_values(), offers.index(max(offers)))
        return StepFlags._make(sums[: len(flags)])

    def check_replicas(self, step: int) -> None:
        self._drift_check(step)

    def _pack(self, totals: LossTotals, flags: StepFlags) -> list[float]:
        # Buffers come from the first replica that has run `model_fn`. If the step is called off,
        # they come from one that has not, which undoes the others' forward pass.
        offers = [0.0] * self._group.size
        offers[self._group.rank] = 2 if flags.halt else totals.spec is not None
        optimize = [name in totals.optimize for name in self._optimizers]
        return [totals.loss, totals.weight, totals.summed, *flags, *optimize, *offers]

    def _buffer_values(self) -> list[torch.Tensor]:
        return [getattr(module, name) for module, name in self._buffers]

    def _broadcast_model(self, model: nn.Module) -> None:
        tensors = [*self._parameters, *self._buffer_values()]
        if any(map(nn.parameter.is_lazy, tensors)):
            raise ModelFnError(
                "The model has lazy parameters, which replicas cannot share. Give the layers "
                "their sizes, or run the model once on an example in its factory."
            )
        names = [name for name, _ in model.named_parameters()]
        own = [names, [(t.shape, t.dtype, t.requires_grad) for t in tensors]]
        everyone = self._group.all_gather(own)
        if others := [rank for rank, other in enumerate(everyone) if other != everyone[0]]:
            raise ModelFnError(
                f"Ranks 0 and {others[0]} built different models. Give every task the same code "
                "and the same params."
            )
        self._group.broadcast_(tensors)

    def _fix_buckets(self) -> None:
        # DDP orders its buckets by the first backward pass that it sees. On three replicas or more
        # that order decides the rounding, so a resumed run needs the very same one.
        self._ddp()
        for parameter in (*reversed(self._dense), self._control_tensor):
            parameter.backward(torch.zeros_like(parameter))
        for parameter in (*self._dense, self._control_tensor):
            parameter.grad = None

    def _all_reduce(self, numbers: Sequence[float]) -> list[float]:
        """Completes the sum of the gradients, and returns that of `numbers`.

        A parameter that no replica has a gradient for is left without one.
        """
        touched = [parameter.grad is not None for parameter in self._parameters]
        if not self._overlaps:
            self._ddp()
        late = [p for p in self._dense if not self._overlaps or p.grad is None]
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in late]
        frozen = [parameter for parameter in late if not parameter.requires_grad]
        for parameter in (*late, self._control_tensor):
            parameter.grad = None
        for parameter in frozen:
            parameter.requires_grad_(True)
        control_tensor = self._control_tensor.new_tensor([*numbers, *touched])
        torch.autograd.backward([*late, self._control_tensor], [*gradients, control_tensor])
        for parameter in frozen:
            parameter.requires_grad_(False)

        totals: list[float] = self._control_tensor.grad.tolist()  # type: ignore[union-attr]
        others = []
        for parameter, count in zip(self._parameters, totals[len(numbers) :], strict=True):
            if not count:
                parameter.grad = None
            elif id(parameter) not in self._is_dense:
                others.append(parameter)
        if others:
            self._sum_by_gathering(others)
        return totals[: len(numbers)]

    def _sum_by_gathering(self, parameters: list[nn.Parameter]) -> None:
        """For sparse gradients, which NCCL cannot reduce, and for parameters unfrozen later."""
        own = [
            p.grad.coalesce() if p.grad is not None and p.grad.is_sparse else p.grad
            for p in parameters
        ]
        columns = zip(*self._group.all_gather(own), strict=True)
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


def _sum_bucket(group: ProcessGroup, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """DDP's own hook would take the mean. Each replica has already scaled its loss."""
    on_one_machine = group.memory is not None and bucket.buffer().is_cpu
    if on_one_machine or bucket.is_last():  # nothing is left to overlap with
        group.all_reduce_(bucket.buffer())
        done: torch.futures.Future[torch.Tensor] = torch.futures.Future()
        done.set_result(bucket.buffer())
        return done
    work = dist.all_reduce(bucket.buffer(), group=group.handle, async_op=True)
    return work.get_future().then(lambda future: future.value()[0])
