"""A stand-in for a GPU, which computes on the CPU and keeps track of waits and of streams.

Its tensors say that they are on the `meta` device, but hold real values. It follows CUDA's rules:

- Work on different streams is unordered unless one waits for the other. Each stream has a vector
  clock, and an unordered use of a tensor is a race.
- A tensor's memory goes back to the stream that allocated it, so any other stream that uses it must
  be named in `record_stream`.
- A copy to the host that does not block arrives only when the host waits for it.
"""

import contextlib
import weakref
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from torchest.core import side_streams

DEVICE = torch.device("meta")
aten = torch.ops.aten
# On a GPU these wait, because the host needs a value or the size of the result.
_READS = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2}


class Stream:
    def __init__(self, device=None):
        self.clock = Counter()  # for each stream, how much of its work comes before this one's next
        self.downloads = []

    def wait_stream(self, other):
        self.clock |= other.clock


class Event:
    def __init__(self, blocking=False):
        self._downloads = []

    def record(self, stream):
        self._downloads, stream.downloads = stream.downloads, []

    def synchronize(self):
        for buffer, values in self._downloads:
            buffer.copy_(values)


@dataclass
class Memory:
    """One allocation, and the time at which each stream last used and last changed it."""

    owner: Stream
    recorded: set = field(default_factory=set)
    used: dict = field(default_factory=dict)
    changed: dict = field(default_factory=dict)


class PretendTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_meta = False  # or torch would decline to load weights into it

    @staticmethod
    def __new__(cls, held, gpu):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        self = cls._make_wrapper_subclass(
            cls, held.shape, dtype=held.dtype, device=DEVICE, **layout
        )
        self.held, self.gpu = held, gpu
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        gpu = next(x.gpu for x in tree_leaves((args, kwargs)) if isinstance(x, cls))
        return gpu.__torch_dispatch__(func, types, args, kwargs)

    def data_ptr(self):
        return self.held.data_ptr()

    def tolist(self):
        return self.cpu().tolist()

    def record_stream(self, stream):
        self.gpu.memory(self.held).recorded.add(stream)

    def __repr__(self):
        return f"PretendTensor({self.held})"


class PretendGpu(TorchDispatchMode):
    """Provides `DEVICE` inside its block.

    Attributes:
        waits: The operations in which the host would have waited for the GPU.
        copies: The direction and the stream of each copy that did not block.
        races: The operations that broke the rules of streams.
    """

    def __init__(self):
        super().__init__()
        self.main = self.current = Stream()
        self.waits, self.copies, self.races = [], [], []
        self._memory, self._allocations = weakref.WeakKeyDictionary(), []

    def install(self, monkeypatch):
        """Takes the place of torch's streams and pinned memory."""
        empty = torch.empty
        monkeypatch.setattr(side_streams, "STREAM_DEVICES", (DEVICE.type,))
        monkeypatch.setattr(torch.cuda, "Stream", Stream)
        monkeypatch.setattr(torch.cuda, "Event", Event)
        monkeypatch.setattr(torch.cuda, "stream", self._using)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device=None: self.current)
        monkeypatch.setattr(torch.Tensor, "pin_memory", _pin_memory)
        monkeypatch.setattr(torch.Tensor, "is_pinned", lambda self: "pinned" in vars(self))
        monkeypatch.setattr(
            torch,
            "empty",
            lambda *a, pin_memory=False, **k: (_pin_memory if pin_memory else _same)(
                empty(*a, **k)
            ),
        )

    def memory(self, held):
        storage = held.untyped_storage()
        if storage not in self._memory:
            self._memory[storage] = Memory(self.current)
            self._allocations.append(self._memory[storage])
        return self._memory[storage]

    def unrecorded(self):
        """The allocations that could have been reused while another stream was using them."""
        return [own for own in self._allocations if own.used.keys() - {own.owner, *own.recorded}]

    def forget(self):
        """Forgets the broken rules, for a test that has broken them on purpose."""
        self.races, self._allocations = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        own = [x for x in tree_leaves((args, kwargs)) if isinstance(x, PretendTensor)]
        on_device = kwargs["device"] == DEVICE if kwargs.get("device") else bool(own)
        if not (own or on_device):
            return func(*args, **kwargs)
        if not func.is_view:
            self._note_use(func, args, own)
        if func is aten.copy_.default and not isinstance(args[0], PretendTensor):
            return self._download(*args, **kwargs)
        self._note_waits(func, args, kwargs, on_device)
        plain, named = tree_map_only(PretendTensor, lambda x: x.held, (args, kwargs))
        result = func(*plain, **{**named, **({"device": "cpu"} if "device" in named else {})})
        if not on_device:
            return result
        result = tree_map_only(torch.Tensor, lambda x: PretendTensor(x, self), result)
        for new in tree_leaves(result) if not func.is_view else ():
            if isinstance(new, PretendTensor):
                self._touch(func, new, changes=True)
        return return_and_correct_aliasing(func, args, kwargs, result) if own else result

    def _note_use(self, func, args, own):
        self.current.clock[self.current] += 1
        changed = tree_leaves(args[0]) if func._schema.is_mutable else []
        for tensor in own:
            self._touch(func, tensor, any(tensor is other for other in changed))

    def _touch(self, func, tensor, changes):
        memory, stream = self.memory(tensor.held), self.current
        earlier = memory.used if changes else memory.changed
        if any(time > stream.clock[other] for other, time in earlier.items()):
            self.races.append(func)
        memory.used[stream] = stream.clock[stream]
        if changes:
            memory.changed[stream] = stream.clock[stream]

    def _note_waits(self, func, args, kwargs, on_device):
        if func is aten._to_copy.default and on_device != isinstance(args[0], PretendTensor):
            if on_device and kwargs.get("non_blocking"):
                self.copies.append(("in", self.current))
                assert self.current is self.main or args[0].is_pinned()
            else:
                self.waits.append(func)
        is_masked = func is aten.index.Tensor and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        is_upload = func is aten.copy_.default and not isinstance(args[1], PretendTensor)
        if func.overloadpacket in _READS or is_masked or is_upload:
            self.waits.append(func)

    def _download(self, buffer, source, non_blocking=False):
        if not (non_blocking and buffer.is_pinned()):
            self.waits.append(aten.copy_.default)
            return buffer.copy_(source.held)
        self.copies.append(("out", self.current))
        self.current.downloads.append((buffer, source.held.clone()))
        return buffer.fill_(-7)

    @contextlib.contextmanager
    def _using(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before


def _same(tensor):
    return tensor


def _pin_memory(tensor):
    """Like torch's, it keeps the strides."""
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)
    copy.pinned = True
    return copy
