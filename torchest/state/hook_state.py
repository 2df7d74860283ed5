"""Saving and restoring the hooks that have `state_dict` and `load_state_dict`."""

import copy
import functools
import logging
import zlib
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Iterator, Sequence
from operator import is_
from typing import Any

import torch

from torchest.cluster.collectives.group import Group
from torchest.cluster.transport import pickling
from torchest.core.checksums import batch_checksum
from torchest.core.errors import ConfigError, listing
from torchest.core.shards import is_sharded, local, split_over, whole

logger = logging.getLogger(__name__)

# What `load_state_dict` raises if it needs something that the hook builds only in `begin`.
_NOT_BUILT_YET = (AttributeError, KeyError, TypeError)
_WAS_SHARDED = "torchest.sharded"


class HookState:
    """The state of those of `hooks` that are `active` on this replica.

    Attributes:
        watch_steps: Whether a hook on any replica may read the weights or make a request in a step.
    """

    def __init__(self, hooks: Sequence[Any] = (), active: Collection[Any] = ()) -> None:
        self.watch_steps = any(getattr(hook, "_watches_steps", True) for hook in hooks)
        self._hooks: dict[str, Any] = {}
        self._loaded: dict[str, tuple[Any, dict[str, tuple[bool, int]] | None]] = {}
        seen: Counter[str] = Counter()
        for hook in hooks:
            # The key counts within a class, so that adding a hook of another does not shift it.
            seen[name := type(hook).__name__] += 1
            if hasattr(hook, "state_dict") and hasattr(hook, "load_state_dict") and hook in active:
                self._hooks[f"{name}#{seen[name]}"] = hook

    def state_dict(self, group: Group) -> list[dict[str, Any]]:
        """The chief's states, and each other replica's where they differ. It is a collective."""
        states = {key: _gathered(hook, hook.state_dict()) for key, hook in self._hooks.items()}
        if group.size == 1:
            return [states]
        checksums = {key: zlib.crc32(pickling.dumps(state)) for key, state in states.items()}
        chiefs = group.broadcast(checksums)
        own = {key: state for key, state in states.items() if checksums[key] != chiefs.get(key)}
        return [states, *group.all_gather(own)[1:]]

    def checksums(self) -> dict[str, int]:
        """A checksum of the state of each hook, by its key."""
        leaves = {key: [*_checksums(hook.state_dict())] for key, hook in self._hooks.items()}
        return {key: zlib.crc32(repr(found).encode()) for key, found in leaves.items()}

    def load_state_dict(self, saved: list[dict[str, Any]], group: Group) -> None:
        """Loads what `state_dict` returned on the chief. Call `after_begin` to complete that."""
        states = {**saved[0], **(saved[group.rank] if len(saved) == group.size else {})}
        for key in [key for key in self._hooks if key in states]:
            states[key] = _scattered(states[key], group.mesh)
            try:
                self._hooks[key].load_state_dict(copy.deepcopy(states[key]))
                self._loaded[key] = states[key], dict(_checksums(self._hooks[key].state_dict()))
            except _NOT_BUILT_YET:
                self._loaded[key] = states[key], None

    def after_begin(self, is_interrupted_call: bool, warns: bool) -> None:
        """Loads a state again where the hook's `begin` has built it anew.

        An interrupted call must continue as if `begin` had not run a second time. In a new call,
        `begin` may reset whatever it likes.
        """
        loaded, self._loaded = self._loaded, {}
        for key, (state, before) in loaded.items():
            hook = self._hooks[key]
            if before is None:
                hook.load_state_dict(state)
            elif is_interrupted_call and not type(hook).__module__.startswith("torchest."):
                after = dict(_checksums(hook.state_dict()))
                changed = {path: own[0] for path, own in before.items() if after.get(path) != own}
                if any(changed.values()):
                    hook.load_state_dict(state)
                elif changed and warns:  # it may be counting restarts on purpose
                    logger.warning(
                        "%s.begin has changed %s after it was restored, so this run may differ "
                        "from an uninterrupted one. Set first values in __init__ instead.",
                        type(hook).__name__,
                        listing(changed, 3),
                    )


def _gathered(hook: Any, state: Any) -> Any:
    """`state` with each sharded tensor whole, and marked, so that any strategy can load it."""
    if not is_sharded(state):
        return _map_items(functools.partial(_gathered, hook), state)
    if not hook.run_on_all_workers:
        raise ConfigError(
            f"The state of {type(hook).__name__} has a tensor that is sharded, but that hook runs "
            "on the chief alone, which has only some of its rows. Set run_on_all_workers."
        )
    return {_WAS_SHARDED: whole(state)} if state.placements[0].is_shard(0) else whole(state)


def _scattered(state: Any, mesh: Any) -> Any:
    if type(state) is dict and _WAS_SHARDED in state:
        return state[_WAS_SHARDED] if mesh is None else split_over(mesh, state[_WAS_SHARDED])
    return _map_items(lambda item: _scattered(item, mesh), state)


def _map_items(fn: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (dict, OrderedDict):
        mapped = {key: fn(item) for key, item in value.items()}
        return value if all(map(is_, mapped.values(), value.values())) else type(value)(mapped)
    return type(value)(map(fn, value)) if type(value) in (list, tuple) else value


def _checksums(value: Any, path: str = "state") -> Iterator[tuple[str, tuple[bool, int]]]:
    """For each leaf of a state: its path, whether it is a tensor, and its checksum."""
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _checksums(item, f"{path}[{key!r}]")
    else:
        yield path, (isinstance(value, torch.Tensor), batch_checksum(local(value)))
