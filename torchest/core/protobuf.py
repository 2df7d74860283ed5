"""The wire format of protocol buffers, which is all it takes to read TensorFlow's files."""

from collections.abc import Iterator
from typing import NamedTuple

VARINT, FIXED64, BYTES, FIXED32 = 0, 1, 2, 5
FIXED_SIZES = {FIXED64: 8, FIXED32: 4}
LONGEST_VARINT = 10


class WireError(ValueError):
    """Some bytes are not a message. The caller knows where they came from, and says so."""


class Field(NamedTuple):
    """One field of a message: its number, its wire type, and where its value lies."""

    number: int
    kind: int
    start: int
    stop: int


def read_varint(data: bytes, start: int, stop: int | None = None) -> tuple[int, int]:
    """The unsigned 64-bit number at `start`, and where it ends."""
    value = 0
    for at in range(start, min(start + LONGEST_VARINT, len(data) if stop is None else stop)):
        value |= (data[at] & 0x7F) << 7 * (at - start)
        if data[at] < 0x80:
            return value % 2**64, at + 1
    raise WireError("a number has no end")


def fields(data: bytes, start: int = 0, stop: int | None = None) -> Iterator[Field]:
    """The fields of the message that lies from `start` to `stop`."""
    stop = len(data) if stop is None else stop
    while start < stop:
        tag, start = read_varint(data, start, stop)
        number, kind = divmod(tag, 8)
        if not 0 < number < 2**29 or kind not in (VARINT, BYTES, *FIXED_SIZES):
            raise WireError("a field has an invalid tag")
        if kind == VARINT:
            size = read_varint(data, start, stop)[1] - start
        elif kind == BYTES:
            size, start = read_varint(data, start, stop)
        else:
            size = FIXED_SIZES[kind]
        if start + size > stop:
            raise WireError("a field runs past the end of its message")
        yield Field(number, kind, start, start + size)
        start += size


class Message:
    """A message's fields by number. One that is absent has protobuf's default value."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._fields = list(fields(data))

    def integer(self, number: int, default: int = 0) -> int:
        """A signed varint, or an unsigned number of fixed size."""
        for found, kind, start, stop in reversed(self._fields):
            if found == number and kind == VARINT:
                value = read_varint(self._data, start)[0]
                return value - 2**64 * (value >= 2**63)
            if found == number and kind in FIXED_SIZES:
                return int.from_bytes(self._data[start:stop], "little")
        return default

    def messages(self, number: int) -> list["Message"]:
        """The messages in a repeated field."""
        spans = (field for field in self._fields if field[:2] == (number, BYTES))
        return [Message(self._data[field.start : field.stop]) for field in spans]

    def message(self, number: int) -> "Message":
        """The message in a field."""
        return (self.messages(number) or [Message(b"")])[-1]


def varint(value: int) -> bytes:
    """The encoding of a number. A negative one is written as its two's complement."""
    value %= 2**64
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def bytes_field(number: int, value: bytes) -> bytes:
    """The encoding of a field that holds bytes, packed numbers or another message."""
    return varint(number * 8 + BYTES) + varint(len(value)) + value
