"""Checksums for comparing batches or weights between processes or over time."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from torchest.core import flat, nest
from torchest.core.shards import local

_SAMPLED_VALUES = 512
_SAMPLED_OBJECTS = 8
_COMMON = frozenset([torch.float32, torch.int64, torch.int8])
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def batch_checksum(batch: Any, *, sampled: bool = False) -> int:
    """A checksum of the numbers and the text in `batch`.

    If `sampled`, it reads a bounded number of evenly spaced values of each leaf, which is cheap
    enough for every step.
    """
    checksum = 0
    for leaf in nest.field_leaves(batch):
        checksum = zlib.crc32(_leaf_bytes(leaf, sampled), checksum)
    return checksum


def _leaf_bytes(leaf: Any, sampled: bool) -> bytes:
    if isinstance(leaf, flat.FLAT):
        return _flat_bytes(leaf) if sampled else _leaf_bytes(leaf.to_objects(), sampled)
    if isinstance(leaf, PackedSequence):
        leaf = leaf.data
    if isinstance(leaf, torch.Tensor):
        leaf = (leaf if _numpy_reads(leaf) else _bits(leaf)).numpy(force=True)
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind != "O":
        stride = (leaf.size // _SAMPLED_VALUES) | 1 if sampled else 1  # odd, to vary the column
        return leaf.reshape(-1)[::stride].tobytes()
    if isinstance(leaf, (list, tuple, np.ndarray)):
        rows = leaf[:: len(leaf) // _SAMPLED_OBJECTS + 1] if sampled else leaf
        return repr([batch_checksum(row, sampled=sampled) for row in rows]).encode()
    # Any other object's repr may hold its address.
    return repr(leaf if np.isscalar(leaf) else type(leaf).__name__).encode()


def _numpy_reads(tensor: torch.Tensor) -> bool:
    return tensor.dtype in _COMMON and tensor.layout is torch.strided and not tensor.is_nested


def _flat_bytes(leaf: flat.FlatText | flat.Ragged) -> bytes:
    if isinstance(leaf, flat.Ragged):
        return _leaf_bytes(leaf.offsets, True) + _leaf_bytes(leaf.values, True)
    every = leaf.starts.size // _SAMPLED_OBJECTS + 1
    starts, stops = leaf.starts.flat[::every].tolist(), leaf.stops.flat[::every].tolist()
    data = leaf.data.data
    return b",".join([data[start:stop] for start, stop in zip(starts, stops, strict=True)])


def tensor_checksums(tensors: Mapping[str, torch.Tensor]) -> dict[str, tuple[int, int]]:
    """A checksum for each of `tensors`, computed on its own device at the speed of memory."""
    found = {}
    for name, tensor in tensors.items():
        if not torch.nn.parameter.is_lazy(tensor):
            bits = _bits(local(tensor)).reshape(-1)
            # The sum detects a changed value, and the sample detects a changed order.
            # It is a copy, since FSDP cannot free memory that NumPy has seen.
            found[name] = int(bits.sum()), batch_checksum(bits[:_SAMPLED_VALUES].clone())
    return found


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """The values of `tensor` as integers of the same width, which every library can read."""
    if tensor.layout is not torch.strided:
        tensor = tensor.to_sparse_coo().coalesce().values()
    elif tensor.is_nested:
        tensor = tensor.values()
    if tensor.is_quantized:
        return tensor.int_repr()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.view(_INTEGERS[tensor.itemsize])
