"""Reading raw features (tensors, arrays, lists, pandas or Arrow columns) into arrays."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from torchest.core import flat, nest
from torchest.core.errors import InputError, suggest
from torchest.core.flat import FlatText, Ragged, flat_bytes
from torchest.data.formats.ragged_padding import padded
from torchest.feature_column.feature_types import FeatureType
from torchest.feature_column.hashing import as_text, fingerprints

T = TypeVar("T")
ROW_TYPES = (list, tuple, np.ndarray, torch.Tensor)
_KINDS = {"O": "text", "i": "integers", "f": "floats"}
_EMPTY_TEXT = flat_bytes([b""])


class PaddedValues(NamedTuple):
    """Any number of values for each row, padded to one width.

    Attributes:
        values: `[rows, width]`, of int64, float64 or `str` objects. In a `RawBatch`, text that
            came as a `FlatText` still is one.
        present: Which of them are values, and not padding.
        ragged: Whether each row came as a list, which is what a sparse tensor is to TensorFlow.
        listed: For a ragged feature, which rows came as lists, as `[rows, 1]`.
        exact_below: For floats, the size from which the type that they came in skips integers.
    """

    values: Any
    present: np.ndarray
    ragged: bool
    listed: np.ndarray | bool = False
    exact_below: float = 2.0**53

    @property
    def kind(self) -> str:
        """What the values are: text, integers or floats."""
        return "text" if isinstance(self.values, FlatText) else _KINDS[self.values.dtype.kind]


class RawBatch:
    """One batch of raw features. Values that several columns need are computed once.

    Attributes:
        types: The type in which each plain key of a cross is hashed. A key that the given types
            lack is added as it is read.
        training: Whether a key of another type is refused, and not converted.
        features: The features as they are stored, which `column` checks.
        has_flat: Whether any feature may be a flat column.
    """

    def __init__(
        self,
        features: Mapping[str, Any],
        types: Mapping[str, FeatureType] | None = None,
        training: bool = False,
    ) -> None:
        if not isinstance(features, Mapping):
            raise InputError(
                f"Feature columns read a dict of features, but got a {type(features).__name__}. "
                'Give batches such as ({"age": ages, "city": cities}, labels).'
            )
        self.types, self.training = dict(types or {}), training
        self.has_flat = isinstance(features, flat.LazyDict)
        self.features = flat.stored(features) if self.has_flat else features
        self._results: dict[object, Any] = {}
        self._first: tuple[str, int] | None = None

    def cached(self, name: object, compute: Callable[["RawBatch"], T]) -> T:
        """`compute(self)`, remembered under `name`."""
        if name not in self._results:
            self._results[name] = compute(self)
        return self._results[name]

    def numbers(self, key: str) -> torch.Tensor:
        """A feature that has equally many numbers in each row.

        A gap in a pandas or an Arrow column reads as NaN.
        """
        value = self.column(key)
        if isinstance(value, torch.Tensor):
            return value.to_dense()
        value = flat.to_objects(value)
        if hasattr(self.features[key], "to_numpy") and _holds_objects(value):
            value = [np.nan if is_missing(row) else row for row in value]
        return read_numbers(value, f"Feature {key!r}")

    def equal_tensors(self, keys: Sequence[str]) -> list[torch.Tensor] | None:
        """Some features, if they are all ordinary float32 tensors on the CPU, and of one shape."""
        found: list[Any] = list(map(self.features.get, keys))
        if set(map(type, found)) != {torch.Tensor}:
            return None
        first = self.column(keys[0])
        kinds = {(own.shape, own.dtype, own.is_cpu, own.layout) for own in found}
        return found if kinds == {(first.shape, torch.float32, True, torch.strided)} else None

    def cells(self, key: str) -> PaddedValues:
        """A feature that has any number of values in each row."""
        return self.cached(key, lambda _: read_cells(self.column(key), f"Feature {key!r}"))

    def categories(self, key: str, kind: str) -> PaddedValues:
        """A feature of text or of integers. Outside a list, `""` and -1 are missing values."""
        cells = self.cells(key)
        if cells.kind != kind:
            if cells.present.any():
                raise InputError(
                    f"Feature {key!r} holds {cells.kind}, such as "
                    f"{cells.values[cells.present].tolist()[0]!r}, but its column takes {kind}. "
                    "Convert the feature, or change the column or its dtype."
                )
            dtype = object if kind == "text" else np.int64
            return cells._replace(values=_padding(cells.values.shape, dtype))
        values, present, ragged, listed, _ = cells
        if listed is True:
            return cells
        if isinstance(values, FlatText):
            return PaddedValues(values, values.starts < values.stops, ragged)
        given = values != ("" if kind == "text" else -1)
        return PaddedValues(values, present & (given | listed), ragged, listed)

    def hashes(self, key: str) -> np.ndarray:
        """The fingerprint of each of the `cells` of text or integers that is present."""
        return self.cached(("hashes", key), lambda _: _hashes(self.cells(key)))

    @property
    def rows(self) -> int:
        """The number of rows of the features that have been read."""
        return self._first[1] if self._first else 0

    def column(self, key: str) -> Any:
        """A feature that has as many rows as the others. It may be flat."""
        if key not in self.features:
            names = [str(name) for name in self.features]
            if any(name.startswith("encoded/") for name in names):
                hint = "They were encoded for other columns: give the encoder the model's own."
            else:
                hint = suggest(key, names)
            raise InputError(f"A column needs the feature {key!r}, which the batch lacks. {hint}")
        if isinstance(value := self.features[key], flat.FLAT):
            rows: int | None = len(value)
        else:
            rows = nest.leaf_rows(value := as_column(value))
        if rows is None:
            raise InputError(
                f"Feature {key!r} must have rows on its first axis, but is {value!r}. "
                "Batch the input before it reaches the columns."
            )
        first_key, first_rows = self._first = self._first or (key, rows)
        if rows != first_rows:
            raise InputError(
                f"The features of a batch must have equal numbers of rows, but {first_key!r} has "
                f"{first_rows} and {key!r} has {rows}."
            )
        return value


def _hashes(cells: PaddedValues) -> np.ndarray:
    values, present, ragged, *_ = cells
    if isinstance(values, FlatText) and not ragged:
        return fingerprints(values)
    hashes = np.zeros(present.shape, np.uint64)
    hashes[present] = fingerprints(values[present])
    return hashes


def as_objects(values: np.ndarray | FlatText) -> np.ndarray:
    """Some `PaddedValues.values`, with flat text as `str` objects."""
    if not isinstance(values, FlatText):
        return values
    objects = values.to_objects()
    if values.dtype is str:
        return objects
    return nest.object_array(list(map(as_text, objects.ravel()))).reshape(values.shape)


def as_column(value: Any) -> Any:
    """`value`, or its array if it is a pandas or an Arrow column. Masked values are missing."""
    if isinstance(value, np.ma.MaskedArray):
        if not np.ma.is_masked(value):
            return value.data
        if value.dtype.kind == "f":
            return value.filled(np.nan)
        return np.array(value.tolist(), object)  # which has None for them
    if not hasattr(value, "to_numpy"):
        return value
    array = np.asarray(value)
    declared = str(getattr(value, "dtype", None) or getattr(value, "type", "")).lower()
    # NumPy makes floats of integers that have gaps, in a list too.
    if not (array.dtype.kind in "fO" and ("int" in declared or declared == "category")):
        return array
    items = value.to_pylist() if hasattr(value, "to_pylist") else list(value)
    return nest.object_array(items)


def exact_below(dtype: torch.dtype | np.dtype) -> float:
    """The size from which a floating-point type skips integers."""
    info = torch.finfo(dtype) if isinstance(dtype, torch.dtype) else np.finfo(dtype)
    return 2 / float(info.eps)


def read_numbers(value: Any, what: str) -> torch.Tensor:
    """`value` as a tensor. A tensor stays as it is, with its device and its gradient."""
    if isinstance(value, torch.Tensor):
        return value.to_dense()
    _refuse_text(value, what)
    try:
        array = np.asarray(value)
        if array.dtype == object:
            array = np.array(array.tolist())
    except ValueError:
        raise InputError(
            f"{what} must have equally many numbers in each row, but its rows differ. Pad them."
        ) from None
    if array.dtype.kind not in "biuf":
        items = np.asarray(value, dtype=object).ravel()
        odd = next((item for item in items if not isinstance(item, (int, float))), array.dtype)
        raise InputError(f"{what} must hold numbers, but holds {odd!r}. Convert or fill it first.")
    # NumPy gives Python's integers from 2**63 on a type that torch lacks.
    return nest.to_tensors(array.astype(np.float64) if array.dtype.char == "Q" else array)


def _refuse_text(value: Any, what: str) -> None:
    """NumPy would first widen every number to the longest text among them."""
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = value.ravel().tolist()
    items = value if isinstance(value, (list, tuple)) else []
    while not (types := set(map(type, items))).isdisjoint((str, bytes, list, tuple)):
        if not types.isdisjoint((str, bytes)):
            odd = next(item for item in items if isinstance(item, (str, bytes)))
            raise InputError(
                f"{what} must hold numbers, but holds {odd[:60]!r}. Convert or fill it first."
            )
        items = [item for row in items if isinstance(row, (list, tuple)) for item in row]


def read_cells(value: Any, what: str) -> PaddedValues:
    """`value` as padded rows. None, and NaN among Python objects, are missing values."""
    if isinstance(value, flat.FLAT):
        if cells := _read_flat(value):
            return cells
        value = value.to_objects()
    cells = _read_rows(value, what)
    if cells.kind != "floats":
        return cells
    # The values are float64 by now, but may have come in a narrower type.
    parts = value if _holds_objects(value) else [value]
    dtypes = {part.dtype for part in parts if hasattr(part, "dtype")}
    limits = [exact_below(dtype) for dtype in dtypes if "float" in str(dtype)]
    return cells._replace(exact_below=min([cells.exact_below, *limits]))


def _read_flat(column: FlatText | Ragged) -> PaddedValues | None:
    """A flat column's cells, unless only its objects can tell their type and which are missing."""
    if isinstance(column, FlatText):
        shape = (len(column), math.prod(column.shape[1:]))
        return PaddedValues(column.reshape(*shape), np.ones(shape, bool), False)
    values, lengths = column.values, column.lengths
    if not (width := int(lengths.max(initial=0))) or len(values.shape) > 1:
        return None
    padding: Any = _EMPTY_TEXT
    if isinstance(values, np.ndarray):
        if values.dtype.kind not in "bif" or np.isnan(values).any():
            return None
        padding = np.zeros(1, np.float64 if values.dtype.kind == "f" else np.int64)
    present = np.arange(width) < lengths[:, None]
    return PaddedValues(padded(column, padding, width), present, True, True)


