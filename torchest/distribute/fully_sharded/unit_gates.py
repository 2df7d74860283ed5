"""`UnitGates`: gathers a unit's weights for backward, by whatever way a gradient enters it."""

import bisect
from typing import Any, NamedTuple

import torch

from torchest.core.errors import ModelFnError
from torchest.core.model_fn import FETCHED, graph_nodes
from torchest.core.torch_internals import node_number


class _Call(NamedTuple):
    start: torch.Tensor
    gate: torch.Tensor
    unit: str
    can_open: bool


class UnitGates:
    """One empty tensor for each call of a unit in `model_fn`, which FSDP takes for its output.

    FSDP gathers the weights again when a gradient reaches a unit's output. It misses an output
    that is inside an object, a view that is then changed in place, and a value that leaves in
    another way, such as an auxiliary loss. Backward would then read freed memory. Autograd runs
    the newest node first, so a gate that is made at the end of a call precedes all of that call.
    """

    def __init__(self, device: torch.device) -> None:
        self._source = torch.zeros(0, device=device, requires_grad=True)
        setattr(self._source, FETCHED, True)
        self._starts: list[torch.Tensor] = []
        self._calls: list[_Call] = []

    def begin(self) -> None:
        """Notes that a unit is called."""
        self._starts.append(self._source.clone())

    def end(self, unit: str, can_open: bool) -> torch.Tensor | None:
        """The gate of the call that is ending. Unless `can_open`, the loss must not need one."""
        self._calls.append(_Call(self._starts.pop(), gate := self._source.clone(), unit, can_open))
        return gate if can_open else None

    def join(self, loss: Any) -> Any:
        """`loss`, with a backward pass that opens the gate of each call that it depends on."""
        calls = [call for call in self._calls if call.gate.requires_grad]
        if not (calls and torch.is_tensor(loss) and loss.requires_grad):
            return loss
        if node_number(loss.grad_fn) is not None:  # or else all are opened, which costs memory
            numbers = sorted(node_number(node) or 0 for node in graph_nodes(loss))
            calls = [call for call in calls if _has_any(call, numbers)]
        if closed := next((call for call in calls if not call.can_open), None):
            raise ModelFnError(
                f"The loss depends on the unit {closed.unit}, which returns None. Have it return "
                "its result, or leave that module out of shard_modules."
            )
        return _Joined.apply(loss, *(call.gate for call in calls))

    def clear(self) -> None:
        """Forgets the calls so far."""
        self._starts, self._calls = [], []


def _has_any(call: _Call, numbers: list[int]) -> bool:
    ends = call.start, call.gate
    first, last = (bisect.bisect(numbers, node_number(end.grad_fn) or 0) for end in ends)
    return first < last


class _Joined(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: torch.Tensor, *gates: torch.Tensor) -> torch.Tensor:
        ctx.empty = [torch.zeros_like(gate) for gate in gates]
        ctx.set_materialize_grads(False)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        return gradients[0], *ctx.empty
