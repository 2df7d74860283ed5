"""Keeping weights that have turned NaN or infinite out of checkpoints."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from torchest.core import nest
from torchest.core.errors import NanLossDuringTrainingError, listing
from torchest.core.shards import local
from torchest.nn.dynamic.dynamic_embedding import fixed_state

_ADVICE = (
    "A finite loss can have such a gradient, as sqrt, log and norm have at 0. Find the operation "
    "with torch.autograd.set_detect_anomaly(True), or lower the learning rate."
)


class FiniteCheck:
    """Refuses tensors with more non-finite values than `weights` have now.

    Some are intentional, such as the forbidden transitions of a CRF. `buffers` names the
    tensors that may also gain -inf, as attention masks do.
    """

    def __init__(self, weights: Mapping[str, Any], buffers: Collection[str] = ()) -> None:
        self._buffers = buffers
        self._allowed = {name: self._count(name, value) for name, value in weights.items()}

    @classmethod
    def of(cls, model: nn.Module) -> "FiniteCheck":
        """The check of the `state_dict` of `model`."""
        buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}
        return cls(fixed_state(model), buffers)

    def gained(self, weights: Mapping[str, Any]) -> list[str]:
        """The names of the `weights` that have gained non-finite values."""
        return [n for n, v in weights.items() if self._count(n, v) > self._allowed.get(n, 0)]

    def __call__(self, step: int, weights: Mapping[str, Any], slots: Mapping[str, Any]) -> None:
        """Raises if the `weights` or the optimizers' `slots` of `step` must not be saved."""
        # Some optimizers hide a NaN: it stays in their state, and the weight stops learning.
        found = self.gained(weights) or [
            name for name, slot in slots.items() if not _is_finite(slot) and slot.isnan().any()
        ]
        if found:
            raise NanLossDuringTrainingError(
                f"By step {step}, {listing(found, 3)} held NaN or infinite values, so that step "
                f"was not saved, and earlier checkpoints are intact. {_ADVICE}"
            )

    def explain(self, model: nn.Module, batch: Any) -> str | None:
        """Why a loss is not finite, if the weights of `model` or its `batch` show that."""
        if found := self.gained(fixed_state(model)):
            return f"An earlier update left {listing(found, 3)} NaN or infinite. {_ADVICE}"
        features, labels = nest.features_and_labels(batch)
        named = (*nest.named_leaves(features, "features"), *nest.named_leaves(labels, "labels"))
        if found := [path for path, leaf in named if self._count(path, leaf)]:
            names = listing(found, 3)
            return f"The input has NaN or infinite values in {names}. Fill or drop them."
        return None

    def _count(self, name: str, value: Any) -> int:
        if _is_finite(value := local(value)):
            return 0
        bad = ~value.isfinite()
        return int((bad & (value != -math.inf) if name in self._buffers else bad).sum())


def _is_finite(value: Any) -> bool:
    """A fast test by summing, which can be False for large finite values that overflow."""
    if not isinstance(value, torch.Tensor) or nn.parameter.is_lazy(value):
        return True
    is_float = (value.is_floating_point() or value.is_complex()) and value.itemsize > 1
    return not is_float or value.layout is not torch.strided or bool(value.sum().isfinite())
