"""Checking a caller's features against a signature, and bringing them into its types."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from torchest.checkpoint.casting import changed_by_cast
from torchest.core import nest
from torchest.core.errors import InputError, listing
from torchest.export.signature import TEXT, Input
from torchest.feature_column.hashing import as_bytes, as_text
from torchest.feature_column.raw import ROW_TYPES, as_column, exact_below, read_numbers


def coerce_features(features: Mapping[str, Any], inputs: Mapping[str, Input]) -> dict[str, Any]:
    """Each of `inputs`, from `features`: numbers as tensors, and text as arrays of objects."""
    given = {name: _column(features[name], inputs[name]) for name in inputs if name in features}
    if lacking := [n for n, spec in inputs.items() if n not in given and spec.default is None]:
        raise InputError(
            f"The model needs the features {listing(lacking, 12)}, but got only "
            f"{listing(features, 12) or 'an empty dict'}."
        )
    rows = count_rows(given or {name: as_column(value) for name, value in features.items()})
    return {
        name: _coerce(given.get(name, [None] * rows), spec, f"Feature {name!r}")
        for name, spec in inputs.items()
    }


def _column(value: Any, spec: Input) -> Any:
    if "float" in spec.dtype and not spec.ragged and hasattr(value, "to_numpy"):
        return np.asarray(value)  # where a gap is NaN
    return as_column(value)


def count_rows(columns: Mapping[str, Any]) -> int:
    """The number of rows, which all `columns` must share."""
    counts = {name: nest.leaf_rows(value) or 0 for name, value in columns.items()}
    if len(set(counts.values())) != 1 or not all(counts.values()):
        found = listing((f"{name!r} has {rows}" for name, rows in counts.items()), 12)
        raise InputError(
            "Each feature must be a list or an array of rows, one or more and equally many, but "
            f"{found or 'there are no features'}."
        )
    return next(iter(counts.values()))


def _coerce(value: Any, spec: Input, what: str) -> Any:
    if spec.ragged:
        return value  # only feature columns read these, and they check them
    if spec.default is not None and isinstance(value, list) and any(v is None for v in value):
        value = [_default_row(spec) if row is None else _as_row(row, spec, what) for row in value]
    array = _text(value, spec.dtype, what) if spec.dtype in TEXT else _numbers(value, spec, what)
    return array.reshape(len(array), *_row_shape(tuple(array.shape[1:]), spec, what))


def _default_row(spec: Input) -> list[Any]:
    shape = [size or 0 for size in spec.shape]
    return np.resize(np.array(spec.default, object), shape).tolist()


def _as_row(row: Any, spec: Input, what: str) -> list[Any]:
    """`row` in the same shape as the default rows that it is stacked with."""
    array = np.array(row.tolist() if hasattr(row, "tolist") else row, object)
    return array.reshape(_row_shape(array.shape, spec, what)).tolist()


def _row_shape(found: tuple[int, ...], spec: Input, what: str) -> tuple[int, ...]:
    wanted = spec.shape
    if {found, wanted} == {(), (1,)}:
        return (1,) if wanted else ()
    pairs = zip(found, wanted, strict=False)
    if len(found) != len(wanted) or any(size not in (None, given) for given, size in pairs):
        shown = ", ".join("any" if size is None else str(size) for size in wanted)
        raise InputError(f"{what} must have rows of shape [{shown}], but they are {list(found)}.")
    return found


def _numbers(value: Any, spec: Input, what: str) -> torch.Tensor:
    given = read_numbers(value, what).detach().cpu()
    tensor = given.to(getattr(torch, spec.dtype))
    if tensor.dtype == given.dtype or tensor.is_complex():
        return tensor
    if tensor.is_floating_point():  # a float input accepts rounding, of integers too
        changed = changed_by_cast(given.double(), tensor)
    else:
        changed = changed_by_cast(given, tensor)
        if given.is_floating_point() and (given.abs() >= exact_below(given.dtype)).any():
            raise InputError(
                f"{what} is {spec.dtype}, but holds floats too large to be exact, such as "
                f"{given.abs().max().item():.0f}. Give all of its values as integers."
            )
    if changed.any():
        odd = given.flatten()[int(changed.flatten().nonzero()[0])].item()
        raise InputError(f"{what} is {spec.dtype}, which cannot hold {odd}.")
    return tensor


def _text(value: Any, dtype: str, what: str) -> np.ndarray:
    array = np.array(value.tolist() if hasattr(value, "tolist") else value, object)
    items = array.ravel()
    for place, item in enumerate(items):
        if isinstance(item, ROW_TYPES):
            raise InputError(f"{what} must have equally many values in each row. Pad them.")
        if not isinstance(item, str | bytes | None):
            raise InputError(f"{what} must hold text, but holds {item!r:.40}.")
        if item is not None and not isinstance(item, bytes if dtype == "bytes" else str):
            text = as_text(item)
            items[place] = as_bytes(text) if dtype == "bytes" else text
    return items.reshape(array.shape)
