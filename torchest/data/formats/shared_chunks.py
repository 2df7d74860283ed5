"""Decoding a chunk once for all the replicas on a machine."""

from collections.abc import Iterator

from torchest.data.formats.reader import Chunk, FilePosition, FormatReader
from torchest.data.formats.storage import File


class SharedChunks:
    """The chunks of one pass. `name` is equal on all replicas."""

    def __init__(self, name: str) -> None:
        self._name = name

    def chunks(self, reader: FormatReader, file: File, mark: FilePosition) -> Iterator[Chunk]:
        """What `reader.chunks(file, mark)` gives."""
        return reader.chunks(file, mark)

    def close(self) -> None:
        """Ends the pass."""
