"""Calls over torch.distributed.rpc.

`rpc.init_rpc` cannot take a restarted task back. So every process is an RPC group of one, and adds
each peer to its own group by URL, under a name that it has never used before.
"""

import atexit
import contextlib
import itertools
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from torchest.cluster.transport import addresses, messages
from torchest.cluster.transport.addresses import Address
from torchest.cluster.transport.rpc import THREADS, Handler, Peer, RpcCall, Transport
from torchest.core.errors import PeerLostError, TorchestError
from torchest.core.torch_internals import RpcAgent, hide_native_warnings

R = TypeVar("R")

_MAX_LINKS = 32767
_ROUNDING_SECS = 0.01  # torch keeps its deadlines in whole milliseconds
_OWN_TENSOR_BYTES = 2**18  # torch sends each tensor apart, which costs more than a small copy

_lock = threading.Lock()
_agent: Any = None
_numbers = itertools.count(1)
_handler: Any = None


class TorchRpc(Transport):
    """torch's RPC. Every process listens on a port of torch's choice, and trusts any caller."""

    name = "rpc"
    picks_its_port = True

    def start(self, hosts: Sequence[str]) -> None:
        global _agent
        with _lock:
            if _agent is None:
                hide_native_warnings()
                with addresses.binding_to(addresses.interface_towards(hosts)):
                    _agent = RpcAgent(uuid.uuid4().hex, THREADS)
                atexit.register(dist.rpc.shutdown, graceful=False)

    def serve(self, handler: Handler, name: str, address: Address) -> str:
        global _handler
        _handler = handler
        return _agent.url

    def connect(self, name: str, url: str, timeout: float) -> Peer:
        return _RpcPeer(name, url, timeout)


def _encode(value: Any) -> tuple[Any, ...]:
    pickled, *large = messages.encode(value, _OWN_TENSOR_BYTES)
    return pickled, *[torch.frombuffer(data, dtype=torch.uint8) for data in large]


def _decode(pickled: bytes, *large: torch.Tensor) -> Any:
    return messages.decode([pickled, *[data.numpy() for data in large]])


def _answer(*call: Any) -> tuple[Any, ...]:
    # An exception that torch carried back could not be told from a broken connection.
    try:
        return _encode((True, _handler(RpcCall(*_decode(*call)))))
    except TorchestError as error:
        return _encode((False, error))


class _RpcPeer(Peer):
    def __init__(self, name: str, url: str, timeout: float) -> None:
        super().__init__(name, timeout)
        with _lock:
            number = next(_numbers)
            if number > _MAX_LINKS:
                raise PeerLostError(f"This process has used up its {_MAX_LINKS} links. Restart it.")
            self._info = dist.rpc.WorkerInfo(f"peer{number}", number)
            _agent.add_peer(self._info, url)

    def send(self, call: RpcCall[R]) -> Callable[[], R]:
        deadline = time.monotonic() + self._timeout - _ROUNDING_SECS
        message = _encode((*vars(call).values(),))
        try:
            future = dist.rpc.rpc_async(self._info, _answer, message, None, self._timeout)
        except RuntimeError:
            raise self._lost(silent=False) from None

        def result() -> R:
            try:
                reply = future.wait()
            except RuntimeError:
                raise self._lost(silent=time.monotonic() >= deadline) from None
            succeeded, value = _decode(*reply)
            if not succeeded:
                raise value
            return value

        return result

    def close(self) -> None:
        with _lock, contextlib.suppress(RuntimeError):
            _agent.remove_peer(self._info)
