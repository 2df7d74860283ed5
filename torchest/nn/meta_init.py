"""Initial values for a model that its factory builds on the meta device.

Each layer's values come from `reset_parameters` and a seed of their own. So any part of the model
can be made alone, and every strategy starts from the same weights.
"""

import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch
from torch import nn

from torchest.core import seeds
from torchest.core.errors import ModelFnError
from torchest.core.logs import warn_once
from torchest.core.torch_internals import gradient_hooks

_RESETS = ("reset_parameters", "_reset_parameters")  # torch's attention layers have the second


class Blueprint:
    """A `model` that `build` has returned, some of whose tensors may have no values yet."""

    def __init__(self, build: Callable[[], nn.Module], seed: int) -> None:
        self.model, self._seed = build(), seed
        tensors = (*self.model.named_parameters(), *self.model.named_buffers())
        if hooked := [key for key, tensor in tensors if tensor.is_meta and gradient_hooks(tensor)]:
            warn_once(
                __name__,
                f"The gradient hook of {hooked[0]} is lost when that weight leaves the meta "
                "device. Register it in the begin method of a te.Hook.",
            )
        self._keys = {id(tensor): key for key, tensor in tensors if tensor.is_meta}
        self._twin = _noting_lost_values(build) if self._keys else None  # it stays on meta

    def whole(self) -> nn.Module:
        """The model, with values in all its tensors."""
        self.fill([*self.model.parameters(), *self.model.buffers()])
        return self.model

    def fill(self, tensors: Iterable[torch.Tensor]) -> None:
        """Gives values to those of the model's `tensors` that have none, on the CPU."""
        layer, values = None, dict[str, torch.Tensor]()
        for tensor in tensors:
            if (key := self._keys.pop(id(tensor), None)) is None:
                continue
            path, _, name = key.rpartition(".")
            if path != layer:
                layer, values = path, self._reset(path)
            if _is_unset(values[name]):
                raise ModelFnError(
                    f"{key!r} was built on the meta device, and no reset_parameters() gives it "
                    "values. Add that method to its module, or build that module on the CPU."
                )
            torch.utils.swap_tensors(tensor, _like(tensor, values[name]))

    @torch.no_grad()
    def _reset(self, path: str) -> dict[str, torch.Tensor]:
        """The tensors of one layer, after it and then each module around it have reset them."""
        assert self._twin is not None
        layer, parts = self._twin.get_submodule(path), path.split(".") if path else []
        own = dict((*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)))
        pairs = [(old, _like(old, _unset(old))) for old in own.values() if old.is_meta]
        for old, new in pairs:
            torch.utils.swap_tensors(old, new)
        with seeds.preserved():
            seeds.seed_all(seeds.derive(self._seed, "reset_parameters", path))
            for depth in range(len(parts), -1, -1):
                module = self._twin.get_submodule(".".join(parts[:depth]))
                if reset := next((getattr(module, n) for n in _RESETS if hasattr(module, n)), None):
                    reset()
        values = {name: getattr(layer, name).data for name in own}
        for old, new in pairs:
            torch.utils.swap_tensors(old, new)
        return values


def _like(tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    result = (
        nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values
    )
    vars(result).update(vars(tensor))
    return result


def _unset(like: torch.Tensor) -> torch.Tensor:
    mark = torch.nan if like.is_floating_point() or like.is_complex() else _mark_of(like)
    return torch.full_like(like, mark, device="cpu")


def _mark_of(like: torch.Tensor) -> int:
    return True if like.dtype is torch.bool else torch.iinfo(like.dtype).max


def _is_unset(values: torch.Tensor) -> bool:
    if values.is_floating_point() or values.is_complex():
        return bool(values.isnan().any())
    return bool(values.numel() and (values == _mark_of(values)).all())


def _noting_lost_values(build: Callable[[], nn.Module]) -> nn.Module:
    """Calls `build`, and warns if that sets values outside any `reset_parameters`."""
    places = []

    def watch(frame: FrameType, event: str, called: Any) -> None:
        if event == "call" and frame.f_globals.get("__name__") == "torch.nn.init":
            name, tensor = frame.f_code.co_name, frame.f_locals.get("tensor")
            frame = frame.f_back or frame
        elif event == "c_call":
            name, tensor = called.__name__, getattr(called, "__self__", None)
        else:
            return
        is_edit = name.endswith("_") and not name.startswith(("_", "requires_grad"))
        if (
            is_edit
            and isinstance(tensor, torch.Tensor)
            and tensor.is_meta
            and not _is_resetting(frame)
        ):
            places.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")

    before = sys.getprofile()
    sys.setprofile(watch)
    try:
        with seeds.preserved():
            model = build()
    finally:
        sys.setprofile(before if callable(before) else None)
    if places:
        warn_once(
            __name__,
            f"{places[0]} sets the values of a tensor on the meta device, where they are lost. "
            "Move that into a reset_parameters() method, which is where such a model gets them.",
        )
    return model


def _is_resetting(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_code.co_name not in _RESETS:
        frame = frame.f_back
    return frame is not None
