"""Typed calls between tasks, and the interface of the transports that carry them.

A call names a method of a service class, as in `peer.call(ParameterService.pull, key)`, so mypy
checks its arguments and its result. `torch_rpc` and `zeromq` are the two transports.
"""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Concatenate, Generic, ParamSpec, TypeVar

from torchest.cluster.transport.addresses import Address
from torchest.core.errors import ClusterError, PeerLostError

P = ParamSpec("P")
R = TypeVar("R")

THREADS = 32  # how many calls a task answers at a time


class RefusedError(ClusterError):
    """A task is there, but it and this one do not accept each other. Its job continues."""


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


Handler = Callable[[RpcCall[Any]], Any]


class Peer(abc.ABC):
    """One run of the task `name`. A call fails after `timeout` seconds. Threads may share it."""

    def __init__(self, name: str, timeout: float) -> None:
        self.name, self._timeout = name, timeout

    @abc.abstractmethod
    def send(self, call: RpcCall[R]) -> Callable[[], R]:
        """Starts a call, and returns a function that waits for its result.

        Tensors among its arguments must stay unchanged until then, and must not be views.
        """

    def call(
        self, method: Callable[Concatenate[Any, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Calls `method` on the peer's instance of its service, and returns the result."""
        return self.send(call_of(method, *args, **kwargs))()

    @abc.abstractmethod
    def close(self) -> None:
        """Forgets the peer. After an error, make a new one."""

    def _lost(self, silent: bool) -> PeerLostError:
        what = f"has been silent for {self._timeout:g} s" if silent else "is gone"
        return PeerLostError(f"{self.name} {what}.")


class Transport(abc.ABC):
    """What carries calls. It holds only settings, so it can be sent to another process.

    Attributes:
        name: What `ParameterServerStrategy` calls it.
        picks_its_port: Whether it ignores the address that `serve` is given, so that a task must
            keep a store on its listed port to say where it is.
    """

    name: ClassVar[str]
    picks_its_port: ClassVar[bool]

    @abc.abstractmethod
    def start(self, hosts: Sequence[str]) -> None:
        """Readies this process for calls to and from `hosts`. It comes before the other methods."""

    @abc.abstractmethod
    def serve(self, handler: Handler, name: str, address: Address) -> str:
        """Has `handler` answer calls to the task `name`, in threads, until the process ends.

        Returns the URL to connect to. Port 0 picks a free one.
        """

    @abc.abstractmethod
    def connect(self, name: str, url: str, timeout: float) -> Peer:
        """The task at `url`. If none answers, this or the first call raises `PeerLostError`."""
