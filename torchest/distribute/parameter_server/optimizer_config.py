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
from torchest.core.optimizer_copy import arguments_of, build_optimizer, is_plain
from torchest.core.torch_internals import has_step_hooks
from torchest.state.optimizer_state import hyperparameters
from torchest.state.unsaved_changes import CounterWatch

_TRIAL_STEPS = 3


@dataclasses.dataclass(frozen=True)
class OptimizerConfig:
    """An optimizer's class and settings, and the parameter names in each of its groups.

    Attributes:
        state_keys: The keys of a group that the optimizer's own step changes, such as a count of
            steps. They belong to the servers, and all other keys to the workers.
    """

    kind: type[Optimizer]
    arguments: dict[str, Any]
    groups: list[dict[str, Any]]
    members: list[list[str]]
    state_keys: frozenset[str] = frozenset()

    def build(self, parameters: Mapping[str, torch.Tensor]) -> Optimizer | None:
        """The same optimizer, for those of its parameters that are in `parameters`."""
        groups = [
            {**group, "params": [parameters[name] for name in names if name in parameters]}
            for group, names in zip(copy.deepcopy(self.groups), self.members, strict=True)
        ]
        if not any(group["params"] for group in groups):
            return None
        return build_optimizer(self.kind, self.arguments, groups)


def configure(
    name: str, optimizer: Optimizer, names: Mapping[int, str], servers: Mapping[str, int | None]
) -> OptimizerConfig:
    """Describes `optimizer`. It raises or warns if servers would not train as it does.

    Args:
        name: What messages call it.
        optimizer: It is not changed.
        names: The name of each parameter, by its `id`.
        servers: The server of each parameter, or None for a table.
    """
    refuse_step_hooks({name: optimizer})
    own = {names[id(p)]: p for group in optimizer.param_groups for p in group["params"]}
    members = [[names[id(p)] for p in group["params"]] for group in optimizer.param_groups]
    settings = arguments_of(optimizer), hyperparameters(optimizer)
    config = OptimizerConfig(type(optimizer), *settings, members)
    title = f"{name!r} ({config.kind.__name__})"
    tables = [key for key in own if servers[key] is None]
    try:
        with seeds.preserved():
            _compare_with_copy(title, optimizer, config, own, tables)
            trial = _Trial(name, config, own, tables)
            _check_independence(title, trial, servers)
    except Exception as error:
        raise ConfigError(
            f"Parameter servers cannot run the optimizer {title}: {error}. They build it from its "
            "defaults and call step() without a closure. For sparse tables use SGD, Adagrad, "
            "SparseAdam or Ftrl."
        ) from error
    return dataclasses.replace(config, state_keys=frozenset(trial.state_keys))


def refuse_step_hooks(optimizers: Mapping[str, Optimizer]) -> None:
    """The servers step copies of `optimizers`, which would not call them."""
    for name, optimizer in optimizers.items():
        if has_step_hooks(optimizer):
            raise ConfigError(
                f"The optimizer {name!r} has a step hook or a replaced step(), but parameter "
                "servers build their own from its class and settings. Put that code into the "
                "step() of a subclass, or use MirroredStrategy."
            )


def _compare_with_copy(
    title: str,
    original: Optimizer,
    config: OptimizerConfig,
    parameters: Mapping[str, torch.Tensor],
    tables: Collection[str],
) -> None:
    """Looks for what the factory has given `original` besides its settings."""
    first_rows = {key: parameters[key][:2] for key in tables}
    given = {
        k: v.detach().clone().requires_grad_() for k, v in {**parameters, **first_rows}.items()
    }
    built = config.build(given)
    assert built is not None
    for key, copied in vars(built).items():
        if is_plain(copied) and repr(copied) != repr(value := vars(original).get(key)):
            raise ValueError(f"its attribute {key!r} would be {copied!r:.40}, not {value!r:.40}")
    for key, parameter in parameters.items():
        slots = dict(nest.named_leaves(built.state.get(given[key], {}), key))
        for slot, value in nest.named_leaves(original.state.get(parameter, {}), key):
            if not _begins_with(value, slots.get(slot), is_table=key in tables):
                warn_once(
                    __name__,
                    f"The factory gives the optimizer {title} a state, but parameter servers take "
                    "theirs only from a checkpoint. To keep it, take a first step in one process.",
                )
                return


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
        self.state_keys: set[str] = set()
        self._name, self._config, self._tables = name, config, tables
        draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
        self._values = {  # each parameter's first value, and then its gradients
            key: draw(1 + _TRIAL_STEPS, *[2] * own.ndim).to(own.dtype)
            for key, own in parameters.items()
        }
        self.together = self.train(parameters)

    def train(self, keys: Collection[str]) -> dict[str, torch.Tensor]:
        """The values that the parameters named `keys` reach, if the optimizer has no others."""
        tiny = {key: self._values[key][0].clone().requires_grad_() for key in keys}
        optimizer = self._config.build(tiny)
        assert optimizer is not None
        before, counters = copy.deepcopy(hyperparameters(optimizer)), CounterWatch(optimizer)
        for step in range(1, 1 + _TRIAL_STEPS):
            for key, weight in tiny.items():
                gradient = 100 * self._values[key][step]  # large enough to be clipped
                weight.grad = gradient.to_sparse(1) if key in self._tables else gradient
            optimizer.step()
        counters.warn(self._name)
        for then, now in zip(before, hyperparameters(optimizer), strict=True):
            self.state_keys |= {key for key in now if repr(now[key]) != repr(then.get(key))}
        for table in tiny.keys() & self._tables:
            for slot, value in optimizer.state.get(tiny[table], {}).items():
                if getattr(value, "shape", ()) not in ((), (2, 2)):
                    raise ValueError(f"its {slot!r} does not have one value per table entry")
        return tiny

    def agrees(self, keys: Collection[str]) -> bool:
        """Whether the parameters named `keys` train by themselves as they do among all."""
        alone = self.train(keys)
        return all(alone[k].allclose(self.together[k], 0, 0, equal_nan=True) for k in keys)


def _check_independence(title: str, trial: _Trial, servers: Mapping[str, int | None]) -> None:
    keys = list(trial.together)
    owners = {servers[key] for key in keys} - {None}
    parts = [[key for key in keys if servers[key] in (owner, None)] for owner in owners]
    if len(parts) > 1 and not all(map(trial.agrees, parts)) and trial.agrees(keys):  # not by chance
        warn_once(
            __name__,
            f"The optimizer {title} computes something over all its parameters, such as a norm, "
            "but each parameter server sees only its own, so the result differs from one "
            "process's. Use one server. For clipping, use RunConfig(clip_grad_norm=).",
        )
