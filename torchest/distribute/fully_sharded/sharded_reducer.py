"""`ShardedReducer`: all that FSDP leaves to be combined after backward."""

from typing import Any

import torch
from torch import nn

from torchest.core.shards import is_sharded, local
from torchest.distribute.fully_sharded.sharded_module import ShardedModule
from torchest.distribute.mirrored.drift_check import DriftCheck
from torchest.distribute.mirrored.replicated import Tally, sum_by_gathering
from torchest.nn.row_access import ReadRows
from torchest.step.gradients import gradients_of, without_gradient
from torchest.step.reducer import LossTotals, Reducer, StepFlags


class ShardedReducer(Reducer):
    """FSDP sums the sharded gradients during backward, with zeros where a replica has none."""

    sums_replicas = True
    is_local = False

    def __init__(self, module: ShardedModule, optimizers: list[str]) -> None:
        self._module, self._group = module, module.group
        self._parameters = list(module.model.parameters())
        self._replicated = [p for p in self._parameters if not is_sharded(p)]
        self._tally = Tally(self._group, module.model, optimizers)
        self._group.broadcast_(self._tally.buffers())
        self._drift_check = DriftCheck(module.model, self._group)

    def backward_without_loss(
        self, loss: torch.Tensor, roots: list[torch.Tensor], has_rows: bool
    ) -> None:
        module, kept = self._module, [parameter.grad for parameter in self._replicated]
        # Zeros, since a mean over nothing is NaN. But through `roots`, the other replicas'
        # losses give real gradients to our rows.
        module.discards, module.counts = not (has_rows and roots), has_rows
        if not has_rows:
            _set_gradients(self._replicated, [None] * len(kept))
        try:
            if module.discards:
                super().backward_without_loss(loss, roots, has_rows)
            else:
                module.counts_all = True
                torch.autograd.backward([without_gradient(loss), *roots])
        finally:
            module.discards, module.counts, module.counts_all = False, True, False
        if not has_rows:  # or a sparse table would count the stand-in's rows as used
            _set_gradients(self._replicated, kept)

    def reduce(self, totals: LossTotals, flags: StepFlags) -> StepFlags:
        used = [id(parameter) in self._module.used for parameter in self._parameters]
        self._module.used.clear()
        numbers = self._tally.pack(totals, flags)
        everyone = self._module.agree("the end of the step", [*numbers, *used])
        sums = [sum(column) for column in zip(*everyone, strict=True)]
        whole = []
        for parameter, users in zip(self._parameters, sums[len(numbers) :], strict=True):
            if not users:
                parameter.grad = None
            elif not is_sharded(parameter):
                whole.append(parameter)
        if whole:
            sum_by_gathering(whole, self._group)
        return self._tally.unpack(sums[: len(numbers)], totals)

    def unscale(self, scaler: torch.amp.GradScaler, optimizer: torch.optim.Optimizer) -> None:
        # The scaler takes no mixture of sharded and whole tensors. So it is shown this replica's
        # rows, and one more gradient that is finite only if those of all replicas are.
        groups = optimizer.param_groups
        rows = [local(g) for group in groups for g in gradients_of(group["params"])]
        dense = [gradient for gradient in rows if not gradient.is_sparse and gradient.numel()]
        largest = torch.nn.utils.get_total_norm(dense, torch.inf).to(self._module.device).float()
        self._group.all_reduce_(overflow := largest.reshape(1) * 0)
        optimizer.param_groups = [{"params": [_holder_of(g) for g in (*rows, overflow)]}]
        try:
            scaler.unscale_(optimizer)
        finally:
            optimizer.param_groups = groups

    def norm(self, gradients: list[torch.Tensor]) -> torch.Tensor:
        counted = [local(g) for g in gradients if is_sharded(g) or self._group.rank == 0]
        square = super().norm(counted).to(self._module.device, torch.float64).square().reshape(1)
        self._group.all_reduce_(square)
        return square[0].sqrt()

    def row_reader(self) -> ReadRows | None:
        return None

    def all_gather(self, value: Any) -> list[Any]:
        return self._group.all_gather(value)

    def check_replicas(self, step: int) -> None:
        self._drift_check(step)

    def close(self) -> None:
        # FSDP's nodes refer to their modules. So a result that a module keeps, such as an auxiliary
        # loss, closes a cycle that Python cannot see, and the model would never be freed.
        for module in self._module.model.modules():
            for name, value in vars(module).items():
                if torch.is_tensor(value) and value.grad_fn is not None:
                    vars(module)[name] = value.detach()


def _holder_of(gradient: torch.Tensor) -> torch.Tensor:
    holder = gradient.detach()
    holder.grad = gradient
    return holder


def _set_gradients(parameters: list[nn.Parameter], gradients: list[torch.Tensor | None]) -> None:
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
