"""Summing gradients over the replicas with DistributedDataParallel, and votes along with them.

The votes are the gradient of one extra parameter, so they cost no collective of their own. Among
them is a flag for each parameter that got a gradient. That does the work of DDP's
`find_unused_parameters`, which needs a second all-reduce and a walk over the graph on every step.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from torchest.cluster.collectives.group import ProcessGroup
from torchest.core.estimator_spec import EstimatorSpec
from torchest.nn.embedding import sparse_tables


class _Mirrored(nn.Module):
    """Shows DDP the parameters that it is to reduce, and no buffers."""

    def __init__(self, forward: Callable[..., EstimatorSpec], shown: list[nn.Parameter]) -> None:
        super().__init__()
        self.shown = nn.ParameterList(shown)
        self._run = forward.__call__  # type: ignore[operator]  # a method, so it is no submodule

    def forward(self, *arguments: Any) -> EstimatorSpec | None:
        return self._run(*arguments) if arguments else None


class DDPReducer:
    """Sums the gradients of `model`, and `num_flags` numbers, over `group`.

    Attributes:
        forward: Runs `model_fn` under DDP, so that reducing overlaps the backward pass.
    """

    def __init__(
        self,
        group: ProcessGroup,
        model: nn.Module,
        forward: Callable[..., EstimatorSpec],
        device: torch.device,
        num_flags: int,
    ) -> None:
        self._group = group
        self._parameters = list(model.parameters())
        sparse = {id(table.weight) for table in sparse_tables(model).values()}
        self._dense = [p for p in self._parameters if p.requires_grad and id(p) not in sparse]
        self._is_dense = {id(parameter) for parameter in self._dense}
        double = any(parameter.dtype == torch.float64 for parameter in self._dense)
        self._control_tensor = nn.Parameter(
            torch.zeros(
                num_flags + len(self._parameters),
                dtype=torch.float64 if double else torch.float32,
                device=device,
            )
        )
        self.forward = DistributedDataParallel(
            _Mirrored(forward, [self._control_tensor, *self._dense]),
            process_group=group.handle,
            init_sync=False,
        )
        self.forward.register_comm_hook(group, _sum_bucket)
        self._fix_buckets()

    def _fix_buckets(self) -> None:
        # DDP orders its buckets by the first backward pass that it sees. On three replicas or more
        # that order decides the rounding, so a resumed run needs the very same one.
        self.forward()
        for parameter in (*reversed(self._dense), self._control_tensor):
            parameter.backward(torch.zeros_like(parameter))
        for parameter in (*self._dense, self._control_tensor):
            parameter.grad = None

    def finish(self, step_flags: Sequence[float], under_ddp: bool) -> list[float]:
        """Completes the sum, and returns that of the votes.

        `under_ddp` says that the gradients came from one call of `forward`. A parameter that no
        replica has a gradient for is left without one.
        """
        touched = [parameter.grad is not None for parameter in self._parameters]
        if not under_ddp:
            self.forward()
        late = [p for p in self._dense if not under_ddp or p.grad is None]
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in late]
        frozen = [parameter for parameter in late if not parameter.requires_grad]
        for parameter in (*late, self._control_tensor):
            parameter.grad = None
        for parameter in frozen:
            parameter.requires_grad_(True)
        control_tensor = self._control_tensor.new_tensor([*step_flags, *touched])
        torch.autograd.backward([*late, self._control_tensor], [*gradients, control_tensor])
        for parameter in frozen:
            parameter.requires_grad_(False)

        totals: list[float] = self._control_tensor.grad.tolist()  # type: ignore[union-attr]
        others = []
        for parameter, count in zip(self._parameters, totals[len(step_flags) :], strict=True):
            if not count:
                parameter.grad = None
            elif id(parameter) not in self._is_dense:
                others.append(parameter)
        if others:
            self._sum_by_gathering(others)
        return totals[: len(step_flags)]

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
                indices = torch.cat([part._indices() for part in parts], 1)
                values = torch.cat([part._values() for part in parts])
                total = torch.sparse_coo_tensor(
                    indices, values, parameter.shape, check_invariants=False
                )
                parameter.grad = total.coalesce()
            else:
                total = torch.stack([part.to_dense() for part in parts]).sum(0)
                # A fused optimizer pairs values by address, so the layouts must be the same.
                parameter.grad = torch.empty_like(parameter).copy_(total)


def _sum_bucket(group: ProcessGroup, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """DDP's own hook would take the mean. Each replica's loss has its right share already."""
    on_one_machine = group.memory is not None and bucket.buffer().is_cpu
    if on_one_machine or bucket.is_last():  # there is no wait for backward to fill
        group.all_reduce_(bucket.buffer())
        done: torch.futures.Future[torch.Tensor] = torch.futures.Future()
        done.set_result(bucket.buffer())
        return done
    work = dist.all_reduce(bucket.buffer(), group=group.handle, async_op=True)
    return work.get_future().then(lambda future: future.value()[0])
