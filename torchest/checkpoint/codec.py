"""Encoding Python state as JSON that keeps its types. Unlike pickle, decoding runs no code."""

import base64
import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from torchest.core.errors import CheckpointError
from torchest.core.torch_internals import sparse_parts

MAX_DEPTH = 100
_TAG = "$"
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"counter": Counter, "ordered": OrderedDict, "dict": dict}


def encode_lossily(value: Any) -> Any:
    """Like `encode`, but an unsupported object is stored as its `str`. Used for metrics."""
    try:
        return encode(value)
    except CheckpointError:
        if isinstance(value, Mapping):
            return {str(key): encode_lossily(item) for key, item in value.items()}
        if isinstance(value, tuple):
            return _tagged("tuple", [encode_lossily(item) for item in value])
        return str(value)


def encode(
    value: Any, tensors: dict[str, torch.Tensor] | None = None, path: str = "state", _depth: int = 0
) -> Any:
    """`value` as JSON values. Its tensors are copied into `tensors`, if given."""
    if _depth > MAX_DEPTH:
        raise CheckpointError(f"{path[:80]}... is nested more than {MAX_DEPTH} levels deep.")

    def nested(item: Any, index: str = "") -> Any:
        return encode(item, tensors, path + index, _depth + 1)

    def each(items: Any) -> list[Any]:
        return [nested(item, f"[{i}]") for i, item in enumerate(items)]

    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufUS":
        shape = None if isinstance(value, np.generic) else list(value.shape)
        return _tagged("array", [value.dtype.str, shape, nested(value.ravel().tolist())])
    if value is None or isinstance(value, (bool, int, str)):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else _tagged("float", repr(value))
    if isinstance(value, torch.Tensor):
        return _encode_tensor(value.detach(), tensors, nested)
    if isinstance(value, list):
        return each(value)
    if isinstance(value, bytes):
        return _tagged("bytes", base64.b64encode(value).decode())
    if isinstance(value, deque):
        return _tagged("deque", [each(value), value.maxlen])
    if isinstance(value, torch.dtype):
        return _tagged("dtype", dtype_name(value))
    for tag, kind in _SEQUENCES.items():
        if isinstance(value, kind):
            return _tagged(tag, each(value))
    if isinstance(value, Mapping):
        items = {key: nested(item, f"[{key!r}]") for key, item in value.items()}
        tag = next((t for t, kind in _MAPPINGS.items() if isinstance(value, kind)), "dict")
        if tag == "dict" and all(type(key) is str and key != _TAG for key in value):
            return items
        return _tagged(tag, [each(items), list(items.values())])
    raise CheckpointError(
        f"{path} is a {type(value).__name__}, which a checkpoint cannot hold without running "
        "code to load it. Use numbers, strings, tensors, arrays, lists, tuples, sets and dicts."
    )


def _encode_tensor(tensor: torch.Tensor, tensors: Any, nested: Callable[[Any], Any]) -> Any:
    shape = list(tensor.shape)
    if tensor.is_sparse:
        return _tagged("sparse", nested([*sparse_parts(tensor), shape]))
    if tensor.layout is torch.sparse_csr:
        rows, columns = tensor.crow_indices(), tensor.col_indices()
        return _tagged("csr", nested([rows, columns, tensor.values(), shape]))
    if tensors is None:
        dtype = dtype_name(tensor.dtype)
        return _tagged("inline", [dtype, shape, nested(tensor.flatten().tolist())])
    tensors[key := str(len(tensors))] = tensor.to("cpu", copy=True)
    return _tagged("tensor", key)


def _tagged(tag: str, content: Any) -> dict[str, Any]:
    return {_TAG: tag, "is": content}


def decode(data: Any, tensor: Callable[[str], torch.Tensor] | None = None) -> Any:
    """The inverse of `encode`. `tensor` looks up a key that `encode` put into `tensors`."""
    if isinstance(data, list):
        return [decode(item, tensor) for item in data]
    if not isinstance(data, dict):
        return data
    if _TAG not in data:
        return {key: decode(item, tensor) for key, item in data.items()}
    tag, content = data[_TAG], decode(data["is"], tensor)
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](content)
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(zip(*content, strict=True)))
    match tag:
        case "tensor" if tensor is not None:
            return tensor(content)
        case "inline":
            return torch.tensor(content[2], dtype=dtype_of(content[0])).reshape(content[1])
        case "sparse":
            return torch.sparse_coo_tensor(*content, check_invariants=True)
        case "csr":
            return torch.sparse_csr_tensor(*content, check_invariants=True)
        case "array":
            array = np.array(content[2], dtype=content[0])
            return array[0] if content[1] is None else array.reshape(content[1])
        case "float":
            return float(content)
        case "bytes":
            return base64.b64decode(content)
        case "deque":
            return deque(*content)
        case "dtype":
            return dtype_of(content)
    raise CheckpointError(f"This state holds a {tag!r}, which needs a newer torchest to read.")


def dtype_name(dtype: torch.dtype) -> str:
    """`"float32"` for `torch.float32`."""
    return str(dtype).removeprefix("torch.")


def dtype_of(name: str) -> torch.dtype:
    """The reverse of `dtype_name`."""
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise CheckpointError(f"This state holds tensors of type {name!r}, which torch lacks.")
    return dtype
