"""The interface through which checkpoints save and restore per-replica variables."""

import abc

import torch
from torch import nn


class ReplicaVariable(nn.Module, abc.ABC):
    """The base of `te.distribute.Variable`. `local` is this replica's copy."""

    local: torch.Tensor

    @property
    @abc.abstractmethod
    def combines_writes(self) -> bool:
        """Whether a write is a collective, which keeps the copies equal."""

    @abc.abstractmethod
    def combine(self, copies: list[torch.Tensor]) -> torch.Tensor:
        """The variable's value, given one copy from each replica."""

    @abc.abstractmethod
    def restore_copy(self, copies: list[torch.Tensor], rank: int, size: int) -> None:
        """Sets `local` for replica `rank` of `size`, after the combined value has been loaded."""


def variables_of(model: nn.Module) -> dict[str, ReplicaVariable]:
    """The variables in `model`, by their `state_dict` keys."""
    modules = model.named_modules(remove_duplicate=False)
    return {f"{n}.value".lstrip("."): m for n, m in modules if isinstance(m, ReplicaVariable)}
