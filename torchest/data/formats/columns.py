"""Which columns of a table to deliver, and turning Arrow's values into arrays of a fixed type."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from torchest.core.errors import ConfigError, ConfigTypeError, InputError, listing, suggest
from torchest.data.features import DType, FixedLenFeature, as_dtype, dtype_name, numpy_dtype
from torchest.data.formats.labels import Vocabulary, class_ids, encode_labels
from torchest.data.formats.reader import objects

Where = Callable[[int], str]  # names the place of a row, for an error message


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
    """

    name: str
    dtype: DType
    shape: tuple[int, ...] | None
    default: Any
    classes: Mapping[Any, int] | None

    @property
    def arrow_type(self) -> pa.DataType:
        """The type of the single values."""
        if isinstance(self.dtype, torch.dtype):
            return pa.from_numpy_dtype(numpy_dtype(self.dtype))
        return pa.large_string() if self.dtype is str else pa.large_binary()

    def to_numpy(self, values: pa.Array, where: Where) -> np.ndarray:
        """`values` as an array that owns its memory."""
        if self.shape is None:
            lengths = pc.list_value_length(values).fill_null(0).to_numpy()
            ends = np.cumsum(lengths)
            flat = self._flat(values.flatten(), lambda i: where(int(ends.searchsorted(i, "right"))))
            items = flat.tolist()
            return objects([items[a:b] for a, b in zip(ends - lengths, ends, strict=True)])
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

    def _flat(self, values: pa.Array, where: Where) -> np.ndarray:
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

    def cast(self, values: pa.Array, where: Where) -> pa.Array:
        """`values` in this column's type. Only a float may be rounded."""
        exact = not pa.types.is_floating(self.arrow_type)
        try:
            return values.cast(self.arrow_type, safe=exact)
        except pa.ArrowNotImplementedError:
            good = 0
        except pa.ArrowInvalid:
            good, bad = 0, len(values)  # Arrow does not say where, so find the longest good start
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


class Selection:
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

    def names(self, header: "Header") -> list[str]:
        """The columns to deliver: spelled as the options spell them, or else as `header` does."""
        wanted = [*(self.columns or ()), *filter(None, [self.label])]
        spelling = {header.find(name): name for name in (*self.defaults, *self.dtypes, *wanted)}
        if self.columns is None:
            wanted = [spelling.get(at, name) for at, name in enumerate(header.names) if name]
        if not wanted:
            raise InputError(f"{header.place}: there are no columns to read.")
        for name in (*self.defaults, *self.dtypes):
            if name != (other := spelling[header.find(name)]):
                raise ConfigError(f"The options call one column {name!r} and {other!r}. Pick one.")
        return list(dict.fromkeys(wanted))

    def column(self, name: str, dtype: DType, shape: tuple[int, ...] | None = ()) -> Column:
        """The column `name`, given the type that it appears to have."""
        default = self.defaults.get(name)
        if dtype == torch.int64 and isinstance(default, float):
            dtype = torch.float32
        dtype = self.dtypes.get(name, dtype)
        if default is not None:
            try:
                default = FixedLenFeature((), dtype, default).default_value
            except ConfigError:
                raise ConfigError(
                    f"Column {name!r} holds {dtype_name(dtype)} values, so its default cannot be "
                    f"{default!r}. Change defaults or dtypes."
                ) from None
        elif name != self.label:
            default = _NOTHING.get(dtype)
        return Column(name, dtype, shape, default, self.classes if name == self.label else None)


_NOTHING: dict[DType, Any] = {str: "", bytes: b"", torch.float32: np.nan, torch.float64: np.nan}


def names_in(option: str, names: Iterable[str]) -> tuple[str, ...]:
    """The strings that an option lists. One may stand alone."""
    listed = (
        tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else (names,)
    )
    if not all(isinstance(name, str) for name in listed):
        raise ConfigTypeError(f"{option} must be a list of strings, but is {names!r}.")
    return listed


class Header(NamedTuple):
    """The column names of one file, and where they were found."""

    names: Sequence[str]
    place: str

    def find(self, name: str) -> int:
        """The index of the column `name`. Failing an exact match, case and spacing may differ."""
        found = [at for at, other in enumerate(self.names) if other == name] or [
            at for at, other in enumerate(self.names) if plain(other) == plain(name)
        ]
        if not found:
            hint = suggest(name, filter(None, self.names))
            raise InputError(f"{self.place}: there is no column {name!r}. {hint}")
        if len(found) > 1:
            raise InputError(
                f"{self.place}: columns {listing(at + 1 for at in found)} are all called {name!r}. "
                "Rename them, or leave them out with columns=[...]."
            )
        return found[0]


def plain(name: str) -> str:
    """A column's name without its case and spacing."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", str(name)).casefold())
