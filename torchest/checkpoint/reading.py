"""Reading one checkpoint."""

import functools
import json
import math
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import torch

from torchest.checkpoint import codec
from torchest.checkpoint.documents import read_document
from torchest.checkpoint.layout import (
    AMENDMENT,
    FORMAT_VERSION,
    MANIFEST,
    MODEL,
    ROW_IDS,
    SHARED,
    STATE,
    Entry,
    Index,
    model_dir_of,
)
from torchest.core import files
from torchest.core.errors import CheckpointError, CorruptCheckpointError

_COPY_WHOLE = (
    " It holds frozen weights or table rows that several checkpoints share. To move such a "
    "checkpoint, use te.copy_checkpoint, or copy the whole model_dir."
)


class Checkpoint:
    """A committed checkpoint. Every byte that it returns has passed its checksum.

    Attributes:
        path: The checkpoint's folder.
        version: The version of its format.
        step: The global step at which it was saved.
        created: When it was saved, in seconds since 1970.
        index: What it holds. Unless `amended`, that is what it held when it was committed.
    """

    def __init__(self, path: str, amended: bool = True) -> None:
        try:
            manifest = read_document(files.join(path, MANIFEST), "checkpoint", FORMAT_VERSION)
        except (FileNotFoundError, NotADirectoryError):
            raise CheckpointError(
                f"There is no checkpoint at {path}. Give a folder such as "
                "<model_dir>/model.ckpt-100; te.latest_checkpoint(model_dir) names the newest."
            ) from None
        self.path = path
        self.version: int = manifest["version"]
        self.step: int = manifest["step"]
        self.created: float = manifest["created"]
        self.index = Index(manifest["files"], manifest["tensors"])
        self._encoded_state = manifest["state"]
        self._open: tuple[str, dict[str, Any], memoryview] | None = None
        self._manifest = manifest
        if amended:
            self._read_amendment()

    @property
    def weights_id(self) -> str:
        """A unique id of these weights, even within a step, since file names are never reused."""
        rows_only = repr(self.created) if self.entries(ROW_IDS) else ""
        return min((n for n in self.index.files if n.startswith(MODEL)), default=rows_only)

    def entries(self, section: str) -> dict[str, Entry]:
        """The tensors of a section, by name."""
        return self.index.tensors.get(section, {})

    def state(self, key: str) -> Any:
        """The non-tensor state that was saved under `key`, or None."""
        load = functools.partial(self.tensor, STATE)
        return self._following(lambda: codec.decode(self._encoded_state.get(key), load))

    def tensor(
        self, section: str, name: str, start: int = 0, stop: int | None = None
    ) -> torch.Tensor:
        """A tensor, or its rows from `start` to `stop`. Only the files that hold them are read."""
        entry = self.entries(section)[name]
        shape = entry["shape"] or [1]
        stop = shape[0] if stop is None else stop
        result = torch.empty((stop - start, *shape[1:]), dtype=codec.dtype_of(entry["dtype"]))
        # Rows are copied as bytes, which works for every type of tensor.
        target = result.view(-1).view(torch.uint8).numpy().data if result.numel() else bytearray()
        filled, row_bytes = 0, math.prod(shape[1:]) * result.itemsize
        for piece in entry["slices"]:
            low, high = max(start, piece["start"]), min(stop, piece["stop"])
            if low >= high:
                continue
            size, at = (high - low) * row_bytes, (low - start) * row_bytes
            stored = self._stored(piece["file"], piece["key"])[(low - piece["start"]) * row_bytes :]
            target[at : at + size] = stored[:size]
            filled += high - low
        if result.numel() and filled != len(result):
            raise CorruptCheckpointError(f"{self.path} lacks some of the rows of {name!r}.")
        return result if entry["shape"] else result[0]

    def verify(self, sections: Iterable[str] | None = None) -> None:
        """Raises `CorruptCheckpointError` unless the files of `sections`, or all, are intact."""

        def read_all() -> None:
            for name in self.index.files:
                if sections is None or name.removeprefix(f"{SHARED}/").startswith((*sections,)):
                    self.read_file(name)

        self._following(read_all)

    def as_manifest(self) -> dict[str, Any]:
        """The content of a manifest that describes this checkpoint, with its amendment."""
        state = self._encoded_state
        return {"step": self.step, "created": self.created, **vars(self.index), "state": state}

    def read_file(self, name: str) -> bytes:
        """The content of one of `index.files`."""
        expected, own = self.index.files.get(name), name.removeprefix(f"{SHARED}/")
        if expected is None or "/" in own:
            raise CorruptCheckpointError(f"{self.path} refers to {name!r}, a file outside it.")
        path, fix = files.join(self.path, own), ""
        if own != name and not files.exists(path):  # a copy has its shared files with it
            path, fix = files.join(model_dir_of(self.path), name), _COPY_WHOLE
        try:
            data = files.read(path)
        except FileNotFoundError:
            raise CorruptCheckpointError(f"{path} is missing.{fix}") from None
        if len(data) != expected["bytes"]:
            raise CorruptCheckpointError(
                f"{path} is damaged: it has {len(data)} bytes, and should have {expected['bytes']}."
            )
        if zlib.crc32(data) != expected["crc32"]:
            raise CorruptCheckpointError(f"{path} is damaged: its checksum is wrong.")
        return data

    def _read_amendment(self) -> bool:
        """Takes the state from the amendment, if any. Returns whether that names other files."""
        try:
            saved = read_document(files.join(self.path, AMENDMENT), "amendment", FORMAT_VERSION)
        except FileNotFoundError:
            return False
        if saved["amends"] != self.created:  # it is of another save of this step
            return False
        before, manifest = self.index, self._manifest
        tensors = {**manifest["tensors"], STATE: saved["tensors"]}
        self.index = Index({**manifest["files"], **saved["files"]}, tensors)
        self.version, self._encoded_state = saved["version"], saved["state"]
        return self.index != before

    def _following(self, read: Callable[[], Any]) -> Any:
        """Calls `read`, and again if a newer amendment has replaced the files that it needed."""
        while True:
            try:
                return read()
            except CorruptCheckpointError:
                if not self._read_amendment():
                    raise

    def _stored(self, name: str, key: str) -> memoryview:
        """The bytes of the tensor `key` in the safetensors file `name`."""
        if self._open is None or self._open[0] != name:
            self._open = None  # free the last file before reading the next
            data = memoryview(self.read_file(name))
            body = 8 + int.from_bytes(data[:8], "little")
            self._open = name, json.loads(data[8:body].tobytes()), data[body:]
        _, header, tensors = self._open
        return tensors[slice(*header[key]["data_offsets"])]
