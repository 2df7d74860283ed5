"""A value as the frames of a message: a pickle, and then each large tensor or array, uncopied."""

import contextlib
import copyreg
import io
import pickle
from collections.abc import Sequence
from typing import Any

import torch

from torchest.core.errors import ConfigError

MAX_MESSAGE_BYTES = 2**30
MAX_FRAME_BYTES = MAX_MESSAGE_BYTES + 64  # ZeroMQ's limit counts what the cipher adds to a frame
_OWN_FRAME_BYTES = 2**14  # a smaller tensor costs less inside the pickle


def encode(value: Any, what: str) -> list[Any]:
    """The frames of `value`, which an error calls `what`. They share its tensors' memory."""
    large: list[memoryview] = []

    def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        if len(raw := buffer.raw()) >= _OWN_FRAME_BYTES:
            large.append(raw)
        return len(raw) < _OWN_FRAME_BYTES

    pickler = pickle.Pickler(stream := io.BytesIO(), 5, buffer_callback=stays_in_pickle)
    pickler.dispatch_table = {**copyreg.dispatch_table, torch.Tensor: _reduce}
    pickler.dump(value)
    frames = [stream.getvalue(), *large]
    if (size := sum(map(len, frames))) > MAX_MESSAGE_BYTES:
        raise ConfigError(
            f'{what} has {size:,} bytes, but a message of transport="zmq" may have '
            f"{MAX_MESSAGE_BYTES:,} at most. Use more parameter servers or smaller batches, or "
            "give a large embedding sparse=True."
        )
    return frames


def decode(frames: Sequence[Any]) -> Any:
    """The reverse of `encode`, for frames from a trusted task. Tensors keep the frames' memory."""
    return pickle.loads(frames[0], buffers=frames[1:])


def _reduce(tensor: torch.Tensor) -> Any:
    with contextlib.suppress(TypeError, RuntimeError, ValueError):  # the quick way, if NumPy can
        if tensor.is_contiguous() and tensor.numel():
            data = pickle.PickleBuffer(tensor.numpy())  # type: ignore[arg-type]
            return _rebuild, (data, tensor.dtype, tuple(tensor.shape))
    tensor = tensor.detach().cpu()
    if tensor.layout != torch.strided:
        return tensor.__reduce_ex__(5)  # whose indices and values come back here
    flat = tensor.resolve_conj().resolve_neg().contiguous().as_strided((tensor.numel(),), (1,))
    data = pickle.PickleBuffer(flat.view(torch.uint8).numpy())  # type: ignore[arg-type]
    return _rebuild, (data, tensor.dtype, tuple(tensor.shape))


def _rebuild(data: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    if 0 in shape:
        return torch.empty(shape, dtype=dtype)
    tensor = torch.frombuffer(data, dtype=dtype)
    if tensor.data_ptr() % dtype.itemsize:  # ZeroMQ promises no alignment
        tensor = tensor.view(torch.uint8).clone().view(dtype)
    return tensor if len(shape) == 1 else tensor.view(shape)
