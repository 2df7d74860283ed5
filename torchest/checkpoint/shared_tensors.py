"""Storing frozen tensors once, for all the checkpoints of a `model_dir`.

A slice is recognised by a hash of its content. torch's version counters would be quicker, but they
miss a change through `.data`, which is how most code updates a frozen teacher.
"""

import contextlib
from collections.abc import Iterator, Mapping

import farmhash
import torch

from torchest.checkpoint import layout
from torchest.checkpoint.folder import latest_checkpoint, steps_on_disk
from torchest.checkpoint.layout import MODEL, SHARED, Index, Slice
from torchest.checkpoint.reading import Checkpoint
from torchest.checkpoint.writing import Packer, Shard, bytes_of, naming_write_errors
from torchest.core import files, progress
from torchest.core.errors import CheckpointError


class SharedTensors:
    """One process's writer of shared files.

    Attributes:
        has_written: Whether the last call of `write` found anything that was not stored yet.
    """

    def __init__(self, model_dir: str) -> None:
        self.has_written = False
        self._model_dir, self._folder = model_dir, files.join(model_dir, SHARED)
        self._last: Index | None = None

    def write(self, tensors: Mapping[str, torch.Tensor | Shard]) -> Index:
        """Stores what the last checkpoint lacks of `tensors`, and returns where all of them are."""
        with naming_write_errors(self._folder):
            files.make_folder(self._folder)
            packer = _ReusingPacker(self._model_dir, self._last or Index(), self._inherited())
            entries = packer.write(tensors)
            if packer.files:
                files.sync_folder(self._folder)
        self.has_written = bool(packer.files)
        self._last = Index(packer.files | packer.reused, {MODEL: entries})
        return Index(dict(self._last.files), {MODEL: dict(entries)})

    def _inherited(self) -> Checkpoint | None:
        if self._last is None and (path := latest_checkpoint(self._model_dir)) is not None:
            with contextlib.suppress(CheckpointError):
                return Checkpoint(path)
        return None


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

    def _store(self, own: Slice, piece: torch.Tensor) -> Slice:
        progress.tick()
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
