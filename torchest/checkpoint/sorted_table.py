"""The LevelDB table in which a TensorFlow checkpoint keeps its index.

The file is a sequence of blocks, each followed by a compression byte and a checksum. The footer
points to an index block, whose values point to the data blocks.
"""

import struct
from collections.abc import Iterator

from torchest.core.crc import masked_crc32c
from torchest.core.errors import import_extra
from torchest.core.protobuf import WireError, read_varint

_FOOTER_BYTES = 48
_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_TRAILER = struct.Struct("<BI")
_PLAIN, _SNAPPY = 0, 1


def read_table(data: bytes) -> dict[bytes, bytes]:
    """All entries of a table. Raises `WireError` if it is damaged."""
    if len(data) < _FOOTER_BYTES or not data.endswith(_MAGIC):
        raise WireError("it does not end as an index does")
    footer = data[-_FOOTER_BYTES:]
    _, second = _read_varints(footer, 0, 2)  # skip the pointer to the metaindex block
    pointers = _entries(_block(data, footer[second:]))
    return {key: value for _, pointer in pointers for key, value in _entries(_block(data, pointer))}


def _block(data: bytes, pointer: bytes) -> bytes:
    (start, size), _ = _read_varints(pointer, 0, 2)
    stop = start + size
    if stop + _TRAILER.size > len(data):
        raise WireError(f"the block at offset {start} runs past the end")
    compression, checksum = _TRAILER.unpack_from(data, stop)
    if masked_crc32c()(data[start : stop + 1]) != checksum:
        raise WireError(f"the block at offset {start} does not match its checksum")
    block = data[start:stop]
    if compression == _PLAIN:
        return block
    if compression != _SNAPPY:
        raise WireError(f"the block at offset {start} has the unknown compression {compression}")
    arrow = import_extra("pyarrow", "data")
    try:
        return arrow.decompress(block, read_varint(block, 0)[0], "snappy", asbytes=True)
    except (OSError, arrow.ArrowException):
        raise WireError(f"the block at offset {start} is not valid Snappy data") from None


def _entries(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    """A block's entries. Keys are prefix-compressed against the previous key."""
    restarts = int.from_bytes(block[-4:], "little")  # restart points, only needed to seek
    stop = len(block) - 4 * (restarts + 1)
    key, at = b"", 0
    while at < stop:
        (shared, added, size), at = _read_varints(block, at, 3)
        key = key[:shared] + block[at : at + added]
        at += added + size
        yield key, block[at - size : at]
    if at != stop:
        raise WireError("an entry runs past the end of its block")


def _read_varints(data: bytes, at: int, count: int) -> tuple[list[int], int]:
    values = []
    for _ in range(count):
        value, at = read_varint(data, at)
        values.append(value)
    return values, at
