"""`Heartbeat`: the thread behind every heartbeat."""

import threading
from collections.abc import Callable


class Heartbeat:
    """Calls `beat` every `interval` seconds until it is stopped, or `beat` returns True."""

    def __init__(self, name: str, interval: float, beat: Callable[[], bool | None]) -> None:
        self._stopping = stopping = threading.Event()

        def run() -> None:
            while not stopping.wait(interval) and not beat():
                pass

        self._thread = threading.Thread(target=run, name=f"torchest-{name}", daemon=True)
        self._thread.start()

    def stop(self, wait: bool = True) -> None:
        """Ends the thread. If `wait`, it returns when a beat in flight is over."""
        self._stopping.set()
        if wait:
            self._thread.join()
