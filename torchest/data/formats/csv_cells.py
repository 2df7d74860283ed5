"""Inferring the type of a CSV column, and parsing its cells."""

import contextlib
import re
from collections.abc import Container, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from torchest.core.errors import InputError, RecordError
from torchest.data.features import DType
from torchest.data.formats import buffers
from torchest.data.formats.column import Column, first_true
from torchest.data.formats.csv_layout import Warn
from torchest.data.formats.csv_text import trimmed
from torchest.data.formats.reader import RowLocator
from torchest.data.formats.rounding import FLOAT32_EXACT

# These mean "missing" only in numeric columns. In text, NA may be Namibia.
_NOT_NUMBERS = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None")

_INTEGER = r"^-?\d+$"
_FLOAT = r"(?i)^-?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"
_BOOLEAN = r"(?i)^(true|false)$"
_ID = r"^(0\d+|[+-]?\d{20,})$"
# A number in any notation, whether or not the options allow it.
_NUMBER_LIKE = r"^[(+\-−]?(\d+([.,]\d+)?|\d{1,3}([.,' \x{a0}\x{202f}]\d{3})+([.,]\d+)?)[)-]?$"
_UNIT = r"\p{Zs}?[\p{Sc}%]\p{Zs}?"  # a currency sign or a percent sign

_matching = pc.match_substring_regex


class StrayCellsError(Exception):
    """A few cells in a column of numbers are not numbers. `mask` is true for them."""

    def __init__(self, mask: pa.Array) -> None:
        self.mask = mask


@dataclass(frozen=True)
class NumberFormat:
    """How a file writes numbers, and the cells that stand for a missing value."""

    decimal: str
    thousands: str | None
    na_values: tuple[str, ...]

    def infer(self, name: str, cells: pa.Array, where: RowLocator, filled: bool) -> DType | None:
        """The type of the column that starts with `cells`, or None if they are all missing.

        `filled` says that a default stands in for missing values.

        Raises:
            StrayCellsError: Some rows are bad. The others should decide.
        """
        cells = self._number_cells(cells)
        present = len(cells) - cells.null_count
        if not present:
            return None
        distinct = cells.unique().drop_null()
        if _matching(distinct, _BOOLEAN).false_count == 0:
            return torch.bool
        if _matching(distinct, _ID).true_count:
            return str
        numbers = self._plain(distinct)
        readable = _matching(numbers, _FLOAT)
        if readable.false_count:
            bare = pc.replace_substring_regex(distinct, _UNIT, "")
            numeric = distinct.filter(pc.or_(readable, _matching(bare, _NUMBER_LIKE)))
            if 2 * pc.is_in(cells, numeric).true_count <= present:
                return str
            stray = pc.is_in(cells, distinct.filter(pc.invert(readable)))
            if 2 * stray.true_count < present:
                raise StrayCellsError(stray)
            row = first_true(stray) or 0  # so many are a notation that an option should name
            cell = cells[row].as_py()
            raise InputError(
                f"{where(row)}: column {name!r} seems to hold numbers, but this cell is "
                f"{cell!r:.60}. {_fix(cell)}, or read the column as text with "
                f"dtypes={{{name!r}: str}}."
            )
        if _matching(numbers, _INTEGER).false_count:
            return torch.float32
        longest = numbers.filter(pc.greater(pc.binary_length(numbers), 7))
        largest = max((abs(int(number)) for number in longest.to_pylist()), default=0)
        if largest >= 2**63:
            return str
        if cells.null_count and not filled:  # missing values need NaN
            return torch.float32 if largest <= FLOAT32_EXACT else torch.float64
        return torch.int64

    def numbers(self, cells: pa.Array) -> pa.Array:
        """The distinct numbers in a column that `infer` found to hold only numbers."""
        return self._plain(self._number_cells(cells).unique())

    def parse(
        self, declared: Container[str], column: Column, cells: pa.Array, where: RowLocator
    ) -> pa.Array:
        """Parses `cells`, with nulls for missing values. `declared` names columns with a dtype."""
        if not isinstance(column.dtype, torch.dtype):
            stays_empty = column.default in ("", b"") and not self.na_values
            return cells if stays_empty else self._nulled(cells)
        if column.dtype != torch.bool and self._are_plain(cells, column, column.name in declared):
            with contextlib.suppress(RecordError):  # the checks below give better messages
                return column.cast(self._nulled(cells), where)
        cells = self._number_cells(cells)
        if column.dtype == torch.bool:
            return column.cast(cells, where)
        # Match only the distinct cells: they are usually few, and regexes are slow.
        encoded = cells.dictionary_encode()
        distinct = encoded.dictionary

        def place(index: int) -> str:
            return where(pc.index(encoded.indices, index).as_py())

        numbers = self._plain(distinct)
        if column.dtype.is_floating_point:
            valid = _matching(numbers, _FLOAT)
        else:
            if (valid := _matching(numbers, _INTEGER)).false_count:
                numbers = pc.replace_substring_regex(numbers, r"\.0*$", "")
                valid = _matching(numbers, _INTEGER)
        if column.name not in declared:
            valid = pc.and_not(valid, _matching(distinct, r"^0\d+$"))
        if (bad := first_true(pc.invert(valid))) is not None:
            cell = distinct[bad].as_py()
            raise column.bad_cell(place(bad), cell, _fix(cell))
        return column.cast(numbers, place).take(encoded.indices)

    def _are_plain(self, cells: pa.Array, column: Column, declared: bool) -> bool:
        """Whether the bytes show that whatever Arrow can cast is a number in this format."""
        offsets, data = buffers.text_buffers(cells)
        text, allowed = data[offsets[0] : offsets[-1]], b"0123456789-"
        if pa.types.is_floating(column.arrow_type):
            allowed += b"eE+." if self.decimal == "." and self.thousands != "." else b"eE+"
        if text.tobytes().translate(None, allowed):
            return False
        if declared:
            return True
        starts = offsets[:-1][offsets[1:] - offsets[:-1] > 1]
        return not (data[starts[data[starts] == ord("0")] + 1] != ord(".")).any()  # as in 007

    def _number_cells(self, cells: pa.Array) -> pa.Array:
        """Trims the cells, even with trim=False, and turns missing numbers into nulls."""
        return self._nulled(trimmed(cells), *_NOT_NUMBERS)

    def _nulled(self, cells: pa.Array, *others: str) -> pa.Array:
        offsets, _ = buffers.text_buffers(cells)
        present = offsets[1:] > offsets[:-1]
        if words := [*self.na_values, *others]:
            present &= ~np.asarray(pc.is_in(cells, pa.array(words, cells.type)))
        return cells if present.all() else buffers.with_nulls(cells, present)

    def _plain(self, cells: pa.Array) -> pa.Array:
        """Rewrites numbers with a decimal point, an ASCII sign and no thousands marks."""
        if _matching(cells, r"^[+−]").true_count:
            cells = pc.replace_substring(pc.replace_substring_regex(cells, r"^\+", ""), "−", "-")
        if self.thousands:
            mark = r"[ \x{a0}\x{202f}]" if self.thousands == " " else re.escape(self.thousands)
            grouped = _matching(cells, rf"^-?\d{{1,3}}({mark}\d{{3}})+([{self.decimal}]\d*)?$")
            cells = pc.if_else(grouped, pc.replace_substring_regex(cells, mark, ""), cells)
        if self.decimal == ",":  # a point is then invalid, so make it unparsable
            cells = pc.replace_substring(pc.replace_substring(cells, ".", "?"), ",", ".")
        return cells


