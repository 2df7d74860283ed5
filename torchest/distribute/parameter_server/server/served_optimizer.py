"""`ServedOptimizer`: an optimizer on a server, whose settings come with each push."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from torchest.core.logs import warn_once
from torchest.optim.fused import fast_optimizer_step
from torchest.state.optimizer_state import hyperparameters

_OWN_RATE = (
    "The optimizer %s changes its own 'lr'. On parameter servers, a scheduler or a hook then no "
    "longer changes it."
)


class ServedOptimizer:
    """Steps `optimizer`, and keeps what a user's own `step` may do besides the usual.

    It may keep state in its groups, such as a count of steps, which workers must not overwrite.
    And it may assign to a parameter's `data`, which must stay a view of the flat `homes`.
    """

    def __init__(
        self, optimizer: Optimizer, homes: dict[torch.Tensor, torch.Tensor], fast_paths: bool
    ) -> None:
        self._optimizer, self._homes = optimizer, homes
        self._step = fast_optimizer_step(optimizer) if fast_paths else optimizer.step
        self._is_usual = type(optimizer).__module__.startswith(("torch.optim.", "torchest.optim."))
        self._state_keys: set[str] = set()

    def set_settings(self, settings: Sequence[dict[str, Any]]) -> None:
        """Takes a worker's settings for each group."""
        for group, given in zip(self._optimizer.param_groups, settings, strict=True):
            group.update(given, **self._state_in(group))

    def step(self) -> None:
        """Applies the gradients that the parameters have."""
        if self._is_usual:
            self._step()
            return
        before = copy.deepcopy(hyperparameters(self._optimizer))
        self._step()
        for then, now in zip(before, hyperparameters(self._optimizer), strict=True):
            self._state_keys.update(key for key in now if _differ(then.get(key), now[key]))
        if "lr" in self._state_keys:
            warn_once(__name__, _OWN_RATE % type(self._optimizer).__name__)
        for parameter, home in self._homes.items():
            if parameter.data_ptr() != home.data_ptr():
                parameter.data = home.copy_(parameter.detach())

    def group_states(self) -> dict[int, dict[str, Any]]:
        """The state in each group that has parameters here, by the group's number."""
        groups = enumerate(self._optimizer.param_groups)
        return {number: self._state_in(group) for number, group in groups if group["params"]}

    def _state_in(self, group: dict[str, Any]) -> dict[str, Any]:
        return {key: group[key] for key in self._state_keys if key in group}


def _differ(first: Any, second: Any) -> bool:
    if torch.is_tensor(first) and torch.is_tensor(second):
        return not torch.equal(first, second)
    return repr(first) != repr(second)
