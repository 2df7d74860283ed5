"""Storing frozen tensors once, for all the checkpoints of a `model_dir`.

A slice is recognised by a hash of its content, and a tensor that `watch_frozen` shows to be
unwritten is not read again. torch's version counters cannot show that: they miss a change through
`.data`, which is how most code updates a frozen teacher.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import farmhash
import torch

from torchest.checkpoint import layout
from torchest.checkpoint.folder import latest_checkpoint, steps_on_disk
from torchest.checkpoint.layout import MODEL, SHARED, Entry, Index, Slice
from torchest.checkpoint.reading import Checkpoint
from torchest.checkpoint.writing import Packer, Shard, bytes_of, identity, naming_write_errors
from torchest.core import files, progress
from torchest.core.checksums import batch_checksum
from torchest.core.errors import CheckpointError
from torchest.core.torch_internals import is_unwritten

_SAMPLED_VALUES = 256


class SharedTensors:
    """One process's writer of shared files.

    Attributes:
        has_written: Whether the last call of `write` found anything that was not stored yet.
    """

    def __init__(self, model_dir: str) -> None:
        self.has_written = False
        self._model_dir, self._folder = model_dir, files.join(model_dir, SHARED)
        self._last: Index | None = None
        self._marks: dict[str, Any] = {}  # what the watched tensors were when they were stored

    def write(self, tensors: Mapping[str, torch.Tensor | Shard]) -> Index:
        """Stores what the last checkpoint lacks of `tensors`, and returns where all of them are."""
        marks = {name: _mark(value) for name, value in tensors.items()}
        unchanged = [name for name, mark in marks.items() if mark and mark == self._marks.get(name)]
        with naming_write_errors(self._folder):
            files.make_folder(self._folder)
            packer = _ReusingPacker(self._model_dir, self._last or Index(), self._inherited())
            kept = {name: entry for name in unchanged if (entry := packer.keep(name))}
            entries = kept | packer.write({n: v for n, v in tensors.items() if n not in kept})
            if packer.files:
                files.sync_folder(self._folder)
        self.has_written, self._marks = bool(packer.files), marks
        self._last = Index(packer.files | packer.reused, {MODEL: entries})
        return Index(dict(self._last.files), {MODEL: dict(entries)})

    def _inherited(self) -> Checkpoint | None:
        if self._last is None and (path := latest_checkpoint(self._model_dir)) is not None:
            with contextlib.suppress(CheckpointError):
                return Checkpoint(path)
        return None


def _mark(value: torch.Tensor | Shard) -> Any:
    """A value that stays equal until `value` is written to, or None if it is not watched.

    It has a sample of the values, in case code kept a pointer to them from before the watch began.
    """
    tensor = (value.rows if isinstance(value, Shard) else value).detach()
    if not (tensor.numel() and is_unwritten(tensor)):
        return None
    per_axis = _SAMPLED_VALUES ** (1 / max(1, sum(size > 1 for size in tensor.shape)))
    sample = tensor[tuple(slice(None, None, math.ceil(size / per_axis)) for size in tensor.shape)]
    return identity(tensor), batch_checksum(sample.clone())


class _ReusingPacker(Packer):
    """Reuses the slices of `last`, or of an `inherited` checkpoint whose files prove intact."""

    def __init__(self, model_dir: str, last: Index, inherited: Checkpoint | None) -> None:
        super().__init__(model_dir, f"{SHARED}/{MODEL}")
        self.reused: dict[str, dict[str, int]] = {}
        self._inherited, self._earlier = inherited, inherited.index if inherited else last
        slices = (
            own
            for entry in self._earlier.tensors.get(MODEL, {}).values()
            for own in entry["slices"]
        )
        self._known = {own["digest"]: own for own in slices if "digest" in own}
        self._present = {f"{SHARED}/{n}" for n in files.list_names(files.join(model_dir, SHARED))}

    def keep(self, name: str) -> Entry | None:
        """The earlier entry of the tensor `name`, unless one of its files has gone."""
        entry = self._earlier.tensors[MODEL][name]
        return entry if all(self._reuse(own["file"]) for own in entry["slices"]) else None

    def _store(self, own: Slice, piece: torch.Tensor) -> Slice:
        progress.tick()
        if is_unwritten(piece):
            piece = piece.clone()  # taking its address would end the watch
        content = farmhash.Fingerprint128(bytes_of(piece))
        digest = f"{content:032x}-{piece.nbytes}"
        if (earlier := self._known.get(digest)) is not None and self._reuse(earlier["file"]):
            return {**own, "file": earlier["file"], "key": earlier["key"], "digest": digest}
        return super()._store({**own, "digest": digest}, piece)

    def _reuse(self, file: str) -> bool:
        if file not in self.reused and file in self._present:
            try:
                if self._inherited is not None:
                    self._inherited.read_file(file)
                self.reused[file] = self._earlier.files[file]
            except CheckpointError:
                self._present.remove(file)
        return file in self.reused


class Sweeper:
    """Deletes the shared files that no checkpoint names. No save may be under way meanwhile."""

    def __init__(self, model_dir: str) -> None:
        self._model_dir = model_dir
        self._named: dict[str, set[str]] = {}  # by checkpoint, so that each is read only once

    def sweep(self, newest: str) -> None:
        """Call it when the checkpoint `newest` has been committed, and others have been pruned."""
        self._named.pop(newest, None)
        present = files.list_names(files.join(self._model_dir, SHARED))
        unwanted = {f"{SHARED}/{name}" for name in present}
        try:
            for path in self._checkpoints(newest):
                if not unwanted:
                    return
                if path not in self._named and layout.is_complete(path):
                    self._named[path] = {*filter(layout.is_shared, Checkpoint(path).index.files)}
                unwanted -= self._named.get(path, set())
        except CheckpointError:  # its user may yet restore that manifest
            return
        for name in unwanted:
            files.remove(files.join(self._model_dir, name))

    def _checkpoints(self, newest: str) -> Iterator[str]:
        yield newest
        aside = files.join(self._model_dir, layout.ABANDONED)
        for folder in (self._model_dir, *(files.join(aside, n) for n in files.list_names(aside))):
            yield from (layout.checkpoint_path(folder, step) for step in steps_on_disk(folder))
