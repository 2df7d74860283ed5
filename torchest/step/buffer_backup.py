"""Undoing a forward pass, so that a step which a fault has interrupted can be taken again."""

import copy

import torch
from torch import nn

from torchest.core.torch_internals import foreach
from torchest.nn.dynamic.dynamic_embedding import fixed_state
from torchest.nn.replica_variable import ReplicaVariable


class BufferBackup:
    """Keeps a copy of all that forward can change and that a checkpoint would hold."""

    def __init__(self, model: nn.Module) -> None:
        saved = {id(value) for value in fixed_state(model, keep_vars=True).values()}
        self._buffers = [
            (module, name)
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if id(buffer) in saved or isinstance(module, ReplicaVariable)
        ]
        self._with_extra_state = [
            m for m in model.modules() if type(m).get_extra_state is not nn.Module.get_extra_state
        ]
        self._copies: list[torch.Tensor] = []
        self._extra_states: list[object] = []

    @torch.no_grad()
    def save(self) -> None:
        """Copies the current values."""
        values = [getattr(module, name) for module, name in self._buffers]
        if [value.shape for value in values] != [old.shape for old in self._copies]:
            self._copies = [value.clone() for value in values]
        elif values:
            foreach("copy_", self._copies, values)
        self._extra_states = [copy.deepcopy(m.get_extra_state()) for m in self._with_extra_state]

    @torch.no_grad()
    def restore(self) -> None:
        """Puts back what `save` has copied."""
        for (module, name), old in zip(self._buffers, self._copies, strict=True):
            if (buffer := getattr(module, name)).shape == old.shape:
                buffer.copy_(old)
            else:
                setattr(module, name, old.clone())
        for module, state in zip(self._with_extra_state, self._extra_states, strict=True):
            module.set_extra_state(state)

    def __bool__(self) -> bool:
        return bool(self._buffers or self._with_extra_state)
