"""Reading the plain keys of a cross: features that are hashed as they are, with no column."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from torchest.core.errors import InputError
from torchest.core.logs import warn_once
from torchest.feature_column import hashing
from torchest.feature_column.feature_types import FeatureType, type_changed
from torchest.feature_column.raw import PaddedValues, RawBatch, as_objects

_INTEGER = re.compile(r"\s*([-+]?[0-9]{1,19})(?:\.0*)?\s*")


def read_key(raw: RawBatch, key: str) -> tuple[np.ndarray, np.ndarray]:
    """The 64 bits that a cross hashes for each value of `key`, and which values are present."""
    cells = raw.cells(key)
    if cells.kind == "floats":
        cells = cells._replace(present=cells.present & np.isfinite(cells.values))
        _refuse_rounded(key, cells)
    values, present = cells.values, cells.present
    if not present.any():
        return np.zeros(values.shape, np.int64), present
    found = FeatureType(cells.kind, cells.ragged)
    trained = raw.types.setdefault(key, found)
    if raw.training and not trained.hashes_like(found):
        raise type_changed(key, trained, found)
    if found.kind == trained.kind == "text":
        return raw.hashes(key).view(np.int64), present
    if found.kind == "text":
        values = as_objects(values)
        present = present & (values != "")
    values = values[present]
    if not trained.hashes_like(found):
        values = _convert(key, values, trained.kind)
    if values.dtype.kind == "f":
        values = _truncated(key, values, trained)
    bits = np.zeros(present.shape, np.int64)
    bits[present] = (
        hashing.fingerprints(values).view(np.int64) if trained.kind == "text" else values
    )
    return bits, present


def _refuse_rounded(key: str, cells: PaddedValues) -> None:
    values = cells.values[cells.present]
    if (large := values[np.abs(values) >= cells.exact_below]).size:
        raise InputError(
            f"Feature {key!r} is crossed, but holds floats such as {large[0]:.0f}, too large for "
            "their type to tell neighbouring integers apart. If they are ids, read them as "
            "integers or as text. If they are measurements, cross a bucketized_column."
        )


def _truncated(key: str, values: np.ndarray, trained: FeatureType) -> np.ndarray:
    """Floats as integers, as TensorFlow crosses them."""
    if not (np.abs(values) < 2**53).all():  # text can spell any float
        raise InputError(f"Feature {key!r} is crossed, but holds a number too large to be exact.")
    if (fractions := values[values % 1 != 0]).size:
        if trained.kind == "integers":
            _convert(key, fractions, trained.kind)  # which refuses them
        warn_once(
            __name__,
            f"Feature {key!r} holds fractions, and a cross drops what follows the decimal point. "
            "Cross a bucketized_column of it, or read it as text.",
        )
    return values.astype(np.int64)


def _convert(key: str, values: np.ndarray, kind: str) -> np.ndarray:
    """Text as numbers of `kind`, or numbers as text. Each value is converted alone."""
    converters: dict[str, tuple[Callable[[Any], Any], type]] = {
        "text": (lambda number: str(_integer(number)), object),
        "integers": (_integer, np.int64),
        "floats": (float, np.float64),
    }
    converter, dtype = converters[kind]
    converted: np.ndarray = np.empty(len(values), dtype)
    for place, value in enumerate(values.tolist()):
        try:
            converted[place] = converter(value)
        except (ValueError, OverflowError):
            raise InputError(
                f"Feature {key!r} holds {value!r:.40}, but the model was trained on {kind} there. "
                f"Give it as {kind}, or train again with the feature in the type that it needs."
            ) from None
    return converted


def _integer(value: str | float) -> int:
    if isinstance(value, str) and (match := _INTEGER.fullmatch(value)):
        return int(match[1])
    if isinstance(value, str) or value % 1:
        raise ValueError(value)
    return int(value)
