"""Calling a user's function with the arguments that it accepts."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from torchest.core.errors import ConfigError, ConfigTypeError, suggest

_Kind = inspect.Parameter
P = ParamSpec("P")
R = TypeVar("R")


def takes_arguments_of(model: Callable[P, Any]) -> Callable[[Callable[..., R]], Callable[P, R]]:
    """Tells type checkers that a function takes the arguments of `model`. It changes nothing."""
    return lambda fn: fn


class UserFn:
    """A user's callable, checked once against the arguments that torchest can give it.

    `**kwargs` takes only what is in `for_kwargs`: a wrapper that passes everything along has not
    asked for, say, an `input_context`. If `strict`, an unknown argument is refused even when it
    has a default, unless `functools.partial` supplied that default. With `rebind`, offered values
    override those of `functools.partial`. `fix` ends the error for an unknown argument.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        role: str,
        offered: Sequence[str],
        *,
        for_kwargs: Sequence[str] = (),
        strict: bool = False,
        rebind: bool = False,
        fix: str = "Pass other values through params.",
    ) -> None:
        if not callable(fn):
            raise ConfigTypeError(f"{role} must be callable, but is {fn!r}.")
        self.fn = fn
        names: list[str] = []
        bound = {} if rebind else getattr(fn, "keywords", None) or {}
        for parameter in _parameters(fn):
            if parameter.kind is _Kind.VAR_KEYWORD:
                names += [name for name in for_kwargs if name not in (*names, *bound)]
            elif parameter.kind is _Kind.VAR_POSITIONAL or parameter.name in bound:
                continue
            elif parameter.name in offered and parameter.kind is not _Kind.POSITIONAL_ONLY:
                names.append(parameter.name)
            elif strict or parameter.default is _Kind.empty:
                raise ConfigError(
                    f"{role} takes {parameter.name!r}, which torchest cannot supply. "
                    f"{suggest(parameter.name, offered)} {fix}"
                )
        self.names = tuple(names)

    def __call__(self, /, **offered: Any) -> Any:
        return self.fn(**{name: offered[name] for name in self.names})


def _parameters(fn: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(fn).parameters.values())
    except ValueError:  # some built-ins have no signature, and they name none of our arguments
        return []
