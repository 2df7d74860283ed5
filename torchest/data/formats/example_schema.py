"""The messages `tf.Example` and `tf.SequenceExample`, and what a spec asks of them.

An Example (field 1) holds a map (field 1) from a name (1) to a Feature (2). A Feature holds a list
of bytes (1), of floats (2) or of int64s (3), and the list's values are its field 1. A
SequenceExample has a second such map (field 2), of feature lists: a Feature (1) for each step.
"""

import math
from collections.abc import Mapping
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import torch

from torchest.core.errors import ConfigTypeError
from torchest.core.flat import FlatText, Ragged, flat_bytes
from torchest.core.nest import object_array
from torchest.data.features import (
    DType,
    FixedLenFeature,
    FixedLenSequenceFeature,
    VarLenFeature,
    numpy_dtype,
)
from torchest.data.formats.reader import FlatColumn

AnyFeature = FixedLenFeature | VarLenFeature | FixedLenSequenceFeature
# Of `AnyFeature`s. A type checker gives a user's dict of several kinds a wider type than that.
Spec = Mapping[str, Any]

BYTES, FLOATS, INTEGERS = 1, 2, 3


class ParsedColumns(NamedTuple):
    """What both parsers return. A `FixedLenSequenceFeature` is `Ragged`, and not yet padded."""

    features: dict[str, FlatColumn]
    feature_lists: dict[str, FlatColumn]


def check_spec(features: Spec, name: str = "features", kinds: Any = AnyFeature) -> None:
    """Refuses anything but a dict from names to features."""
    given = features if isinstance(features, Mapping) else {}
    named = all(map(isinstance, given, repeat(str)))
    if not given or not named or not all(map(isinstance, given.values(), repeat(kinds))):
        *others, last = (kind.__name__ for kind in kinds.__args__)
        raise ConfigTypeError(
            f"{name} must be a dict from names to te.data.{', '.join(others)} or {last}, but is "
            f"{features!r:.80}."
        )


def list_kind(dtype: DType) -> int:
    """The list of a Feature that holds values of `dtype`."""
    if isinstance(dtype, torch.dtype):
        return FLOATS if dtype.is_floating_point else INTEGERS
    return BYTES


def filler(feature: FixedLenFeature | FixedLenSequenceFeature) -> np.ndarray | FlatText:
    """The values of one default or padding item, flat."""
    default, size = feature.default_value, math.prod(feature.shape)
    if isinstance(feature.dtype, torch.dtype):
        return np.full(size, 0 if default is None else default, numpy_dtype(feature.dtype))
    values = default if isinstance(default, tuple) else [default or ""] * size
    text = flat_bytes([value.encode() if isinstance(value, str) else value for value in values])
    return FlatText(text.data, text.starts, text.stops, feature.dtype)


def ragged_steps(steps: Ragged, offsets: np.ndarray) -> Ragged:
    """The feature list of a `VarLenFeature`: for each row, a list of values for each step."""
    return Ragged(object_array(steps.to_objects()), offsets)
