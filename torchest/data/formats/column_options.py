"""Which columns of a table to deliver, and turning Arrow's values into arrays of a fixed type."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from torchest.core.errors import ConfigError, ConfigTypeError, InputError
from torchest.core.nest import object_array
from torchest.data.features import DType, FixedLenFeature, as_dtype, dtype_name, numpy_dtype
from torchest.data.formats import rounding
from torchest.data.formats.header import Header
from torchest.data.formats.labels import Vocabulary, class_ids, encode_labels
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

    @property
    def arrow_type(self) -> pa.DataType:
        """The type of the single values."""
        if isinstance(self.dtype, torch.dtype):
            return pa.from_numpy_dtype(numpy_dtype(self.dtype))
        return pa.large_string() if self.dtype is str else pa.large_binary()

    def to_numpy(self, values: pa.Array, where: RowLocator) -> np.ndarray:
        """`values` as an array that owns its memory."""
        if self.shape is None:
            lengths = pc.list_value_length(values).fill_null(0).to_numpy()
            ends = np.cumsum(lengths)
            flat = self._flat(values.flatten(), lambda i: where(int(ends.searchsorted(i, "right"))))
            items = flat.tolist()
            return object_array([items[a:b] for a, b in zip(ends - lengths, ends, strict=True)])
        rows, size = len(values), 1
        for width in self.shape:
            wrong = pc.not_equal(pc.list_value_length(values), width).fill_null(True)
            if (at := first_true(wrong)) is not None:
                raise InputError(
                    f"{where(at // size)}: column {self.name!r} must hold a list of {width} "
                    f"values, but holds {values[at].as_py()!r:.60}. Correct the data."
                )
            values, size = values.flatten(), size * width
        flat = self._flat(values, lambda i: where(i // size)).reshape(rows, *self.shape)
        return flat if self.classes is None else encode_labels(flat, self.classes, where)

    def constant(self, text: str | None, rows: int, where: RowLocator) -> np.ndarray:
        """The column for a file that lacks it: `text` from a folder's name, or the default."""
        if self.shape is None:
            return object_array([[] for _ in range(rows)])
        flat = self._flat(pa.array([text], pa.string()), where)
        one = flat if self.classes is None else encode_labels(flat, self.classes, where)
        return np.broadcast_to(one, (rows, *self.shape))

    def _flat(self, values: pa.Array, where: RowLocator) -> np.ndarray:
        values = self.cast(values, where)
        if values.null_count:
            if self.default is None:
                raise InputError(
                    f"{where(first_true(values.is_null()) or 0)}: column {self.name!r} has no "
                    f"value. Fill it in, or pass defaults={{{self.name!r}: ...}}."
                )
            values = values.fill_null(pa.scalar(self.default).cast(values.type, safe=False))
        if isinstance(self.dtype, torch.dtype):
            return np.array(values.to_numpy(zero_copy_only=False))
        encoded = values.dictionary_encode()  # so that equal cells share one Python object
        return encoded.dictionary.to_numpy(zero_copy_only=False)[encoded.indices.to_numpy()]

    def cast(self, values: pa.Array, where: RowLocator) -> pa.Array:
        """`values` in this column's type. Rounding is refused if they may be ids."""
        target = self.arrow_type
        if values.type == target:
            return values
        if pa.types.is_decimal(values.type) and target == pa.float64():
            values = values.cast(pa.string())  # a direct cast can miss the nearest float
        if pa.types.is_floating(values.type) and not isinstance(self.dtype, torch.dtype):
            values = _floats_as_text(values)
        result = self._converted(values, where)
        if pa.types.is_floating(target):
            self._check_rounding(values, result.to_numpy(zero_copy_only=False), where)
        return result

    def _check_rounding(self, values: pa.Array, rounded: np.ndarray, where: RowLocator) -> None:
        at = _first_changed(values, rounded, np.isinf(rounded))
        if at is not None:
            raise self.bad_cell(where(at), values[at].as_py(), "It is too large. Correct it")
        at = _first_rounded(values, rounded) if self.may_hold_ids else None
        if at is not None and rounding.all_whole(_as_float64(values)):
            raise InputError(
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
            good = 0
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

    def bad_cell(self, place: str, value: Any, fix: str = "Correct it") -> InputError:
        """The error for a value that does not fit the column's type."""
        return InputError(
            f"{place}: column {self.name!r} holds {dtype_name(self.dtype)} values, but this one "
            f"is {value!r:.60}. {fix}, or choose another type with dtypes={{{self.name!r}: ...}}."
        )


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
    exact = rounding.FLOAT32_EXACT if rounded.dtype == np.float32 else rounding.FLOAT64_EXACT
    return _first_changed(values, rounded, np.abs(rounded) >= exact)


def _lossless_type(dtype: DType, sample: pa.Array, filled: bool) -> DType:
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


class ColumnOptions:
    """The options that all tables share. `Dataset.from_csv` describes them."""

    def __init__(
        self,
        columns: Iterable[str] | None,
        label: str | None,
        label_vocabulary: Vocabulary | None,
        dtypes: Mapping[str, Any] | None,
        defaults: Mapping[str, Any] | None,
    ) -> None:
        for option, value in (("dtypes", dtypes), ("defaults", defaults)):
            if value is not None and not isinstance(value, Mapping):
                raise ConfigTypeError(f"{option} must be a dict by column name, but is {value!r}.")
        self.columns = None if columns is None else names_in("columns", columns)
        self.label = label
        self.classes = class_ids(label, label_vocabulary)
        self.dtypes = {name: as_dtype(dtype) for name, dtype in (dtypes or {}).items()}
        self.defaults = dict(defaults or {})
        if self.classes is not None and isinstance(next(iter(self.classes)), str):
            self.dtypes.setdefault(str(label), str)

    def named(self) -> list[str]:
        """Every column that an option names."""
        return [*self.defaults, *self.dtypes, *(self.columns or ()), *filter(None, [self.label])]

    def names(self, header: Header) -> list[str]:
        """The columns to deliver: spelled as the options spell them, or else as `header` does."""
        wanted = [*(self.columns or ()), *filter(None, [self.label])]
        spelling = {header.find(name): name for name in self.named()}
        if self.columns is None:
            wanted = [spelling.get(at, name) for at, name in enumerate(header.names) if name]
        if not wanted:
            raise InputError(f"{header.place}: there are no columns to read.")
        for name in (*self.defaults, *self.dtypes):
            if name != (other := spelling[header.find(name)]):
                raise ConfigError(f"The options call one column {name!r} and {other!r}. Pick one.")
        return list(dict.fromkeys(wanted))

    def dtype(self, name: str, apparent: DType) -> DType:
        """The type of the column `name`, before its values are looked at."""
        if apparent == torch.int64 and isinstance(self.defaults.get(name), float):
            apparent = torch.float32
        return self.dtypes.get(name, apparent)

    def needs_sample(self, name: str, apparent: DType) -> bool:
        """Whether the column would get a float type by inference rather than from `dtypes`."""
        return name not in self.dtypes and self.dtype(name, apparent) in _FLOATS

    def column(
        self,
        name: str,
        apparent: DType,
        sample: pa.Array | None = None,
        shape: tuple[int, ...] | None = (),
    ) -> Column:
        """The column `name`, given the type that it appears to have and its first numbers."""
        dtype, default = self.dtype(name, apparent), self.defaults.get(name)
        may_hold_ids = self.needs_sample(name, apparent)
        if may_hold_ids and sample is not None:
            dtype = _lossless_type(dtype, sample, isinstance(default, int))
            may_hold_ids = rounding.all_whole(_as_float64(sample))
        if default is not None:
            try:
                default = FixedLenFeature((), dtype, default).default_value
            except ConfigError:
                raise ConfigError(
                    f"Column {name!r} holds {dtype_name(dtype)} values, so its default cannot be "
                    f"{default!r}. Change defaults or dtypes."
                ) from None
        elif name != self.label:
            default = _MISSING_VALUE.get(dtype)
        classes = self.classes if name == self.label else None
        return Column(name, dtype, shape, default, classes, may_hold_ids)


_FLOATS = (torch.float32, torch.float64)
_MISSING_VALUE: dict[DType, Any] = {str: "", bytes: b"", **dict.fromkeys(_FLOATS, np.nan)}


def names_in(option: str, names: Iterable[str]) -> tuple[str, ...]:
    """An option that is a string or a list of strings, as a tuple."""
    several = isinstance(names, Iterable) and not isinstance(names, str)
    listed: tuple[Any, ...] = tuple(names) if several else (names,)
    if not all(isinstance(name, str) for name in listed):
        raise ConfigTypeError(f"{option} must be a list of strings, but is {names!r}.")
    return listed
