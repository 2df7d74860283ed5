"""Making sure that only one job at a time writes to a `model_dir`."""

import contextlib
import errno
import fcntl
import os
import socket
from collections.abc import Iterator

from torchest.checkpoint.writing import naming_write_errors
from torchest.cluster.health.status_file import CHIEF, HeartbeatReader
from torchest.core import files
from torchest.core.errors import ConfigError

_held: set[str] = set()  # a POSIX lock does not keep its own process out


@contextlib.contextmanager
def lock_model_dir(model_dir: str) -> Iterator[None]:
    """Refuses a `model_dir` that a running job writes to. A crashed job leaves no lock behind."""
    if not files.is_local(model_dir):
        chief = HeartbeatReader(model_dir, CHIEF)
        if chief.is_beating():
            raise _taken(model_dir, "its chief's heartbeat goes on")
        yield
        return
    path = os.path.realpath(files.locate(files.join(model_dir, "state", "lock"))[1])
    if path in _held:
        raise _taken(model_dir, "in this very process")
    with naming_write_errors(path):
        files.make_folder(os.path.dirname(path))
        lock = open(path, "a+")  # noqa: SIM115
    with lock:
        try:
            # Unlike flock, this is not inherited by loader workers, which may outlive a kill.
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):  # any other: it has no locks
                lock.seek(0)
                raise _taken(model_dir, lock.read()) from None
        with contextlib.suppress(OSError):
            os.ftruncate(lock.fileno(), 0)
            os.write(lock.fileno(), f"process {os.getpid()} on {socket.gethostname()}".encode())
        _held.add(path)
        try:
            yield
        finally:
            _held.discard(path)


def _taken(model_dir: str, holder: str) -> ConfigError:
    return ConfigError(
        f"Another job is training in {model_dir} ({holder}). Stop it, or use another model_dir."
    )
