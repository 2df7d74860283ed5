"""One copy of the weights: the default signature's program holds them, and the others borrow."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram


def strip_weights(program: ExportedProgram, owner: ExportedProgram) -> list[str]:
    """Empties the tensors of `program` that `owner` holds too, and returns their names."""
    held = {**owner.state_dict, **owner.constants}
    names = []
    for store in program.state_dict, program.constants:
        for name, tensor in store.items():
            if _is_same(tensor, held.get(name)):
                empty = tensor.new_zeros(1)
                is_parameter = isinstance(tensor, nn.Parameter)
                store[name] = nn.Parameter(empty, tensor.requires_grad) if is_parameter else empty
                names.append(name)
    return names


def borrow_weights(program: ExportedProgram, owner: ExportedProgram, names: Iterable[str]) -> None:
    """The reverse of `strip_weights`. The two programs then share that memory."""
    held = {**owner.state_dict, **owner.constants}
    state, constants = program.state_dict, program.constants
    for name in names:
        (state if name in state else constants)[name] = held[name]


def _is_same(left: Any, right: Any) -> bool:
    if not all(isinstance(t, torch.Tensor) and t.layout == torch.strided for t in (left, right)):
        return False
    return left.dtype == right.dtype and left.is_set_to(right)
