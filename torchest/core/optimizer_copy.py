"""Building an optimizer again, for other parameters."""

import inspect
from typing import Any

from torch.optim import Optimizer


def arguments_of(optimizer: Optimizer) -> dict[str, Any]:
    """Its `defaults`, and the numbers and strings that its constructor has kept as attributes."""
    names = inspect.signature(type(optimizer)).parameters
    kept = {key.lstrip("_"): value for key, value in vars(optimizer).items() if is_plain(value)}
    return {name: kept[name] for name in list(names)[1:] if name in kept} | optimizer.defaults


def build_optimizer(
    kind: type[Optimizer], arguments: dict[str, Any], groups: list[dict[str, Any]]
) -> Optimizer:
    """An optimizer for `groups`, with those of `arguments` that its class takes."""
    accepted = inspect.signature(kind).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in accepted.values())
    return kind(groups, **{k: v for k, v in arguments.items() if takes_any or k in accepted})


def is_plain(value: Any) -> bool:
    """Whether `value` is None, a number, a string, or a list or a tuple of those."""
    if isinstance(value, tuple | list):
        return all(map(is_plain, value))
    return isinstance(value, int | float | str | None)
