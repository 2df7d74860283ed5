"""The bounded queue that both protocols share, and the thread that empties it in batches.

No request waits for a batch to fill. A batch is whatever arrived while the last one was computed.
"""

import asyncio
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torchest.export.serving.admission import RequestError, ServingLimits, as_refusal
from torchest.export.serving.merging import Work, answer_all
from torchest.export.serving.served_version import ModelCall

# Bodies up to this size are bounded by their number, so that large ones cannot crowd them out.
_SMALL_BYTES = 2**16
_BATCH_BYTES = 2**20  # a request that has been read takes many times the size of its body


class _Ticket(NamedTuple):
    read: Callable[[], ModelCall]
    size: int
    deadline: float
    future: "asyncio.Future[bytes | RequestError]"


_Answers = list[tuple[_Ticket, bytes | RequestError]]


class RequestQueue:
    """Computes requests off the event loop, which alone may call its methods.

    Attributes:
        waiting: How many requests have been queued and not yet answered.
    """

    def __init__(self, limits: ServingLimits, on_call: Callable[[int], None]) -> None:
        self._limits, self._on_call = limits, on_call
        self._tickets: queue.SimpleQueue[_Ticket | None] = queue.SimpleQueue()
        self.waiting = self._queued_bytes = self._arriving_bytes = 0

    @contextmanager
    def running(self) -> Iterator[None]:
        """Computes requests while the block runs."""
        threading.Thread(target=self._work, name="torchest-serve", daemon=True).start()
        try:
            yield
        finally:
            self._tickets.put(None)

    def check_room(self, size: int = 0) -> None:
        """Refuses a request of `size` bytes if the queue is full."""
        held = self._queued_bytes + self._arriving_bytes + size
        if self.waiting >= self._limits.queue:
            raise RequestError(503, "The queue is full. Try again later, or raise --max-queue.")
        if size > _SMALL_BYTES and held > self._limits.held_bytes:
            raise RequestError(503, "Too many large requests are under way. Try again later.")

    def resize_upload(self, before: int, now: int) -> None:
        """Accounts for a body that is arriving. If this raises, the body counts for nothing."""
        self._arriving_bytes -= before
        if now:
            self.check_room(now)
            self._arriving_bytes += now

    async def submit(self, read: Callable[[], ModelCall], size: int) -> bytes:
        """The response to the request that `read` decodes from `size` bytes."""
        self.check_room(size)
        future = asyncio.get_running_loop().create_future()
        self.waiting, self._queued_bytes = self.waiting + 1, self._queued_bytes + size
        self._tickets.put(_Ticket(read, size, time.monotonic() + self._limits.timeout_secs, future))
        if isinstance(answer := await future, RequestError):
            raise as_refusal(answer)  # a copy, because the future would keep its frames alive
        return answer

    def _work(self) -> None:
        while self._answer_batch():
            pass

    def _answer_batch(self) -> bool:
        answers: _Answers = []
        tickets, works, rows, size, values = [], list[Work](), 0, 0, 0
        limits = self._limits
        while (ticket := self._tickets.get()) is not None:
            try:
                works.append(work := self._read(ticket))
                tickets.append(ticket)
                rows, values = rows + work[1].rows, values + work[1].values
            except Exception as error:
                answers.append((ticket, as_refusal(error)))
            size += ticket.size
            is_full = rows >= limits.batch_rows or size >= _BATCH_BYTES or values >= limits.values
            if is_full or self._tickets.empty():
                answers += zip(tickets, answer_all(works, limits, self._on_call), strict=True)
                if not (loop := ticket.future.get_loop()).is_closed():
                    loop.call_soon_threadsafe(self._deliver, answers)
                return True
        return False

    def _read(self, ticket: _Ticket) -> Work:
        if ticket.future.cancelled() or time.monotonic() > ticket.deadline:
            raise RequestError(503, "The request waited for longer than --timeout-secs. Try again.")
        call = ticket.read()
        return call, call.endpoint.sizer.measure(call.features, self._limits.values)

    def _deliver(self, answers: _Answers) -> None:
        for ticket, answer in answers:
            self.waiting, self._queued_bytes = self.waiting - 1, self._queued_bytes - ticket.size
            if not ticket.future.done():
                ticket.future.set_result(answer)
