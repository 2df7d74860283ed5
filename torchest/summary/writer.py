"""Event files, through one cached writer per folder."""

import atexit
import io
import itertools
import logging
import os
import socket
import threading
import time
from collections.abc import Iterable
from typing import Any

from tensorboard.compat.proto import event_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from torchest.core import files, outages

logger = logging.getLogger(__name__)

# Object stores cannot append, so each flush rewrites the file. These limits bound that cost.
_REMOTE_FLUSH_SECS = 30
_REMOTE_FILE_BYTES = 4 * 2**20
_HELD_BYTES = 16 * 2**20  # how much is kept for a later try while writes fail

_Event: Any = event_pb2.Event
_file_numbers = itertools.count()


class EventWriter:
    """Writes TensorBoard events into `logdir`. It holds no thread and no open file."""

    def __init__(self, logdir: files.PathLike) -> None:
        self.logdir = os.fspath(logdir)
        self._local = files.is_local(logdir)
        self._folder = files.locate(logdir)[1] if self._local else self.logdir
        self._lock = threading.RLock()
        self._path: str | None = None
        self._written = b""  # kept only for an object store
        self._size = 0
        self._pending = b""
        self._flushed_at = 0.0
        self._is_failing = False

    def add_values(self, step: int, values: Iterable[Any], wall_time: float = 0.0) -> None:
        """Adds `Summary.Value` protocol buffers, as of `wall_time` or else of now."""
        event = _Event(step=step, wall_time=wall_time)
        event.summary.value.extend(values)
        if event.summary.value:
            self.add_event(event)

    def mark_restart(self, step: int) -> None:
        """Tells TensorBoard to forget what a killed run logged from `step` on."""
        for _ in range(2):  # TensorBoard ignores a run's first START event
            self.add_event(_Event(step=step, session_log={"status": "START"}))

    def add_event(self, event: Any) -> None:
        """Adds an `Event` protocol buffer."""
        with self._lock:
            self._pending += _record(event)
            if self._local or time.monotonic() - self._flushed_at > _REMOTE_FLUSH_SECS:
                self.flush()

    def flush(self) -> None:
        """Writes out all that was added. If that fails it warns, and a later flush tries again."""
        with self._lock:
            if not self._pending:
                return
            try:
                with outages.not_waiting():
                    self._write(self._pending)
                self._pending, self._is_failing = b"", False
            except Exception as error:
                if not self._is_failing:
                    message = "Could not write summaries into %s (%r). Some may be lost."
                    logger.warning(message, self.logdir, error)
                self._is_failing = True
                if len(self._pending) > _HELD_BYTES:
                    self._pending = b""
            self._flushed_at = time.monotonic()

    def _write(self, data: bytes) -> None:
        full = len(self._written) > _REMOTE_FILE_BYTES
        if self._path is None or full or not files.exists(self._path):
            self._path, self._written, self._size = self._new_path(), b"", 0
        if not self._size:
            data = _record(_Event(file_version="brain.Event:2")) + data
        if self._local:
            if self._is_failing and files.exists(self._path):
                os.truncate(self._path, self._size)  # half a record would hide all later ones
            with files.open_file(self._path, "ab") as file:
                file.write(data)
        else:
            files.write(self._path, self._written + data)
            self._written += data
        self._size += len(data)

    def _new_path(self) -> str:
        files.make_folder(self._folder)
        # TensorBoard reads a folder's files in the order of their names.
        seconds, micros = divmod(time.time_ns() // 1000, 10**6)
        unique = f"{micros:06d}.{socket.gethostname()}.{os.getpid()}.{next(_file_numbers)}"
        return files.join(self._folder, f"events.out.tfevents.{seconds}.{unique}")


def _record(event: Any) -> bytes:
    event.wall_time = event.wall_time or time.time()
    framed = io.BytesIO()
    RecordWriter(framed).write(event.SerializeToString())
    return framed.getvalue()


_writers: dict[str, EventWriter] = {}


def get_writer(logdir: files.PathLike) -> EventWriter:
    """The writer of `logdir`: always the same one, until `clear_writers`."""
    key = files.locate(logdir)[1] if files.is_local(logdir) else os.fspath(logdir).rstrip("/")
    return _writers.get(key) or _writers.setdefault(key, EventWriter(logdir))


@atexit.register
def clear_writers() -> None:
    """Flushes and forgets every cached writer."""
    while _writers:
        _writers.popitem()[1].flush()
