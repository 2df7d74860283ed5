"""Building an optimizer again, for other parameters."""

import inspect
from typing import Any

from torch.optim import Optimizer


def build_optimizer(
    kind: type[Optimizer], defaults: dict[str, Any], groups: list[dict[str, Any]]
) -> Optimizer:
    """An optimizer for `groups`, with those of `defaults` that its class takes."""
    accepted = inspect.signature(kind).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in accepted.values())
    return kind(groups, **{k: v for k, v in defaults.items() if takes_any or k in accepted})
