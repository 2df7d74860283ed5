"""Reading many protocol buffer messages at once.

The messages lie in one buffer, and a cursor stands in each. One round of array operations moves
every cursor over one field, so the work in Python grows with the fields, and not with the messages.
"""

from typing import NamedTuple

import numpy as np

from torchest.core import protobuf

_FEWEST = 24  # below this many messages, a round costs more than reading their fields one by one
_SIZES = np.array([0, 8, 0, -1, -1, 4, -1, -1])  # by wire type; -1 is not a valid one


class MalformedError(ValueError):
    """The bytes at `offset` in the buffer are not what they should be."""

    def __init__(self, offset: int, reason: str) -> None:
        super().__init__(reason)
        self.offset = offset


class Spans(NamedTuple):
    """Fields, in the order of the buffer.

    Attributes:
        owner: For each field, the index of the message that it is in.
        tag: Its number times eight, plus its wire type.
    """

    owner: np.ndarray
    tag: np.ndarray
    start: np.ndarray
    stop: np.ndarray

    def pick(self, which: np.ndarray) -> "Spans":
        """The fields that a mask or some indices choose."""
        if which.dtype == bool:
            if which.all():
                return self
            which = np.flatnonzero(which)
        return Spans(*(column[which] for column in self))

    def numbered(self, number: int) -> "Spans":
        """The fields of one number that hold bytes or a message."""
        return self.pick(self.tag == number * 8 + protobuf.BYTES)

    def last(self) -> "Spans":
        """The last field of each owner. In protobuf it overrides earlier ones."""
        return self.pick(np.append(self.owner[1:], -1)[: len(self.owner)] != self.owner)


class Buffer:
    """Bytes that hold messages."""

    def __init__(self, data: bytes) -> None:
        self.data = data + bytes(2 * protobuf.LONGEST_VARINT)  # a cursor may read past the end
        self.array = np.frombuffer(self.data, np.uint8)

    def fields(self, start: np.ndarray, stop: np.ndarray) -> Spans:
        """The fields of the messages that lie from each `start` to its `stop`."""
        owner = np.flatnonzero(start < stop)
        cursor, stop = start[owner], stop[owner]
        rounds = []
        while len(owner) >= _FEWEST:
            tag, first, cursor = self._next_field(cursor, stop)
            rounds.append(np.stack([owner, tag, first, cursor]))
            going = cursor < stop
            owner, cursor, stop = owner[going], cursor[going], stop[going]
        rest = []
        for message, first, last in np.stack([owner, cursor, stop], 1).tolist():
            try:
                found = protobuf.fields(self.data, first, last)
                rest += [(message, f.number * 8 + f.kind, f.start, f.stop) for f in found]
            except protobuf.WireError as error:
                raise MalformedError(first, str(error)) from None
        table = np.concatenate([*rounds, np.array(rest, np.int64).reshape(-1, 4).T], 1)
        return Spans(*table).pick(table[0].argsort(kind="stable"))

    def inside(self, spans: Spans) -> Spans:
        """The fields of the messages that `spans` hold, which keep the owners of `spans`."""
        found = self.fields(spans.start, spans.stop)
        return found._replace(owner=spans.owner[found.owner])

    def joined(self, spans: Spans) -> np.ndarray:
        """The bytes of all `spans`, one after another."""
        sizes = spans.stop - spans.start
        shifts = np.repeat(spans.stop - np.cumsum(sizes), sizes)
        return self.array[np.arange(len(shifts)) + shifts]

    def equal(self, spans: Spans, value: bytes) -> Spans:
        """Those of `spans` that hold `value`."""
        alike = np.flatnonzero(spans.stop - spans.start == len(value))
        for back, byte in enumerate(reversed(value), 1):  # names tend to differ at their ends
            alike = alike[self.array[spans.stop[alike] - back] == byte]
        return spans.pick(alike)

    def integers(self, spans: Spans) -> tuple[np.ndarray, np.ndarray]:
        """The varints packed in `spans`, and how many are in each."""
        open_ended = (spans.start < spans.stop) & (self.array[spans.stop - 1] >= 0x80)
        refuse(open_ended, spans.start, "a number has no end")
        data = self.joined(spans)
        ends = np.flatnonzero(data < 0x80) + 1
        sizes = np.diff(ends, prepend=0)
        counts = np.diff(ends.searchsorted(np.cumsum(spans.stop - spans.start), "right"), prepend=0)
        refuse(
            sizes > protobuf.LONGEST_VARINT, np.repeat(spans.start, counts), "a number has no end"
        )
        places = np.arange(len(data)) - np.repeat(ends - sizes, sizes)
        digits = (data & 0x7F).astype(np.int64) << 7 * places
        return np.bitwise_or.reduceat(digits, ends - sizes), counts

    def _next_field(self, cursor: np.ndarray, stop: np.ndarray) -> tuple[np.ndarray, ...]:
        """The tag of the field at each cursor, and where its value starts and stops."""
        tag, start = self._varint(cursor)
        kind = tag & 7
        refuse(
            (tag < 8) | (tag >= 2**32) | (_SIZES[kind] < 0), cursor, "a field has an invalid tag"
        )
        size = _SIZES[kind]
        varying = np.flatnonzero(size == 0)
        value, after = self._varint(start[varying])
        prefixed = kind[varying] == protobuf.BYTES
        size[varying] = np.where(prefixed, value, after - start[varying])
        start[varying[prefixed]] = after[prefixed]
        refuse(
            (size < 0) | (size > stop - start), cursor, "a field runs past the end of its message"
        )
        return tag, start, start + size

    def _varint(self, start: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The number at each `start`, and where it ends."""
        byte = self.array[start]
        value, end = (byte & 0x7F).astype(np.int64), start + 1
        going = np.flatnonzero(byte >= 0x80)
        for place in range(1, protobuf.LONGEST_VARINT):
            if not len(going):
                break
            byte = self.array[end[going]]
            value[going] |= (byte & 0x7F).astype(np.int64) << 7 * place
            end[going] += 1
            going = going[byte >= 0x80]
        if len(going):
            raise MalformedError(int(start[going[0]]), "a number has no end")
        return value, end


def refuse(wrong: np.ndarray, offsets: np.ndarray, reason: str) -> None:
    """Raises for the first of `offsets` that is `wrong`."""
    if wrong.any():
        raise MalformedError(int(offsets[wrong.argmax()]), reason)
