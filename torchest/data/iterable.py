"""Reading any iterable of batches. Every replica reads all of it, and keeps its own rows."""

import copy
import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, default_collate

from torchest.core import nest, progress, seeds
from torchest.core.checksums import batch_checksum
from torchest.core.errors import InputError
from torchest.core.torch_internals import drop_persistent_workers
from torchest.data.batches import measure, share_of, slice_batch
from torchest.data.epochs import PersistentStream, start_epoch
from torchest.data.rows import collate, identity_of, spaced_rows
from torchest.data.source import Batch, ReadRequest, Source, has_state
from torchest.data.workers import start_worker

logger = logging.getLogger(__name__)

_END = object()
_MOST_ROWS = 20_000  # the duplicate check stops after this many rows


class DuplicateRows:
    """Warns if every worker of a `DataLoader` yields the whole `IterableDataset`."""

    def __init__(self, dataset: Any, workers: int) -> None:
        self._name = type(dataset).__name__
        self._sums = [0] * workers  # of the rows' checksums, so the rows' order does not matter
        self._batches = self._rows = 0
        self._is_active = workers > 1

    def add(self, batch: Any) -> None:
        """Takes the next batch of the first pass."""
        if not self._is_active:
            return
        layout, workers = measure(batch, allow_rows=True), len(self._sums)
        rows = (slice_batch(batch, row, row + 1) for row in range(layout.rows))
        checksums = map(batch_checksum, [batch] if layout.obstacle else rows)
        self._sums[self._batches % workers] += sum(checksums)
        self._batches, self._rows = self._batches + 1, self._rows + layout.rows
        if self._batches % workers == 0 and len(set(self._sums)) == 1:
            self._is_active = False
            logger.warning(
                "All %d workers of this DataLoader yield the same rows, so each row is used %d "
                "times in a pass. In %s.__iter__, divide the rows by "
                "torch.utils.data.get_worker_info(), or set num_workers to 1.",
                workers,
                workers,
                self._name,
            )
        elif self._rows > _MOST_ROWS:
            self._is_active = False


class IterableSource(Source):
    """Any iterable. `again` recreates a one-shot iterator for the passes after the first."""

    def __init__(self, iterable: Iterable[Any], again: Callable[[], Any] | None) -> None:
        self._duplicates: DuplicateRows | None = None
        if isinstance(iterable, DataLoader) and isinstance(iterable.dataset, IterableDataset):
            self._duplicates = DuplicateRows(iterable.dataset, iterable.num_workers)
        self._iterable = _prepared(iterable) if type(iterable) is DataLoader else iterable
        self.is_replayed = not isinstance(iterable, list | tuple)
        self._fresh_state: Any = None
        self._again = again
        self._used = False
        self._stateful: Any = None
        self._cursor = 0
        self.endless = isinstance(iterable, (itertools.cycle, itertools.count))
        try:
            self.length = len(iterable) if isinstance(iterable, Sized) else None
        except TypeError:  # a DataLoader over an IterableDataset
            self.length = None

    @property
    def is_stateful(self) -> bool:  # type: ignore[override]
        return self._stateful is not None

    def identity(self) -> str | None:
        if not isinstance(batches := self._iterable, list | tuple):
            return None
        return identity_of(len(batches), [batches[n] for n in spaced_rows(len(batches))[::8]])

    def forget_state(self) -> None:
        if self._fresh_state is not None:
            self._stateful.load_state_dict(self._fresh_state)

    def state(self, position: int) -> Any:
        if self._stateful is None or position != self._cursor:
            return None
        return self._stateful.state_dict()

    def read(self, request: ReadRequest) -> Iterator[Batch]:
        batches = None
        for position in request.positions:
            if batches is None:
                batches = self._start(request, position, request.state)
            elif position < self._cursor:
                batches = self._start(request, position, None)
            while self._cursor <= position:
                seeds.seed_all(seeds.derive(request.seed, self._cursor))
                value = next(batches, _END)
                if value is _END:
                    self._cursor, self._duplicates = 0, None
                    return
                self._cursor += 1
                progress.tick()  # a replay may skip many batches
                value = nest.as_batch(value)
                if self._duplicates is not None:
                    self._duplicates.add(value)
            if request.first_batch_probe is None:
                request.first_batch_probe = value
            yield self._part(position, value, request)

    def close(self) -> None:
        if isinstance(self._iterable, DataLoader):
            drop_persistent_workers(self._iterable)

    def _start(self, request: ReadRequest, position: int, state: Any) -> Iterator[Any]:
        seeds.seed_all(request.seed)
        if self._used and isinstance(self._iterable, Iterator):
            if self._again is None:
                raise InputError(
                    "This input is an iterator, which can be read only once. Pass a function "
                    "that makes it, or something re-iterable such as a list or a DataLoader."
                )
            self._iterable = self._again()
        self._duplicates = None if self._used else self._duplicates
        self._used = True
        iterable: Any = self._iterable
        if isinstance(iterable, DataLoader):
            start_epoch(iterable, request)
        elif hasattr(iterable, "set_epoch"):
            iterable.set_epoch(request.epoch)
        seeds.seed_all(seeds.derive(request.seed, "start"))

        # A stateful iterable is restored before `iter()`, and a stateful iterator after it.
        batches = None if has_state(iterable) else iter(iterable)
        owner = iterable if batches is None else batches
        self._stateful = owner if has_state(owner) else None
        self._cursor = 0
        if self._stateful is not None and state is not None:
            if owner is iterable and not isinstance(iterable, Iterator):  # it is reused
                self._fresh_state = self._fresh_state or copy.deepcopy(owner.state_dict())
                seeds.seed_all(seeds.derive(request.seed, "start"))
            self._stateful.load_state_dict(copy.deepcopy(state))
            self._cursor = position
        return iter(iterable) if batches is None else batches

    def _part(self, position: int, value: Any, request: ReadRequest) -> Batch:
        checksum = None
        if request.trains and self.is_replayed:
            checksum = 1, batch_checksum(value, sampled=True)
        if request.part.total == 1:
            return Batch(position, value, None, None, checksum)
        own, first, last, rows = share_of(value, request.part)
        return Batch(position, own, rows, last - first, checksum)


def _prepared(given: DataLoader[Any]) -> DataLoader[Any]:
    """A copy of `given` that collates as torchest does, and whose workers follow each pass."""
    loader = copy.copy(given)
    drop_persistent_workers(loader)  # they are those of `given`
    wrapped, is_stream = None, isinstance(loader.dataset, IterableDataset)
    if loader.persistent_workers and is_stream and not isinstance(loader.dataset, IterDataPipe):
        wrapped = loader.dataset
        vars(loader)["dataset"] = PersistentStream(wrapped)  # DataLoader forbids assigning it
    loader.worker_init_fn = functools.partial(start_worker, loader.worker_init_fn, wrapped)
    if loader.collate_fn is default_collate:
        loader.collate_fn = collate
    return loader
