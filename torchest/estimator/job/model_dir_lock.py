"""Making sure that only one job at a time writes to a `model_dir`."""

import contextlib
import errno
import fcntl
import os
import socket
import uuid
from collections.abc import Callable, Iterator
from typing import IO

from torchest.checkpoint.ownership import owning
from torchest.checkpoint.writing import naming_write_errors
from torchest.cluster.health.status_file import CHIEF, HeartbeatReader
from torchest.core import files, outages
from torchest.core.errors import ConfigError

_held: dict[str, IO[bytes]] = {}


def _close_inherited() -> None:
    """A forked loader worker may outlive a kill, and must not keep the lock."""
    while _held:
        _held.popitem()[1].close()


os.register_at_fork(after_in_child=_close_inherited)


@contextlib.contextmanager
def lock_model_dir(model_dir: str) -> Iterator[None]:
    """Refuses a `model_dir` that a running job writes to. A crashed job keeps no other out."""
    holder = f"process {os.getpid()} on {socket.gethostname()}\n{uuid.uuid4().hex}".encode()
    lock = _lock_local if files.is_local(model_dir) else _lock_remote
    with lock(model_dir, holder) as is_held, owning(model_dir, is_held):
        yield


@contextlib.contextmanager
def _lock_local(model_dir: str, holder: bytes) -> Iterator[Callable[[], bool]]:
    path = os.path.realpath(files.locate(files.join(model_dir, "state", "lock"))[1])
    if path in _held:
        raise _taken(model_dir, b"in this very process")
    with naming_write_errors(path):
        files.make_folder(os.path.dirname(path))
        lock = open(path, "ab", buffering=0)  # noqa: SIM115
    with lock:
        try:
            # Unlike lockf, this lasts when the process closes the file elsewhere, as a copy does.
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):  # any other: it has no locks
                raise _taken(model_dir, _holder(path)) from None
        with contextlib.suppress(OSError):  # a full disk must not keep a job from reading
            lock.truncate(0)
            lock.write(holder)
        written, has_identity = _holder(path), _is_same_file(path, lock)  # some mounts give none
        _held[path] = lock
        try:
            yield (
                lambda: (_is_same_file(path, lock) or not has_identity) and _holder(path) == written
            )
        finally:
            _held.pop(path, None)


@outages.retried
def _is_same_file(path: str, file: IO[bytes]) -> bool:
    return files.exists(path) and os.path.samestat(os.stat(path), os.fstat(file.fileno()))


@contextlib.contextmanager
def _lock_remote(model_dir: str, holder: bytes) -> Iterator[Callable[[], bool]]:
    """Each job creates the next numbered file, which only one can, and removes those before it."""
    folder = files.join(model_dir, "state", "locks")

    def numbers() -> list[int]:
        return sorted(int(name) for name in files.list_names(folder) if name.isdecimal())

    earlier = numbers()
    last = max(earlier, default=0)
    rival = _holder(files.join(folder, str(last))) if last else b""
    if HeartbeatReader(model_dir, CHIEF).is_beating(is_expected=bool(rival)):
        raise _taken(model_dir, b"its chief's heartbeat goes on")
    with naming_write_errors(path := files.join(folder, str(last + 1))):
        if not files.create(path, holder) or numbers()[-1:] != [last + 1]:
            raise _taken(model_dir, b"it started at the same time")
        for number in earlier:
            files.remove(files.join(folder, str(number)))
    try:
        yield lambda: _holder(path) == holder
    finally:
        with contextlib.suppress(Exception), outages.not_waiting():
            if _holder(path) == holder:
                files.write(path, b"")  # the next job need not wait for a heartbeat


def _holder(path: str) -> bytes:
    try:
        return files.read(path)
    except (FileNotFoundError, NotADirectoryError):
        return b""
    except PermissionError:
        if files.is_local(path):  # SMB lets only the descriptor that holds a lock read its file
            return b""
        raise


def _taken(model_dir: str, holder: bytes) -> ConfigError:
    name = holder.decode(errors="replace").partition("\n")[0]
    return ConfigError(
        f"Another job is training in {model_dir} ({name}). Stop it, or use another model_dir."
    )
