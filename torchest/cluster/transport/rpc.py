"""Typed calls between tasks, on torch.distributed.rpc.

A call names a method of a service class, as in `peer.call(ParameterService.pull, key)`, so mypy
checks its arguments and its result.

`rpc.init_rpc` cannot take a restarted task back. So every process is an RPC group of one, and adds
each peer to its own group by URL, under a name that it has never used before.
"""

import atexit
import contextlib
import itertools
import threading
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from torch.distributed import rpc

from torchest.cluster.transport import addresses
from torchest.core.errors import PeerLostError, TorchestError
from torchest.core.torch_internals import RpcAgent, hide_native_warnings

P = ParamSpec("P")
R = TypeVar("R")

_THREADS = 32
_MAX_LINKS = 32767

_lock = threading.Lock()
_agent: Any = None
_numbers = itertools.count(1)
_handler: Any = None


@dataclass
class RpcCall(Generic[R]):
    """A call that can be sent to another task, and whose result is of type `R`."""

    service: str
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self, service: object) -> R:
        """Makes the call on `service`, in this process."""
        return getattr(service, self.method)(*self.args, **self.kwargs)


def call_of(
    method: Callable[Concatenate[Any, P], R], /, *args: P.args, **kwargs: P.kwargs
) -> RpcCall[R]:
    """The call of `method`, which is given as `Service.method`, with these arguments."""
    service, name = method.__qualname__.split(".")[-2:]
    return RpcCall(service, name, args, kwargs)


def start(interface: str | None) -> str:
    """Starts this process's agent on `interface` unless it is running, and returns its URL."""
    global _agent
    with _lock:
        if _agent is None:
            hide_native_warnings()
            with addresses.binding_to(interface):
                _agent = RpcAgent(uuid.uuid4().hex, _THREADS)
            atexit.register(rpc.shutdown, graceful=False)
        return _agent.url


def answer_with(handler: Callable[[RpcCall[Any]], Any]) -> None:
    """Has `handler` answer all calls to this process, in threads. Set it before `start`."""
    global _handler
    _handler = handler


def _answer(*call: Any) -> tuple[bool, Any]:
    # An exception that torch carried back could not be told from a broken connection.
    try:
        return True, _handler(RpcCall(*call))
    except TorchestError as error:
        return False, error


class Peer:
    """The task `name`, whose agent is at `url`. A call fails after `timeout` seconds."""

    def __init__(self, name: str, url: str, timeout: float) -> None:
        self.name, self._timeout = name, timeout
        with _lock:
            number = next(_numbers)
            if number > _MAX_LINKS:
                raise PeerLostError(f"This process has used up its {_MAX_LINKS} links. Restart it.")
            self._info = rpc.WorkerInfo(f"peer{number}", number)
            _agent.add_peer(self._info, url)

    def send(self, call: RpcCall[R]) -> Callable[[], R]:
        """Starts a call, and returns a function that waits for its result.

        Tensors among its arguments must stay unchanged until then, and must not be views.
        """
        try:
            future = rpc.rpc_async(
                self._info, _answer, (*vars(call).values(),), None, self._timeout
            )
        except RuntimeError as error:
            raise self._lost(error) from None

        def result() -> R:
            try:
                succeeded, value = future.wait()
            except RuntimeError as error:
                raise self._lost(error) from None
            if not succeeded:
                raise value
            return value

        return result

    def call(
        self, method: Callable[Concatenate[Any, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Calls `method` on the peer's instance of its service, and returns the result."""
        return self.send(call_of(method, *args, **kwargs))()

    def close(self) -> None:
        """Forgets the peer. After an error, make a new one."""
        with _lock, contextlib.suppress(RuntimeError):
            _agent.remove_peer(self._info)

    def _lost(self, error: RuntimeError) -> PeerLostError:
        silent = "timeout" in str(error).lower()
        what = f"has been silent for {self._timeout:g} s" if silent else "is gone"
        return PeerLostError(f"{self.name} {what}.")
