"""TFRecord files. A record is its length, the length's checksum, the data and its checksum."""

import contextlib
import functools
import struct
import zlib
from collections.abc import Container, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from torchest.core import files, native
from torchest.core.checks import check_choice, check_int
from torchest.core.crc import masked_crc32c
from torchest.core.errors import ConfigError, ConfigTypeError, RecordError
from torchest.core.flat import FlatText
from torchest.data.features import FixedLenFeature
from torchest.data.formats import example, storage
from torchest.data.formats.labels import Vocabularies, checked_label, classes_by_label
from torchest.data.formats.reader import Chunk, FilePosition, FormatReader, Label, label_names
from torchest.data.formats.record_part import RecordDecoding, Records
from torchest.data.formats.storage import File

MAX_RECORD_BYTES = 256 << 20

_HEAD = struct.Struct("<QI")
_TAIL = struct.Struct("<I")
_WINDOW_BITS = {"GZIP": 16 + zlib.MAX_WBITS, "ZLIB": zlib.MAX_WBITS}
_COMPRESSIONS = ("", *_WINDOW_BITS)


class TFRecordWriter:
    """Writes a TFRecord file that TensorFlow can read. Close it, or use it in a `with` block.

    Args:
        path: A path or a URL.
        compression_type: "GZIP", "ZLIB", or None for a plain file.
    """

    def __init__(self, path: files.PathLike, compression_type: str | None = None) -> None:
        check_choice("compression_type", compression_type or "", _COMPRESSIONS)
        self._checksum = masked_crc32c()
        self._deflater = None
        if compression_type:
            self._deflater = zlib.compressobj(wbits=_WINDOW_BITS[compression_type])
        files.make_folder(files.split(path)[0])
        self._stack = contextlib.ExitStack()
        self._file = self._stack.enter_context(files.open_file(path, "wb"))

    def write(self, record: bytes) -> None:
        """Appends one record, such as the result of `serialize_example`."""
        if not isinstance(record, (bytes, bytearray, memoryview)):
            raise ConfigTypeError(
                f"A record is bytes, not a {type(record).__name__}. For a dict of features, write "
                "te.data.serialize_example(features)."
            )
        record = bytes(record)
        head = _HEAD.pack(len(record), self._checksum(len(record).to_bytes(8, "little")))
        framed = head + record + _TAIL.pack(self._checksum(record))
        self._file.write(self._deflater.compress(framed) if self._deflater else framed)

    def close(self) -> None:
        """Completes the file."""
        self.__exit__(None, None, None)

    def __enter__(self) -> "TFRecordWriter":
        return self

    def __exit__(self, *error: Any) -> None:
        if self._deflater and not self._file.closed:
            self._file.write(self._deflater.flush())
        self._stack.__exit__(*error)  # after an error, an object store gets no partial file


