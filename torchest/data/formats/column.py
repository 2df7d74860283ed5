"""Turning the values that a table stores into a column of a fixed type."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from torchest.core.errors import InputError, RecordError
from torchest.data.features import DType, dtype_name, numpy_dtype
from torchest.data.formats import buffers, rounding
from torchest.data.formats.labels import encode_labels
from torchest.data.formats.once import warn_once
from torchest.data.formats.reader import RowLocator


def first_true(mask: pa.Array) -> int | None:
    """The index of the first true value, if there is one."""
    return pc.index(mask, True).as_py() if mask.true_count else None


@dataclass(frozen=True)
class Column:
    """A column as it is delivered, whatever the files hold.

    Attributes:
        shape: `()` for single values, sizes for lists of a fixed length, None for other lists.
        default: Stands in for a missing value. None makes that an error.
        classes: The id of each label, if the column holds labels that have a vocabulary.
        may_hold_ids: Whether its float type was inferred, and its first values were integers.
    """

    name: str
    dtype: DType
    shape: tuple[int, ...] | None
    default: Any
    classes: Mapping[Any, int] | None
    may_hold_ids: bool = False

    @functools.cached_property
    def arrow_type(self) -> pa.DataType:
        """The type of the single values."""
        if isinstance(self.dtype, torch.dtype):
            return pa.from_numpy_dtype(numpy_dtype(self.dtype))
        return pa.large_string() if self.dtype is str else pa.large_binary()

    @property
    def delivered(self) -> str:
        """The type and the shape of the finished values, in words."""
        name = "int64" if self.classes and self.shape is not None else dtype_name(self.dtype)
        if self.shape is None:
            return f"lists of {name}"
        return f"{name} of shape {self.shape}" if self.shape else name

    def finish(self, values: pa.Array, where: RowLocator) -> pa.Array:
        """`values` in this column's type and shape, with no nulls, and with labels as ids."""
        if self.shape is None:
            ends = np.cumsum(pc.list_value_length(values).fill_null(0).to_numpy(), dtype=np.int64)
            flat = self._flat(values.flatten(), lambda i: where(int(ends.searchsorted(i, "right"))))
            return pa.LargeListArray.from_arrays(np.append(0, ends), flat)
        rows, size = len(values), 1
        for width in self.shape:
            wrong = pc.not_equal(pc.list_value_length(values), width).fill_null(True)
            if (at := first_true(wrong)) is not None:
                raise RecordError(
                    f"{where(at // size)}: column {self.name!r} must hold a list of {width} "
                    f"values, but holds {values[at].as_py()!r:.60}. Correct the data."
                )
            values, size = values.flatten(), size * width
        return self._shaped(self._encoded(values, lambda i: where(i // size)), rows)

    def constant(self, text: str | None, rows: int, where: RowLocator) -> pa.Array:
        """The column for a file that lacks it: `text` from a folder's name, or the default."""
        if self.shape is None:
            return pa.repeat(pa.scalar([], pa.large_list(self.arrow_type)), rows)
        one = self._encoded(pa.array([text], pa.string()), where)
        return self._shaped(pa.repeat(one[0], rows * math.prod(self.shape)), rows)

    def _shaped(self, values: pa.Array, rows: int) -> pa.Array:
        shape = self.shape or ()
        for axis in reversed(range(len(shape))):
            lists, count = pa.list_(values.type, shape[axis]), rows * math.prod(shape[:axis])
            values = pa.Array.from_buffers(lists, count, [None], children=[values])
        return values

    def _encoded(self, values: pa.Array, where: RowLocator) -> pa.Array:
        values = self._flat(values, where)
        if self.classes is None:
            return values
        labels = values.dictionary_encode()
        distinct, indices = labels.dictionary.to_numpy(zero_copy_only=False), labels.indices
        ids = encode_labels(distinct, self.classes, lambda i: where(pc.index(indices, i).as_py()))
        return pa.array(ids).take(indices)

    def _flat(self, values: pa.Array, where: RowLocator) -> pa.Array:
        values = self.cast(values, where)
        if self.dtype is str and buffers.least_byte(values) < 0:
            self._converted(values.view(pa.large_binary()), where)  # Parquet's may not be UTF-8
        if not values.null_count:
            return values
        if self.default is None:
            raise RecordError(
                f"{where(first_true(values.is_null()) or 0)}: column {self.name!r} has no value. "
                f"Fill it in, or pass defaults={{{self.name!r}: ...}}."
            )
        if self.default in ("", b"") and (empty := buffers.nulls_as_empty(values)) is not None:
            return empty
        return pc.coalesce(values, self.filler)

    @functools.cached_property
    def filler(self) -> pa.Scalar:
        """`default` in the type of the values."""
        return pa.scalar(self.default).cast(self.arrow_type, safe=False)

    def cast(self, values: pa.Array, where: RowLocator) -> pa.Array:
        """`values` in this column's type. Rounding is refused if they may be ids."""
        target = self.arrow_type
        if values.type == target:
            return values
        if pa.types.is_decimal(values.type) and target == pa.float64():
            values = values.cast(pa.string())  # a direct cast can miss the nearest float
        if pa.types.is_floating(values.type) and not pa.types.is_floating(target):
            self._warn_if_rounded(values, where)
        if pa.types.is_floating(values.type) and not isinstance(self.dtype, torch.dtype):
            values = _floats_as_text(values)
        result = self._converted(values, where)
        if pa.types.is_floating(target):
            self._check_rounding(values, result.to_numpy(zero_copy_only=False), where)
        return result

    def _warn_if_rounded(self, values: pa.Array, where: RowLocator) -> None:
        """Warns of ids that are stored as floats, beyond where those hold every whole number."""
        stored = values.to_numpy(zero_copy_only=False)
        sizes = np.abs(stored.astype(np.float64))
        if len(large := np.flatnonzero((sizes > _exact_below(stored)) & (sizes <= 2.0**64))):
            warn_once(
                ("rounded ids", self.name),
                f"{where(int(large[0]))}: column {self.name!r} is stored as {stored.dtype}, which "
                f"cannot tell {stored[large[0]]:.0f} from the numbers next to it. If it holds ids, "
                "they have been rounded, as pandas does to a column with a gap. Write them as "
                "integers or as text.",
            )

    def _check_rounding(self, values: pa.Array, rounded: np.ndarray, where: RowLocator) -> None:
        if not (np.abs(rounded) >= _exact_below(rounded)).any():
            return
        at = _first_changed(values, rounded, np.isinf(rounded))
        if at is not None:
            raise self.bad_cell(where(at), values[at].as_py(), "It is too large. Correct it")
        at = _first_rounded(values, rounded) if self.may_hold_ids else None
        if at is not None and all_whole(values):
            raise RecordError(
                f"{where(at)}: column {self.name!r} is read as {dtype_name(self.dtype)}, which "
                f"would turn {values[at].as_py()} into {rounded[at]:.0f}. If it holds ids, pass "
                f"dtypes={{{self.name!r}: 'int64'}} or 'str'. If rounding does no harm, pass "
                f"dtypes={{{self.name!r}: '{dtype_name(self.dtype)}'}}."
            )

    def _converted(self, values: pa.Array, where: RowLocator) -> pa.Array:
        exact = not pa.types.is_floating(self.arrow_type)
        try:
            return values.cast(self.arrow_type, safe=exact)
        except pa.ArrowNotImplementedError:
            raise InputError(
                f"{where(0)}: column {self.name!r} is of type {values.type}, which cannot be read "
                f"as {dtype_name(self.dtype)}. Choose another type with "
                f"dtypes={{{self.name!r}: ...}}."
            ) from None
        except pa.ArrowInvalid:
            good, bad = 0, len(values)  # Arrow does not report the row, so bisect for it
            while bad - good > 1:
                middle = (good + bad) // 2
                try:
                    values[good:middle].cast(self.arrow_type, safe=exact)
                    good = middle
                except pa.ArrowInvalid:
                    bad = middle
        raise self.bad_cell(where(good), values[good].as_py())

    def bad_cell(self, place: str, value: Any, fix: str = "Correct it") -> RecordError:
        """The error for a value that does not fit the column's type."""
        return RecordError(
            f"{place}: column {self.name!r} holds {dtype_name(self.dtype)} values, but this one "
            f"is {value!r:.60}. {fix}, or choose another type with dtypes={{{self.name!r}: ...}}."
        )


def all_whole(values: pa.Array) -> bool:
    """Whether none of some numbers, or of their texts, has a fraction."""
    return rounding.all_whole(_as_float64(values))


def _as_float64(values: pa.Array) -> np.ndarray:
    values = values.cast(pa.string()) if pa.types.is_decimal(values.type) else values
    return values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def _floats_as_text(values: pa.Array) -> pa.Array:
    """Spells a whole number as an integer column would. Arrow gives 1e10 and up an exponent."""
    wide = values.cast(pa.float64())
    whole = pc.and_(pc.equal(pc.floor(wide), wide), pc.less(pc.abs(wide), 2.0**63))
    integers = pc.if_else(whole, wide, None).cast(pa.int64())
    return pc.coalesce(integers.cast(pa.string()), values.cast(pa.string()))


def _first_changed(values: pa.Array, rounded: np.ndarray, among: np.ndarray) -> int | None:
    """The first of the values in the mask `among` that differs from its float in `rounded`."""
    if not among.any():
        return None
    places = np.flatnonzero(among)
    for at, value in zip(places.tolist(), values.take(places).to_pylist(), strict=True):
        if isinstance(value, str):  # with an exponent, it was a float before it was written
            was_float = "e" in value.lower()
            if was_float and np.isinf(float(value)):
                return at
            value = float(value) if was_float else Decimal(value)
        if value != float(rounded[at]):
            return at
    return None


def _first_rounded(values: pa.Array, rounded: np.ndarray) -> int | None:
    """The first value that is too large for the floats in `rounded` to keep its last digit."""
    return _first_changed(values, rounded, np.abs(rounded) >= _exact_below(rounded))


def _exact_below(floats: np.ndarray) -> np.floating:
    """Up to this number, the type of `floats` holds every whole one."""
    return np.float32(rounding.FLOAT64_EXACT if floats.itemsize == 8 else rounding.FLOAT32_EXACT)


def lossless_type(dtype: DType, sample: pa.Array, filled: bool) -> DType:
    """The float type `dtype`, or the type that the ids in `sample` need.

    `filled` says that an integer stands in for missing values.
    """
    wide = _as_float64(sample)
    too_long = rounding.all_whole(wide) and _first_rounded(sample, wide) is not None
    if not too_long and not rounding.needs_float64(wide):
        return dtype
    integers = pa.types.is_decimal(sample.type) and sample.type.scale <= 0
    if integers and (filled or not sample.null_count) and np.nanmax(np.abs(wide)) < 2**63:
        return torch.int64
    return str if too_long else torch.float64
