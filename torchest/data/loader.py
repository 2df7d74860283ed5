"""Reading a map-style `DataLoader` by index, so that a replica loads only its own rows."""

import itertools
from collections.abc import Callable, Iterator, Sized
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset, default_collate

from torchest.core import nest, seeds
from torchest.data.ahead import Workers
from torchest.data.rows import RowLoader, collate
from torchest.data.source import Batch, Request, Source

_SAMPLED_BATCHES = 64  # drawn per seeding. Saved positions depend on this number.


def is_indexed(loader: object) -> bool:
    """Whether `loader` is a `DataLoader` whose batches are lists of indices, and nothing more."""
    return (
        isinstance(loader, DataLoader)
        and type(loader).__iter__ is DataLoader.__iter__
        and not isinstance(loader.dataset, IterableDataset)
        and loader.batch_sampler is not None
    )


def samplers(loader: DataLoader[Any]) -> list[Any]:
    """The objects that may decide the order of `loader`."""
    found = [loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None), loader.sampler]
    return list({id(sampler): sampler for sampler in found if sampler is not None}.values())


def start_epoch(loader: DataLoader[Any], request: Request) -> None:
    """Makes the order of the next pass over `loader` depend on `request` alone."""
    for owner in (loader, *samplers(loader)):
        if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
            generator.manual_seed(seeds.derive(request.seed, "sampler"))
        if hasattr(owner, "set_epoch"):
            owner.set_epoch(request.epoch)


class _Job(NamedTuple):
    position: int
    indices: list[Any]
    first: int
    whole_rows: int
    seed: int


class LoaderSource(Source):
    """A `DataLoader` taken apart: we run its sampler, then its dataset and its `collate_fn`."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self._load = _Fetcher(loader)
        self._workers = _workers(loader, self._load) if loader.num_workers else None
        try:
            self.length = len(loader)
        except TypeError:  # the sampler has no length
            self.length = None

    def fingerprint(self) -> Any:
        dataset = self._loader.dataset
        rows = len(dataset) if isinstance(dataset, Sized) else None
        return {"rows": rows, "batch_size": self._loader.batch_size, "batches": self.length}

    def read(self, request: Request) -> Iterator[Batch]:
        jobs = self._plan(request)
        return self._workers.run(jobs) if self._workers else map(self._load, jobs)

    def _plan(self, request: Request) -> Iterator[_Job]:
        sampled, cursor = self._sample(request), 0
        for position in request.positions:
            if position < cursor:
                sampled, cursor = self._sample(request), 0
            indices = next(itertools.islice(sampled, position - cursor, None), None)
            if indices is None:
                return
            cursor = position + 1
            if request.witness is None:
                request.witness = self._load.witness(indices)
            first, last = request.part.bounds(len(indices))
            seed = seeds.derive(request.seed, position)
            yield _Job(position, indices[first:last], first, len(indices), seed)

    def _sample(self, request: Request) -> Iterator[list[Any]]:
        start_epoch(self._loader, request)
        seeds.seed_all(seeds.derive(request.seed, "order"))
        batches = iter(self._loader.batch_sampler or ())
        for chunk in itertools.count():
            # A sampler may draw as it goes, and by then the model has used the generators.
            seeds.seed_all(seeds.derive(request.seed, "order", chunk))
            drawn = [list(batch) for batch in itertools.islice(batches, _SAMPLED_BATCHES)]
            yield from drawn
            if len(drawn) < _SAMPLED_BATCHES:
                return


class _Fetcher:
    """Loads and collates one job, in this process or in a loader's worker."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._dataset = loader.dataset
        self._init_fn = loader.worker_init_fn
        self._collate: Callable[[Any], Any] = loader.collate_fn
        self._gather = None
        if loader.collate_fn is default_collate:
            self._collate, self._gather = collate, _TensorGather.of(loader.dataset)
        self._rows = RowLoader()

    def start_worker(self, worker_id: int) -> None:
        # The user's code expects to find its own dataset here, and not our wrapper.
        object.__setattr__(torch.utils.data.get_worker_info(), "dataset", self._dataset)
        if self._init_fn is not None:
            self._init_fn(worker_id)

    def witness(self, indices: list[Any]) -> Any:
        """What identifies a batch, short of running the user's code to load it."""
        if self._gather is not None:
            return self._gather(indices)
        dataset = self._dataset
        while type(dataset) is Subset:
            indices, dataset = [dataset.indices[index] for index in indices], dataset.dataset
        return indices

    def __call__(self, job: _Job) -> Batch:
        if not job.indices:
            return Batch(job.position, None, job.whole_rows)
        if self._gather is not None:
            return Batch(job.position, self._gather(job.indices), job.whole_rows)
        inner = self._dataset
        while type(inner) is Subset:
            inner = inner.dataset
        batch_seed = seeds.derive(job.seed, job.first)
        if getattr(inner, "__getitems__", None):
            seeds.seed_all(batch_seed)
            rows = self._dataset.__getitems__(job.indices)  # type: ignore[attr-defined]
        else:
            rows = self._rows.load(self._dataset.__getitem__, job.indices, job.seed, job.first)
            seeds.seed_all(batch_seed)
        return Batch(job.position, nest.as_batch(self._collate(rows)), job.whole_rows)


class _TensorGather(NamedTuple):
    """Gathers a batch of a `TensorDataset` at once: 30 times faster than row by row."""

    tensors: tuple[torch.Tensor, ...]
    subset: np.ndarray | None = None

    @classmethod
    def of(cls, dataset: Any) -> "_TensorGather | None":
        if type(dataset) is TensorDataset:
            return cls(tuple(dataset.tensors))
        if type(dataset) is not Subset or (whole := cls.of(dataset.dataset)) is None:
            return None
        return cls(whole.tensors, whole._indices(dataset.indices))

    def _indices(self, indices: Any) -> np.ndarray:
        array = np.asarray(indices, dtype=np.int64)
        if self.subset is not None:
            return self.subset[array]
        return np.where(array < 0, array + len(self.tensors[0]), array)

    def __call__(self, indices: list[Any]) -> Any:
        return nest.take_rows(self.tensors, self._indices(indices))


def _workers(loader: DataLoader[Any], fetcher: _Fetcher) -> Workers:
    kept = "num_workers prefetch_factor persistent_workers multiprocessing_context timeout"
    options = {name: getattr(loader, name) for name in kept.split()}
    return Workers(fetcher, worker_init_fn=fetcher.start_worker, **options)
