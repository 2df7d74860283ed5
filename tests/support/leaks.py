"""Finds the threads, processes and file descriptors that a test leaves behind."""

import contextlib
import functools
import gc
import os
import re
import socket
import threading
import time
from pathlib import Path

import psutil
import torch.distributed as dist

GRACE_SECS = 5.0  # for what has been told to end; only a test that leaks waits this long
_RPC_AGENT = r"^TP_UV_loop"

# What is meant to last as long as the process, as patterns for a thread's name or a child's
# command line. Each opens sockets and pipes when it starts, so those are allowed in that one test.
PROCESS_WIDE = {
    r"import torchest\S*zygote": "tasks are forked from it, so that torch is imported only once",
    _RPC_AGENT: "torch's RPC agent cannot be started twice in a process",
    r"^ZMQbg/": "a process has one ZeroMQ context for calls, and pyzmq has one of its own",
    r"^GarbageCollectorThread$": "pyzmq has one thread that releases all lent frames",
    r"^(fsspecIO|asyncio_\d+)$": "fsspec has one event loop, and its pool, for all file systems",
    r"^tqdm_monitor$": "tqdm has one monitor for all bars",
    r"multiprocessing.resource_tracker": "multiprocessing has one for all shared resources",
    r"^cuda": "the CUDA driver's threads start with the first use of a GPU",
}
_GPU_DRIVER = "/dev/nvidia"  # it opens its devices again as it needs them, and keeps them open
_ANONYMOUS = re.compile(r"socket:|pipe:|anon_inode:|/dev/null$")


@functools.cache
def _start_libuv():
    """The first TCPStore of a process has libuv open a pipe that it never closes."""
    listener = socket.create_server(("127.0.0.1", 0))
    address = listener.getsockname()
    dist.TCPStore(*address, is_master=True, master_listen_fd=listener.detach())


def _is_process_wide(name):
    return any(re.search(pattern, name) for pattern in PROCESS_WIDE)


def _threads():
    """Python's threads. A dummy stands for a native thread that has called into Python."""
    own = [t for t in threading.enumerate() if not isinstance(t, threading._DummyThread)]
    unnamed = re.compile(r"Thread-\d+$")
    return {t: type(t).__name__ if unnamed.match(t.name) else t.name for t in own}


def _native_threads():
    found = {}
    for number in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError):
            found[number] = Path(f"/proc/self/task/{number}/comm").read_text().strip()
    return found


def _processes():
    """Every descendant. Only a direct child can be process-wide: a task is a zygote's twin."""
    found = {}
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            is_child = process.ppid() == os.getpid()
            command = "(ended, and never waited for)"
            with contextlib.suppress(psutil.ZombieProcess):
                command = " ".join(process.cmdline()) or command
            found[process.pid] = command if is_child else f"started by {process.ppid()}"
    return found


def _descriptors():
    found = {}
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # the one that lists the folder is closed by now
            target = os.readlink(f"/proc/self/fd/{number}")
            found[number, target] = target
    return found


def _dead_rpc_links():
    """torch's RPC agent keeps the socket of each peer that has exited, in CLOSE_WAIT."""
    if not any(re.search(_RPC_AGENT, name) for name in _native_threads().values()):
        return set()
    connections = psutil.Process().net_connections("tcp")
    return {str(own.fd) for own in connections if own.status == psutil.CONN_CLOSE_WAIT}


class Baseline:
    """What the process holds when a test starts."""

    def __init__(self):
        _start_libuv()
        self._before = {
            look: look() for look in (_threads, _native_threads, _processes, _descriptors)
        }

    def _new(self, look):
        return {key: name for key, name in look().items() if key not in self._before[look]}

    def _leaks_now(self):
        threads, processes = self._new(_threads), self._new(_processes)
        started = [*threads.values(), *processes.values(), *self._new(_native_threads).values()]
        may_hold_sockets = any(map(_is_process_wide, started))
        leaks = [f"thread {name}" for name in threads.values() if not _is_process_wide(name)]
        leaks += [f"process {pid}: {c}" for pid, c in processes.items() if not _is_process_wide(c)]
        opened = self._new(_descriptors)
        dead_links = _dead_rpc_links() if opened else ()
        return leaks + [
            f"descriptor {number}: {target}"
            for number, target in opened
            if number not in dead_links and not target.startswith(_GPU_DRIVER)
            if not (may_hold_sockets and _ANONYMOUS.match(target))
        ]

    def leaks(self):
        """Describes what has been started or opened since, and does not end in `GRACE_SECS`."""
        deadline, pause = time.monotonic() + GRACE_SECS, 0.005
        while (found := self._leaks_now()) and time.monotonic() < deadline:
            if pause > 0.03:  # collecting is slow, and most things end sooner without it
                gc.collect()
            time.sleep(pause)
            pause *= 2
        return found
