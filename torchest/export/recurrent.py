"""RNNs along an axis of any size.

torch.export unrolls an RNN to learn the shapes of its results, which fixes the number of steps. The
operator here states those shapes instead, and runs torch's own kernel when the program is called.
Stored programs name it, so its name and its arguments are part of the export format.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_KERNELS = {name: getattr(torch, name) for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")}
_KINDS = {kernel: name for name, kernel in _KERNELS.items()}


def _run(
    kind: str,
    input: torch.Tensor,
    state: list[torch.Tensor],
    params: list[torch.Tensor],
    has_biases: bool,
    num_layers: int,
    bidirectional: bool,
    batch_first: bool,
) -> list[torch.Tensor]:
    first = state if kind == "lstm" else state[0]
    settings = has_biases, num_layers, 0.0, False, bidirectional, batch_first
    return [result.contiguous() for result in _KERNELS[kind](input, first, params, *settings)]


def _shapes(
    kind: str, input: torch.Tensor, state: list[torch.Tensor], *settings: Any
) -> list[torch.Tensor]:
    width = state[0].shape[2] * (2 if settings[-2] else 1)
    return [input.new_empty(*input.shape[:2], width), *(own.new_empty(own.shape) for own in state)]


_library = torch.library.Library("torchest", "FRAGMENT")
_library.define(
    "recur(str kind, Tensor input, Tensor[] state, Tensor[] params, bool has_biases, "
    "int num_layers, bool bidirectional, bool batch_first) -> Tensor[]"
)
_library.impl("recur", _run, "CPU")
torch.library.register_fake("torchest::recur", _shapes, lib=_library)


class AnyLength(TorchFunctionMode):
    """While a model is traced, sends each RNN with a dynamic number of steps to that operator."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func in _KINDS and len(args) == 9 and isinstance(args[3], bool):  # it is not packed
            input, state, params, biases, layers, dropout, train, both_ways, batch_first = args
            if isinstance(input.shape[int(batch_first)], torch.SymInt) and not (train and dropout):
                state = [state] if isinstance(state, torch.Tensor) else list(state)
                settings = biases, layers, both_ways, batch_first
                results = torch.ops.torchest.recur(_KINDS[func], input, state, params, *settings)
                return tuple(results)
        return func(*args, **kwargs or {})
