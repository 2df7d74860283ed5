"""Choosing the cheapest way to read whatever an `input_fn` returned."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler

from torchest.core.errors import InputError
from torchest.data import loader
from torchest.data.dataset import Dataset
from torchest.data.epochs import samplers
from torchest.data.iterable import IterableSource
from torchest.data.ops.interleave import NOT_BATCHED
from torchest.data.source import Source

_COLUMNS = (torch.Tensor, np.ndarray, Mapping, str, bytes)


def open_source(
    batches: Any,
    again: Callable[[], Any] | None = None,
    *,
    sharded: bool = False,
    allow_rows: bool = False,
) -> Source:
    """The source that reads `batches`.

    Args:
        batches: A `Dataset`, a `DataLoader` or any other iterable of batches.
        again: Recreates `batches`, in case it is an iterator that one pass exhausts.
        sharded: Whether the user has already divided the input between the replicas.
        allow_rows: Whether a `Dataset` that was never batched is accepted.
    """
    if isinstance(batches, Dataset):
        if batches.pipeline.batched is False and not allow_rows:
            raise InputError(NOT_BATCHED)
        return batches.pipeline.opened(wants_batches=not allow_rows)
    if isinstance(batches, DataLoader):
        if not sharded and any(isinstance(s, DistributedSampler) for s in samplers(batches)):
            raise InputError(
                "This DataLoader has a DistributedSampler, but torchest splits each batch between "
                "the replicas itself, and without padding. Remove the sampler and use "
                "shuffle=True, or shard it yourself in an input_fn that takes input_context."
            )
        if loader.is_indexed(batches):
            return loader.LoaderSource(batches)
    one_batch = isinstance(batches, _COLUMNS) or (
        isinstance(batches, tuple) and len(batches) == 2 and isinstance(batches[1], _COLUMNS[:2])
    )
    if one_batch or not isinstance(batches, Iterable):
        raise InputError(
            f"The input must be an iterable of batches, but is a {type(batches).__name__}. Return "
            "te.data.Dataset.from_tensor_slices((features, labels)).batch(batch_size), a "
            "DataLoader, a generator, or a list such as [(features, labels)]."
        )
    return IterableSource(batches, again)
