"""The options that choose a table's columns, their types and their defaults."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from torchest.core.errors import ConfigError, ConfigTypeError, InputError
from torchest.data.features import DType, FixedLenFeature, as_dtype, dtype_name
from torchest.data.formats.column import Column, all_whole, lossless_type
from torchest.data.formats.header import Header
from torchest.data.formats.labels import Vocabularies, checked_label, classes_by_label
from torchest.data.formats.reader import label_names


class ColumnOptions:
    """The options that all tables share. `Dataset.from_csv` describes them."""

    def __init__(
        self,
        columns: Iterable[str] | None,
        label: str | Sequence[str] | None,
        label_vocabulary: Vocabularies | None,
        dtypes: Mapping[str, Any] | None,
        defaults: Mapping[str, Any] | None,
    ) -> None:
        for option, value in (("dtypes", dtypes), ("defaults", defaults)):
            if value is not None and not isinstance(value, Mapping):
                raise ConfigTypeError(f"{option} must be a dict by column name, but is {value!r}.")
        self.columns = None if columns is None else names_in("columns", columns)
        self.label = checked_label(label)
        self.labels = label_names(self.label)
        self.classes = classes_by_label(self.label, label_vocabulary)
        self.dtypes = {name: as_dtype(dtype) for name, dtype in (dtypes or {}).items()}
        self.defaults = dict(defaults or {})
        for name, ids in self.classes.items():
            if isinstance(next(iter(ids)), str):
                self.dtypes.setdefault(name, str)

    def named(self) -> list[str]:
        """Every column that an option names."""
        return [*self.defaults, *self.dtypes, *(self.columns or ()), *self.labels]

    def names(self, header: Header) -> list[str]:
        """The columns to deliver: spelled as the options spell them, or else as `header` does."""
        wanted = [*(self.columns or ()), *self.labels]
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

    def dtype_of_default(self, name: str) -> DType:
        """The type of a column whose first values are all missing."""
        return _DTYPE_OF_DEFAULT.get(type(self.defaults.get(name)), str)

    def gaps_are_nan(self, name: str) -> bool:
        """Whether a missing number in the column has no default, and is no error either."""
        return self.defaults.get(name) is None and name not in self.labels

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
            dtype = lossless_type(dtype, sample, isinstance(default, int))
            may_hold_ids = all_whole(sample)
        if default is not None:
            try:
                default = FixedLenFeature((), dtype, default).default_value
            except ConfigError:
                raise ConfigError(
                    f"Column {name!r} holds {dtype_name(dtype)} values, so its default cannot be "
                    f"{default!r}. Change defaults or dtypes."
                ) from None
        elif name not in self.labels:
            default = _MISSING_VALUE.get(dtype)
        return Column(name, dtype, shape, default, self.classes.get(name), may_hold_ids)


_FLOATS = (torch.float32, torch.float64)
_DTYPE_OF_DEFAULT: dict[type, DType] = {bool: torch.bool, int: torch.float32, float: torch.float32}
_MISSING_VALUE: dict[DType, Any] = {str: "", bytes: b"", **dict.fromkeys(_FLOATS, np.nan)}


def names_in(option: str, names: Iterable[str]) -> tuple[str, ...]:
    """An option that is a string or a list of strings, as a tuple."""
    several = isinstance(names, Iterable) and not isinstance(names, str)
    listed: tuple[Any, ...] = tuple(names) if several else (names,)
    if not all(isinstance(name, str) for name in listed):
        raise ConfigTypeError(f"{option} must be a list of strings, but is {names!r}.")
    return listed
