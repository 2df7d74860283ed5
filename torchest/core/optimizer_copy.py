"""Building an optimizer again, for other parameters."""

import contextlib
import inspect
import re
from typing import Any

import torch
from torch.optim import Optimizer

# torch's own attributes, and a subclass's record of how it was called.
_NOT_COMPARED = re.compile(r"_optimizer_.*|defaults|param_groups|state|step|_?(kw)?args")


def arguments_of(optimizer: Optimizer) -> dict[str, Any]:
    """Its `defaults`, and the other plain arguments that it was given and keeps as attributes."""
    kind, own = type(optimizer), _plain_attributes(optimizer)
    _, *others = inspect.signature(kind).parameters.values()
    names = {p.name for p in others if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    kept = {name: own[name] for name in names & own.keys() - optimizer.defaults.keys()}
    if kept:
        with contextlib.suppress(Exception):  # one of them is required
            tiny = [{"params": [torch.zeros(2, 2, requires_grad=True)]}]
            usual = _plain_attributes(build_optimizer(kind, optimizer.defaults, tiny))
            kept = {name: value for name, value in kept.items() if value != usual.get(name)}
    return kept | optimizer.defaults


def build_optimizer(
    kind: type[Optimizer], arguments: dict[str, Any], groups: list[dict[str, Any]]
) -> Optimizer:
    """An optimizer for `groups`, with those of `arguments` that its class takes."""
    accepted = inspect.signature(kind).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in accepted.values())
    return kind(groups, **{k: v for k, v in arguments.items() if takes_any or k in accepted})


def check_attributes(original: Optimizer, copy: Optimizer) -> None:
    """Raises `ValueError` if a plain value or a function of `original` differs in `copy`."""
    for name, value in vars(original).items():
        if _NOT_COMPARED.fullmatch(name):
            continue
        copied = getattr(copy, name, value)
        if inspect.isroutine(copied):  # a constructor makes its own lambdas anew
            differs = getattr(copied, "__code__", copied) != getattr(value, "__code__", value)
        else:
            differs = _is_plain(copied) and repr(copied) != repr(value)
        if differs:
            raise ValueError(f"its attribute {name!r} would be {copied!r:.40}, not {value!r:.40}")


def _plain_attributes(optimizer: Optimizer) -> dict[str, Any]:
    return {name.lstrip("_"): value for name, value in vars(optimizer).items() if _is_plain(value)}


def _is_plain(value: Any) -> bool:
    """Whether `value` is None, a number, a string, or a list, a tuple or a dict of those."""
    if isinstance(value, tuple | list | dict):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return isinstance(value, int | float | str | None)
