"""Saving checkpoints in the background, one at a time."""

import dataclasses
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from torchest.checkpoint import codec, layout
from torchest.checkpoint.documents import write_document
from torchest.checkpoint.reading import Checkpoint
from torchest.checkpoint.retention import Retention
from torchest.checkpoint.snapshot import Sections, Snapshot
from torchest.checkpoint.writing import identity, naming_write_errors, write_section
from torchest.core import files

COPY_BUDGET_BYTES = 2**30


class Saver:
    """Writes the checkpoints of one `model_dir`. A write's error is raised by the next call.

    Tensors are copied into reusable buffers and written while training continues. Above
    `COPY_BUDGET_BYTES` in total, they are not copied, and training blocks until they are written.
    """

    def __init__(self, model_dir: str, retention: Retention, since: float) -> None:
        self._model_dir = model_dir
        self._retention = retention
        self._since = since
        self._thread = ThreadPoolExecutor(1, "torchest-saver")
        self._in_flight: Future[None] | None = None
        self._buffers: dict[tuple[str, str], torch.Tensor] = {}

    def save(self, snapshot: Snapshot) -> None:
        """Starts to save `snapshot`. Its tensors may be changed as soon as this returns."""
        self.wait()
        tensors = {identity(t): t for s in snapshot.sections.values() for t in s.values()}
        streamed = sum(tensor.nbytes for tensor in tensors.values()) > COPY_BUDGET_BYTES
        sections = snapshot.sections if streamed else self._copy(snapshot.sections)
        self._submit(dataclasses.replace(snapshot, sections=sections))
        if streamed:
            self.wait()

    def amend(self, step: int, state: dict[str, Any]) -> None:
        """Replaces the state of the checkpoint of `step`, and keeps its sections as they are."""
        self.wait()
        index = Checkpoint(layout.checkpoint_path(self._model_dir, step)).index
        index.tensors.pop(layout.STATE, None)
        self._submit(Snapshot(step, {}, state, index))

    def check(self) -> None:
        """Raises the error of a write that has failed, without waiting for one."""
        if self._in_flight is not None and self._in_flight.done():
            self.wait()

    def wait(self) -> None:
        """Blocks until the pending write, if any, is committed."""
        in_flight, self._in_flight = self._in_flight, None
        if in_flight is not None:
            in_flight.result()

    def close(self) -> None:
        """Finishes the pending write and ends the thread. Only `wait` raises that write's error."""
        self._thread.shutdown()

    def _submit(self, snapshot: Snapshot) -> None:
        loose: dict[str, torch.Tensor] = {}
        state = {key: codec.encode(value, loose, key) for key, value in snapshot.values.items()}
        sections = {**snapshot.sections, layout.STATE: loose}
        encoded = dataclasses.replace(snapshot, sections=sections, values=state)
        self._in_flight = self._thread.submit(self._write, encoded)

    def _copy(self, sections: Sections) -> Sections:
        copies: dict[Any, torch.Tensor] = {}
        for section, tensors in sections.items():
            for name, tensor in tensors.items():
                if identity(tensor) in copies:
                    continue
                buffer = self._buffers.get((section, name))
                if buffer is None or (buffer.shape, buffer.dtype) != (tensor.shape, tensor.dtype):
                    buffer = torch.empty(tensor.shape, dtype=tensor.dtype)
                    self._buffers[section, name] = buffer
                copies[identity(tensor)] = buffer.copy_(tensor.detach())
        return {
            section: {name: copies[identity(tensor)] for name, tensor in tensors.items()}
            for section, tensors in sections.items()
        }

    def _write(self, snapshot: Snapshot) -> None:
        step, index, state = snapshot.step, snapshot.written, snapshot.values
        path = layout.checkpoint_path(self._model_dir, step)
        with naming_write_errors(path):
            try:
                if snapshot.check is not None:
                    snapshot.check(snapshot.sections)
                for section, tensors in snapshot.sections.items():
                    index.add(write_section(path, section, tensors))
                files.sync_folder(path)
                manifest = {"step": step, "created": time.time(), **vars(index), "state": state}
                target = files.join(path, layout.MANIFEST)
                write_document(target, "checkpoint", layout.FORMAT_VERSION, manifest)
            except Exception:
                if not layout.is_complete(path):
                    files.remove(path)  # on a full disk, give the space back
                raise
            for name in {*files.list_names(path)} - {*index.files, layout.MANIFEST}:
                files.remove(files.join(path, name))  # left by an earlier save of this step
            self._retention.commit(self._model_dir, step, self._since)
