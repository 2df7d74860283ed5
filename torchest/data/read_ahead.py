"""Reading and parsing on a thread of their own, ahead of the step.

The user's functions never run there. They share the global random generators with the model, so
the order of their draws would decide the result. The thread hands each such call to its consumer.
"""

import atexit
import collections
import contextlib
import os
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from torchest.core import progress

T = TypeVar("T")

_AHEAD = 2
_JOIN_SECS = 5  # a read from a store that is down must not hold up the end of a job


class _Closed(BaseException):
    """Unwinds the thread. It is no `Exception`, so nothing takes it for a bad element."""


class ReadAhead(Generic[T]):
    """Iterates over `produce(self)`, which runs on another thread."""

    def __init__(self, produce: Callable[["ReadAhead[T]"], Generator[T, None, None]]) -> None:
        self._produce, self._pid = produce, os.getpid()
        self._progress = progress.current()
        self._changed = threading.Condition()
        self._items = collections.deque[T]()
        self._call: tuple[Callable[[], Any], Future[Any]] | None = None
        self._error: BaseException | None = None
        self._is_done = self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="torchest-input", daemon=True)

    def __iter__(self) -> Iterator[T]:
        self._thread.start()
        atexit.register(self._close)  # the interpreter aborts if it ends a thread within Arrow
        try:
            while self._wait_for_item():
                with self._changed:
                    item = self._items.popleft()
                    self._changed.notify_all()
                yield item
            if self._error is not None:
                raise self._error
        finally:
            atexit.unregister(self._close)
            self._close()

    def call(self, fn: Callable[[], Any]) -> Any:
        """From the thread: runs `fn` on the consumer's, when that next asks for an item."""
        result: Future[Any] = Future()
        with self._changed:
            self._call = fn, result
            self._changed.notify_all()
            self._changed.wait_for(lambda: result.done() or self._is_closed)
        self.check_open()
        return result.result()

    def check_open(self) -> None:
        """From the thread: ends it if the consumer has gone."""
        if self._is_closed:
            raise _Closed

    def _wait_for_item(self) -> bool:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._call or self._items or self._is_done)
                call, self._call = self._call, None
            if call is None:
                return bool(self._items)
            fn, result = call
            try:
                result.set_result(fn())
            except Exception as error:
                result.set_exception(error)
            with self._changed:
                self._changed.notify_all()
            if self._items:
                return True

    def _run(self) -> None:
        progress.count_for(self._progress)
        try:
            with contextlib.closing(self._produce(self)) as items:
                for item in items:
                    with self._changed:
                        self._items.append(item)
                        self._changed.notify_all()
                        self._changed.wait_for(lambda: len(self._items) < _AHEAD or self._is_closed)
                    self.check_open()
        except _Closed:
            pass
        except BaseException as error:
            self._error = error
        with self._changed:
            self._is_done = True
            self._changed.notify_all()

    def _close(self) -> None:
        if os.getpid() != self._pid:  # a forked child has no such thread, and its lock may be held
            return
        with self._changed:
            self._is_closed, self._error = True, None
            self._changed.notify_all()
        if threading.current_thread() is not self._thread:
            self._thread.join(_JOIN_SECS)
