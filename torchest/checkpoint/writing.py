"""Writing tensors into a checkpoint's files, in bounded memory."""

import contextlib
import functools
import json
import uuid
import weakref
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch

from torchest.checkpoint import codec
from torchest.checkpoint.layout import Entry, Index, Slice
from torchest.core import files
from torchest.core.errors import CheckpointError

FILE_BYTES = 32 * 2**20  # reading needs about twice this, whatever the model's size
_PLAIN_BYTES = (torch.bool, torch.int8, torch.float8_e4m3fn, torch.float8_e5m2)


class Shard(NamedTuple):
    """Some rows of a tensor of `total_rows` rows, beginning at row `start`."""

    rows: torch.Tensor
    start: int
    total_rows: int


@contextlib.contextmanager
def naming_write_errors(path: str) -> Iterator[None]:
    """Turns a failure of the file system into an error that names `path`."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(
            f"Could not write {path}: {error.strerror or error}. Earlier checkpoints are intact. "
            "Check the free space and the permissions there, then run the job again."
        ) from error


def identity(tensor: torch.Tensor) -> Any:
    """A value that is equal for tied tensors."""
    if not tensor.numel():
        return id(tensor)
    storage = weakref.ref(tensor.untyped_storage())  # `data_ptr` would count as a write
    return storage, tensor.storage_offset(), tensor.dtype, tensor.shape, tensor.stride()


def write_section(path: str, section: str, tensors: Mapping[str, torch.Tensor | Shard]) -> Index:
    """Writes `tensors` into new files in the folder `path`. Tied tensors are stored once."""
    with naming_write_errors(path):
        files.make_folder(path)
        entries = (packer := Packer(path, section)).write(tensors)
    return Index(packer.files, {section: entries})


class Packer:
    """Cuts tensors into slices, and packs those into files in `path` that begin with `prefix`.

    Attributes:
        files: The size and the checksum of each file that has been written.
    """

    def __init__(self, path: str, prefix: str, file_bytes: int | None = None) -> None:
        self.files: dict[str, dict[str, int]] = {}
        self._path, self._file_bytes = path, file_bytes or FILE_BYTES
        # Names are never reused: the folder may hold a committed checkpoint of the same step.
        self._stem = f"{prefix}-{uuid.uuid4().hex[:8]}"
        self._held: dict[str, torch.Tensor] = {}
        self._bytes = 0

    def write(self, tensors: Mapping[str, torch.Tensor | Shard]) -> dict[str, Entry]:
        """Writes all of `tensors`."""
        entries: dict[str, Entry] = {}
        stored: dict[Any, Entry] = {}
        for name, value in tensors.items():
            key = identity(value.rows if isinstance(value, Shard) else value)
            if key not in stored:
                stored[key] = self.add(name, value)
            entries[name] = stored[key]
        self.flush()
        return entries

    @property
    def _file(self) -> str:
        return f"{self._stem}-{len(self.files):05d}.safetensors"

    def add(self, name: str, value: torch.Tensor | Shard) -> Entry:
        """Takes one tensor, which must not change before the next `flush`."""
        tensor, offset = (value.rows, value.start) if isinstance(value, Shard) else (value, 0)
        shape = [value.total_rows, *tensor.shape[1:]] if isinstance(value, Shard) else tensor.shape
        entry = Entry(dtype=codec.dtype_name(tensor.dtype), shape=list(shape), slices=[])
        if not tensor.numel():
            return entry
        rows = len(tensor) if tensor.ndim else 1
        per_slice = max(1, self._file_bytes // (tensor.nbytes // rows))
        for start in range(0, rows, per_slice):
            stop = min(start + per_slice, rows)
            piece = tensor[start:stop] if tensor.ndim else tensor
            key = name if list(piece.shape) == entry["shape"] else f"{name}[{offset + start}:]"
            own = Slice(file="", key=key, start=offset + start, stop=offset + stop)
            entry["slices"].append(self._store(own, _storable(piece.detach())))
        return entry

    def _store(self, own: Slice, piece: torch.Tensor) -> Slice:
        """`own`, with the place of `piece` filled in."""
        if self._bytes + piece.nbytes > self._file_bytes:
            self.flush()
        self._held[own["key"]] = piece
        self._bytes += piece.nbytes
        return {**own, "file": self._file}

    def flush(self) -> None:
        """Writes what it holds."""
        if not self._held:
            return
        chunks = as_safetensors(self._held)
        files.write(files.join(self._path, self._file), *chunks)
        crc32 = functools.reduce(lambda so_far, chunk: zlib.crc32(chunk, so_far), chunks, 0)
        self.files[self._file] = {"bytes": sum(map(len, chunks)), "crc32": crc32}
        self._held, self._bytes = {}, 0


def _storable(piece: torch.Tensor) -> torch.Tensor:
    piece = piece.cpu().resolve_conj().resolve_neg().contiguous()
    if piece.itemsize == 1 and piece.dtype not in _PLAIN_BYTES:
        piece = piece.view(torch.uint8)  # safetensors lacks some; the manifest has the type
    return torch.view_as_real(piece) if piece.is_complex() else piece


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The memory of a contiguous tensor on the CPU."""
    flat = tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)
    return np.from_dlpack(flat).data  # after `.numpy()`, the tensor could never be resized


def as_safetensors(tensors: Mapping[str, torch.Tensor]) -> list[bytes | memoryview]:
    """The pieces of a safetensors file, which share the memory of `tensors`.

    `safetensors.torch.save` would copy them while holding the GIL, which stalls training.
    """
    header, bodies, offset = {}, [], 0
    for key, tensor in sorted(tensors.items(), key=lambda item: -item[1].itemsize):  # to align
        span = [offset, offset := offset + tensor.nbytes]
        header[key] = {"dtype": _name_of(tensor.dtype), "shape": tensor.shape, "data_offsets": span}
        bodies.append(bytes_of(tensor))
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return [len(text).to_bytes(8, "little") + text, *bodies]


@functools.cache
def _name_of(dtype: torch.dtype) -> str:
    empty = safetensors.torch.save({"": torch.empty(0, dtype=dtype)})
    return str(json.loads(empty[8:])[""]["dtype"])
