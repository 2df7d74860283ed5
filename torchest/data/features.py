"""What to parse out of a `tf.Example`: the values of a feature spec."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from torchest.core.checks import check_int
from torchest.core.errors import ConfigError, ConfigTypeError, suggest

DType = torch.dtype | type[str] | type[bytes]

_NAMED: dict[str, DType] = {
    "string": str,
    "str": str,
    "bytes": bytes,
    "int": torch.int64,
    "float": torch.float32,
    **{
        name: getattr(torch, name)
        for name in ("bool", "uint8", "int8", "int16", "int32", "int64", "float32", "float64")
    },
}
_DTYPES = frozenset(_NAMED.values())
_ALWAYS_FIT = {
    (float, torch.float32),
    (int, torch.float32),
    (str, str),
    (str, bytes),
    (bytes, bytes),
}


def as_dtype(dtype: Any) -> DType:
    """A torch dtype, `str` or `bytes`, from one of those, a Python or NumPy type, or a name."""
    if isinstance(dtype, (torch.dtype, type)) and dtype in _DTYPES:
        return dtype
    if isinstance(dtype, torch.dtype):
        name = dtype_name(dtype)
    elif isinstance(dtype, np.dtype):
        name = {"U": "str", "S": "bytes"}.get(dtype.kind, dtype.name)
    elif isinstance(dtype, (str, type)):
        name = dtype if isinstance(dtype, str) else dtype.__name__.rstrip("_")
    else:
        raise ConfigTypeError(f"A dtype is a torch dtype, str or bytes, but this is {dtype!r}.")
    if name not in _NAMED:
        raise ConfigError(f"A feature cannot have the dtype {name!r}. {suggest(name, _NAMED)}")
    return _NAMED[name]


def dtype_name(dtype: DType) -> str:
    """The name that `as_dtype` turns back into `dtype`."""
    return dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")


def numpy_dtype(dtype: DType) -> np.dtype:
    """The type of an array that holds values of `dtype`."""
    return np.dtype(dtype_name(dtype) if isinstance(dtype, torch.dtype) else object)


def _in_range(value: Any, dtype: DType) -> bool:
    if not isinstance(dtype, torch.dtype) or dtype.is_floating_point:
        return True
    if dtype == torch.bool:
        return value in (0, 1)
    return torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max


class _Signed:
    """A feature that is cheap to look up. A parser is often given its spec anew for each record."""

    @functools.cached_property
    def signature(self) -> str:
        """Tells features apart exactly: to `==`, the defaults 0.0 and -0.0 are one."""
        return f"{type(self).__name__}{vars(self)}"


@dataclass(frozen=True, init=False)
class FixedLenFeature(_Signed):
    """A feature with the same number of values in every example.

    It is parsed into a tensor of shape `[rows, *shape]`, or for text into such an array of objects.

    Attributes:
        shape: The shape of one example's values; `()` for a scalar.
        dtype: A torch dtype, `str` (UTF-8 text) or `bytes`.
        default_value: Used where an example lacks the feature. Without it, that is an error.
            One value fills the shape. Several are kept as a flat tuple.
    """

    shape: tuple[int, ...]
    dtype: DType
    default_value: Any

    def __init__(self, shape: Sequence[int] | int, dtype: Any, default_value: Any = None) -> None:
        sizes = tuple(shape) if isinstance(shape, Sequence) else (shape,)
        for size in sizes:
            check_int("Each size in a FixedLenFeature's shape", size)
        object.__setattr__(self, "shape", tuple(map(int, sizes)))
        object.__setattr__(self, "dtype", as_dtype(dtype))
        object.__setattr__(self, "default_value", self._checked(default_value))

    def _checked(self, default: Any) -> Any:
        if default is None or (type(default), self.dtype) in _ALWAYS_FIT:
            return default
        array = np.array(default.tolist() if hasattr(default, "tolist") else default, dtype=object)
        values = tuple(array.flat)
        kinds: tuple[type, ...] = (str, bytes)
        if isinstance(self.dtype, torch.dtype):
            kinds = (int, np.integer, *((float, np.floating) * self.dtype.is_floating_point))
        fits = array.ndim == 0 or len(values) == math.prod(self.shape)
        if not fits or not all(isinstance(v, kinds) and _in_range(v, self.dtype) for v in values):
            raise ConfigError(
                f"The default_value {default!r} does not fit a feature of shape {self.shape} and "
                f"dtype {dtype_name(self.dtype)}. Give one such value, or one for each place."
            )
        return values if array.ndim else values[0]


@dataclass(frozen=True, init=False)
class VarLenFeature(_Signed):
    """A feature with any number of values. It is parsed into one list for each example.

    Attributes:
        dtype: A torch dtype, `str` (UTF-8 text) or `bytes`.
    """

    dtype: DType

    def __init__(self, dtype: Any) -> None:
        object.__setattr__(self, "dtype", as_dtype(dtype))


@dataclass(frozen=True, init=False)
class FixedLenSequenceFeature(_Signed):
    """A feature with any number of items of one shape, padded to the most in its batch.

    It is parsed into the shape `[rows, items, *shape]`.

    Attributes:
        shape: The shape of one item.
        dtype: A torch dtype, `str` (UTF-8 text) or `bytes`.
        allow_missing: Whether an example that lacks the feature has no items, or is an error.
        default_value: The one value to pad with; 0 or the empty string if it is None.
    """

    shape: tuple[int, ...]
    dtype: DType
    allow_missing: bool
    default_value: Any

    def __init__(
        self,
        shape: Sequence[int] | int,
        dtype: Any,
        allow_missing: bool = False,
        default_value: Any = None,
    ) -> None:
        padding = FixedLenFeature((), dtype, default_value)
        object.__setattr__(self, "shape", FixedLenFeature(shape, dtype).shape)
        object.__setattr__(self, "dtype", padding.dtype)
        object.__setattr__(self, "allow_missing", allow_missing)
        object.__setattr__(self, "default_value", padding.default_value)


Feature = FixedLenFeature | VarLenFeature
