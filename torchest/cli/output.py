"""Results on standard output, as strict JSON."""

import base64
import json
import math
from collections.abc import Mapping
from typing import Any

import click


def jsonable(value: Any) -> Any:
    """`value` in JSON's types. JSON has no NaN or infinity, so those become null.

    Bytes that are not UTF-8 become `{"b64": ...}`, as in the server's replies.
    """
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [jsonable(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, bytes):
        text = text_if_utf8(value)
        return text if isinstance(text, str) else {"b64": base64.b64encode(value).decode()}
    return value if isinstance(value, (str, int)) or value is None else str(value)


def text_if_utf8(value: bytes) -> str | bytes:
    """`value` as text, unless it is binary."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value


def print_json(value: Any) -> None:
    """Prints `value` on one line."""
    click.echo(json.dumps(jsonable(value)))
