"""Reading scalars back from event files."""

import struct
from collections.abc import Iterator
from typing import Any

from tensorboard.compat.proto import event_pb2

from torchest.core import files

_HEADER = struct.Struct("<Q4x")  # a record's length, and that length's checksum
_FOOTER_BYTES = 4

_Event: Any = event_pb2.Event
_START = 1  # of SessionLog


def read_scalars(logdir: files.PathLike) -> dict[int, dict[str, float]]:
    """The scalars in `logdir` by step, in order. A later value for a step wins."""
    found: dict[int, dict[str, float]] = {}
    for name in files.list_names(logdir):
        for event in _events(files.read(files.join(logdir, name))) if "tfevents" in name else ():
            if event.session_log.status == _START:  # a restart discards this step and later ones
                found = {step: values for step, values in found.items() if step < event.step}
            for value in event.summary.value:
                if value.HasField("simple_value"):
                    found.setdefault(event.step, {})[value.tag] = value.simple_value
    return dict(sorted(found.items()))


def _events(data: bytes) -> Iterator[Any]:
    start = _HEADER.size
    while start <= len(data):
        stop = start + _HEADER.unpack_from(data, start - _HEADER.size)[0]
        if stop + _FOOTER_BYTES > len(data):  # it is still being written
            return
        yield _Event.FromString(data[start:stop])
        start = stop + _FOOTER_BYTES + _HEADER.size
