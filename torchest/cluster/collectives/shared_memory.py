"""Collectives through shared memory, for CPU replicas on one machine.

gloo sends even a few bytes through TCP and a handful of threads. Here each replica writes into its
own slot of one mapping, and tells the others over Unix sockets. Waiting is a blocking read, so it
spins no core, and it ends at once if a peer dies. Two sets of slots take turns, so a replica can
write its next piece while a slower one still reads the last.
"""

import contextlib
import ctypes
import mmap
import os
import resource
import socket
import struct
import sys
import uuid
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from torchest.cluster.transport import sockets
from torchest.core.errors import ClusterError

_SLOT_BYTES = 2**20  # large tensors go in pieces, which stay in the processor's cache
_FEW_REPLICAS = 3  # with more, each adds up only its share of a large piece
_CONNECT_SECS = 10
_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC
_NOTE = struct.Struct("qq")
_SUM, _GATHER, _GATHER_TENSOR, _SCATTER = range(1, 5)


class SharedMemory:
    """One replica's end of the mapping. Make one with `connect`."""

    def __init__(self, rank: int, peers: dict[int, socket.socket], memory: mmap.mmap) -> None:
        self._rank, self._size, self._peers = rank, len(peers) + 1, peers
        self._bytes = memoryview(memory)
        self._slots = torch.frombuffer(memory, dtype=torch.uint8).view(2, self._size, _SLOT_BYTES)
        self._typed: dict[tuple[int, torch.dtype, int], tuple[torch.Tensor, ...]] = {}
        self._turn = 0
        inodes = {os.fstat(link.fileno()).st_ino for link in peers.values()}
        sockets.keep_from_children(self, lambda connection: connection.inode in inodes)

    @classmethod
    def connect(
        cls, rank: int, size: int, all_gather: Callable[[Any], list[Any]]
    ) -> "SharedMemory | None":
        """Links all replicas, or returns None on all if they cannot share memory."""
        if not all(all_gather(sys.platform == "linux")):
            return None
        with socket.socket(socket.AF_UNIX) as listener, contextlib.ExitStack() as undo:
            listener.bind(name := f"\0torchest-{uuid.uuid4().hex}")  # no file, so nothing is left
            listener.listen(size)
            listener.settimeout(_CONNECT_SECS)
            names, peers = all_gather(name), {}
            with contextlib.suppress(OSError):
                for other in range(rank):
                    link = undo.enter_context(socket.socket(socket.AF_UNIX))
                    link.connect(names[other])
                    link.sendall(_NOTE.pack(rank, 0))
                    peers[other] = _of_our_user(link)
            if not all(all_gather(len(peers) == rank and _may_map(2 * size * _SLOT_BYTES))):
                return None
            with _as_lost_peer():
                while len(peers) < size - 1:
                    link = _of_our_user(undo.enter_context(listener.accept()[0]))
                    peers[_NOTE.unpack(link.recv(_NOTE.size, socket.MSG_WAITALL))[0]] = link
                memory = _share_mapping(rank, peers, 2 * size * _SLOT_BYTES)
            undo.pop_all()
        return cls(rank, dict(sorted(peers.items())), memory)

    def all_reduce_(self, tensor: torch.Tensor) -> None:
        """Sums a contiguous `tensor` in the order of the ranks, so all get the very same bits."""
        flat, per_slot = tensor.view(-1), _SLOT_BYTES // tensor.element_size()
        for piece in (flat,) if len(flat) <= per_slot else flat.split(per_slot):
            slots = self._next_slots(piece.dtype, len(piece))
            slots[self._rank].copy_(piece)
            self._meet(_SUM, tensor.nbytes)
            if self._size <= _FEW_REPLICAS or piece.nbytes < _SLOT_BYTES // 8:
                _add_up(slots, piece)
                continue
            shares = [slot.tensor_split(self._size)[self._rank] for slot in slots]
            total = self._next_slots(piece.dtype, len(piece))[0]
            _add_up(shares, total.tensor_split(self._size)[self._rank])
            self._meet(_SUM, tensor.nbytes)
            piece.copy_(total)

    def all_gather_into(self, whole: torch.Tensor, own: torch.Tensor) -> None:
        """Fills `whole` with the flat tensors `own` of all replicas, in the order of the ranks."""
        per_slot, parts = _SLOT_BYTES // own.element_size(), whole.view(self._size, len(own))
        for piece, targets in zip(own.split(per_slot), parts.split(per_slot, 1), strict=True):
            slots = self._next_slots(piece.dtype, len(piece))
            slots[self._rank].copy_(piece)
            self._meet(_GATHER_TENSOR, own.nbytes)
            for target, slot in zip(targets, slots, strict=True):
                target.copy_(slot)

    def reduce_scatter_into(self, own: torch.Tensor, whole: torch.Tensor) -> None:
        """Fills `own` with this replica's part of the sum of the flat tensors `whole`."""
        width = _SLOT_BYTES // own.element_size() // self._size
        parts = whole.view(self._size, len(own))
        for target, pieces in zip(own.split(width), parts.split(width, 1), strict=True):
            slots = [s.view(pieces.shape) for s in self._next_slots(own.dtype, pieces.numel())]
            slots[self._rank].copy_(pieces)
            self._meet(_SCATTER, own.nbytes)
            _add_up([slot[self._rank] for slot in slots], target)

    def all_gather(self, data: bytes) -> list[bytes]:
        """Every replica's `data`, by rank."""
        parts: list[list[bytes]] = [[] for _ in range(self._size)]
        start, lengths = 0, [1]
        while start < max(lengths):
            self._turn ^= 1
            offsets = [(self._turn * self._size + rank) * _SLOT_BYTES for rank in range(self._size)]
            piece, own = data[start : start + _SLOT_BYTES], offsets[self._rank]
            self._bytes[own : own + len(piece)] = piece
            lengths = self._meet(_GATHER, len(data))
            for part, offset, length in zip(parts, offsets, lengths, strict=True):
                count = min(max(length - start, 0), _SLOT_BYTES)
                part.append(bytes(self._bytes[offset : offset + count]))
            start += _SLOT_BYTES
        return [b"".join(part) for part in parts]

    def abort(self) -> None:
        """Makes every wait fail, here and on the other replicas. Any thread may call it."""
        for link in self._peers.values():
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Closes the sockets. The mapping goes with this object."""
        sockets.keep_from_children(self, None)
        for link in self._peers.values():
            link.close()

    def _next_slots(self, dtype: torch.dtype, count: int) -> tuple[torch.Tensor, ...]:
        self._turn ^= 1
        key = self._turn, dtype, count
        if key not in self._typed:
            if len(self._typed) > 256:
                self._typed.clear()
            self._typed[key] = self._slots[self._turn].view(dtype)[:, :count].unbind()
        return self._typed[key]

    def _meet(self, kind: int, length: int) -> list[int]:
        """Waits until all have written. Returns the length that each has announced."""
        note, lengths = _NOTE.pack(kind, length), [length] * self._size
        with _as_lost_peer():
            for link in self._peers.values():
                link.sendall(note)
            for other, link in self._peers.items():
                theirs, lengths[other] = _NOTE.unpack(link.recv(_NOTE.size, socket.MSG_WAITALL))
                if theirs != kind or (kind != _GATHER and lengths[other] != length):
                    raise ClusterError(
                        f"Ranks {self._rank} and {other} are in different collective calls. All "
                        "replicas must reduce, gather and step in the same order."
                    )
        return lengths


def _add_up(parts: Any, into: torch.Tensor) -> None:
    torch.add(parts[0], parts[1], out=into)
    for part in parts[2:]:
        into.add_(part)


class _as_lost_peer(contextlib.AbstractContextManager[None]):
    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, OSError | struct.error):  # the latter: the note did not arrive
            raise dist.DistNetworkError("Connection closed by a replica on this machine") from error


def _of_our_user(link: socket.socket) -> socket.socket:
    _, user, _ = struct.unpack("3i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    if user != os.geteuid():
        raise PermissionError("Another user's process is at the other end.")
    link.settimeout(None)
    return link


def _may_map(size: int) -> bool:
    limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)  # it counts for files in memory too
    return limit == resource.RLIM_INFINITY or limit >= size


def _share_mapping(rank: int, peers: dict[int, socket.socket], size: int) -> mmap.mmap:
    if rank == 0:
        # conda's builds of Python lack `os.memfd_create`.
        descriptor = ctypes.CDLL(None).memfd_create(b"torchest", _CLOSE_ON_EXEC)
        os.ftruncate(descriptor, size)
        for link in peers.values():
            socket.send_fds(link, [b"!"], [descriptor])
    elif not (received := socket.recv_fds(peers[0], 1, 1)[1]):
        raise ConnectionError
    else:
        descriptor = received[0]
    try:
        return mmap.mmap(descriptor, size)
    finally:
        os.close(descriptor)
