"""Starting local child processes quickly. They never outlive this process."""

import atexit
import contextlib
import functools
import io
import marshal
import os
import pickle
import random
import select
import signal
import socket
import subprocess
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import numpy as np
import torch

from torchest.cluster.health.failures import Failure
from torchest.cluster.launch import zygote
from torchest.core.errors import ClusterError, ConfigError, PeerLostError

# Launchers signal whole process groups. The zygote must ignore that, even while it imports.
# Imports leave little garbage, and looking for it slows them down.
_ZYGOTE = """
import gc, signal, sys
gc.disable()
for number in {signals}: signal.signal(number, signal.SIG_IGN)
sys.path[:] = sys.argv[2:]
import torchest.cluster.launch.zygote as zygote
zygote.serve(int(sys.argv[1]))
"""

_lock = threading.Lock()
_zygotes: dict[int, tuple[subprocess.Popen[bytes], socket.socket]] = {}


def warm_up(interpreter: int = 0) -> socket.socket:
    """Starts a zygote if it is not running, and returns the socket that takes its requests.

    Each `interpreter` number has its own zygote, and so its own seed for `hash(str)`.
    """
    if zygote.inherited_requests is not None and not interpreter:
        return zygote.inherited_requests
    with _lock:
        if interpreter not in _zygotes or _zygotes[interpreter][0].poll() is not None:
            ours, theirs = socket.socketpair()
            with theirs:
                code = _ZYGOTE.format(signals=[int(number) for number in zygote.SIGNALS])
                process = subprocess.Popen(
                    [sys.executable, "-c", code, str(theirs.fileno()), *map(str, sys.path)],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                )
            _zygotes[interpreter] = process, ours
        return _zygotes[interpreter][1]


@atexit.register
def _stop_zygotes() -> None:
    for process, requests in _zygotes.values():
        requests.close()
        try:
            process.wait(0.5)  # it kills the children that are left, and exits
        except subprocess.TimeoutExpired:  # still importing
            process.kill()
            process.wait()


def pack(fn: Any, inspect: Callable[[object], None] | None = None) -> bytes:
    """Pickles `fn` for `Process`. `inspect` is called on the objects in it, and may raise."""

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if inspect is not None:
                inspect(value)
            if isinstance(value, types.CodeType):  # cloudpickle drops its file, which errors show
                return marshal.loads, (marshal.dumps(value),)
            return super().reducer_override(value)

    try:
        Pickler(stream := io.BytesIO()).dump(fn)
        return stream.getvalue()
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(
            f"The job cannot be copied to other processes: {error}. Something that its functions "
            "or hooks hold (an open file, a lock, a generator) cannot be pickled. Make it inside "
            "the function, or in Hook.begin, or start the processes with torchrun."
        ) from error


