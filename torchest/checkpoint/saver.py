"""Saving checkpoints in the background, one at a time."""

import contextlib
import dataclasses
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import torch

from torchest.checkpoint import codec, layout
from torchest.checkpoint.documents import write_document
from torchest.checkpoint.ownership import check_owner
from torchest.checkpoint.reading import Checkpoint
from torchest.checkpoint.retention import Retention
from torchest.checkpoint.shared_tensors import SharedTensors, Sweeper
from torchest.checkpoint.snapshot import Sections, Snapshot
from torchest.checkpoint.writing import identity, naming_write_errors, write_section
from torchest.core import files, outages, progress, side_streams
from torchest.core.errors import CheckpointError

COPY_BUDGET_BYTES = 2**30


class Saver:
    """Writes the checkpoints of one `model_dir`. A write's error is raised by the next call.

    Tensors are copied into reusable buffers and written while training continues. Above
    `COPY_BUDGET_BYTES` in total, they are not copied, and training blocks until they are written.
    With `side_stream`, training does not wait for the copies from a GPU either.
    """

    def __init__(
        self, model_dir: str, retention: Retention, since: float, side_stream: bool = False
    ) -> None:
        self._side_stream = side_stream
        self._downloads: list[torch.cuda.Event] = []  # the buffers are filled when these are done
        self._model_dir = model_dir
        self._retention = retention
        self._since = since
        self._thread = ThreadPoolExecutor(1, "torchest-saver")
        self._in_flight: Future[None] | None = None
        self._buffers: dict[tuple[str, str], torch.Tensor] = {}
        self._untidy: set[int] = set()  # the steps whose folders may hold files that nothing names
        self._writer = progress.Progress()
        self._shared, self._sweeper = SharedTensors(model_dir), Sweeper(model_dir)

    def save(self, snapshot: Snapshot) -> None:
        """Starts to save `snapshot`. Its tensors may be changed as soon as this returns."""
        self.wait()
        snapshot = self._without_rows(self._without_frozen(snapshot))
        tensors = {identity(t): t for s in snapshot.sections.values() for t in s.values()}
        streamed = sum(tensor.nbytes for tensor in tensors.values()) > COPY_BUDGET_BYTES
        sections = snapshot.sections if streamed else self._copy(snapshot.sections)
        self._submit(dataclasses.replace(snapshot, sections=sections), self._write)
        if streamed:
            self.wait()

    def amend(self, step: int, state: dict[str, Any]) -> None:
        """Gives the checkpoint of `step` a newer state. The committed files stay as they are."""
        self.wait()
        self._submit(Snapshot(step, {}, state), self._write_amendment)

    def check(self) -> None:
        """Raises the error of a write that has failed, without waiting for one."""
        if self._in_flight is not None and self._in_flight.done():
            self.wait()

    def wait(self) -> None:
        """Blocks until the pending write, if any, is committed."""
        in_flight, self._in_flight = self._in_flight, None
        if in_flight is None:
            return
        ticks = self._writer.ticks
        while not wait([in_flight], timeout=0.2).done:
            if ticks != (ticks := self._writer.ticks):  # it waits for storage, within a limit
                progress.tick()
        in_flight.result()

    def close(self) -> None:
        """Finishes the pending write and ends the thread. Only `wait` raises that write's error."""
        self._thread.shutdown()
        with contextlib.suppress(Exception), outages.not_waiting():
            self._tidy()

    def _without_frozen(self, snapshot: Snapshot) -> Snapshot:
        """Stores the frozen tensors at once, since most often that only takes a look at them."""
        weights = dict(snapshot.sections.get(layout.MODEL, {}))
        if not (
            frozen := {name: weights.pop(name) for name in [*weights] if name in snapshot.frozen}
        ):
            return snapshot
        snapshot.written.add(self._shared.write(frozen))
        if self._shared.has_written and snapshot.check is not None:
            snapshot.check({layout.MODEL: frozen})
        return dataclasses.replace(snapshot, sections={**snapshot.sections, layout.MODEL: weights})

    def _without_rows(self, snapshot: Snapshot) -> Snapshot:
        """Stores the changed rows of dynamic tables at once, since a copy could be of any size."""
        if snapshot.write_rows is not None:
            snapshot.written.add(snapshot.write_rows(self._model_dir, snapshot.step))
        rest = {k: v for k, v in snapshot.sections.items() if k not in layout.ROW_SECTIONS}
        return dataclasses.replace(snapshot, sections=rest, write_rows=None)

    def _submit(self, snapshot: Snapshot, write: Callable[[str, Snapshot], None]) -> None:
        loose: dict[str, torch.Tensor] = {}
        state = {key: codec.encode(value, loose, key) for key, value in snapshot.values.items()}
        sections = {**snapshot.sections, layout.STATE: loose}
        encoded = dataclasses.replace(snapshot, sections=sections, values=state)
        self._in_flight = self._thread.submit(self._commit, encoded, write)

    def _copy(self, sections: Sections) -> Sections:
        copies: dict[Any, torch.Tensor] = {}
        gpus: set[torch.device] = set()
        for section, tensors in sections.items():
            for name, tensor in tensors.items():
                if identity(tensor) in copies:
                    continue
                downloads = self._side_stream and side_streams.has_streams(tensor.device)
                buffer = self._buffers.get((section, name))
                if buffer is None or (buffer.shape, buffer.dtype) != (tensor.shape, tensor.dtype):
                    buffer = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=downloads)
                    self._buffers[section, name] = buffer
                copies[identity(tensor)] = buffer
                if downloads:
                    side_streams.download(tensor.detach(), buffer)
                    gpus.add(tensor.device)
                else:
                    buffer.copy_(tensor.detach())
        self._downloads = [side_streams.end_of_downloads(gpu) for gpu in gpus]
        return {
            section: {name: copies[identity(tensor)] for name, tensor in tensors.items()}
            for section, tensors in sections.items()
        }

    def _commit(self, snapshot: Snapshot, write: Callable[[str, Snapshot], None]) -> None:
        self._writer = progress.current()
        while self._downloads:
            self._downloads.pop().synchronize()
        path = layout.checkpoint_path(self._model_dir, snapshot.step)
        with naming_write_errors(path):
            check_owner(self._model_dir)
            write(path, snapshot)
            self._untidy.add(snapshot.step)
            self._tidy()
            check_owner(self._model_dir)
            self._retention.commit(self._model_dir, snapshot.step, self._since)
            self._sweeper.sweep(path)

    def _write(self, path: str, snapshot: Snapshot) -> None:
        step, index, state = snapshot.step, snapshot.written, snapshot.values
        try:
            if snapshot.check is not None:
                snapshot.check(snapshot.sections)
            for section, tensors in snapshot.sections.items():
                index.add(write_section(path, section, tensors))
            files.sync_folder(path)
            manifest = {"step": step, "created": time.time(), **vars(index), "state": state}
            check_owner(self._model_dir)
            target = files.join(path, layout.MANIFEST)
            write_document(target, "checkpoint", layout.FORMAT_VERSION, manifest)
        except Exception:
            with contextlib.suppress(Exception), outages.not_waiting():
                check_owner(self._model_dir)
                if not layout.is_complete(path):
                    files.remove(path)  # on a full disk, give the space back
            raise
        files.remove(files.join(path, layout.AMENDMENT))  # of an earlier save of this step

    def _write_amendment(self, path: str, snapshot: Snapshot) -> None:
        """Writes the state, but of its tensors only those that differ from the committed ones."""
        base, tensors = Checkpoint(path, amended=False), snapshot.sections[layout.STATE]
        same = {
            name: entry
            for name, entry in base.entries(layout.STATE).items()
            if name in tensors and _same_bits(base.tensor(layout.STATE, name), tensors[name])
        }
        index = write_section(path, layout.STATE, {n: tensors[n] for n in tensors if n not in same})
        files.sync_folder(path)
        content = {"amends": base.created, "files": index.files, "state": snapshot.values}
        content["tensors"] = {**same, **index.tensors[layout.STATE]}
        check_owner(self._model_dir)
        target = files.join(path, layout.AMENDMENT)
        write_document(target, "amendment", layout.FORMAT_VERSION, content)

    def _tidy(self) -> None:
        """Removes the files of earlier saves of a step, once no evaluator may be reading them."""
        is_pinned = self._retention.is_pinned
        for step in sorted(self._untidy):
            path = layout.checkpoint_path(self._model_dir, step)
            try:
                named = {*Checkpoint(path).index.files, layout.MANIFEST, layout.AMENDMENT}
            except CheckpointError:  # pruned or damaged, so nothing is known to be unwanted
                self._untidy.remove(step)
                continue
            if unnamed := {*files.list_names(path)} - named:
                if is_pinned is not None and is_pinned(step):
                    continue
                check_owner(self._model_dir)
            for name in unnamed:
                files.remove(files.join(path, name))
            self._untidy.remove(step)


def _same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    def raw(tensor: torch.Tensor) -> torch.Tensor:
        flat = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach()).view(-1)
        return flat.view(torch.uint8) if flat.numel() else torch.empty(0)

    is_alike = (first.dtype, first.shape) == (second.dtype, second.shape)
    return is_alike and torch.equal(raw(first), raw(second))
