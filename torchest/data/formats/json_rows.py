"""Parsing a block of JSON Lines.

Arrow parses a block in which nothing is unusual. Any other is parsed a line at a time, which finds
the bad rows and keeps the digits of every number.
"""

import collections
import functools
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from torchest.core.errors import RecordError
from torchest.data.formats.json_fields import JsonField, Literal, kind_name
from torchest.data.formats.lines import Lines
from torchest.data.formats.rounding import FLOAT64_EXACT
from torchest.data.formats.text_file import TextFile, is_utf8


class Repeating(dict[str, Any]):
    """An object that has the keys in `repeated` more than once."""

    repeated: set[str]


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) == len(pairs):
        return members
    own, counts = Repeating(members), collections.Counter(key for key, _ in pairs)
    own.repeated = {key for key, count in counts.items() if count > 1}
    return own


_decode = json.JSONDecoder(
    object_pairs_hook=_object, parse_float=Literal, parse_constant=Literal
).decode


class JsonBlock:
    """Some lines of a file. Each that is not blank is a row."""

    def __init__(self, file: TextFile, lines: Lines) -> None:
        self._file, self.lines = file, lines
        spans = lines.spans
        is_row = (opens := spans.data[spans.starts] == ord("{")).copy()
        for at in np.flatnonzero(~opens).tolist():
            is_row[at] = bool(lines.fault or self._line(at).strip(b" \t\r"))
        self._rows = np.flatnonzero(is_row)
        self.size, self._all_open = len(self._rows), bool(opens[is_row].all())

    def where(self, row: int) -> str:
        """The file and the line of a row."""
        return f"{self._file.file.path}, line {self.lines.first + self._rows[row]}"

    def objects(self) -> Iterator[dict[str, Any] | RecordError]:
        """The object in each row, or what is wrong with the row."""
        for row in range(self.size):
            try:
                yield self._parse(row)
            except RecordError as error:
                yield error.with_traceback(None)

    def regular_columns(
        self, fields: Mapping[str, JsonField], other_keys: bool
    ) -> dict[str, pa.Array] | None:
        """The columns, or None if anything is unusual. `other_keys` says if those are expected."""
        if not self._is_regular:
            return None
        text = self.lines.text
        schema = pa.schema({field.key: field.stored_type for field in fields.values()})
        try:
            table = pyarrow.json.read_json(
                pa.BufferReader(text),
                pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 1),
                pyarrow.json.ParseOptions(
                    explicit_schema=schema,
                    unexpected_field_behavior="ignore" if other_keys else "error",
                ),
            )
        except pa.ArrowInvalid:
            return None
        if len(table) != self.size:
            return None
        columns = {name: table[field.key].combine_chunks() for name, field in fields.items()}
        return columns if all(map(_is_exact, columns.values())) else None

    @functools.cached_property
    def _is_regular(self) -> bool:
        """Whether no object can span lines. Arrow does not mind one that does."""
        data, last = self.lines.spans.data, self.lines.spans.stops[self._rows] - 1
        closes = data[last - (data[last] == ord("\r"))] == ord("}")
        return self._all_open and bool(closes.all()) and is_utf8(self.lines.text)

    def _line(self, at: int) -> bytes:
        spans = self.lines.spans
        return self.lines.text[spans.starts[at] : spans.stops[at]]

    def _parse(self, row: int) -> dict[str, Any]:
        if self.lines.fault:
            raise RecordError(self.lines.fault)
        try:
            value = _decode(text := self._line(self._rows[row]).decode())
        except UnicodeDecodeError:
            raise RecordError(self._file.invalid(self.lines.first + self._rows[row])) from None
        except json.JSONDecodeError as error:
            problem = f"this is not JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
        except (RecursionError, ValueError):
            problem = "this is nested too deeply, or has a number with thousands of digits"
        else:
            if isinstance(value, dict):
                return value
            problem = f"this is {kind_name(value)}, and not an object"
        raise RecordError(
            f"{self.where(row)}: {problem}: {text.strip()!r:.80}. Each line must hold one whole "
            "JSON object."
        )


def _is_exact(values: pa.Array) -> bool:
    """Whether Arrow has surely read the values as they are written."""
    values = values.flatten() if pa.types.is_list(values.type) else values
    if values.type != pa.float64():
        return True
    numbers = values.drop_null().to_numpy()
    return bool((np.abs(numbers) < FLOAT64_EXACT).all())
