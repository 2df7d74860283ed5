"""Nested batches.

Mappings and tuples are structure. A leaf is a tensor, an array or a list (of strings, of lists, of
anything) with rows on its first axis, or a `PackedSequence`. Any other value, such as None, is
carried along unchanged. A dataclass that holds tensors is opened only to count, slice or move them.
Those operations also leave flat columns flat, and all others see them as the user does.
"""

import copy
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

from torchest.core import flat
from torchest.core.errors import InputError, listing

MAX_DEPTH = 32
_Tensor = torch.Tensor
_ARRAYS = (torch.Tensor, np.ndarray, PackedSequence)
_PLAIN_LEAVES = {torch.Tensor, *flat.FLAT}

_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def map_leaves(fn: Callable[[Any], Any], tree: Any, _depth: int = 0) -> Any:
    """The same structure, with `fn` applied to each leaf."""
    if isinstance(tree, torch.Tensor) or not _is_structure(tree, _depth):
        return fn(tree)
    _depth += 1
    if isinstance(tree, tuple):
        # This runs on every step, so tensors skip the recursive call.
        items = [fn(v) if type(v) is _Tensor else map_leaves(fn, v, _depth) for v in tree]
        return tuple(items) if type(tree) is tuple else rebuild_tuple(tree, items)
    return {k: fn(v) if type(v) is _Tensor else map_leaves(fn, v, _depth) for k, v in tree.items()}


def map_stored(fn: Callable[[Any], Any], tree: Any, _depth: int = 0) -> Any:
    """Like `map_leaves`, but `fn` gets flat columns as they are."""
    if isinstance(tree, torch.Tensor) or not _is_structure(tree, _depth):
        return fn(tree)
    _depth += 1
    if isinstance(tree, tuple):
        items = [fn(v) if type(v) is _Tensor else map_stored(fn, v, _depth) for v in tree]
        return tuple(items) if type(tree) is tuple else rebuild_tuple(tree, items)
    if type(tree) is not flat.LazyDict:
        return {
            k: fn(v) if type(v) is _Tensor else map_stored(fn, v, _depth) for k, v in tree.items()
        }
    stored = dict.items(tree)
    return flat.LazyDict(
        {k: fn(v) if type(v) in _PLAIN_LEAVES else map_stored(fn, v, _depth) for k, v in stored}
    )


