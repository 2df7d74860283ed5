"""Every use of a private part of torch.

Each is looked up when it is needed, and has a fallback in public calls that gives the same answer
more slowly. RPC alone has none: a torch without those calls gets an error that names them. The
tests run every fallback against the private call that it stands in for.
"""

import contextlib
import ctypes
import functools
import gc
import importlib
import os
import sys
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from operator import attrgetter, is_
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer, lr_scheduler
from torch.optim import optimizer as torch_optimizer

# The manual of torch documents this class, though under a private module.
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

from torchest.core.errors import ClusterError

OUR_FORWARD = "_torchest_forward"  # a module's record of a `forward` that is ours, not the user's
_LOG_ERRORS_ONLY = 2
_GRADIENT_HOOKS = "_backward_hooks", "_post_accumulate_grad_hooks"
_disabled: list[Callable[..., Any]] = []
_watched: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def probe(owner: Any, name: str) -> Any:
    """The private attribute `name` of `owner`, or None if this torch lacks it."""
    return getattr(owner, name, None)


def foreach(operation: str, tensors: list[Any], *operands: Any, **keywords: Any) -> None:
    """Calls the in-place method `operation` on each of `tensors`, in one kernel where it can.

    An operand that is a list has one item for each tensor.
    """
    if kernel := probe(torch, f"_foreach_{operation}"):
        kernel(tensors, *operands, **keywords)
        return
    for number, tensor in enumerate(tensors):
        own = (operand[number] if isinstance(operand, list) else operand for operand in operands)
        getattr(tensor, operation)(*own, **keywords)


def fused_kernel(algorithm: str) -> Callable[..., None] | None:
    """The kernel behind `fused=True` for `"adam"`, `"adamw"` or `"adagrad"`, if there is one."""
    return probe(torch, f"_fused_{algorithm}_")


def bare_step(optimizer: Optimizer) -> tuple[Callable[[], Any], Callable[[], bool]] | None:
    """`optimizer.step` without torch's wrapper, and a function that tells when that may be used.

    The wrapper calls step hooks. This returns None if it cannot be skipped.
    """
    hooks = [probe(optimizer, f"_optimizer_step_{when}_hooks") for when in ("pre", "post")]
    hooks += [probe(torch_optimizer, f"_global_optimizer_{when}_hooks") for when in ("pre", "post")]
    wrapped: Any = type(optimizer).step
    if None in hooks or not probe(wrapped, "hooked") or _is_step_replaced(optimizer):
        return None
    step = functools.partial(wrapped.__wrapped__, optimizer)
    return step, lambda: not any(hooks)


def count_step_hooks(optimizer: Optimizer) -> int:
    """How many hooks `optimizer` has around `step`. A `step` that has been replaced is one."""
    before = probe(optimizer, "_optimizer_step_pre_hooks") or ()
    after = probe(optimizer, "_optimizer_step_post_hooks") or ()
    return len(before) + len(after) + _is_step_replaced(optimizer)


def _is_step_replaced(optimizer: Optimizer) -> bool:
    """A scheduler's wrapper, which only checks the order of calls, does not count."""
    if (step := vars(optimizer).get("step")) is None:
        return False
    # functools.wraps copies attributes, so only its code tells who has made a wrapper.
    source = getattr(getattr(step, "__code__", None), "co_filename", None)
    return source != lr_scheduler.__file__ or step.__wrapped__ is not type(optimizer).step


def gradient_hooks(tensor: torch.Tensor) -> list[dict[int, Any]]:
    """The tables of the hooks that backward calls for the leaf `tensor`, unless they are empty."""
    return [hooks for name in _GRADIENT_HOOKS if (hooks := probe(tensor, name))]