def _read_rows(value: Any, what: str) -> PaddedValues:
    if isinstance(value, torch.Tensor):
        value = _sparse_rows(value) if value.is_sparse else nest.to_numpy(value)
    shape = (len(value), 1)
    if isinstance(value, np.ndarray):
        shape = (len(value), int(np.prod(value.shape[1:])) if value.ndim > 1 else 1)
        if value.dtype == np.uint64 and (value >= 2**63).any():
            raise _too_large(what)
        if value.dtype.kind in "biuf":
            dtype = np.float64 if value.dtype.kind == "f" else np.int64
            return PaddedValues(value.astype(dtype).reshape(shape), np.ones(shape, bool), False)
        value = value.ravel().tolist()
    types = set(map(type, value))
    if shape[1] == 1 and any(issubclass(kind, ROW_TYPES) for kind in types):
        return _read_ragged(value, what)
    values, present = _read_items(value, types, what)
    return PaddedValues(values.reshape(shape), present.reshape(shape), False)


def _holds_objects(value: Any) -> bool:
    return value.dtype == object if isinstance(value, np.ndarray) else not torch.is_tensor(value)


def _sparse_rows(tensor: torch.Tensor) -> list[Any]:
    tensor = tensor.detach().cpu().coalesce()
    lengths = torch.bincount(tensor.indices()[0], minlength=len(tensor))
    return list(tensor.values().split(lengths.tolist()))


