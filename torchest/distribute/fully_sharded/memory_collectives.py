"""FSDP's two collectives through shared memory, for CPU replicas on one machine."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchest.cluster.collectives.group import ProcessGroup


class _Collective:
    """What FSDP calls a `Comm`. It has finished when it returns, and a reduction is a sum."""

    def __init__(self, group: ProcessGroup, fill: Callable[[Any, Any], None]) -> None:
        self._group, self._fill = group, fill

    def allocate(self, size: Sequence[int], **kind: Any) -> torch.Tensor:
        return torch.empty(size, **kind)

    def __call__(self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, **_: Any) -> None:
        with self._group.running_collectives():
            self._fill(output_tensor, input_tensor)


def use_shared_memory(unit: Any, group: ProcessGroup) -> None:
    """Has the sharded `unit` exchange its rows through the memory of `group`, if it has any."""
    if group.memory is not None:
        unit.set_custom_all_gather(_Collective(group, group.memory.all_gather_into))
        unit.set_custom_reduce_scatter(_Collective(group, group.memory.reduce_scatter_into))
