"""Telling a `DataLoader`'s parts which epoch it is, in worker processes too."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import (
    ChainDataset,
    ConcatDataset,
    DataLoader,
    IterableDataset,
    Subset,
    get_worker_info,
)

from torchest.core import seeds
from torchest.data.source import ReadRequest


def samplers(loader: DataLoader[Any]) -> list[Any]:
    """The objects that may decide the order of `loader`."""
    found = [loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None), loader.sampler]
    return list({id(sampler): sampler for sampler in found if sampler is not None}.values())


def start_epoch(loader: DataLoader[Any], request: ReadRequest) -> None:
    """Makes the order of the next pass over `loader` depend on `request` alone."""
    for owner in (loader, *samplers(loader)):
        if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
            generator.manual_seed(seeds.derive(request.seed, "sampler"))
        if hasattr(owner, "set_epoch"):
            owner.set_epoch(request.epoch)
    if isinstance(loader.dataset, PersistentStream):
        loader.dataset.announce(request)
    elif request.trains:  # an evaluation may share the dataset, and must not reset its epoch
        set_dataset_epoch(loader.dataset, request.epoch)


def set_dataset_epoch(dataset: Any, epoch: int) -> None:
    """Calls `set_epoch` on `dataset`, or else on the datasets that it is made of."""
    if hasattr(dataset, "set_epoch"):
        dataset.set_epoch(epoch)
    elif isinstance(dataset, Subset):
        set_dataset_epoch(dataset.dataset, epoch)
    elif isinstance(dataset, ConcatDataset | ChainDataset):
        for part in dataset.datasets:
            set_dataset_epoch(part, epoch)


class PersistentStream(IterableDataset[Any]):
    """Wraps an `IterableDataset` whose workers outlive a pass.

    Such workers keep their copy of the dataset, and torch seeds them only once. So each pass's
    epoch and seed reach them through shared memory.
    """

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._pass = torch.zeros(3, dtype=torch.int64).share_memory_()

    def announce(self, request: ReadRequest) -> None:
        """Tells the workers about the pass that starts next."""
        self._pass.copy_(torch.tensor([request.seed, request.epoch, request.trains]))

    def __iter__(self) -> Iterator[Any]:
        seed, epoch, trains = self._pass.tolist()
        if epoch:  # torch has seeded the first pass, and saved positions in it rely on that
            seeds.seed_all(seeds.derive(seed, "worker", get_worker_info().id))  # type: ignore[union-attr]
        if trains:
            set_dataset_epoch(self._dataset, epoch)
        return iter(self._dataset)

    def __len__(self) -> int:
        return len(self._dataset)
