"""A tracker in a process of its own.

On a thread, a tracker's library would take the interpreter from the training loop, draw from the
random generators that the model uses, and be impossible to end when it hangs.
"""

import contextlib
import os
import pickle
import signal
import socket
from multiprocessing.connection import Connection
from typing import Any

from torchest.cluster.launch import zygote
from torchest.cluster.launch.processes import Process, pack


class TrackerProcess:
    """Calls the methods of the pickled `tracker`, in a new process."""

    def __init__(self, tracker: bytes) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:  # it arrives as the standard output
            output = theirs.fileno(), 2
            self._process = Process("Its process", pack(_serve), (tracker,), output=output)
        self._connection = Connection(os.dup(self._socket.fileno()))

    def call(self, method: str, argument: Any) -> str | None:
        """Returns what the method raised, if anything. Raises if the process has ended."""
        try:
            self._connection.send((method, argument))
            return self._connection.recv()
        except (EOFError, OSError):
            self._process.wait(1)
            failure = self._process.failure()
            raise ChildProcessError(failure.message if failure else "Its process ended.") from None

    def interrupt(self) -> None:
        """From any thread, makes a `call` that is waiting raise."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Gives the process a moment to end, and then kills it."""
        with self._socket, self._connection, contextlib.closing(self._process):
            self.interrupt()
            self._process.wait(2)


def _serve(packed: bytes) -> None:
    for number in zygote.SIGNALS:  # a job that is signalled has its last entries still to send
        signal.signal(number, signal.SIG_IGN)
    connection = Connection(os.dup(1))
    os.dup2(2, 1)  # what a tracker prints must not mix with a command's result
    tracker = pickle.loads(packed)
    with connection, contextlib.suppress(EOFError, OSError):
        while True:
            method, argument = connection.recv()
            try:
                getattr(tracker, method)(argument)
            except Exception as error:
                connection.send(f"{type(error).__name__}: {error}")
            else:
                connection.send(None)
