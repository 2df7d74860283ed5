"""Tensors whose rows FSDP has divided among the replicas. Other jobs never import its modules."""

import sys
from typing import Any

import torch


def is_sharded(value: Any) -> bool:
    """Whether `value` is a `DTensor`."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local(value: Any) -> Any:
    """This replica's part of `value`, in the same memory. That is all of a plain value."""
    if not is_sharded(value):
        return value
    with torch.no_grad():
        return value.to_local()


def whole(value: Any) -> Any:
    """All of `value`. If it is sharded, every replica must call this."""
    return value.detach().full_tensor() if is_sharded(value) else value


def own_rows(tensor: Any) -> range:
    """The rows of the sharded `tensor` that this replica holds."""
    mesh, total = tensor.device_mesh, tensor.shape[0]
    size = -(-total // mesh.size())
    return range(total)[mesh.get_local_rank() * size :][:size]


def split_over(mesh: Any, tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, which every replica has, sharded by row."""
    from torch.distributed.tensor import Shard, distribute_tensor

    return distribute_tensor(tensor, mesh, [Shard(0)], src_data_rank=None)


def sharded_like(like: Any, rows: torch.Tensor) -> torch.Tensor:
    """A tensor that is sharded as `like` is, and of which this replica holds `rows`."""
    layout = {"shape": like.shape, "stride": like.stride()}
    kind = sys.modules["torch.distributed.tensor"].DTensor
    return kind.from_local(rows.to(like.device), like.device_mesh, like.placements, **layout)
