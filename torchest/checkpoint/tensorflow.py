"""Reading a TensorFlow checkpoint without TensorFlow.

`PREFIX.index` maps each variable's name to an entry, which points into one of the files
`PREFIX.data-N-of-M`. A partitioned variable's entry lists slices, and each has an entry of its own.
"""

import math
import os
import re
from typing import NamedTuple

import torch

from torchest.checkpoint.folder import get_checkpoint_state
from torchest.checkpoint.sorted_table import read_table
from torchest.core import files
from torchest.core.crc import masked_crc32c
from torchest.core.errors import CheckpointError, CorruptCheckpointError, NotFoundError, suggest
from torchest.core.protobuf import Message, WireError

_DTYPES = {  # by the number of TensorFlow's DataType
    1: torch.float32,
    2: torch.float64,
    3: torch.int32,
    4: torch.uint8,
    5: torch.int16,
    6: torch.int8,
    8: torch.complex64,
    9: torch.int64,
    10: torch.bool,
    14: torch.bfloat16,
    17: torch.uint16,
    18: torch.complex128,
    19: torch.float16,
    22: torch.uint32,
    23: torch.uint64,
}
_FILE_SUFFIX = re.compile(r"\.(index|meta|data-\d+-of-\d+)$")
_WHOLE_AXIS = -1

_Extents = tuple[tuple[int, int], ...]  # the start and the length of a slice, on each axis


class _BundleEntry(NamedTuple):
    dtype: torch.dtype | None
    shape: tuple[int, ...]
    shard: int
    offset: int
    size: int
    checksum: int
    slices: list[_Extents]

    @classmethod
    def parse(cls, data: bytes) -> "_BundleEntry":
        """The entry that a serialized `BundleEntryProto` describes."""
        entry = Message(data)
        return cls(
            dtype=_DTYPES.get(entry.integer(1)),
            shape=tuple(axis.integer(1) for axis in entry.message(2).messages(2)),
            shard=entry.integer(3),
            offset=entry.integer(4),
            size=entry.integer(5),
            checksum=entry.integer(6),
            slices=[
                tuple((axis.integer(1), axis.integer(2, _WHOLE_AXIS)) for axis in part.messages(1))
                for part in entry.messages(7)
            ],
        )


def is_tensorflow_checkpoint(path: files.PathLike) -> bool:
    """Whether `TensorFlowCheckpoint` would find something at `path`. It may still be corrupt."""
    return _find_prefix(path) is not None