@contextlib.contextmanager
def muting_gradient_hooks(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Keeps backward from calling the hooks of `tensors` in the block."""
    saved = [(hooks, dict(hooks)) for tensor in tensors for hooks in gradient_hooks(tensor)]
    for hooks, _ in saved:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, own in saved:
            hooks.update(own)


def watch_hooks(model: torch.nn.Module) -> Callable[[], bool]:
    """A quick test that no module or parameter of `model` has a hook."""
    names = [f"_{kind}{when}_hooks" for kind in ("forward", "backward") for when in ("_pre", "")]
    hooks = [probe(module, name) for module in model.modules() for name in names]
    hooks += [probe(torch.nn.modules.module, f"_global{name}") for name in names]
    if None in (*hooks, *(probe(torch.Tensor, name) for name in _GRADIENT_HOOKS)):
        return lambda: False
    parameters, own = list(model.parameters()), attrgetter(*_GRADIENT_HOOKS)
    return lambda: not (any(hooks) or any(chain.from_iterable(map(own, parameters))))


def watch_modules(model: torch.nn.Module) -> Callable[[], bool]:
    """A quick test that all of `model` trains, without hooks and with the parts that it has now."""
    modules, parameters = list(model.modules()), list(model.parameters())
    parts = [probe(module, name) for module in modules for name in ("_modules", "_parameters")]
    if None in parts:
        return lambda: False
    views, attributes = [own.values() for own in parts], list(map(vars, modules))
    has_no_hooks, flags = watch_hooks(model), attrgetter("requires_grad", "dtype")
    parts_then, flags_then = list(chain.from_iterable(views)), list(map(flags, parameters))

    def is_unchanged() -> bool:
        parts_now = list(chain.from_iterable(views))
        return (
            len(parts_now) == len(parts_then)
            and all(map(is_, parts_now, parts_then))
            and all(
                own["training"] and own.get("forward") is own.get(OUR_FORWARD) for own in attributes
            )
            and list(map(flags, parameters)) == flags_then
            and has_no_hooks()
        )

    return is_unchanged


def mark_as_stepped(optimizer: Optimizer) -> None:
    """Stops a scheduler's warning that it was stepped before `optimizer`, and nothing else."""
    vars(optimizer)["_opt_called"] = True


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and values of a sparse tensor. Coalescing it would reorder later sums."""
    indices, values = probe(tensor, "_indices"), probe(tensor, "_values")
    if indices and values:
        return indices(), values()
    tensor = tensor.coalesce()
    return tensor.indices(), tensor.values()


def edit_marks(tensors: Iterable[torch.Tensor]) -> list[int]:
    """A number for each of `tensors`, which changes when that tensor is changed in place."""
    return [_checksum(t) if (mark := probe(t, "_version")) is None else mark for t in tensors]


def _checksum(tensor: torch.Tensor) -> int:
    return zlib.crc32(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data)


def watch_for_writes(tensor: torch.Tensor) -> None:
    """Starts the watch that `is_unwritten` reports on. A tensor's memory gets only one.

    The memory is marked as copy-on-write and the copy is dropped, so nothing is ever copied. torch
    removes the mark when it gives out a pointer to write through, also for `.data` and `.numpy()`.
    """
    lazy_clone = probe(torch, "_lazy_clone")
    if lazy_clone and type(tensor) is torch.Tensor and not (tensor.is_quantized or tensor.is_meta):
        storage = tensor.untyped_storage()
        # Memory that NumPy, a file or another process may write to is not resizable, or is shared.
        is_private = storage.resizable() and not (tensor.is_cpu and storage.is_shared())
        if is_private and storage not in _watched:
            _watched.add(storage)
            with contextlib.suppress(RuntimeError):  # its allocator does not allow it
                lazy_clone(tensor)


def is_unwritten(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is watched, and torch has not let anything write to it since that began."""
    is_marked = probe(probe(torch, "_C"), "_is_cow_tensor")
    return bool(is_marked) and tensor.untyped_storage() in _watched and is_marked(tensor)


def module_versions(state_dict: Any) -> Any:
    """The versions of the modules that wrote `state_dict`, which their loading code may ask for."""
    return probe(state_dict, "_metadata")


def set_module_versions(state_dict: Any, versions: Any) -> None:
    """The reverse of `module_versions`."""
    vars(state_dict)["_metadata"] = versions


def saved_by(node: Any, name: str) -> Any:
    """What a node of an autograd graph has saved as `name` for its backward pass, or None."""
    return probe(node, f"_saved_{name}")


def node_number(node: Any) -> int | None:
    """A number that grows with each autograd node that a thread makes, if this torch tells it."""
    return None if (number := probe(node, "_sequence_nr")) is None else int(number())


def assert_on_device(condition: torch.Tensor, message: str) -> None:
    """Raises `RuntimeError` unless `condition` holds. It does not wait for a GPU if it can."""
    if check := probe(torch, "_assert_async"):
        check(condition, message)
    elif not condition:
        raise RuntimeError(message)


@contextlib.contextmanager
def in_forked_workers(start: Callable[[], None]) -> Iterator[None]:
    """Has each loader worker that is forked in the block call `start`, once it handles signals."""
    handling = probe(probe(torch.utils.data, "_utils"), "signal_handling")
    if (original := probe(handling, name := "_set_worker_signal_handlers")) is None:
        yield  # only the loaders that torchest can see get it, from their worker_init_fn
        return

    def set_handlers() -> None:
        original()
        start()

    setattr(handling, name, set_handlers)
    try:
        yield
    finally:
        setattr(handling, name, original)


def drop_persistent_workers(loader: Any) -> None:
    """Has a `DataLoader` let go of its workers, which then end. Otherwise they end with it."""
    vars(loader)["_iterator"] = None


def lines_that_fixed(size: Any) -> list[Any]:
    """The frames in which a traced size became a constant, as far as torch has recorded them."""
    places, original = probe(size.node.shape_env, "replacements_slocs"), probe(size.node, "_expr")
    return (
        [places[symbol].framework_loc for symbol in original.free_symbols]
        if places and original is not None
        else []
    )


def collective_count(group: Any) -> int:
    """How many collectives have run on a process group, or 0 if this torch does not tell."""
    with contextlib.suppress(RuntimeError):  # not every backend counts
        return count() if (count := probe(group, "_get_sequence_number_for_group")) else 0
    return 0


def release_ddp(ddp: torch.nn.Module) -> None:
    """Takes a `DistributedDataParallel`'s hooks off its parameters. It cannot be used again."""
    if remove_hooks := probe(ddp, "_remove_autograd_hooks"):
        remove_hooks()
    vars(ddp).update(reducer=None, logger=None)  # the reducer's destructor removes them too


@contextlib.contextmanager
def compiler_determinism_preserved() -> Iterator[None]:
    """Restores the compiler's own flag, which `torch.use_deterministic_algorithms` overwrites."""
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(ImportError):
            config = importlib.import_module("torch._inductor.config")
            if (before := probe(config, "deterministic")) is not None:
                undo.callback(setattr, config, "deterministic", before)
        yield


def release_mesh(mesh: Any) -> None:
    """Has a `DeviceMesh` let go of its group, whose sockets torch's caches would keep open.

    A deep copy of a sharded tensor has a copy of the mesh, which holds the group too.
    """
    kind = type(mesh)
    for twin in [found for found in gc.get_objects() if type(found) is kind and found == mesh]:
        if groups := probe(twin, "_pg_registry"):
            groups.clear()


def import_compiler() -> None:
    """Imports dynamo ahead of time. Otherwise the first optimizer spends a second or two on it."""
    with contextlib.suppress(ImportError):
        importlib.import_module("torch._dynamo")


@functools.cache
def hide_native_warnings() -> None:
    """Raises torch's C++ log level to ERROR, unless the user has set `TORCH_CPP_LOG_LEVEL`.

    Its stores and RPC agents warn, with a stack trace, whenever a peer disconnects, even one that
    has finished. We report the failures ourselves. torch reads that variable only on import, and
    has no function for this, so the flag is set directly. Python warnings are not affected.
    """
    if "TORCH_CPP_LOG_LEVEL" not in os.environ:
        for library in (Path(torch.__file__).parent / "lib").glob("libc10.*"):
            with contextlib.suppress(OSError, ValueError):
                flag = ctypes.c_int.in_dll(ctypes.CDLL(str(library)), "FLAGS_caffe2_log_level")
                flag.value = _LOG_ERRORS_ONLY


class RpcAgent:
    """This process as an RPC group of one, to which peers can be added and removed at any time.

    Attributes:
        url: Where other agents reach it.
    """

    def __init__(self, name: str, threads: int) -> None:
        try:
            rpc = importlib.import_module("torch.distributed.rpc")
            autograd = importlib.import_module("torch.distributed.autograd")
        except ImportError:
            raise _without_rpc("torch.distributed.rpc") from None
        agent_class = _required(rpc, "TensorPipeAgent")
        init_autograd = _required(autograd, "_init")
        init_states = _required(probe(rpc, "api"), "_init_rpc_states")
        self._update = _required(agent_class, "_update_group_membership")
        # These two need one port. torch's defaults open 17, and `shm` has been seen to stall.
        options = rpc.TensorPipeRpcBackendOptions(
            num_worker_threads=threads, _transports=["uv"], _channels=["basic"]
        )
        self._store = dist.HashStore()
        self._agent = agent_class(self._store, name, 0, None, options, {}, [])
        init_autograd(0)
        init_states(self._agent)
        self.url = self._store.get(f"addrs/{name}").decode()

    def add_peer(self, peer: Any, url: str) -> None:
        """Adds the agent at `url` to the group, as the `rpc.WorkerInfo` `peer`."""
        self._store.set(f"addrs/{peer.name}", url)
        self._update(self._agent, peer, [], {}, True)

    def remove_peer(self, peer: Any) -> None:
        """The reverse of `add_peer`."""
        self._update(self._agent, peer, [], {}, False)


def _required(owner: Any, name: str) -> Any:
    if (found := probe(owner, name)) is None:
        raise _without_rpc(f"torch.distributed.rpc's {name}")
    return found


def _without_rpc(missing: str) -> ClusterError:
    return ClusterError(
        f"Parameter servers need {missing}, which torch {torch.__version__} lacks here. Use "
        'ParameterServerStrategy(transport="zmq"), or a Linux build of torch 2.11 to 2.14.'
    )


def trace_graph(fn: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> Callable[..., Any]:
    """The operations that `fn` would run on `inputs`, those of autograd included, as a graph."""
    from torch.fx.experimental.proxy_tensor import make_fx  # it takes a second to import

    return make_fx(lambda *tensors: fn(*tensors), tracing_mode="fake")(*inputs)


def compile_graph(graph: Any, inputs: list[torch.Tensor]) -> Callable[..., Any]:
    """`torch.compile(graph)` for tensors like `inputs`, without the cost of checking that."""
    if compile_ := probe(importlib.import_module("torch._inductor"), "compile"):
        return compile_(graph, inputs, {"cpp_wrapper": True, "size_asserts": False})
    return torch.compile(graph, dynamic=False)


def uncompiled(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.disable(fn)`, or just `fn` if dynamo is not loaded, to avoid its import."""
    if "torch._dynamo" not in sys.modules:
        return fn
    if not _disabled:  # wrapping costs far more than a call, so one wrapper serves all
        _disabled.append(torch.compiler.disable(lambda fn, *args, **more: fn(*args, **more)))
    return functools.partial(_disabled[0], fn)
