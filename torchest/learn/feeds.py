"""Calling a user's function with the values of a feed that it names."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torchest.core.errors import ConfigError, ConfigTypeError, listing


@dataclass(frozen=True)
class Fed:
    """One step's values. It is no mapping, so the loop passes it on as it is."""

    values: Mapping[str, Any]

    @classmethod
    def of(cls, feed: Any, argument: str) -> "Fed":
        """Checks a feed that came from `argument`."""
        feed = {} if feed is None else feed
        if not isinstance(feed, Mapping) or not all(isinstance(key, str) for key in feed):
            raise ConfigTypeError(
                f"{argument} must give a dict from argument names to values, but gave {feed!r}."
            )
        return cls(feed)


def feeds_from(feed_fn: Callable[[], Any] | None) -> Iterator[Fed]:
    """What `feed_fn` returns, until it raises `StopIteration`. Without one, empty feeds."""
    if not (feed_fn is None or callable(feed_fn)):
        raise ConfigTypeError(f"feed_fn must be a function, but is {feed_fn!r}.")
    feeds: Iterator[Any] = iter(feed_fn or dict, object())
    return (Fed.of(feed, "feed_fn") for feed in feeds)


class FedFn:
    """The function in the argument `role`. It is given what it names, or all if it has `**`."""

    def __init__(self, fn: Callable[..., Any] | None, role: str) -> None:
        if not callable(fn):
            raise ConfigError(f"{role} is missing: it must be a function, but is {fn!r}.")
        self._fn, self._role = fn, role
        parameters = inspect.signature(fn).parameters.values()
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]

    def __call__(self, fed: Fed, **own: Any) -> Any:
        offered = {**own, **fed.values}
        if missing := [
            p.name for p in self._named if p.default is p.empty and p.name not in offered
        ]:
            raise ConfigError(
                f"{self._role} takes {missing[0]!r}, which the feed does not give. There is only: "
                f"{listing(offered, 12)}. Add it to feed_fn or feed_dict."
            )
        named = {p.name: offered[p.name] for p in self._named if p.name in offered}
        return self._fn(**{**(fed.values if self._takes_all else {}), **named})
