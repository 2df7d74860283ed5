"""Argument checks, shared so that their error messages are consistent."""

import math
from collections.abc import Collection, Iterable
from numbers import Integral, Real
from typing import Any, TypeVar

from torchest.core.errors import ConfigError, ConfigTypeError, suggest

T = TypeVar("T")


def check_int(name: str, value: object, minimum: int | None = 1, *, optional: bool = False) -> None:
    """Refuses anything but a whole number of at least `minimum`."""
    if value is None and optional:
        return
    whole = isinstance(value, Integral) and not isinstance(value, bool)
    if not whole or (minimum is not None and int(value) < minimum):  # type: ignore[call-overload]
        bound = "" if minimum is None else f" of {minimum} or more"
        raise ConfigError(f"{name} must be a whole number{bound}, but is {value!r}.")


def check_number(name: str, value: object, *, zero: bool = False, optional: bool = False) -> None:
    """Refuses anything but a positive number, or also 0 if `zero`."""
    if value is None and optional:
        return
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not (number > 0 or (zero and number == 0)):
        bound = "0 or more" if zero else "above 0"
        raise ConfigError(f"{name} must be a number, {bound}, but is {value!r}.")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Refuses anything but one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ConfigError(f"{name} cannot be {value!r}. {suggest(value, choices)}")


def instances(name: str, values: Any, kind: type[T]) -> tuple[T, ...]:
    """`values` as a tuple of `kind`. None gives an empty tuple, and a single value is wrapped."""
    if values is None:
        return ()
    items = tuple(values) if isinstance(values, Iterable) else (values,)
    for item in items:
        if not isinstance(item, kind):
            raise ConfigTypeError(
                f"{name} must hold instances of te.{kind.__name__}, but holds {item!r}."
            )
    return items
