"""Reading any iterable of batches. Every replica reads all of it, and keeps its own rows."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

from torch.utils.data import DataLoader, default_collate

from torchest.core import nest, seeds
from torchest.core.errors import InputError
from torchest.data import loader
from torchest.data.ahead import start_worker
from torchest.data.rows import collate
from torchest.data.source import Batch, Request, Source

_END = object()


class IterableSource(Source):
    """An iterable. `again` makes a new one, for the passes after a one-shot iterator's first."""

    def __init__(self, iterable: Iterable[Any], again: Callable[[], Any] | None) -> None:
        if type(iterable) is DataLoader:
            iterable = copy.copy(iterable)
            iterable.worker_init_fn = functools.partial(start_worker, iterable.worker_init_fn)
            if iterable.collate_fn is default_collate:
                iterable.collate_fn = collate
        self._iterable = iterable
        self._again = again
        self._used = False
        self._stateful: Any = None
        self._cursor = 0
        self.endless = isinstance(iterable, (itertools.cycle, itertools.count))
        try:
            self.length = len(iterable) if isinstance(iterable, Sized) else None
        except TypeError:  # a DataLoader over an IterableDataset
            self.length = None

    def state(self, position: int) -> Any:
        if self._stateful is None or position != self._cursor:
            return None
        return self._stateful.state_dict()

    def read(self, request: Request) -> Iterator[Batch]:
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
                    self._cursor = 0
                    return
                self._cursor += 1
            value = nest.as_batch(value)
            if request.witness is None:
                request.witness = value
            yield self._part(position, value, request)

    def _start(self, request: Request, position: int, state: Any) -> Iterator[Any]:
        seeds.seed_all(request.seed)
        if self._used and isinstance(self._iterable, Iterator):
            if self._again is None:
                raise InputError(
                    "This input is an iterator, which can be read only once. Pass a function "
                    "that makes it, or something re-iterable such as a list or a DataLoader."
                )
            self._iterable = self._again()
        self._used = True
        iterable: Any = self._iterable
        if isinstance(iterable, DataLoader):
            loader.start_epoch(iterable, request)
        elif hasattr(iterable, "set_epoch"):
            iterable.set_epoch(request.epoch)
        seeds.seed_all(seeds.derive(request.seed, "start"))

        # An iterable is told its state before it is iterated; an iterator, after it is made.
        batches = None if _has_state(iterable) else iter(iterable)
        owner = iterable if batches is None else batches
        self._stateful = owner if _has_state(owner) else None
        self._cursor = 0
        if self._stateful is not None and state is not None:
            self._stateful.load_state_dict(state)
            self._cursor = position
        return iter(iterable) if batches is None else batches

    @staticmethod
    def _part(position: int, value: Any, request: Request) -> Batch:
        if request.part.total == 1:
            return Batch(position, value, None)
        rows = nest.count_rows(value)
        return Batch(position, nest.slice_rows(value, *request.part.bounds(rows)), rows)


def _has_state(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
