"""`ServiceHost`: routes a task's incoming calls to its services, and knows when its job is over."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor, wait
from typing import Any, TypeVar

from torchest.checkpoint.model_dir_id import check_shared_model_dir
from torchest.cluster.health.failures import Failure
from torchest.cluster.transport import pickling
from torchest.cluster.transport.rpc import Peer, RpcCall
from torchest.core.errors import PeerLostError, TorchestError

R = TypeVar("R")

PIECE_BYTES = 2**25
_LONG_POLL_SECS = 0.2


class ServiceHost:
    """Serves any number of jobs in a row. It is itself a service, for a job's life cycle.

    Attributes:
        name: The name of its task.
        calls: How many calls it has had.
        signalled: Whether a signal has told it to end, which the chief will hear of.
    """

    def __init__(self, name: str, services: Sequence[Callable[["ServiceHost"], object]]) -> None:
        self.name, self.calls, self.signalled = name, 0, False
        self._factories, self._open = services, False
        self._result: Future[bytes] = Future()
        self._slow_thread = ThreadPoolExecutor(1, "torchest-server")
        self._numbers = itertools.count()
        self._arriving: dict[int, list[bytes]] = {}
        self._slow_calls: dict[int, Future[Iterator[tuple[bytes, bool]]]] = {}
        self.reset()

    def answer(self, call: RpcCall[R]) -> R:
        """Makes `call`. An error that is not one of torchest's own fails the whole job."""
        self.calls += 1
        if call.method != "is_open" and self._result.done() and (error := self._result.exception()):
            raise error.with_traceback(None)
        try:
            return call.run(self._services[call.service])
        except TorchestError:
            raise
        except Exception as error:
            failure = Failure.of(error, self.name)
            self.fail(failure)
            raise failure.error() from None

    @contextlib.contextmanager
    def taking_a_job(self) -> Iterator["Future[bytes]"]:
        """Opens the host. The future gets the job's result, or its error."""
        self._result, self._open = Future(), True
        try:
            yield self._result
        finally:
            self._open = False
            self.reset()

    def job_lost_error(self) -> PeerLostError:
        """The error for a call about a job that this host no longer has."""
        return PeerLostError(f"{self.name} has lost or replaced the parameters of this job.")

    # What other tasks call.

    def reset(self) -> None:
        """Replaces the services with new, empty ones."""
        services = (self, *(make(self) for make in self._factories))
        self._services = {type(service).__name__: service for service in services}

    def is_open(self) -> bool:
        """Whether the host takes part in a job now."""
        return self._open

    def check_model_dir(self, model_dir: str, model_dir_id: str) -> None:
        """Refuses a `model_dir` that this task could not write its slices to."""
        check_shared_model_dir(model_dir, model_dir_id, self.name)

    def close(self, result: bytes) -> None:
        """Ends the job."""
        self._open = False
        with contextlib.suppress(InvalidStateError):  # the first outcome stands
            self._result.set_result(result)

    def fail(self, failure: Failure) -> None:
        """Ends the job with an error, which all later calls raise."""
        with contextlib.suppress(InvalidStateError):
            self._result.set_exception(failure.error())

    def add_piece(self, number: int | None, piece: bytes, is_last: bool) -> int:
        """Takes part of a pickled `RpcCall`, and queues the call once it is whole.

        Returns the number for the call's further pieces, and to ask `slow_result` for.
        """
        number = next(self._numbers) if number is None else number
        self._arriving.setdefault(number, []).append(piece)
        if is_last:
            call = b"".join(self._arriving.pop(number))
            self._slow_calls[number] = self._slow_thread.submit(
                lambda: _pieces(self.answer(pickling.loads(call)))
            )
        return number

    def slow_result(self, number: int) -> tuple[bytes, bool]:
        """The next piece of a slow call's pickled result, and whether it is the last.

        The piece is empty if the call is still running after a short wait.
        """
        if not wait([self._slow_calls[number]], _LONG_POLL_SECS).done:
            return b"", False
        future = self._slow_calls.pop(number)
        piece, is_last = next(future.result())
        if not is_last:
            self._slow_calls[number] = future
        return piece, is_last


def _pieces(value: object) -> Iterator[tuple[bytes, bool]]:
    data = pickling.dumps(value)
    starts = range(0, len(data), PIECE_BYTES)
    return ((data[start : start + PIECE_BYTES], start == starts[-1]) for start in starts)


def call_slowly(peers: Sequence[Peer], calls: Iterable[RpcCall[R]]) -> list[R]:
    """Has each peer make its call. It may take any time, as long as the peer answers polls.

    The call and its result travel in pieces, so they may also have any size.
    """
    numbers = [_start(peer, call) for peer, call in zip(peers, calls, strict=True)]
    return [_finish(peer, number) for peer, number in zip(peers, numbers, strict=True)]


def _start(peer: Peer, call: RpcCall[Any]) -> int:
    number = None
    for piece, is_last in _pieces(call):
        number = peer.call(ServiceHost.add_piece, number, piece, is_last)
    assert number is not None
    return number


def _finish(peer: Peer, number: int) -> Any:
    result, is_last = bytearray(), False
    while not is_last:
        piece, is_last = peer.call(ServiceHost.slow_result, number)
        result += piece
    return pickling.loads(memoryview(result))


def tell_all(peers: Iterable[Peer], call: RpcCall[Any]) -> None:
    """Makes `call` on each of `peers` that is still there."""
    for peer in peers:
        with contextlib.suppress(TorchestError):
            peer.send(call)()
