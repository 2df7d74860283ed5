"""Results on standard output, as strict JSON."""

import json
import math
from collections.abc import Mapping
from typing import Any

import click

from torchest.export.serving.protocol import bytes_to_json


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
        return bytes_to_json(value)
    return value if isinstance(value, (str, int)) or value is None else str(value)


def print_json(value: Any) -> None:
    """Prints `value` on one line."""
    click.echo(json.dumps(jsonable(value)))