class RecordReader(FormatReader):
    """TFRecord files, as raw records or, given `features`, as parsed examples."""

    def __init__(
        self,
        files: list[File],
        features: example.Spec | None,
        label: str | Sequence[str] | None,
        label_vocabulary: Vocabularies | None,
        compression_type: str | None,
        max_record_bytes: int,
    ) -> None:
        super().__init__(files, checked_label(label))
        if compression_type is not None:
            check_choice("compression_type", compression_type, _COMPRESSIONS)
        check_int("max_record_bytes", max_record_bytes)
        classes = classes_by_label(self.label, label_vocabulary)
        _check_features(features, self.label, classes)
        self._decoding = RecordDecoding(features, self.label, classes)
        self._compression, self._limit = compression_type, max_record_bytes
        self._checksum = masked_crc32c()

    def chunks(self, file: File, mark: FilePosition) -> Iterator[Chunk]:
        row, offset = mark.row, mark.offset
        pending: list[bytes] = []
        held, needed, is_refused = 0, _HEAD.size, False  # of the record at `offset`
        for block in file.blocks(self._compression_of(file), offset):
            pending = [block] if is_refused else [*pending, block]
            held += len(block)
            while held >= needed:
                data = b"".join(pending)
                if is_refused:
                    data = data[len(data) - (held - needed) :]
                    row, offset = row + 1, offset + needed
                bounds = record_bounds(data, self._limit)
                if count := len(bounds) - 1:
                    load = functools.partial(self._load, file, offset, data, bounds)
                    yield Chunk(FilePosition(row, offset), count, load)
                rest = data[(used := int(bounds[-1])) :]
                pending, held, row, offset = [rest], len(rest), row + count, offset + used
                needed = self._needed(rest, where := f"{file.path}, offset {offset}")
                size = needed - _HEAD.size - _TAIL.size
                if is_refused := size > self._limit:  # its length is intact, so it can be passed
                    refuse = functools.partial(self._refuse, where, size)
                    yield Chunk(FilePosition(row, offset), 1, refuse)
        if held:
            raise RecordError(
                f"{file.path}, offset {offset}: the file ends {held} bytes into a record. It is "
                "cut short: copy or write it again."
            )

    def _load(
        self, file: File, offset: int, data: bytes, bounds: np.ndarray, start: int, stop: int
    ) -> Records:
        heads, ends = bounds[start:stop], bounds[start + 1 : stop + 1]
        framed = FlatText(np.frombuffer(data, np.uint8), heads + _HEAD.size, ends, bytes)
        paths = np.array([file.path], object).repeat(len(heads))
        return Records(self._decoding, framed, paths, heads + offset)

    def _refuse(self, where: str, size: int, start: int, stop: int) -> NoReturn:
        raise RecordError(
            f"{where}: a record has {size} bytes, and the limit is {self._limit}. Raise "
            "max_record_bytes."
        )

    def _needed(self, start: bytes, where: str) -> int:
        """The stored size of the record that begins with `start`, as far as that tells it."""
        if len(start) < _HEAD.size:
            return _HEAD.size
        size, expected = _HEAD.unpack_from(start)
        if self._checksum(start[:8]) != expected:
            raise RecordError(
                f"{where}: a record's length does not match its checksum. The file is corrupt, is "
                "not a TFRecord file, or has another compression_type."
            )
        return _HEAD.size + size + _TAIL.size

    def _compression_of(self, file: File) -> str:
        if self._compression is not None:
            return self._compression
        head = file.head(_HEAD.size)
        if len(head) == _HEAD.size and self._checksum(head[:8]) == _HEAD.unpack(head)[1]:
            return ""  # first, because a length may look like either magic number
        if head.startswith(storage.GZIP_MAGIC):
            return "GZIP"
        is_deflate = len(head) > 1 and head[0] & 0x8F == 8  # the header of RFC 1950
        return "ZLIB" if is_deflate and int.from_bytes(head[:2], "big") % 31 == 0 else ""


def record_bounds(data: bytes, limit: int) -> np.ndarray:
    """The bounds of the whole records that `data` starts with, up to one with a bad length."""
    if loops := native.loops():
        return np.frombuffer(loops.record_bounds(data, min(limit, len(data))), np.int64)
    bounds, checksum = [at := 0], masked_crc32c()
    while at + _HEAD.size <= len(data):
        size, expected = _HEAD.unpack_from(data, at)
        end = at + _HEAD.size + size + _TAIL.size
        if size > limit or end > len(data) or checksum(data[at : at + 8]) != expected:
            break
        bounds.append(at := end)
    return np.array(bounds)


def _check_features(features: example.Spec | None, label: Label, encoded: Container[str]) -> None:
    if features is not None:
        example.check_spec(features)
    for name in label_names(label):
        if features is None or name not in features:
            raise ConfigError(f"The label {name!r} must be one of features. Add its spec there.")
        if name in encoded and not isinstance(features[name], FixedLenFeature):
            raise ConfigError(f"With a label_vocabulary, {name!r} must be a FixedLenFeature.")