class TensorFlowCheckpoint:
    """The variables in a checkpoint that TensorFlow 1 or 2 wrote. Every read is verified.

    Args:
        path: The checkpoint's prefix (`model.ckpt-30`) or one of its files, a folder whose
            `checkpoint` file names it, or the folder of a SavedModel.

    Attributes:
        prefix: What the names of the checkpoint's files start with.
        names: The variables that hold numbers, sorted. A partitioned variable counts as one.
    """

    def __init__(self, path: files.PathLike) -> None:
        prefix = _find_prefix(path)
        if prefix is None:
            raise CheckpointError(
                f"There is no TensorFlow checkpoint at {os.fspath(path)}. Give the path of its "
                ".index file, or of the folder that holds its 'checkpoint' file."
            )
        self.prefix, self._index = prefix, f"{prefix}.index"
        try:
            table = read_table(files.read(self._index))
            if b"" not in table:
                raise WireError("it has no header")
            header = Message(table.pop(b""))
            self._entries = {key: _BundleEntry.parse(value) for key, value in table.items()}
        except WireError as error:
            raise _corrupt(self._index, str(error)) from None
        if header.integer(2):
            raise CheckpointError(
                f"{prefix} was written on a big-endian machine. Convert it there, for instance "
                "to safetensors."
            )
        self._shards = header.integer(1)
        self.names = sorted(
            key.decode(errors="surrogateescape")
            for key, entry in self._entries.items()
            if entry.dtype is not None and not key.startswith(b"\0")  # which marks a slice
        )

    def shape(self, name: str) -> tuple[int, ...]:
        """The shape of a variable, without reading it."""
        return self._entry(name).shape

    def partitions(self, name: str) -> list[int]:
        """The number of rows in each partition of a variable. Empty if it is not partitioned."""
        runs = sorted({extents[0] for extents in self._entry(name).slices if extents})
        return [length for _, length in runs if length != _WHOLE_AXIS]

    def read(self, name: str) -> torch.Tensor:
        """The whole of a variable, laid out as TensorFlow has it: kernels are `[in, out]`."""
        entry = self._entry(name)
        if not entry.slices:
            return self._stored(name, entry)
        parts = [self._entries.get(_slice_key(name, extents)) for extents in entry.slices]
        if sum(math.prod(part.shape) for part in parts if part) != math.prod(entry.shape):
            raise _corrupt(self._index, f"the slices of {name!r} do not make it whole")
        whole = torch.zeros(entry.shape, dtype=entry.dtype)
        for extents, part in zip(entry.slices, parts, strict=True):
            region = whole[tuple(slice(at, None if n < 0 else at + n) for at, n in extents)]
            if part is None or part.shape != region.shape:
                raise _corrupt(self._index, f"a slice of {name!r} does not fit it")
            region.copy_(self._stored(name, part))
        return whole

    def _entry(self, name: str) -> _BundleEntry:
        entry = self._entries.get(name.encode(errors="surrogateescape"))
        if entry is None:
            hint = suggest(name, self.names)
            raise NotFoundError(f"{self.prefix} has no variable {name!r}. {hint}")
        if entry.dtype is None:
            raise CheckpointError(
                f"{name!r} in {self.prefix} holds strings or other values that a tensor cannot "
                "hold. Leave it out."
            )
        return entry

    def _stored(self, name: str, entry: _BundleEntry) -> torch.Tensor:
        path = f"{self.prefix}.data-{entry.shard:05d}-of-{self._shards:05d}"
        if entry.dtype is None or entry.size != math.prod(entry.shape) * entry.dtype.itemsize:
            raise _corrupt(self._index, f"the size of {name!r} does not fit its shape")
        if not entry.size:
            return torch.empty(entry.shape, dtype=entry.dtype)
        try:
            with files.open_file(path) as file:
                file.seek(entry.offset)
                data = file.read(entry.size)
        except FileNotFoundError:
            raise _corrupt(path, f"it holds {name!r}, and is missing") from None
        if len(data) < entry.size:
            raise _corrupt(path, f"it ends before {name!r} does")
        if masked_crc32c()(data) != entry.checksum:
            raise _corrupt(path, f"{name!r}, at offset {entry.offset}, fails its checksum")
        return torch.frombuffer(bytearray(data), dtype=entry.dtype).reshape(entry.shape)


def _corrupt(path: str, reason: str) -> CorruptCheckpointError:
    return CorruptCheckpointError(
        f"{path} cannot be used: {reason}. Copy all of the checkpoint's files again, or use "
        "another checkpoint."
    )


def _find_prefix(path: files.PathLike) -> str | None:
    path = os.fspath(path)
    for prefix in (path, _FILE_SUFFIX.sub("", path), files.join(path, "variables", "variables")):
        if files.exists(f"{prefix}.index"):
            return prefix
    if (state := get_checkpoint_state(path)) is None:
        return None
    named = state.model_checkpoint_path
    # TensorFlow 1 writes an absolute path, which is wrong once the folder is copied or moved.
    # On Windows it has backslashes.
    prefixes = (files.join(path, re.split(r"[/\\]", named)[-1]), named)
    return next((prefix for prefix in prefixes if files.exists(f"{prefix}.index")), None)


def _slice_key(name: str, extents: _Extents) -> bytes:
    """The key of a slice's entry: 0, the name, the rank and the extents, as an OrderedCode."""
    escaped = re.sub(
        rb"[\0\xff]",
        lambda match: match[0] + bytes([match[0][0] ^ 0xFF]),
        name.encode(errors="surrogateescape"),
    )
    rank = bytes([1, len(extents)]) if extents else b"\0"
    numbers = b"".join(_sortable(number) for extent in extents for number in extent)
    return b"\0" + escaped + b"\0\1" + rank + numbers


def _sortable(number: int) -> bytes:
    """A signed OrderedCode number: n bytes, whose first n bits are flipped to encode n."""
    size = (~number if number < 0 else number).bit_length() // 7 + 1
    return (number % 256**size ^ (2**size - 1) << 7 * size).to_bytes(size, "big")
