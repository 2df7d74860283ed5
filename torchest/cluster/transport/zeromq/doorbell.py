"""`Doorbell`: wakes one of many waiting threads."""

import contextlib
import os
import select


class Doorbell:
    """Rings when `descriptor` becomes readable, or when it is told to.

    Linux wakes only the thread that waited last, whose caches are warm. Handing each call from one
    listening thread to a pool takes much longer. Other systems wake all threads.
    """

    def __init__(self, descriptor: int) -> None:
        self._rung, self._button = os.pipe()
        os.set_blocking(self._rung, False)
        os.set_blocking(self._button, False)
        self._watched = [descriptor, self._rung]
        self._epoll = select.epoll() if hasattr(select, "epoll") else None
        if self._epoll is not None:
            for watched in self._watched:
                self._epoll.register(watched, select.EPOLLIN | select.EPOLLET)

    def ring(self) -> None:
        """Wakes a thread, or else the next one that waits."""
        with contextlib.suppress(BlockingIOError):
            os.write(self._button, b"!")

    def wait(self) -> None:
        """Returns after a ring. Several rings may count as one."""
        if self._epoll is not None:
            ready = [descriptor for descriptor, _ in self._epoll.poll(-1, 2)]
        else:
            ready = select.select(self._watched, [], [])[0]
        if self._rung in ready:
            with contextlib.suppress(BlockingIOError):
                os.read(self._rung, 2**16)
