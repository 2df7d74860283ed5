"""Base classes for optimizers that step on sparse gradients and start quickly."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torchest.core.array_views import ArrayViews
from torchest.core.checks import check_number

Tensors = list[torch.Tensor]
Array = np.ndarray


def non_negative(**settings: float) -> dict[str, float]:
    """Returns `settings`, after checking that each is a number, 0 or more."""
    for name, value in settings.items():
        check_number(name, value, zero=True)
    return settings


class EagerOptimizer(torch.optim.Optimizer):
    """An optimizer that can be built, saved and restored without importing torch's compiler.

    torch shields these methods from `torch.compile`, at the cost of an import of over a second.
    """

    add_param_group = inspect.unwrap(torch.optim.Optimizer.add_param_group)
    state_dict = inspect.unwrap(torch.optim.Optimizer.state_dict)
    load_state_dict = inspect.unwrap(torch.optim.Optimizer.load_state_dict)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Applies the gradients. Returns what `closure` returns, if there is one."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            self._step_group(group)
        return loss

    def _step_group(self, group: dict[str, Any]) -> None:
        raise NotImplementedError


class RowwiseOptimizer(EagerOptimizer):
    """An elementwise optimizer, so a sparse gradient updates only its own rows of a table.

    A subclass gives one rule for dense tensors. For a sparse gradient, the rule sees copies of the
    rows in question, which are then written back.
    """

    _numpy_size = 0  # up to this many values, NumPy is quicker for a dense gradient too

    def _slots(self, group: dict[str, Any]) -> dict[str, float]:
        """The name and the initial value of each state tensor that a parameter has."""
        raise NotImplementedError

    def _update(self, group: dict[str, Any], grads: Tensors, *weights_and_slots: Tensors) -> None:
        """Changes the weights, and then each of their slots, in place."""
        raise NotImplementedError

    def _update_arrays(self, group: dict[str, Any], grad: Array, *weight_and_slots: Array) -> None:
        """`_update` for one parameter, in NumPy."""
        raise NotImplementedError

    def step_with_numpy(self, view: ArrayViews) -> None:
        """`step`, with NumPy for the rows of tables on the CPU, since its calls cost far less."""
        with np.errstate(all="ignore"):
            for group in self.param_groups:
                others = []
                for weight in group["params"]:
                    if (grad := weight.grad) is None:
                        continue
                    is_small = grad.is_sparse or grad.numel() <= self._numpy_size
                    if is_small and grad.is_cpu and grad.dtype is torch.float32:
                        self._step_arrays(group, grad, *map(view, self._with_slots(group, weight)))
                    else:
                        others.append(weight)
                if others:
                    with torch.no_grad():
                        self._step_group({**group, "params": others})

    def _step_arrays(self, group: dict[str, Any], grad: torch.Tensor, *wholes: Array) -> None:
        if not grad.is_sparse:
            self._update_arrays(group, grad.numpy(force=True), *wholes)
            return
        indices, values = _indices_and_values(grad)
        rows = indices.numpy()[0]
        parts = [whole.take(rows, axis=0) for whole in wholes]
        self._update_arrays(group, values.numpy(force=True), *parts)
        for whole, part in zip(wholes, parts, strict=True):
            whole[rows] = part

    def _with_slots(self, group: dict[str, Any], weight: torch.Tensor) -> Tensors:
        slots, state = self._slots(group), self.state[weight]
        if not state:
            state.update({name: torch.full_like(weight, slots[name]) for name in slots})
        return [weight, *map(state.__getitem__, slots)]

    def _step_group(self, group: dict[str, Any]) -> None:
        operands, gathered = [], []
        for weight in group["params"]:
            if (grad := weight.grad) is None:
                continue
            tensors = self._with_slots(group, weight)
            if grad.is_sparse:
                (rows,), grad = _indices_and_values(grad)
                wholes, tensors = tensors, [whole.index_select(0, rows) for whole in tensors]
                gathered.append((rows, wholes, tensors))
            operands.append((grad, *tensors))
        if operands:
            self._update(group, *map(list, zip(*operands, strict=True)))
        for rows, wholes, parts in gathered:
            for whole, part in zip(wholes, parts, strict=True):
                whole.index_copy_(0, rows, part)


def _indices_and_values(grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    if grad.sparse_dim() != 1:
        grad = grad.to_dense().to_sparse(1)
    grad = grad.coalesce()  # a row that was looked up twice is updated once, with the sum
    return grad.indices(), grad.values()