def _read_ragged(rows: Any, what: str) -> PaddedValues:
    listed = np.fromiter((isinstance(row, ROW_TYPES) for row in rows), bool, len(rows))
    rows = [row if type(row) is list else as_list(row) for row in rows]
    items = list(itertools.chain.from_iterable(rows))
    joined, given = _read_items(items, set(map(type, items)), what)
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    present = np.arange(lengths.max()) < lengths[:, None]
    values = _padding(present.shape, joined.dtype)
    values[present] = joined
    present[present] = given
    return PaddedValues(values, present, True, listed[:, None])


def _padding(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    return np.full(shape, "" if np.dtype(dtype).kind == "O" else 0, dtype)


def as_list(row: Any) -> list[Any]:
    """The values of a row, which may be a list, an array, one value or a missing one."""
    if isinstance(row, (np.ndarray, torch.Tensor)):
        return row.reshape(-1).tolist()
    if isinstance(row, (list, tuple)):
        return list(row)
    return [] if is_missing(row) else [row]


def is_missing(item: Any) -> bool:
    """Whether a Python object stands for no value."""
    if isinstance(item, (float, np.floating)):
        return item != item
    return item is None or type(item).__name__ == "NAType"  # pandas.NA, without importing pandas


def _read_items(items: Any, types: set[type], what: str) -> tuple[np.ndarray, np.ndarray]:
    present = np.ones(len(items), bool)
    if types <= {str}:
        return nest.object_array(items), present
    if types != {int}:
        present = ~np.fromiter(map(is_missing, items), bool, len(items))
        items = list(itertools.compress(items, present))
        types = set(map(type, items))

    def all_are(*kinds: type) -> bool:
        return all(issubclass(kind, kinds) for kind in types)

    if all_are(str, bytes):
        values = _padding(present.shape, object)
        items = nest.object_array(list(map(as_text, items)))
    elif all_are(int, float, np.number, np.bool_):
        whole = all_are(int, np.integer, np.bool_)
        values = _padding(present.shape, np.int64 if whole else np.float64)
        items = list(map(int, items)) if whole and types != {int} else items  # uint64 would wrap
    else:
        found = " and ".join(sorted(kind.__name__ for kind in types))
        raise InputError(f"{what} must hold text or numbers, and not both, but holds {found}.")
    try:
        values[present] = items
    except OverflowError:
        raise _too_large(what) from None
    return values, present


def _too_large(what: str) -> InputError:
    return InputError(f"{what} holds an integer beyond 64 bits with a sign. Give it as text.")
