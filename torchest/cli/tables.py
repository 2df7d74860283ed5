"""Tables for a terminal."""

from collections.abc import Mapping, Sequence
from typing import Any


def titled_table(title: str, rows: Sequence[Mapping[str, Any]]) -> str:
    """`rows` under `title`, with their keys as headings."""
    if not rows:
        return f"No {title}."
    keys = list(dict.fromkeys(key for row in rows for key in row))
    lines = aligned([keys, *([row.get(key) for key in keys] for row in rows)])
    return "\n  ".join((title.capitalize(), *lines))


def aligned(rows: Sequence[Sequence[Any]]) -> list[str]:
    """A line for each of `rows`, in columns."""
    lines = [list(map(cell, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]


def cell(value: Any) -> str:
    """`value` on one line. Control characters are spelled out, so that no terminal obeys them."""
    text = f"{value:.5g}" if isinstance(value, float) else "" if value is None else str(value)
    return "".join(own if own.isprintable() else ascii(own)[1:-1] for own in text)
