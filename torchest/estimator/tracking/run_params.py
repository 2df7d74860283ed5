"""A job's parameters, as the flat and plain values that trackers take."""

import argparse
import dataclasses
import re
import types
from collections.abc import Iterator, Mapping
from typing import Any

from torchest.estimator.run_config import RunConfig

_SETTINGS = (
    "random_seed",
    "precision",
    "compile",
    "clip_grad_norm",
    "micro_batch_size",
    "ema_decay",
    "sync_batch_norm",
)
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")  # it would make a value differ at each restart
_DEPTH, _CHARACTERS = 4, 500


def run_params(params: Any, config: RunConfig) -> dict[str, Any]:
    """`params` by dotted name, and below `run.` the settings that can change a result."""
    settings = {name: getattr(config, name) for name in _SETTINGS}
    own = params if isinstance(params, Mapping) else getattr(params, "__dict__", params)
    found = flattened({"run": settings})
    return {**found, **{name or "params": value for name, value in _flatten("", own, 0)}}


def flattened(values: Mapping[str, Any]) -> dict[str, Any]:
    """Nested `values` by dotted name."""
    return dict(_flatten("", values, 0))


def _flatten(name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    if dataclasses.is_dataclass(type(value)):
        value = {own.name: getattr(value, own.name, None) for own in dataclasses.fields(value)}
    elif isinstance(value, argparse.Namespace | types.SimpleNamespace):
        value = vars(value)
    if isinstance(value, Mapping) and depth < _DEPTH:
        for key, item in value.items():
            yield from _flatten(f"{name}.{key}" if name else str(key), item, depth + 1)
    elif value is None or type(value) in (bool, int, float):
        yield name, value
    else:
        value = sorted(value, key=str) if isinstance(value, set | frozenset) else value
        yield name, _ADDRESS.sub("", str(value))[:_CHARACTERS]
