"""Warnings about changes in training that a checkpoint cannot bring back."""

from collections.abc import Iterator, Mapping

import torch
from torch import nn
from torch.optim import Optimizer

from torchest.core.errors import listing
from torchest.core.logs import warn_once
from torchest.nn.dynamic.dynamic_embedding import fixed_state
from torchest.state.optimizer_state import tensors_in


class CounterWatch:
    """Notices a number that an optimizer changes, and keeps as an attribute."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._first = {k: v for k, v in vars(optimizer).items() if type(v) in (int, float)}

    def warn(self, name: str) -> None:
        """Warns if one has changed since this watch was made."""
        optimizer = self._optimizer
        if changed := [repr(k) for k, v in self._first.items() if vars(optimizer).get(k) != v]:
            warn_once(
                __name__,
                f"The attribute {listing(changed, 3)} of the optimizer {name!r} "
                f"({type(optimizer).__name__}) changes in training. Checkpoints do not hold it, "
                "and workers do not send it to parameter servers. If it affects the updates, keep "
                "it in param_groups.",
            )


class UnsavedChanges:
    """Compares the model and its optimizers with what they were when this was made."""

    def __init__(self, model: nn.Module, optimizers: Mapping[str, Optimizer]) -> None:
        self._model, self._parts = model, _parts_of(model)
        self._optimizers = optimizers
        self._counters = {
            name: CounterWatch(optimizer)
            for name, optimizer in optimizers.items()
            if type(optimizer).state_dict is Optimizer.state_dict  # another may save attributes
        }

    def warn(self) -> None:
        """Warns once of each kind of change."""
        then, now = self._parts, _parts_of(self._model)
        if changed := [repr(key) for key in now | then if now.get(key) is not then.get(key)]:
            warn_once(
                __name__,
                f"A hook or model_fn has added, removed or replaced {listing(changed, 3)} in the "
                "model. A new parameter is not trained, and a resume, load_model and an export "
                "start from the model that the factory builds. Make the change in the factory, "
                "or change values in place, as with copy_.",
            )
        for name, counters in self._counters.items():
            counters.warn(name)
        for name, optimizer in self._optimizers.items():
            if slot := next(_slots_with_own_layout(optimizer), None):
                warn_once(
                    __name__,
                    f"The optimizer {name!r} keeps its {slot!r} in a memory layout that "
                    "checkpoints do not hold, so a resumed job rounds differently. For the same "
                    "bits, make those tensors contiguous.",
                )


def _slots_with_own_layout(optimizer: Optimizer) -> Iterator[str]:
    """A restored tensor is contiguous, or has the layout of its parameter."""
    for weight, slots in optimizer.state.items():
        for name, slot in slots.items() if torch.is_tensor(weight) else ():
            for tensor in tensors_in(slot):
                is_plain = tensor.layout is not torch.strided or tensor.is_contiguous()
                if not (is_plain or (tensor is slot and tensor.stride() == weight.stride())):
                    yield name


def _parts_of(model: nn.Module) -> dict[str, object]:
    """The parameters, and the names of the other saved values. A buffer may be replaced."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    return {**dict.fromkeys(fixed_state(model), True), **parameters}