class Process:
    """A process that runs `fn(*args)`, where `packed` is `pack(fn)`.

    It starts with this process's working folder, import path and default dtype, and with its
    environment unless `environ` is given. An exception ends it with code 1, and is kept for
    `failure`; it is printed only if `loud`. See `warm_up` for `interpreter`.

    Attributes:
        reply: What `fn` returned, pickled, once `failure` has found that nothing failed.
    """

    def __init__(
        self,
        name: str,
        packed: bytes,
        args: tuple[Any, ...] = (),
        *,
        environ: Mapping[str, str] | None = None,
        output: tuple[int, int] = (1, 2),
        loud: bool = False,
        interpreter: int = 0,
    ) -> None:
        self.name = name
        self._reported: list[int] = []  # from the zygote: the pid, then the exit code
        self._status, their_status = socket.socketpair()
        ours, theirs = socket.socketpair()
        self._channel = Connection(ours.detach())
        requests = warm_up(interpreter)
        with theirs, their_status:
            descriptors = [*output, theirs.fileno(), requests.fileno(), their_status.fileno()]
            socket.send_fds(requests, [b"!"], descriptors)
        setting = (dict(os.environ if environ is None else environ), os.getcwd(), list(sys.path))
        start = functools.partial(_run, name, *setting, sys.argv, torch.get_default_dtype(), loud)
        messages = (pickle.dumps(start), packed, cloudpickle.dumps(args))
        self._failure: Failure | None = None
        self.reply = b""
        # Sending blocks until the child exists, so a thread does it.
        self._io_thread = threading.Thread(target=self._exchange, args=messages, daemon=True)
        self._io_thread.start()

    def _exchange(self, *messages: bytes) -> None:
        with self._channel, contextlib.suppress(OSError, EOFError):
            for message in messages:
                self._channel.send_bytes(message)
            failure = self._channel.recv_bytes().decode()
            self._failure = Failure.loads(failure) if failure else None
            self.reply = self._channel.recv_bytes()

    def _read_status(self, count: int, timeout: float | None) -> bool:
        while len(self._reported) < count:
            waiting = select.poll()
            waiting.register(self._status, select.POLLIN)
            if not waiting.poll(None if timeout is None else max(timeout, 0) * 1000):
                return False
            data = self._status.recv(zygote.NUMBER.size, socket.MSG_WAITALL)
            if not data:
                raise ClusterError(f"{self.name} was lost with the process that starts tasks.")
            self._reported += zygote.NUMBER.unpack(data)
        return True

    @property
    def pid(self) -> int:
        """The process's id. Waits until it has one."""
        self._read_status(1, None)
        return self._reported[0]

    def wait(self, timeout: float | None = None) -> int | None:
        """The exit code, negative for a signal, or None if it still runs after `timeout`."""
        return self._reported[1] if self._read_status(2, timeout) else None

    def send_signal(self, number: int) -> None:
        """Signals the process, unless it has ended."""
        if self.wait(0) is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def failure(self) -> Failure | None:
        """The failure that ended the process. None if it still runs or exited with 0."""
        if (code := self.wait(0)) is not None:
            self._io_thread.join(5)
        if not code:
            return None
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
        return self._failure or Failure(f"{self.name} {how}.", lost=True)

    def close(self) -> None:
        """Kills the process if it still runs."""
        with self._status, contextlib.suppress(ClusterError, OSError):
            self._status.shutdown(socket.SHUT_WR)
            if self._read_status(1, 0):
                self.wait(10)


def _run(
    name: str,
    environ: dict[str, str],
    folder: str,
    path: list[str],
    argv: list[str],
    dtype: torch.dtype,
    loud: bool,
    channel: Connection,
) -> int:
    os.environ.clear()
    os.environ.update(environ)
    os.chdir(folder)
    sys.path[:], sys.argv = path, argv
    sys.path_importer_cache.clear()
    torch.set_default_dtype(dtype)
    random.seed()  # otherwise every child would inherit the zygote's random state
    np.random.seed()
    torch.default_generator.seed()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    packed, args = channel.recv_bytes(), channel.recv_bytes()
    try:
        reply = cloudpickle.dumps(pickle.loads(packed)(*pickle.loads(args)))
    except SystemExit as exit:
        return exit.code if isinstance(exit.code, int) else int(exit.code is not None)
    except BaseException as error:
        sys.last_value = error  # as the interpreter would, for functions that run at exit
        if loud:
            traceback.print_exc()
        with contextlib.suppress(OSError):
            channel.send_bytes(Failure.of(error, name).dumps().encode())
        if isinstance(error, KeyboardInterrupt):
            return 128 + signal.SIGINT
        return error.exit_code if isinstance(error, PeerLostError) else 1
    with contextlib.suppress(OSError):
        channel.send_bytes(b"")
        channel.send_bytes(reply)
    return 0


@contextlib.contextmanager
def relay_lines(take: Callable[[str], None]) -> Iterator[int]:
    """Yields a descriptor for a process's output. `take` gets each line, in another thread."""

    def relay() -> None:
        with open(reading, errors="replace") as lines:
            for line in lines:
                take(line.rstrip("\n"))

    reading, writing = os.pipe()
    thread = threading.Thread(target=relay, daemon=True)
    thread.start()
    try:
        yield writing
    finally:
        os.close(writing)
        thread.join(2)  # a loader's worker may hold the pipe a little longer than its parent
