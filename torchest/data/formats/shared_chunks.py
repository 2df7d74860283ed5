"""Decoding a chunk once for all the replicas on a machine.

Replicas load the same chunks in the same order. The first to start decodes them and hands them to
the others. That is only a cache: a replica decodes for itself whatever does not come in time.
"""

import collections
import functools
import hashlib
import time
from collections.abc import Iterator, Sequence
from typing import Any, Protocol, runtime_checkable

from torchest.data.formats import parcels
from torchest.data.formats.parcels import Follower, Leader, Parcel
from torchest.data.formats.reader import Chunk, FilePosition, FormatReader
from torchest.data.formats.storage import File
from torchest.data.stream_blocks import Part
from torchest.version import __version__

# With each parcel a follower earns the right to wait a few times as long as that took to make. So a
# leader that is idle, frozen or of a slower job costs it little.
_PATIENCE_PER_SEC = 3
_MOST_PATIENCE_SECS = 1.0

_HELD_PARCELS = 16


@runtime_checkable
class SharingReader(Protocol):
    """A reader whose parts can be handed over. It counts a chunk's rows without decoding them."""

    def recipe(self) -> str:
        """What decides the rows that it makes of a file."""

    def to_buffers(self, part: Any) -> Sequence[Any]:
        """One of its parts, as contiguous buffers."""

    def from_buffers(self, buffers: Sequence[Any]) -> Part:
        """The reverse of `to_buffers`."""


class SharedChunks:
    """The chunks of one pass. `name` is equal on all replicas."""

    def __init__(self, name: str) -> None:
        self._name = f"{__version__}/{name}"
        self._role: Leader | Follower | None = None
        self._patience = 0.0
        self._held = collections.deque[Parcel]()  # those that have come early
        self._overdue = collections.deque[bytes](maxlen=1024)  # keys that have not come in time

    def chunks(self, reader: FormatReader, file: File, mark: FilePosition) -> Iterator[Chunk]:
        """What `reader.chunks(file, mark)` gives."""
        if not parcels.IS_AVAILABLE or not isinstance(reader, SharingReader):
            return reader.chunks(file, mark)
        source = ascii((reader.recipe(), file, file.inner))
        return (
            chunk._replace(load=functools.partial(self._load, reader, source, chunk))
            for chunk in reader.chunks(file, mark)
        )

    def close(self) -> None:
        """Ends the pass."""
        role, self._role = self._role, None
        if role is not None:
            role.close()
        self._drop(len(self._held))

    def _load(
        self, reader: SharingReader, source: str, chunk: Chunk, start: int, stop: int
    ) -> Part:
        if stop - start < chunk.size:
            return chunk.load(start, stop)
        facts = f"{source} {chunk.mark} {chunk.size}".encode()
        key = hashlib.blake2b(facts, digest_size=parcels.KEY_BYTES).digest()
        self._role = self._role or parcels.join(self._name)
        if not isinstance(self._role, Leader):
            buffers = self._fetch(key)
            return chunk.load(start, stop) if buffers is None else reader.from_buffers(buffers)
        began, contents = time.monotonic(), None
        try:
            part = chunk.load(start, stop)
            contents = functools.partial(reader.to_buffers, part)
            return part
        finally:
            self._role.send(key, time.monotonic() - began, contents)

    def _fetch(self, key: bytes) -> list[Any] | None:
        """The buffers for `key`. Another parcel in their place means that they will not come."""
        while True:
            if found := next((own for own in self._held if own.key == key), None):
                buffers = found.open()
                self._drop(self._held.index(found) + 1)
                self._overdue.clear()
                return buffers
            if (parcel := self._receive(0 if self._held else self._patience)) is None:
                break
            self._drop(len(self._held) + 1 - _HELD_PARCELS)
            if parcel.key != key and parcel.key in self._overdue:
                parcel.close()
            else:
                self._held.append(parcel)
        if not self._held:
            self._overdue.append(key)
        return None

    def _receive(self, timeout: float) -> Parcel | None:
        if not isinstance(self._role, Follower):
            return None
        began = time.monotonic()
        try:
            parcel = self._role.receive(timeout)
        except OSError:  # one of the followers takes over
            self.close()
            return None
        earned = _PATIENCE_PER_SEC * parcel.seconds if parcel else 0
        left = max(self._patience - (time.monotonic() - began), 0)
        self._patience = min(left + earned, _MOST_PATIENCE_SECS)
        return parcel

    def _drop(self, count: int) -> None:
        for _ in range(count):
            self._held.popleft().close()