def odd_boolean(cells: pa.Array) -> int | None:
    """The first cell that is not true or false, if nine in ten of the filled ones are."""
    sizes = np.diff(buffers.text_buffers(cells)[0])
    if 10 * ((sizes == 4) | (sizes == 5)).sum() < 9 * np.count_nonzero(sizes):
        return None
    odd = pc.invert(_matching(cells, f"{_BOOLEAN}|^$"))
    return first_true(odd) if 10 * odd.true_count <= np.count_nonzero(sizes) else None


def _fix(cell: str) -> str:
    if re.fullmatch(r"0\d+", cell):
        return "As a number it would lose its zeros: remove them"
    if re.fullmatch(r"[+-]?\d+([.,'\s]\d+)+", cell):
        return "If that is a number in another notation, pass decimal= or thousands="
    return f"Correct it, pass na_values=[{cell!r:.30}] if it means a missing value"


def find_decimal(
    columns: Mapping[str, pa.Array], delimiter: str, where: RowLocator, warn: Warn
) -> str:
    """The decimal mark of the numbers in `columns`, in a file whose delimiter is not a comma.

    An unambiguous number such as 1,5 decides. If all are ambiguous, like 1,234, it raises.
    """
    bare = ((name, trimmed(cells)) for name, cells in columns.items())
    numeric = {n: c for n, c in bare if 2 * _matching(c, f"{_NUMBER_LIKE}|^$").true_count > len(c)}
    doubtful = None
    for mark in ".,":
        for name, cells in numeric.items():
            fraction = _matching(cells, rf"^[^{mark}]*\d[{mark}]\d+([eE][+-]?\d+)?$")
            grouped = _matching(cells, rf"^[+\-−]?[1-9]\d{{0,2}}[{mark}]\d{{3}}$")
            if (row := first_true(pc.and_not(fraction, grouped))) is not None:
                if mark == ",":
                    _refuse_lists(numeric, delimiter, where)
                    warn("decimal", f"{where(row)}: {_comma_doubt(name, cells[row].as_py())}")
                return mark
            # Files with tabs or bars mostly come from programs, which do not group digits.
            if (row := first_true(grouped)) is not None and (mark == "," or delimiter == ";"):
                doubtful = doubtful or (row, cells[row].as_py(), mark)
    if doubtful:
        row, cell, mark = doubtful
        raise InputError(
            f"{where(row)}: {cell} could be a fraction or thousands. Pass decimal={mark!r} or "
            f"thousands={mark!r}."
        )
    return "."


def _refuse_lists(columns: Mapping[str, pa.Array], delimiter: str, where: RowLocator) -> None:
    """Refuses a cell such as `3,10` whose last zero seems to matter, as in a list of ids."""
    for name, cells in columns.items():
        pairs = cells.filter(_matching(cells, r"^\d+,\d+$")).unique().to_pylist()
        padded = [cell for cell in pairs if re.search(r",\d+0$", cell)]
        # A program pads all of a column's fractions or none. People who type with ";" may not.
        if delimiter == ";" or len({len(cell.partition(",")[2]) for cell in pairs}) == 1:
            others = set(pairs)
            padded = [cell for cell in padded if cell.rstrip("0") in others]
        if padded:
            place = where(pc.index(cells, padded[0]).as_py())
            raise InputError(f"{place}: {_comma_doubt(name, padded[0])}")


def _comma_doubt(name: str, cell: str) -> str:
    return (
        f"{cell} in column {name!r} seems to have a decimal comma. If it has, pass "
        f"decimal=','. If it is a list or an id, pass dtypes={{{name!r}: str}}."
    )
