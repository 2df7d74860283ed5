"""Turning the signals that end a job into a request to save first."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

from torchest.distribute.engine import ControlFlags

EXIT_CODE = 143  # what a process that SIGTERM killed has, so that launchers start it again


class Preemption:
    """Listens for SIGTERM, SIGUSR1 and Ctrl-C. A second Ctrl-C interrupts at once."""

    def __init__(self) -> None:
        self._interrupted = False

    @contextlib.contextmanager
    def listening(self, control: ControlFlags) -> Iterator[None]:
        """Makes signals set `control.preempt`, and then puts the earlier handlers back."""

        def handle(number: int, frame: FrameType | None) -> None:
            if number == signal.SIGINT and self._interrupted:
                raise KeyboardInterrupt
            self._interrupted = self._interrupted or number == signal.SIGINT
            control.preempt = True

        numbers = [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT]
        if threading.current_thread() is not threading.main_thread():
            numbers = []  # Python lets only that thread handle signals
        before = {n: signal.signal(n, handle) for n in numbers if signal.getsignal(n) is not None}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def exception(self) -> BaseException:
        """What to raise once the checkpoint is safe."""
        return KeyboardInterrupt() if self._interrupted else SystemExit(EXIT_CODE)
