"""A count of each thread's progress, by which another thread can tell that it is stuck."""

import threading


class Progress:
    """`ticks` rises with each step, each batch and each turn of a wait that has its own limit.

    `waits` counts the last kind alone.
    """

    ticks = waits = 0


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.progress = Progress()


_thread = _PerThread()


def current() -> Progress:
    """This thread's count."""
    return _thread.progress


def count_for(other: Progress) -> None:
    """Makes this thread's ticks count for another, which waits for its work."""
    _thread.progress = other


def tick() -> None:
    """Notes that this thread is not stuck."""
    _thread.progress.ticks += 1


def tick_waiting() -> None:
    """Notes that this thread is not stuck, but that it waits for another process."""
    _thread.progress.waits += 1
    tick()
