"""`Averages`: an exponential moving average of the weights that are trained."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import nn
from torch.optim import Optimizer

from torchest.checkpoint.layout import AVERAGE
from torchest.checkpoint.snapshot import SavedState
from torchest.core.shards import local
from torchest.core.torch_internals import foreach
from torchest.state.model_state import read_like


class Averages:
    """Each average starts at its weight's value before that weight's first step."""

    def __init__(self, model: nn.Module, optimizers: Iterable[Optimizer], decay: float) -> None:
        self._optimizers, self._decay = list(optimizers), decay
        self._weights = dict(model.named_parameters(remove_duplicate=False))
        self._by_id = {id(weight): weight for weight in self._weights.values()}
        self._values: dict[int, torch.Tensor] = {}

    def before_step(self) -> None:
        """Begins an average for each weight that is trained for the first time."""
        for group in (group for own in self._optimizers for group in own.param_groups):
            for weight in group["params"]:
                is_new = weight.requires_grad and id(weight) not in self._values
                if is_new and not nn.parameter.is_lazy(weight):
                    self._values[id(weight)] = weight.detach().to(_precise(weight), copy=True)

    @torch.no_grad()
    def after_step(self) -> None:
        """Takes in the updated weights."""
        if pairs := self._pairs():
            averages = [average for _, average in pairs]
            weights = [weight.to(average.dtype) for weight, average in pairs]
            foreach("lerp_", averages, weights, 1 - self._decay)

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Gives the model the averaged weights for the length of the block."""
        with torch.no_grad():
            kept = [(weight, weight.clone()) for weight, _ in self._pairs()]
            for weight, average in self._pairs():
                weight.copy_(average)
        try:
            yield
        finally:
            with torch.no_grad():
                for weight, value in kept:
                    weight.copy_(value)

    def state_dict(self) -> dict[str, torch.Tensor]:
        """The live averages, by the names of their weights."""
        return {k: self._values[id(w)] for k, w in self._weights.items() if id(w) in self._values}

    def load_state_dict(self, saved: SavedState) -> None:
        """Restores those that `saved` has. The others begin anew."""
        self._values = {}
        for name in saved.entries(AVERAGE):
            if id(weight := self._weights[name]) not in self._values:
                value = read_like(saved, AVERAGE, name, weight)
                self._values[id(weight)] = value.to(weight.device, _precise(weight))

    def _pairs(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        return [(local(self._by_id[key]), local(value)) for key, value in self._values.items()]


def _precise(weight: torch.Tensor) -> torch.dtype:
    """In 16 bits, most of an average's small changes would be rounded away."""
    return torch.promote_types(weight.dtype, torch.float32)
