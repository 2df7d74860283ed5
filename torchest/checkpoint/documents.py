"""Versioned, checksummed JSON files, for checkpoint manifests and job state."""

import json
import zlib
from typing import Any

from torchest.core import files
from torchest.core.errors import CheckpointError, CorruptCheckpointError


def write_document(path: str, kind: str, version: int, content: dict[str, Any]) -> None:
    """Atomically writes `content`, marked as `version` of the format `kind`."""
    document = {"format": f"torchest.{kind}", "version": version, **content}
    document = json.loads(json.dumps(document, allow_nan=False))  # checksum what a reader parses
    files.publish(path, json.dumps({**document, "crc32": _checksum(document)}, indent=1).encode())


def read_document(path: str, kind: str, version: int) -> dict[str, Any]:
    """Reads what `write_document` wrote, in any version up to `version`."""
    data = files.read(path)  # a failure to read says nothing about the file
    try:
        document = json.loads(data)
        intact = document.pop("crc32") == _checksum(document)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        intact = False
    if not intact or document.get("format") != f"torchest.{kind}":
        raise CorruptCheckpointError(f"{path} is damaged: it is not the file that was written.")
    if document["version"] > version:
        raise CheckpointError(
            f"{path} has format version {document['version']}, but this torchest reads up to "
            f"version {version}. Upgrade torchest."
        )
    return document


def _checksum(document: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(document, sort_keys=True).encode())
