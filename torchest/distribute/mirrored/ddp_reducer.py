"""Summing gradients over the replicas with DistributedDataParallel.

The loss and the `StepFlags` travel as the gradient of one extra parameter, the control tensor, so
they cost no collective of their own. It also has a flag for each parameter that got a gradient.
That does the work of DDP's `find_unused_parameters`, which needs a second all-reduce and a walk
over the graph on every step.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from torchest.cluster.collectives.group import ProcessGroup
from torchest.core.estimator_spec import EstimatorSpec
from torchest.core.torch_internals import release_ddp
from torchest.distribute.mirrored.drift_check import DriftCheck
from torchest.distribute.mirrored.replicated import Tally, check_same_model, sum_by_gathering
from torchest.nn.embedding import sparse_tables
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
        self._group, self._tally = group, Tally(group, model, optimizers)
        self._parameters = list(model.parameters())
        check_same_model(model, group)
        group.broadcast_([*self._parameters, *self._tally.buffers()])
        self._drift_check = DriftCheck(model, group)
        sparse = {id(table.weight) for table in sparse_tables(model).values()}
        self._dense = [p for p in self._parameters if p.requires_grad and id(p) not in sparse]
        self._is_dense = {id(parameter) for parameter in self._dense}
        double = any(parameter.dtype == torch.float64 for parameter in self._dense)
        size = len(self._tally.pack(LossTotals(), StepFlags())) + len(self._parameters)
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
        with contextlib.ExitStack() as undo, group.running_collectives():
            undo.callback(self.close)
            self._fix_buckets()
            undo.pop_all()

    def wrap_forward(self, forward: Forward, may_overlap: bool) -> Forward:
        self._overlaps = may_overlap
        return functools.partial(self._ddp, forward) if may_overlap else forward

    def reduce(self, totals: LossTotals, flags: StepFlags) -> StepFlags:
        return self._tally.unpack(self._all_reduce(self._tally.pack(totals, flags)), totals)

    def all_gather(self, value: Any) -> list[Any]:
        return self._group.all_gather(value)

    def check_replicas(self, step: int) -> None:
        self._drift_check(step)

    def close(self) -> None:
        if self._ddp.reducer is not None:
            release_ddp(self._ddp)

    def _fix_buckets(self) -> None:
        # DDP orders its buckets by the first backward pass that it sees. On three replicas or more
        # that order decides the rounding, so a resumed run needs the very same one.
        self._ddp()
        for parameter in self._dense:
            parameter.grad = None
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
            with self._group.running_collectives():  # the first call broadcasts the buckets' order
                self._ddp()
        late = [p for p in self._dense if not self._overlaps or p.grad is None]
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in late]
        frozen = [parameter for parameter in late if not parameter.requires_grad]
        for parameter in (*late, self._control_tensor):
            parameter.grad = None
        for parameter in frozen:
            parameter.requires_grad_(True)
        control_tensor = self._control_tensor.new_tensor([*numbers, *touched])
        try:
            with self._group.running_collectives():
                torch.autograd.backward([*late, self._control_tensor], [*gradients, control_tensor])
                totals: list[float] = self._control_tensor.grad.tolist()  # type: ignore[union-attr]
        finally:
            for parameter in frozen:
                parameter.requires_grad_(False)
        others = []
        for parameter, count in zip(self._parameters, totals[len(numbers) :], strict=True):
            if not count:
                parameter.grad = None
            elif id(parameter) not in self._is_dense:
                others.append(parameter)
        if others:
            sum_by_gathering(others, self._group)
        return totals[: len(numbers)]


def _sum_bucket(group: ProcessGroup, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """DDP's own hook would take the mean. Each replica has already scaled its loss."""
    on_one_machine = group.memory is not None and bucket.buffer().is_cpu
    if on_one_machine or bucket.is_last():  # nothing is left to overlap with
        group.all_reduce_(bucket.buffer())
        done: torch.futures.Future[torch.Tensor] = torch.futures.Future()
        done.set_result(bucket.buffer())
        return done
    with group.running_collectives():
        work = dist.all_reduce(bucket.buffer(), group=group.handle, async_op=True)
    return work.get_future().then(lambda future: future.value()[0])