def named_leaves(tree: Any, path: str = "batch", _depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Each leaf, with the expression that reaches it."""
    if not _is_structure(tree, _depth):
        yield path, tree
        return
    for key, item in enumerate(tree) if isinstance(tree, tuple) else tree.items():
        yield from named_leaves(item, f"{path}[{key!r}]", _depth + 1)


def leaves(tree: Any) -> list[Any]:
    """The leaves, in the order in which `map_leaves` visits them."""
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


def map_fields(fn: Callable[[Any], Any], tree: Any, _depth: int = 0) -> Any:
    """Like `map_stored`, but it also goes into the dataclasses that hold tensors or arrays."""

    def visit(leaf: Any) -> Any:
        if type(leaf) in _PLAIN_LEAVES or not (fields := _fields(leaf, _depth)):
            return fn(leaf)
        other = copy.copy(leaf)
        for name, value in fields.items():
            object.__setattr__(other, name, map_fields(fn, value, _depth + 1))  # it may be frozen
        return other

    return map_stored(visit, tree, _depth)


def field_leaves(tree: Any) -> list[Any]:
    """The leaves, in the order in which `map_fields` visits them."""
    found: list[Any] = []
    map_fields(found.append, tree)
    return found


def _fields(value: Any, depth: int) -> dict[str, Any]:
    if not dataclasses.is_dataclass(type(value)):
        return {}
    names = (field.name for field in dataclasses.fields(value))
    fields = {name: getattr(value, name) for name in names if hasattr(value, name)}
    arrays: list[bool] = []
    map_fields(lambda x: arrays.append(isinstance(x, _ARRAYS)), fields, depth + 1)
    return fields if any(arrays) else {}


def rebuild_tuple(original: tuple[Any, ...], items: Sequence[Any]) -> tuple[Any, ...]:
    """`items` as a tuple, named if `original` is."""
    return type(original)(*items) if hasattr(original, "_fields") else tuple(items)


def _is_structure(value: Any, depth: int) -> bool:
    if depth > MAX_DEPTH:
        raise InputError(f"A batch may be nested {MAX_DEPTH} levels deep. Flatten its structure.")
    if isinstance(value, tuple):
        # `zip(*rows)` and torch's collation deliver a column of strings as a tuple.
        if not value or not isinstance(value[0], (str, bytes)) or hasattr(value, "_fields"):
            return not isinstance(value, PackedSequence)
        return not all(isinstance(item, (str, bytes)) for item in value)
    return type(value) is dict or isinstance(value, Mapping)


def as_batch(batch: Any) -> Any:
    """Reads a top-level list as a tuple of columns, unless it is itself one column."""
    if not isinstance(batch, list) or not batch:
        return batch
    if len(batch) == 2 and not np.isscalar(batch[0]):
        return tuple(batch)
    return tuple(batch) if isinstance(batch[0], (torch.Tensor, np.ndarray, Mapping)) else batch


def features_and_labels(batch: Any) -> tuple[Any, Any]:
    """Splits a batch. A 2-tuple is `(features, labels)`; anything else is features alone."""
    if not isinstance(batch, tuple) or not _is_structure(batch, 0):
        return batch, None
    if len(batch) == 2:
        return batch[0], batch[1]
    return (batch[0] if len(batch) == 1 else batch), None  # TensorDataset(x) gives a 1-tuple


def leaf_rows(leaf: Any) -> int | None:
    """The length of a leaf's first axis, or None if it has no axis."""
    if isinstance(leaf, (torch.Tensor, np.ndarray)):
        return leaf.shape[0] if leaf.ndim else None
    if isinstance(leaf, PackedSequence):
        return int(leaf.batch_sizes[:1].sum())
    return len(leaf) if isinstance(leaf, (list, tuple, *flat.FLAT)) else None


def count_rows(batch: Any, *, strict: bool = True) -> int:
    """The number of rows. Unless `strict`, leaves may differ, and the last one (labels) counts."""
    found: list[Any] = []
    map_stored(found.append, batch)
    counts = [rows for rows in map(leaf_rows, found) if rows is not None]
    if not counts:
        if not strict:
            return 1
        raise InputError(
            f"A batch needs rows on its first axis, but this one has none: {batch!r:.80}. "
            "Batch the input (Dataset.batch, DataLoader's batch_size), or, for batches that "
            "cannot be split, shard them yourself in an input_fn that takes input_context."
        )
    if strict and counts.count(counts[0]) != len(counts):
        raise InputError(
            f"The leaves of a batch must have equal numbers of rows, but {describe_rows(batch)}. "
            "If that is intended, shard the input yourself in an input_fn that takes input_context."
        )
    return counts[-1]


def describe_rows(batch: Any) -> str:
    """The number of rows in each leaf, for an error message."""
    sizes = ((path, leaf_rows(leaf)) for path, leaf in named_leaves(batch))
    return listing((f"{path} has {rows}" for path, rows in sizes if rows is not None), 8)


def slice_rows(batch: Any, start: int, stop: int) -> Any:
    """Rows `start` to `stop` of each leaf."""

    def cut(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor) and leaf.is_sparse:
            return leaf.narrow_copy(0, start, stop - start)
        if isinstance(leaf, PackedSequence):
            if sequences := unpack_sequence(leaf)[start:stop] if stop > start else []:
                return pack_sequence(sequences, enforce_sorted=leaf.sorted_indices is None)
            return PackedSequence(leaf.data[:0], leaf.batch_sizes[:0])
        return leaf if leaf_rows(leaf) is None else leaf[start:stop]

    return map_fields(cut, batch)


def take_rows(batch: Any, indices: np.ndarray) -> Any:
    """The rows at `indices` of each leaf, gathered in one operation per leaf."""
    index = torch.from_numpy(indices)

    def take(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor) and leaf.ndim:
            places = index if leaf.is_cpu else index.to(leaf.device)
            if (signed := _SIGNED.get(leaf.dtype)) is not None:  # index_select lacks these types
                return leaf.view(signed).index_select(0, places).view(leaf.dtype)
            return leaf.index_select(0, places)
        if leaf_rows(leaf) is None:
            return leaf
        return leaf[indices] if isinstance(leaf, np.ndarray) else [leaf[i] for i in indices]

    return map_leaves(take, batch)


def row_layout(batch: Any) -> Hashable:
    """A value that is equal for batches that `concatenate` can join."""

    def layout(leaf: Any) -> Hashable:
        if isinstance(leaf, (torch.Tensor, np.ndarray)) and leaf.ndim:
            return leaf.dtype, tuple(leaf.shape[1:]), getattr(leaf, "device", None)
        return list if isinstance(leaf, (list, tuple)) else id(leaf)

    return tuple((path, layout(leaf)) for path, leaf in named_leaves(batch))


def concatenate(batches: Sequence[Any]) -> Any:
    """The rows of `batches`, which have one `row_layout`, as one batch."""
    by_leaf = zip(*map(leaves, batches), strict=True)

    def join(first: Any) -> Any:
        parts = next(by_leaf)
        if leaf_rows(first) is None:
            return first
        if isinstance(first, (list, tuple)):
            return [row for part in parts for row in part]
        return torch.cat(parts) if isinstance(first, torch.Tensor) else np.concatenate(parts)

    return map_leaves(join, batches[0])


def to_tensors(batch: Any, device: torch.device | None = None) -> Any:
    """Numeric arrays as tensors, and all tensors on `device`. Strings and lists stay."""

    def move(leaf: Any) -> Any:
        if isinstance(leaf, flat.FLAT):
            return leaf
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
            leaf = torch.from_numpy(np.require(leaf, requirements=("C", "W")))
        if isinstance(leaf, torch.Tensor):
            return leaf if device is None else to_device(leaf, device)
        if isinstance(leaf, list) and leaf and isinstance(leaf[0], (torch.Tensor, Mapping)):
            return [map_leaves(move, row) for row in leaf]
        if device is not None and device.type != "cpu":  # a PackedSequence, or a user's own class
            return map_fields(lambda x: x.to(device) if hasattr(x, "to") else x, leaf)
        return leaf

    return map_stored(move, batch)


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`tensor` on `device`. The host does not wait for a copy to a GPU."""
    if tensor.device == device:
        return tensor
    if device.type == "cuda" and tensor.is_cpu and tensor.layout is torch.strided:
        tensor = pinned(tensor)  # or the copy would wait for the GPU to be idle
    return tensor.to(device, non_blocking=device.type != "cpu")


def pinned(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` in pinned memory. `pin_memory` keeps the strides, so it fails on an expanded one."""
    return (tensor.contiguous() if 0 in tensor.stride() else tensor).pin_memory()


def rows_if_ready(batch: Any, device: torch.device | None) -> int | None:
    """The rows of a batch of only tensors, which agree and are on `device`. Otherwise None.

    This is a fast path: such a batch needs neither `count_rows` nor `to_tensors`.
    """
    rows = None
    for item in batch.values() if type(batch) is dict else batch if type(batch) is tuple else ():
        if type(item) is _Tensor:
            own = item.shape[0] if item.ndim and (device is None or item.device == device) else None
        else:
            is_features = type(item) is dict and type(batch) is tuple
            own = rows_if_ready(item, device) if is_features else None
        if own is None or rows not in (None, own):
            return None
        rows = own
    return rows


def object_array(values: Sequence[Any]) -> np.ndarray:
    """`values` as a 1-D array of objects, even if they are lists of equal length."""
    return np.fromiter(values, object, len(values))


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """A copy of `tensor` as an array. NumPy has no bfloat16, so that becomes float32."""
    dtype = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype
    return tensor.detach().to_dense().to("cpu", dtype, copy=True).numpy()
