"""Which parameters are frozen and which modules are in eval mode: state outside a `state_dict`."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from torch import nn

from torchest.core.errors import listing

logger = logging.getLogger(__name__)


def start_training(model: nn.Module, *, warns: bool = True) -> None:
    """Puts `model` into training mode, except for frozen parts that were set to eval mode.

    A model that is in eval mode as a whole, as pretrained ones are, was not set so for training.
    """
    set_apart = {
        f"{path}.{name}".lstrip("."): child
        for path, parent in model.named_modules()
        for name, child in parent.named_children()
        if parent.training and not child.training
    }
    model.train()
    switched = []
    for name, module in set_apart.items():
        if not any(parameter.requires_grad for parameter in module.parameters()):
            module.eval()
        elif module.training and getattr(module, "track_running_stats", False):
            switched.append(repr(name))
    if switched and warns:
        logger.warning(
            "The model factory put %s into eval mode, but it has parameters to train, so it is "
            "switched to training mode and its statistics move. To keep it in eval mode, freeze "
            "it with requires_grad_(False), or call its eval() in Hook.begin.",
            listing(switched, 3),
        )


class ModelFlags:
    """Saves the flags that have changed since `model` was built. The factory sets the rest."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._built = self._current()

    def state_dict(self) -> dict[str, dict[str, bool]]:
        """The flags that differ from those that the model was built with."""
        return {
            flag: {n: value for n, value in values.items() if value != self._built[flag].get(n)}
            for flag, values in self._current().items()
        }

    def load_state_dict(self, state: dict[str, dict[str, bool]]) -> None:
        """The reverse of `state_dict`."""
        for flag, owners in self._owners().items():
            values = self._built[flag] | state.get(flag, {})
            for name in values.keys() & owners.keys():
                if getattr(owners[name], flag) != values[name]:
                    setattr(owners[name], flag, values[name])

    @contextlib.contextmanager
    def as_built(self) -> Iterator[None]:
        """Gives the model the flags that it was built with, for the length of the block."""
        changed = self.state_dict()
        self.load_state_dict({})
        try:
            yield
        finally:
            self.load_state_dict(changed)

    def _owners(self) -> dict[str, dict[str, Any]]:
        model = self._model
        return {
            "requires_grad": dict(model.named_parameters()),
            "training": dict(model.named_modules()),
        }

    def _current(self) -> dict[str, dict[str, bool]]:
        return {
            flag: {name: getattr(owner, flag) for name, owner in owners.items()}
            for flag, owners in self._owners().items()
        }
