"""Disabling dropout and noise, which differ between replicas and between micro-batches."""

import random
from typing import Any

import numpy as np
import torch

from torchest.core.torch_internals import TorchDispatchMode

_aten = torch.ops.aten
_GAUSSIANS = (_aten.randn, _aten.randn_like, _aten.normal_)
_CONSTANT = 0.5


class WithoutNoise(TorchDispatchMode):
    """Within this mode, dropout keeps every value and Gaussian noise is a constant.

    On the CPU every kind of dropout, in attention and recurrent layers too, multiplies by a mask
    from `bernoulli_(keep)` and divides by `keep`. Filling the mask with `keep` undoes both. A
    dispatch mode also covers the backward pass, where checkpointed layers run again.
    """

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is _aten.bernoulli_.float and args[0].is_floating_point():
            return args[0].fill_(args[1] if len(args) > 1 else kwargs.get("p", 0.5))
        if getattr(op, "overloadpacket", None) in _GAUSSIANS:
            with torch.random.fork_rng([]):
                return op(*args, **kwargs).fill_(_CONSTANT)
        return op(*args, **kwargs)


def generator_states() -> tuple[Any, ...]:
    """A value that changes when torch, NumPy or Python draws from its global generator."""
    _, keys, *position = np.random.get_state()
    return torch.get_rng_state().numpy().tobytes(), bytes(keys), position, random.getstate()  # type: ignore[arg-type]
