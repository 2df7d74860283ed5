"""TFRecord files. A record is its length, the length's checksum, the data and its checksum."""

import contextlib
import functools
import struct
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from torchest.core import files
from torchest.core.checks import check_choice, check_int
from torchest.core.crc import masked_crc32c
from torchest.core.errors import ConfigError, ConfigTypeError, InputError
from torchest.core.nest import object_array
from torchest.data.features import FixedLenFeature, FixedLenSequenceFeature
from torchest.data.formats import example, storage
from torchest.data.formats.labels import Vocabulary, class_ids, encode_labels
from torchest.data.formats.reader import Chunk, FilePosition, FormatReader, block_of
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
        label: str | None,
        label_vocabulary: Vocabulary | None,
        compression_type: str | None,
        max_record_bytes: int,
    ) -> None:
        super().__init__(files, label)
        if compression_type is not None:
            check_choice("compression_type", compression_type, _COMPRESSIONS)
        check_int("max_record_bytes", max_record_bytes)
        self._classes = class_ids(label, label_vocabulary)
        _check_features(features, label, self._classes is not None)
        self._features, self._compression = features, compression_type
        self._limit = max_record_bytes
        self._checksum = masked_crc32c()

    def chunks(self, file: File, mark: FilePosition) -> Iterator[Chunk]:
        row, offset = mark.row, mark.offset
        for records in self._records(file, offset):
            load = functools.partial(self._load, file, offset, records)
            yield Chunk(FilePosition(row, offset), len(records), load)
            row, offset = row + len(records), offset + _stored_size(records)

    def as_batch(self, block: np.ndarray) -> Any:
        return block.copy() if self._features is None else super().as_batch(block)

    def _load(self, file: File, offset: int, records: list[bytes]) -> np.ndarray:
        def where(row: int) -> str:
            return f"{file.path}, offset {offset + _stored_size(records[:row])}"

        if self._features is None:
            return object_array(records)
        columns = example.parse_columns(records, self._features, where)
        if self.label is not None and self._classes is not None:
            columns[self.label] = encode_labels(columns[self.label], self._classes, where)
        return block_of(columns)

    def _records(self, file: File, offset: int) -> Iterator[list[bytes]]:
        """The records from `offset` on, some at a time. Those before a bad one are delivered."""
        pending: list[bytes] = []
        held, needed = 0, _HEAD.size
        for block in file.blocks(self._compression_of(file), offset):
            pending.append(block)
            held += len(block)
            if held < needed:
                continue
            data = b"".join(pending)
            records, needed, fault = self._split(data)
            if records:
                yield records
            used = _stored_size(records)
            pending, held, offset = [data[used:]], held - used, offset + used
            if fault:
                raise InputError(f"{file.path}, offset {offset}: {fault}")
        if held:
            raise InputError(
                f"{file.path}, offset {offset}: the file ends {held} bytes into a record. It is "
                "cut short: copy or write it again."
            )

    def _split(self, data: bytes) -> tuple[list[bytes], int, str | None]:
        """The good records in `data`, the bytes that the next needs, and what is wrong with it."""
        records: list[bytes] = []
        at, checksum = 0, self._checksum
        while (start := at + _HEAD.size) <= len(data):
            size, expected = _HEAD.unpack_from(data, at)
            if checksum(data[at : at + 8]) != expected:
                return records, 0, _BAD_LENGTH
            if size > self._limit:
                return records, 0, _TOO_LARGE.format(size=size, limit=self._limit)
            if (end := start + size + _TAIL.size) > len(data):
                return records, end - at, None
            record = data[start : start + size]
            if checksum(record) != _TAIL.unpack_from(data, start + size)[0]:
                return records, 0, _BAD_DATA
            records.append(record)
            at = end
        return records, _HEAD.size, None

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


_BAD_LENGTH = (
    "a record's length does not match its checksum. The file is corrupt, is not a TFRecord file, "
    "or has another compression_type."
)
_BAD_DATA = "a record does not match its checksum. The file is corrupt: copy or write it again."
_TOO_LARGE = "a record has {size} bytes, and the limit is {limit}. Raise max_record_bytes."


def _stored_size(records: list[bytes]) -> int:
    return sum(map(len, records)) + len(records) * (_HEAD.size + _TAIL.size)


def _check_features(features: example.Spec | None, label: str | None, encoded: bool) -> None:
    if features is not None:
        example.check_spec(features)
    if label is not None and label not in (features or {}):
        raise ConfigError(f"The label {label!r} must be one of features. Add its spec there.")
    for name, feature in (features or {}).items():
        if isinstance(feature, FixedLenSequenceFeature):
            raise ConfigError(
                f"Feature {name!r} is padded to the longest in its batch, so it must be parsed "
                "after batching: from_tfrecord(files).batch(n).map(lambda records: "
                "te.data.parse_example(records, features)). Or use a VarLenFeature."
            )
        if name == label and encoded and not isinstance(feature, FixedLenFeature):
            raise ConfigError(f"With a label_vocabulary, {name!r} must be a FixedLenFeature.")
