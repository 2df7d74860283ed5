"""`OptimizerConfig`: how servers build an optimizer, and the trials that show it is the same."""

import copy
import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from torchest.core import nest, seeds
from torchest.core.errors import ConfigError
from torchest.core.logs import warn_once
from torchest.core.optimizer_copy import arguments_of, build_optimizer, check_attributes
from torchest.core.torch_internals import count_step_hooks
from torchest.state.optimizer_state import hyperparameters
from torchest.state.unsaved_changes import CounterWatch

_TRIAL_STEPS = 3


@dataclasses.dataclass(frozen=True)
class OptimizerConfig:
    """An optimizer's class and settings, and the parameter names in each of its groups.

    Attributes:
        step_hooks: How many its constructor registers.
    """

    kind: type[Optimizer]
    arguments: dict[str, Any]
    groups: list[dict[str, Any]]
    members: list[list[str]]
    step_hooks: int = 0

    def build(self, parameters: Mapping[str, torch.Tensor]) -> Optimizer | None:
        """The same optimizer, for those of its parameters that are in `parameters`."""
        groups = [
            {**group, "params": [parameters[name] for name in names if name in parameters]}
            for group, names in zip(copy.deepcopy(self.groups), self.members, strict=True)
        ]
        if not any(group["params"] for group in groups):
            return None
        return build_optimizer(self.kind, self.arguments, groups)

    def refuse_step_hooks(self, name: str, original: Optimizer) -> None:
        """Raises if `original` has hooks that what `build` returns would not call."""
        if count_step_hooks(original) > self.step_hooks:
            raise ConfigError(
                f"The optimizer {name!r} has a step hook or a replaced step(), but parameter "
                "servers build their own from its class and settings. Put that code into the "
                "step() of a subclass, or use MirroredStrategy."
            )


def configure(
    name: str,
    optimizer: Optimizer,
    names: Mapping[int, str],
    held_by: Mapping[str, int | None],
    servers: int,
) -> OptimizerConfig:
    """Describes `optimizer`. It raises or warns if servers would not train as it does.

    Args:
        name: What messages call it.
        optimizer: It is not changed.
        names: The name of each parameter, by its `id`.
        held_by: The server of each parameter, or None for a table.
        servers: How many there are.
    """
    own = {names[id(p)]: p for group in optimizer.param_groups for p in group["params"]}
    members = [[names[id(p)] for p in group["params"]] for group in optimizer.param_groups]
    title = f"{name!r} ({type(optimizer).__name__})"
    tables = [key for key in own if held_by[key] is None]
    try:
        with seeds.preserved():
            settings = arguments_of(optimizer), hyperparameters(optimizer)
            config = OptimizerConfig(type(optimizer), *settings, members)
            built = _compare_with_copy(title, optimizer, config, own, tables)
            trial = _Trial(name, config, own, tables)
            if servers > 1:
                _check_independence(title, trial, held_by)
    except Exception as error:
        raise ConfigError(
            f"Parameter servers cannot run the optimizer {title}: {error}. They build it from its "
            "defaults and call step() without a closure. For sparse tables use SGD, Adagrad, "
            "SparseAdam or Ftrl."
        ) from error
    config = dataclasses.replace(config, step_hooks=count_step_hooks(built))
    config.refuse_step_hooks(name, optimizer)
    return config


def _compare_with_copy(
    title: str,
    original: Optimizer,
    config: OptimizerConfig,
    parameters: Mapping[str, torch.Tensor],
    tables: Collection[str],
) -> Optimizer:
    """Looks for what the factory has given `original` besides its settings. Returns the copy."""
    first_rows = {key: parameters[key][:2] for key in tables}
    given = {
        k: v.detach().clone().requires_grad_() for k, v in {**parameters, **first_rows}.items()
    }
    built = config.build(given)
    assert built is not None
    check_attributes(original, built)
    for key, parameter in parameters.items():
        slots = dict(nest.named_leaves(built.state.get(given[key], {}), key))
        for slot, value in nest.named_leaves(original.state.get(parameter, {}), key):
            if not _begins_with(value, slots.get(slot), is_table=key in tables):
                warn_once(
                    __name__,
                    f"The factory gives the optimizer {title} a state, but parameter servers take "
                    "theirs only from a checkpoint. To keep it, take a first step in one process.",
                )
    return built


def _begins_with(value: Any, expected: Any, is_table: bool) -> bool:
    if not (torch.is_tensor(value) and torch.is_tensor(expected)):
        return repr(value) == repr(expected)
    return torch.equal(value[:2] if is_table and value.ndim else value, expected)


class _Trial:
    """Takes a few steps with an optimizer as a server builds it, on tiny parameters."""

    def __init__(
        self,
        name: str,
        config: OptimizerConfig,
        parameters: Mapping[str, torch.Tensor],
        tables: Collection[str],
    ) -> None:
        self._name, self._config, self._tables = name, config, tables
        draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
        self._values = {  # each parameter's first value, and then its gradients
            key: draw(1 + _TRIAL_STEPS, *[2] * own.ndim).to(own.dtype)
            for key, own in parameters.items()
        }
        self.together = self.train(parameters)

    def train(self, keys: Collection[str], rows: int = 2) -> dict[str, torch.Tensor]:
        """What the parameters named `keys` reach by themselves, with `rows` rows of each table."""
        own = {k: self._values[k][:, :rows] if k in self._tables else self._values[k] for k in keys}
        tiny = {key: values[0].clone().requires_grad_() for key, values in own.items()}
        optimizer = self._config.build(tiny)
        assert optimizer is not None
        counters = CounterWatch(optimizer)
        for step in range(1, 1 + _TRIAL_STEPS):
            for key, weight in tiny.items():
                gradient = 100 * own[key][step]  # large enough to be clipped
                weight.grad = gradient.to_sparse(1) if key in self._tables else gradient
            optimizer.step()
        counters.warn(self._name)
        for table in tiny.keys() & self._tables:
            for slot, value in optimizer.state.get(tiny[table], {}).items():
                if getattr(value, "shape", ()) not in ((), tiny[table].shape):
                    raise ValueError(f"its {slot!r} does not have one value per table entry")
        return tiny

    def agrees(self, keys: Collection[str], rows: int = 1) -> bool:
        """Whether those parameters and rows train by themselves as they do among all."""
        return all(
            alone.allclose(self.together[key][:rows], equal_nan=True)  # kernels differ by size
            if key in self._tables
            else alone.allclose(self.together[key], 0, 0, equal_nan=True)
            for key, alone in self.train(keys, rows).items()
        )


def _check_independence(title: str, trial: _Trial, held_by: Mapping[str, int | None]) -> None:
    keys = list(trial.together)
    owners = {held_by[key] for key in keys}
    parts = [[key for key in keys if held_by[key] in (owner, None)] for owner in owners]
    if not all(map(trial.agrees, parts)) and trial.agrees(keys, rows=2):  # so not by random draws
        warn_once(
            __name__,
            f"The optimizer {title} computes something over all its parameters or a whole table, "
            "such as a norm. Each parameter server sees only its part, so the result differs from "
            "one process's. Use one server. For clipping, use RunConfig(clip_grad_norm=).",
        )
