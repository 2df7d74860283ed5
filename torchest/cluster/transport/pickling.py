"""Python objects as bytes, for the trusted tasks of one job. Tensors arrive on the CPU."""

import io
import pickle
from typing import Any

import cloudpickle
import torch

from torchest.core.torch_internals import sparse_parts


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor:
            return super().reducer_override(value)
        # torch's own way is ten times slower, and ships the whole storage behind a view.
        tensor = value.detach().cpu()
        if tensor.is_sparse:
            return _sparse, (*sparse_parts(tensor), tensor.shape)
        flat = tensor.resolve_conj().contiguous().reshape(-1)
        data = bytearray(flat.view(torch.uint8).numpy()) if flat.numel() else bytearray()
        return _dense, (data, tensor.dtype, tuple(tensor.shape))


def _dense(data: bytearray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return (
        torch.frombuffer(data, dtype=dtype).view(shape) if data else torch.empty(shape, dtype=dtype)
    )


def _sparse(indices: torch.Tensor, values: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False)


def dumps(value: Any) -> bytes:
    """`value` as bytes. Lambdas and local classes are fine."""
    stream = io.BytesIO()
    _Pickler(stream, protocol=5).dump(value)
    return stream.getvalue()


loads = pickle.loads  # the reverse of `dumps`
