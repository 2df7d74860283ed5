"""A call or a reply as a pickle, and beside it the memory of each large tensor or array."""

import copyreg
import io
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

# A name is pickled ten times as fast as a dtype.
_DTYPES = {str(found): found for found in vars(torch).values() if isinstance(found, torch.dtype)}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def encode(value: Any, large_bytes: int) -> list[Any]:
    """The pickle of `value`, and then a view of each tensor or array of `large_bytes` or more."""
    large: list[memoryview] = []

    def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        if len(raw := buffer.raw()) < large_bytes or raw.readonly:
            return True
        large.append(raw)
        return False

    pickler = pickle.Pickler(stream := io.BytesIO(), 5, buffer_callback=stays_in_pickle)
    pickler.dispatch_table = {**copyreg.dispatch_table, **_REDUCERS}
    pickler.dump(value)
    return [stream.getvalue(), *large]


def decode(parts: Sequence[Any]) -> Any:
    """The reverse of `encode`, for parts from a trusted task. Tensors keep the parts' memory."""
    return pickle.loads(parts[0], buffers=parts[1:])


def _reduce_array(array: np.ndarray) -> Any:
    if array.ndim == 1 and array.dtype == np.int64 and array.flags.c_contiguous:  # ids of rows
        return _ids, (pickle.PickleBuffer(array),)  # type: ignore[arg-type]
    return array.__reduce_ex__(5)


def _ids(data: Any) -> np.ndarray:
    ids = np.frombuffer(data, np.int64)
    return ids if ids.flags.aligned else ids.copy()


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    try:  # the quick way, if NumPy can
        array: Any = tensor.numpy()
        if array.flags.c_contiguous and array.size:
            return _tensor, (pickle.PickleBuffer(array), _NAMES[tensor.dtype], array.shape)
    except (TypeError, RuntimeError, ValueError):
        pass
    tensor = tensor.detach().cpu()
    if tensor.layout != torch.strided:
        return tensor.__reduce_ex__(5)  # whose indices and values come back here
    flat = tensor.resolve_conj().resolve_neg().contiguous().as_strided((tensor.numel(),), (1,))
    array = flat.view(torch.uint8).numpy()
    return _tensor, (pickle.PickleBuffer(array), _NAMES[tensor.dtype], tuple(tensor.shape))


def _tensor(data: Any, dtype_name: str, shape: tuple[int, ...]) -> torch.Tensor:
    dtype = _DTYPES[dtype_name]
    if 0 in shape:
        return torch.empty(shape, dtype=dtype)
    tensor = torch.frombuffer(data, dtype=dtype)
    if tensor.data_ptr() % dtype.itemsize:  # ZeroMQ promises no alignment
        tensor = tensor.view(torch.uint8).clone().view(dtype)
    return tensor if len(shape) == 1 else tensor.view(shape)


_REDUCERS: dict[type, Any] = {torch.Tensor: _reduce_tensor, np.ndarray: _reduce_array}
