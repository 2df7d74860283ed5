"""A process that has imported torch once, and forks a fresh copy of itself on request.

Importing torch takes seconds, and forking a process that has already computed is unsafe. This one
never computes. Unlike multiprocessing's fork server, its children do not import the caller's
`__main__`, so a script needs no guard and a notebook works.

A request is one byte with five descriptors: standard output and error, a channel that carries the
work, a status socket, and the requester's end of the request socket, for the child to use in turn.
The status socket receives the child's pid, then its exit code. Closing it kills the child.
"""

import atexit
import contextlib
import gc
import os
import pickle
import selectors
import signal
import socket
import struct
import sys
import traceback
from multiprocessing.connection import Connection
from typing import NoReturn

from torchest.core.torch_internals import import_compiler

NUMBER = struct.Struct("i")
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)

inherited_requests: socket.socket | None = None


def serve(descriptor: int) -> NoReturn:
    """Forks a child for each request, until every requester has closed its socket."""
    import_compiler()

    gc.freeze()  # a child's collector would otherwise touch, and so copy, every page
    gc.enable()  # it was off for the imports
    requests = socket.socket(fileno=descriptor)
    woken, wake = socket.socketpair()
    wake.setblocking(False)
    signal.set_wakeup_fd(wake.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    selector = selectors.PollSelector()
    selector.register(requests, selectors.EVENT_READ)
    selector.register(woken, selectors.EVENT_READ)
    statuses: dict[int, socket.socket] = {}
    while True:
        for key, _ in selector.select():
            if key.fileobj is woken:
                woken.recv(4096)
            elif key.fileobj is not requests:
                os.kill(key.data, signal.SIGKILL)
                selector.unregister(key.fileobj)
            elif descriptors := socket.recv_fds(requests, 1, 5)[1]:
                status = socket.socket(fileno=descriptors.pop())
                pid = os.fork()
                if pid == 0:
                    signal.set_wakeup_fd(-1)
                    for ours in (requests, woken, wake, status, *statuses.values()):
                        ours.close()
                    _become_child(*descriptors)
                for passed in descriptors:
                    os.close(passed)
                statuses[pid] = status
                selector.register(status, selectors.EVENT_READ, pid)
                _report(status, pid)
            else:
                for pid in statuses:
                    os.kill(pid, signal.SIGKILL)
                os._exit(0)
        while statuses and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            with statuses.pop(ended[0]) as status, contextlib.suppress(KeyError):
                _report(status, os.waitstatus_to_exitcode(ended[1]))
                selector.unregister(status)


def _report(status: socket.socket, number: int) -> None:
    with contextlib.suppress(OSError):
        status.sendall(NUMBER.pack(number))


def _become_child(stdout: int, stderr: int, channel: int, requests: int) -> NoReturn:
    global inherited_requests
    code = 1
    try:
        for descriptor, standard in ((stdout, 1), (stderr, 2)):
            os.dup2(descriptor, standard)
            os.close(descriptor)
        for descriptor in (channel, requests):
            os.set_inheritable(descriptor, False)
        inherited_requests = socket.socket(fileno=requests)
        for number in (*SIGNALS, signal.SIGCHLD):
            signal.signal(number, signal.SIG_DFL)
        connection = Connection(channel)
        run = pickle.loads(connection.recv_bytes())
        code = run(connection)
    except EOFError:  # the parent went away before it sent the work
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        with contextlib.suppress(BaseException):
            atexit._run_exitfuncs()  # noqa: SLF001  # os._exit would skip them
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(code)
