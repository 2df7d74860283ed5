"""Calls between tasks, on torch.distributed.rpc. This is the only file that knows how.

`rpc.init_rpc` cannot take a restarted task back. So every process is an RPC group of one, and adds
each peer to its own group by URL, under a name that it has never used before. The calls for that
are private to torch: `_require_private_api` names them, and a contract test runs them.
"""

import atexit
import contextlib
import itertools
import threading
import uuid
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed import rpc

from torchest.cluster.transport import addresses, native_log
from torchest.core.errors import ClusterError, PeerLostError, TorchestError

_THREADS = 32
_MAX_LINKS = 32767

_lock = threading.Lock()
_agent: Any = None
_url = ""
_numbers = itertools.count(1)
_handler: Callable[..., Any] | None = None


def start(interface: str | None) -> str:
    """Starts this process's agent on `interface` unless it runs, and returns its URL."""
    global _agent, _url
    with _lock:
        if _agent is None:
            _require_private_api()
            native_log.hide_warnings()
            # These two need one port. torch's defaults open 17, and `shm` has been seen to stall.
            options = rpc.TensorPipeRpcBackendOptions(
                num_worker_threads=_THREADS, _transports=["uv"], _channels=["basic"]
            )
            name, store = uuid.uuid4().hex, dist.HashStore()
            with addresses.binding_to(interface):
                agent = rpc.TensorPipeAgent(store, name, 0, None, options, {}, [])
                dist.autograd._init(0)
                rpc.api._init_rpc_states(agent)
            _agent, _url = agent, store.get(f"addrs/{name}").decode()
            atexit.register(rpc.shutdown, graceful=False)
        return _url


def _require_private_api() -> None:
    import torch.distributed.autograd

    needed = (
        (getattr(rpc, "TensorPipeAgent", None), "_update_group_membership"),
        (getattr(rpc, "TensorPipeAgent", None), "store"),
        (getattr(rpc, "api", None), "_init_rpc_states"),
        (torch.distributed.autograd, "_init"),
    )
    if missing := [name for owner, name in needed if not hasattr(owner, name)]:
        raise ClusterError(
            f"Parameter servers need torch.distributed.rpc's {missing[0]}, which torch "
            f"{torch.__version__} lacks here. Use a Linux build of torch 2.11 to 2.14."
        )


def answer_with(handler: Callable[..., Any]) -> None:
    """Has `handler(method, *arguments)` answer all calls to this process, in threads."""
    global _handler
    _handler = handler


def _answer(*call: Any) -> tuple[bool, Any]:
    # An exception that torch carried back could not be told from a broken connection.
    try:
        assert _handler is not None  # no URL is published before there is one
        return True, _handler(*call)
    except TorchestError as error:
        return False, error


class Peer:
    """The task `name`, whose agent is at `url`. A call fails after `patience` seconds."""

    def __init__(self, name: str, url: str, patience: float) -> None:
        self.name, self._patience = name, patience
        with _lock:
            number = next(_numbers)
            if number > _MAX_LINKS:
                raise PeerLostError(f"This process has used up its {_MAX_LINKS} links. Restart it.")
            self._info = rpc.WorkerInfo(f"peer{number}", number)
            _agent.store.set(f"addrs/{self._info.name}", url)
            _agent._update_group_membership(self._info, [], {}, True)

    def send(self, method: str, *arguments: Any) -> Callable[[], Any]:
        """Starts a call, and returns a function that waits for its result.

        Tensors among `arguments` must stay unchanged until then, and must not be views.
        """
        try:
            future = rpc.rpc_async(self._info, _answer, (method, *arguments), None, self._patience)
        except RuntimeError as error:
            raise self._lost(error) from None

        def result() -> Any:
            try:
                succeeded, value = future.wait()
            except RuntimeError as error:
                raise self._lost(error) from None
            if not succeeded:
                raise value
            return value

        return result

    def call(self, method: str, *arguments: Any) -> Any:
        """Makes a call, and returns its result."""
        return self.send(method, *arguments)()

    def close(self) -> None:
        """Forgets the peer. After an error, make a new one."""
        with _lock, contextlib.suppress(RuntimeError):
            _agent._update_group_membership(self._info, [], {}, False)

    def _lost(self, error: RuntimeError) -> PeerLostError:
        silent = "timeout" in str(error).lower()
        what = f"has been silent for {self._patience:g} s" if silent else "is gone"
        return PeerLostError(f"{self.name} {what}.")
