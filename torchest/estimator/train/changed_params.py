"""Noticing that a job's `params` have changed since its checkpoint."""

import argparse
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import json
import logging
import os
import types
import uuid
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

from torchest.checkpoint import codec
from torchest.checkpoint.reading import Checkpoint
from torchest.core.errors import CheckpointError, listing

logger = logging.getLogger(__name__)

_PARAM_DEPTH = 4  # how far into a value of `params` a change is noticed
_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)
_TOLD_BY_TEXT = (
    *(os.PathLike, enum.Enum, decimal.Decimal, fractions.Fraction, uuid.UUID, range, complex),
    *(datetime.date, datetime.time, datetime.timedelta),
)


def param_checksums(params: Any, *, by_type: bool = False) -> dict[str, int]:
    """A checksum for each of `params`: enough to see a change, and no secret is stored.

    With `by_type`, a value that a checkpoint could not hold counts only by its type. Format
    version 1 has such checksums. They also ignore paths, which may differ between machines.
    """
    items = params if isinstance(params, Mapping) else getattr(params, "__dict__", {})
    return {str(k): zlib.crc32(_canonical(v, by_type).encode()) for k, v in items.items()}


def _canonical(value: Any, by_type: bool, depth: int = 0) -> str:
    inner = functools.partial(_canonical, by_type=by_type, depth=depth + 1)
    if isinstance(value, (set, frozenset)):  # whose order differs from process to process
        return str(sorted(map(inner, value)))
    try:
        return json.dumps(codec.encode(value), sort_keys=True)
    except CheckpointError:
        name: str = getattr(value, "__qualname__", type(value).__qualname__)
    if by_type or depth > _PARAM_DEPTH:
        return name
    if isinstance(value, _TOLD_BY_TEXT):
        return os.fspath(value) if isinstance(value, os.PathLike) else str(value)
    if isinstance(value, functools.partial):
        return inner([value.func, value.args, value.keywords])
    if dataclasses.is_dataclass(type(value)) or isinstance(value, _NAMESPACES):
        value = {key: getattr(value, key, None) for key in _attribute_names(value)}
    if isinstance(value, Mapping):
        return str(sorted((str(key), inner(item)) for key, item in value.items()))
    return str([inner(item) for item in value]) if isinstance(value, list | tuple) else name


def _attribute_names(value: Any) -> Iterable[str]:
    if isinstance(value, _NAMESPACES):
        return vars(value)
    return [field.name for field in dataclasses.fields(value) if field.compare]


def warn_of_changes(checkpoint: Checkpoint, params: Any) -> None:
    """Names those of `params` that are not as they were when `checkpoint` was trained."""
    before, path = checkpoint.state("call")["params"], checkpoint.path
    now = param_checksums(params, by_type=checkpoint.version == 1)
    if changed := sorted(key for key in {*before, *now} if before.get(key) != now.get(key)):
        logger.warning("These params differ from those of %s: %s.", path, listing(changed, 20))
