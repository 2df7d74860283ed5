"""Reading a map-style `DataLoader` by index, so that a replica loads only its own rows."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset, default_collate

from torchest.core import nest, seeds
from torchest.core.checksums import batch_checksum
from torchest.core.errors import InputError
from torchest.data.batches import measure
from torchest.data.epochs import samplers, set_dataset_epoch, start_epoch
from torchest.data.rows import RowLoader, call_user, collate, identity_of, spaced_rows
from torchest.data.source import Batch, Partition, ReadRequest, Source
from torchest.data.workers import Workers

_SAMPLED_BATCHES = 64  # drawn per seeding. Saved positions depend on this number.


def is_indexed(loader: DataLoader[Any]) -> bool:
    """Whether `loader` has a map-style dataset, a batch sampler and torch's own `__iter__`."""
    return (
        type(loader).__iter__ is DataLoader.__iter__
        and not isinstance(loader.dataset, IterableDataset)
        and loader.batch_sampler is not None
    )


class _LoadTask(NamedTuple):
    position: int
    indices: list[Any]  # of the whole batch
    part: Partition
    seed: int
    epoch: int | None  # None unless it trains


class LoaderSource(Source):
    """Runs a `DataLoader`'s sampler, dataset and `collate_fn` separately."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        # torch's samplers draw only from generators that `start_epoch` seeds.
        modules = (type(sampler).__module__ for sampler in samplers(loader))
        self._may_keep_state = not all(m.startswith(("torch.", "builtins")) for m in modules)
        self._load = _Fetcher(loader, self._may_keep_state)
        self._workers = _workers(loader, self._load) if loader.num_workers else None
        try:
            self.length = len(loader)
        except TypeError:  # the sampler has no length
            self.length = None

    def fingerprint(self) -> Any:
        dataset = self._loader.dataset
        rows = len(dataset) if isinstance(dataset, Sized) else None
        return {"rows": rows, "batch_size": self._loader.batch_size, "batches": self.length}

    def identity(self) -> str | None:
        dataset: Any = self._loader.dataset
        if type(_unwrapped(dataset, [])[0]) not in (TensorDataset, list, tuple):
            return None
        rows = len(dataset)
        return identity_of(rows, [dataset[row] for row in spaced_rows(rows).tolist()])

    def skip_passes(self, requests: Iterable[ReadRequest]) -> None:
        for request in requests if self._may_keep_state else ():
            collections.deque(self._sample(request), maxlen=0)

    def read(self, request: ReadRequest) -> Iterator[Batch]:
        jobs = self._plan(request)
        if self._workers:
            return self._workers.run(jobs)
        return (call_user(self._load, job) for job in jobs)

    def close(self) -> None:
        if self._workers is not None:
            self._workers.close()

    def _plan(self, request: ReadRequest) -> Iterator[_LoadTask]:
        sampled, cursor = self._sample(request), 0
        epoch = request.epoch if request.trains else None
        for position in request.positions:
            if position < cursor:
                sampled, cursor = self._sample(request), 0
            indices = next(itertools.islice(sampled, position - cursor, None), None)
            if indices is None:
                return
            cursor = position + 1
            if request.first_batch_probe is None:
                request.first_batch_probe = self._load.first_batch_probe(indices)
            seed = seeds.derive(request.seed, position)
            yield _LoadTask(position, indices, request.part, seed, epoch)

    def _sample(self, request: ReadRequest) -> Iterator[list[Any]]:
        start_epoch(self._loader, request)
        seeds.seed_all(seeds.derive(request.seed, "order"))
        batches = iter(self._loader.batch_sampler or ())
        for chunk in itertools.count():
            # Reseed: a sampler may draw lazily, after the model has advanced the generators.
            seeds.seed_all(seeds.derive(request.seed, "order", chunk))
            drawn = [list(batch) for batch in itertools.islice(batches, _SAMPLED_BATCHES)]
            yield from drawn
            if len(drawn) < _SAMPLED_BATCHES:
                return


class _Fetcher:
    """Loads and collates one job, in this process or in a loader's worker."""

    def __init__(self, loader: DataLoader[Any], always_checksum: bool) -> None:
        self._dataset, self._always_checksum = loader.dataset, always_checksum
        self._epoch: int | None = None
        self._collate: Callable[[Any], Any] = loader.collate_fn
        self._gather = None
        if loader.collate_fn is default_collate:
            self._collate, self._gather = collate, _TensorGather.of(loader.dataset)
        self._rows = RowLoader()

    def first_batch_probe(self, indices: list[Any]) -> Any:
        """A value that identifies a batch without running the user's code."""
        if self._gather is not None:
            return self._gather(indices)
        return _unwrapped(self._dataset, indices)[1]

    def __call__(self, job: _LoadTask) -> Batch:
        (first, last), whole_rows = job.part.bounds(len(job.indices)), len(job.indices)
        if first == last:
            return Batch(job.position, None, whole_rows)
        if self._gather is None:
            value = self._collated(job, first, last)
        else:
            value = self._gather(job.indices[first:last])
            if not self._always_checksum:
                return Batch(job.position, value, whole_rows)
        checksum = job.part.total, batch_checksum(value, sampled=True)
        return Batch(job.position, value, whole_rows, last - first, checksum)

    def _collated(self, job: _LoadTask, first: int, last: int) -> Any:
        if job.epoch not in (None, self._epoch) and torch.utils.data.get_worker_info():
            set_dataset_epoch(self._dataset, job.epoch)  # a persistent worker has an old copy
            self._epoch = job.epoch
        rows = self._fetch(job, first, last)
        try:
            return nest.as_batch(self._collate(rows))
        except Exception as error:
            if job.part.total == 1 or self._collate is collate:
                raise
            if self._drops_all(job, first, last):
                return None
            raise InputError(
                f"collate_fn failed on rows {first} to {last - 1} of a batch of "
                f"{len(job.indices)}, with {type(error).__name__}: {error}. Each replica collates "
                "only its own rows, so collate_fn must accept any part of a batch."
            ) from error

    def _fetch(self, job: _LoadTask, first: int, last: int) -> Any:
        indices, batch_seed = job.indices[first:last], seeds.derive(job.seed, first)
        if getattr(_unwrapped(self._dataset, [])[0], "__getitems__", None):
            seeds.seed_all(batch_seed)
            return self._dataset.__getitems__(indices)  # type: ignore[attr-defined]
        rows = self._rows.load(self._dataset.__getitem__, indices, job.seed, first)
        seeds.seed_all(batch_seed)
        return rows

    def _drops_all(self, job: _LoadTask, first: int, last: int) -> bool:
        """Whether `collate_fn` leaves out all of these rows when it is given the whole batch."""
        rows = self._fetch(job, 0, len(job.indices))
        whole = measure(nest.as_batch(self._collate(rows)))  # an error here is not due to the split
        try:
            others = measure(nest.as_batch(self._collate([*rows[:first], *rows[last:]])))
        except Exception:
            return False
        return whole.obstacle is None and others.rows == whole.rows


def _unwrapped(dataset: Any, indices: list[Any]) -> tuple[Any, list[Any]]:
    """The dataset below any `Subset`s, and `indices` as indices into it."""
    while type(dataset) is Subset:
        indices, dataset = [dataset.indices[index] for index in indices], dataset.dataset
    return dataset, indices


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
        return cls(whole.tensors, whole.resolve(dataset.indices))

    def resolve(self, indices: Any) -> np.ndarray:
        array = np.asarray(indices, dtype=np.int64)
        if self.subset is not None:
            return self.subset[array]
        if array.size and array.flat[array.argmin()] < 0:
            return np.where(array < 0, array + len(self.tensors[0]), array)
        return array.copy()

    def __call__(self, indices: list[Any]) -> Any:
        return nest.take_rows(self.tensors, self.resolve(indices))


def _workers(loader: DataLoader[Any], fetcher: _Fetcher) -> Workers:
    kept = "num_workers prefetch_factor persistent_workers multiprocessing_context timeout"
    options = {name: getattr(loader, name) for name in (*kept.split(), "worker_init_fn")}
    return Workers(fetcher, loader.dataset, **options)
