"""Making torch's process groups, in a way that ends soon if a member dies meanwhile."""

import functools
import sys
import threading
from collections.abc import Callable
from concurrent import futures
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from torchest.cluster.collectives.rendezvous import Meeting
from torchest.core.polling import poll

# It cannot be short, since gloo keeps it for the user's `send` and `recv` whatever is set later.
CONNECT_TIMEOUT = timedelta(seconds=60)
_CHECK_SECS = 0.25


def init_default_group(backend: str, store: "CancellableStore", rank: int, size: int) -> Any:
    """Returns the new default group. After an error there is none, and another may be made."""

    def connect() -> None:
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=size, timeout=CONNECT_TIMEOUT
        )

    excepthook = sys.excepthook  # torch wraps it for good, and each group would add a "[rank0]: "
    try:
        _run_cancellably(connect, store.check_members)
    except BaseException:
        # torch names a group's keys by a counter, which only destroying a group resets. After this
        # failure it would be ahead of the other members' counters.
        if not dist.is_initialized():
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        dist.destroy_process_group()
        raise
    finally:
        sys.excepthook = excepthook
    return dist.group.WORLD


def new_group(backend: str, check_members: Callable[[], None]) -> Any:
    """Returns a new group of all the members of the user's own default group."""
    connect = functools.partial(dist.new_group, backend=backend, timeout=CONNECT_TIMEOUT)
    return _run_cancellably(connect, check_members)


def _run_cancellably(connect: Callable[[], Any], check: Callable[[], None]) -> Any:
    """Calls `connect` on a thread, which is left behind if `check` raises.

    Nothing interrupts gloo while it waits for a member that has just died. If that wait ever ends,
    the thread must not go on to install its group, so it exits at its next Python call.
    """
    done, is_left = futures.Future[Any](), threading.Event()

    def run() -> None:
        sys.setprofile(lambda *_: is_left.is_set() and sys.exit())
        try:
            done.set_result(connect())
        except Exception as error:
            done.set_exception(error)

    threading.Thread(target=run, name="torchest-connect", daemon=True).start()
    try:
        while not futures.wait([done], _CHECK_SECS).done:
            check()
    except BaseException:
        is_left.set()
        raise
    return done.result()


class CancellableStore(dist.Store):
    """The store through which gloo and NCCL connect. A wait in it ends if a member fails."""

    def __init__(self, meeting: Meeting, check_members: Callable[[], None]) -> None:
        super().__init__()
        self._link, self.check_members = meeting.link.branch("group"), check_members
        self._store = dist.PrefixStore(self._link.prefix, self._link.raw)

    def set(self, key: str, value: Any) -> None:
        with self._link.deadline():
            self._store.set(key, value)

    def add(self, key: str, value: int) -> int:
        with self._link.deadline():
            return self._store.add(key, value)

    def check(self, keys: list[str]) -> bool:
        with self._link.deadline():
            return self._store.check(keys)

    def wait(self, keys: list[str], timeout: Any = None) -> None:
        is_there, seconds = functools.partial(self.check, keys), CONNECT_TIMEOUT.seconds
        if not (poll(is_there, 0.05) or poll(is_there, seconds, self.check_members)):
            raise dist.DistStoreError(f"No member has set {keys} in {seconds} s.")

    def get(self, key: str) -> bytes:
        self.wait([key])
        with self._link.deadline():
            return self._store.get(key)
