"""The `GradientSum` for gloo and NCCL, which DistributedDataParallel starts during backward."""

import contextlib
import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from torchest.cluster.collectives.group import ProcessGroup
from torchest.core.estimator_spec import EstimatorSpec
from torchest.core.torch_internals import muting_gradient_hooks, release_ddp
from torchest.distribute.mirrored.gradient_sum import GradientSum
from torchest.step.reducer import Forward


class _ReducedParameters(nn.Module):
    """Shows DDP the parameters that it is to reduce, and no buffers."""

    def __init__(self, shown: list[nn.Parameter]) -> None:
        super().__init__()
        self.shown = nn.ParameterList(shown)

    def forward(self, run: Forward | None = None, *arguments: Any) -> EstimatorSpec | None:
        return None if run is None else run(*arguments)


class DDPReducer(GradientSum):
    """A step's numbers travel as the gradient of one extra parameter, the control tensor."""

    def __init__(
        self, group: ProcessGroup, model: nn.Module, optimizers: list[str], device: torch.device
    ) -> None:
        super().__init__(group, model, optimizers)
        self._control_tensor = nn.Parameter(self._numbers.to(device))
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

    def close(self) -> None:
        if self._ddp.reducer is not None:
            release_ddp(self._ddp)

    def _fix_buckets(self) -> None:
        # DDP orders its buckets by the first backward pass that it sees. On three replicas or more
        # that order decides the rounding, so a resumed run needs the very same one.
        self._ddp()
        for parameter in self._dense:
            parameter.grad = None
        with muting_gradient_hooks(self._dense):
            for parameter in (*reversed(self._dense), self._control_tensor):
                parameter.backward(torch.zeros_like(parameter))
        for parameter in (*self._dense, self._control_tensor):
            parameter.grad = None

    def _sum_dense(self, numbers: list[float]) -> list[float]:
        if not self._overlaps:
            with self._group.running_collectives():  # the first call broadcasts the buckets' order
                self._ddp()
        # DDP takes a gradient when backward reaches it, so those that it still lacks gain a zero.
        late = [p for p in self._dense if not self._overlaps or p.grad is None]
        zeros = [parameter.new_zeros(()).expand_as(parameter) for parameter in late]
        frozen = [parameter for parameter in late if not parameter.requires_grad]
        control = self._control_tensor
        control.grad = None
        for parameter in frozen:
            parameter.requires_grad_(True)
        try:
            with self._group.running_collectives(), muting_gradient_hooks(late):
                torch.autograd.backward([*late, control], [*zeros, control.new_tensor(numbers)])
                return control.grad.tolist()  # type: ignore[attr-defined]
        finally:
            for parameter in frozen:
                parameter.requires_grad_(False)


def _sum_bucket(group: ProcessGroup, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """DDP's own hook would take the mean. Each replica has already scaled its loss."""
    if bucket.is_last():  # nothing is left to overlap with
        group.all_reduce_(bucket.buffer())
        done: torch.futures.Future[torch.Tensor] = torch.futures.Future()
        done.set_result(bucket.buffer())
        return done
    with group.running_collectives():
        work = dist.all_reduce(bucket.buffer(), group=group.handle, async_op=True)
    return work.get_future().then(lambda future: future.value()[0])
