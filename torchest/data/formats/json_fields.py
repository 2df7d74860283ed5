"""Inferring the type of a JSON Lines column, and holding its values to that type."""

import collections
import contextlib
import functools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import pyarrow as pa
import torch

from torchest.core.errors import InputError
from torchest.data.features import DType
from torchest.data.formats.column import Column
from torchest.data.formats.column_options import ColumnOptions
from torchest.data.formats.rounding import FLOAT64_EXACT


class Literal(str):
    """A number that is not an integer, as it is written."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


class UnfitError(Exception):
    """A value does not fit its column. The message says what to do."""


_KINDS: dict[type, str] = {
    type(None): "null",
    bool: "a boolean",
    int: "a number",
    Literal: "a number",
    str: "text",
    list: "a list",
}
_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_CONSTANTS = ("NaN", "Infinity", "-Infinity")
_CORRECT = "Correct it"


def kind_name(value: Any) -> str:
    """What JSON calls a value."""
    return _KINDS.get(type(value), "an object")


@dataclass(frozen=True)
class Kind:
    """What most values under a key are: `items`, or lists of them. With no value it is "null"."""

    items: str
    is_list: bool

    @classmethod
    def of(cls, values: Sequence[Any]) -> "Kind":
        """The kind of a column that starts with `values`."""
        if (kind := _commonest(values)) != "a list":
            return cls(kind, False)
        return cls(_commonest([v for own in values if type(own) is list for v in own]), True)

    def strays(self, values: Sequence[Any]) -> set[int]:
        """The places of the values that are of another kind."""
        types = {own for own, name in _KINDS.items() if name in (self.items, "null")}
        if not self.is_list and set(map(type, values)) <= types:
            return set()

        def fits(value: Any) -> bool:
            if not self.is_list or value is None:
                return type(value) in types
            return type(value) is list and set(map(type, value)) <= types

        return {at for at, value in enumerate(values) if not fits(value)}

    def check(self, name: str, place: str) -> None:
        """Refuses a kind that is nested too deeply."""
        if self.items in ("a list", "an object"):
            held = "lists" if self.items == "a list" else "objects"
            raise InputError(
                f"{place}: column {name!r} holds {'lists of ' * self.is_list}{held}, which a batch "
                "cannot hold. Flatten it, or leave it out with columns=[...]."
            )


def _commonest(values: Sequence[Any]) -> str:
    counts = collections.Counter[str]()
    for own, count in collections.Counter(map(type, values)).items():
        counts[_KINDS.get(own, "an object")] += count
    del counts["null"]
    return max(counts, key=counts.__getitem__, default="null")


@dataclass(frozen=True)
class JsonField:
    """A key of the objects, and the column that it is read into.

    Attributes:
        kind: What the values are, or None if `dtypes` names the column, so that all are converted.
    """

    key: str
    column: Column
    kind: str | None

    @classmethod
    def infer(
        cls, name: str, key: str, kind: Kind, values: Sequence[Any], options: ColumnOptions
    ) -> "JsonField":
        """The column `name`, which starts with `values` of one `kind`."""
        if kind.is_list:
            values = [item for own in values for item in own or ()]
        dtype: DType = torch.bool if kind.items == "a boolean" else str
        if kind.items == "null":
            dtype = options.dtype_of_default(name)
        sample = None
        if kind.items == "a number" and name not in options.dtypes:
            distinct = set(values)
            dtype = _number_type(distinct)
            if options.needs_sample(name, dtype):
                sample = pa.array(list(map(str, distinct - {None})), pa.string())
        column = options.column(name, dtype, sample, None if kind.is_list else ())
        return cls(key, column, None if name in options.dtypes else kind.items)

    @functools.cached_property
    def stored_type(self) -> pa.DataType:
        """The type of an array of `convert`'s results."""
        return pa.list_(self._items[0]) if self.column.shape is None else self._items[0]

    def convert(self, value: Any) -> Any:
        """`value` for an array of `stored_type`. Raises `UnfitError` if that would change it."""
        if value is None:
            return None
        convert = self._items[1]
        if self.column.shape is not None:
            return convert(value)
        if type(value) is not list:
            raise UnfitError("Put it in a list")
        return [None if item is None else convert(item) for item in value]

    @functools.cached_property
    def _items(self) -> tuple[pa.DataType, Callable[[Any], Any]]:
        if not isinstance(dtype := self.column.dtype, torch.dtype):
            return pa.large_string(), self._text
        if dtype == torch.bool:
            return pa.bool_(), self._boolean
        return (pa.float64(), self._float) if dtype.is_floating_point else (pa.int64(), self._int)

    def _text(self, value: Any) -> str:
        if type(value) is str:
            with contextlib.suppress(UnicodeEncodeError):  # an escape may name half a character
                return value if value.isascii() else value.encode().decode()
        elif type(value) in (int, Literal) and self.kind in (None, "a number"):
            return str(value)
        elif type(value) is bool and self.kind is None:
            return str(value).lower()
        raise UnfitError(_CORRECT)

    def _boolean(self, value: Any) -> bool:
        if type(value) is bool:
            return value
        if self.kind is None and value in (0, 1, "true", "false"):
            return value in (1, "true")
        raise UnfitError(_CORRECT)

    def _number(self, value: Any) -> int | str:
        if type(value) in (int, Literal):
            return value
        if self.kind is None and type(value) is bool:
            return int(value)
        if self.kind is None and type(value) is str and _NUMBER.fullmatch(value):
            return value
        raise UnfitError(_CORRECT)

    def _int(self, value: Any) -> int:
        with contextlib.suppress(ArithmeticError):  # NaN has no order, and exponents have a limit
            number = value if type(value) is int else Decimal(self._number(value))
            if -(2**63) <= number < 2**63 and int(number) == number:
                return int(number)
        raise UnfitError(_CORRECT)

    def _float(self, value: Any) -> float:
        text = str(self._number(value))
        if abs(number := float(text)) < FLOAT64_EXACT or text in _CONSTANTS:
            return number
        if math.isinf(number):
            raise UnfitError("It is too large. Correct it")
        if self.column.may_hold_ids and "e" not in text.lower() and Decimal(text) != number:
            raise UnfitError("It would be rounded. Correct it")
        return number


def _number_type(distinct: set[Any]) -> DType:
    if Literal in set(map(type, distinct)):
        return torch.float32
    numbers = distinct - {None} or {0}
    return torch.int64 if -(2**63) <= min(numbers) <= max(numbers) < 2**63 else str
