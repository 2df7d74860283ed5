"""What all pipelines share: keeping one part of each batch, and applying the last maps to it."""

import abc
import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torchest.core import seeds
from torchest.core.checksums import batch_checksum
from torchest.data import whole_batch
from torchest.data.batches import share_of
from torchest.data.ops.map import Mapped, Maps, Unpacking
from torchest.data.order import Arrangement
from torchest.data.rows import RowLoader, collate
from torchest.data.source import Batch, Partition, ReadRequest, Source
from torchest.data.stream import Stream
from torchest.data.workers import load_ahead


class MapTask(NamedTuple):
    """One replica's part of a batch, before the maps.

    Attributes:
        position: The batch's number in its pass.
        rows: What `Pipeline._gather` and `Pipeline._row` take.
        first: The place of its first row in the whole batch.
        size: The number of its rows, or None if they were not counted.
        whole_rows: The number of rows in the whole batch, likewise.
    """

    position: int
    rows: Any
    first: int = 0
    size: int | None = None
    whole_rows: int | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Pipeline(Source):
    """The source behind a `Dataset`: elements in some order, and the maps that come last."""

    maps: Maps = field(default_factory=Maps)
    prefetch: int = 0
    _row_loader: RowLoader = field(default_factory=RowLoader, init=False)

    @property
    def endless(self) -> bool:  # type: ignore[override]
        return self.length is None

    @property
    def runs_user_code(self) -> bool:
        """Whether reading calls a function of the user's, and so seeds the global generators."""
        return bool(self.maps)

    @property
    @abc.abstractmethod
    def batched(self) -> bool | None:
        """See `Stream.batched`."""

    @abc.abstractmethod
    def arranged(self, arrangement: Arrangement) -> "Pipeline":
        """A new pipeline whose elements are arranged by one more operation."""

    @abc.abstractmethod
    def in_batches(self, size: int, drop_remainder: bool) -> "Pipeline":
        """A new pipeline whose elements are batches of these."""

    @abc.abstractmethod
    def _unmapped(self) -> Stream:
        """The elements before the maps."""

    @abc.abstractmethod
    def _plan(self, request: ReadRequest) -> Iterator[MapTask]:
        """The task of each requested position that exists."""

    @abc.abstractmethod
    def _gather(self, rows: Any) -> Any:
        """The batch of a task's rows, which a map may change in place."""

    @abc.abstractmethod
    def _row(self, rows: Any, place: int) -> Any:
        """A new copy of one of a task's rows."""

    def opened(self, wants_batches: bool = False) -> "Pipeline":
        """This pipeline for one reader. See `Pass.wants_batches`."""
        return self

    def mapped(self, fn: Unpacking, parallel: int = 1) -> "Pipeline":
        """A new pipeline with one more map."""
        return dataclasses.replace(self, maps=self.maps.then(fn, parallel, self.batched))

    def as_stream(self) -> Stream:
        """The elements, for an operation that looks at them."""
        return Mapped(self._unmapped(), self.maps) if self.maps else self._unmapped()

    def read(self, request: ReadRequest) -> Iterator[Batch]:
        if self.maps.of_batches and request.part.total > 1:
            return self._read_in_parts(request)
        return self._read(request)

    def _read(self, request: ReadRequest) -> Iterator[Batch]:
        load = functools.partial(self._load, request.seed, request.part.total)
        if self.maps and (self.prefetch or self.maps.parallel > 1):
            return load_ahead(load, self._plan(request), self.prefetch or 2, self.maps.parallel)
        return map(load, self._plan(request))

    def _read_in_parts(self, request: ReadRequest) -> Iterator[Batch]:
        """Maps this replica's rows alone, until a map asks for the whole batch."""
        positions, asked = request.positions, collections.deque[int]()
        request.positions = (asked.append(position) or position for position in positions)  # type: ignore[func-returns-value]
        with contextlib.suppress(whole_batch.PartialBatchError):
            for batch in self._read(request):
                asked.popleft()
                yield batch
            return
        rest = itertools.chain(asked, positions)
        for batch in self._read(dataclasses.replace(request, positions=rest, part=Partition())):
            own, first, last, rows = share_of(batch.value, request.part)
            yield Batch(batch.position, own, rows, last - first, batch.checksum)

    def _load(self, pass_seed: int, parts: int, task: MapTask) -> Batch:
        position, maps = task.position, self.maps
        if not self.runs_user_code:
            value = (
                self._gather(task.rows) if self.batched is not False else self._row(task.rows, 0)
            )
            return Batch(position, value, task.whole_rows)
        if task.size == 0:
            return Batch(position, None, task.whole_rows)  # maps never see an empty batch
        seed = seeds.derive(pass_seed, position)
        if self.batched is False:
            return Batch(position, self._mapped_rows(task, seed)[0], None)
        value = collate(self._mapped_rows(task, seed)) if maps.of_rows else self._gather(task.rows)
        if maps.of_batches:
            seeds.seed_all(seeds.derive(seed, task.first))
            with whole_batch.partial(parts > 1):
                value = maps.map_batch(value)
        checksum = parts, batch_checksum(value, sampled=True)
        return Batch(position, value, task.whole_rows, task.size, checksum)

    def _mapped_rows(self, task: MapTask, seed: int) -> list[Any]:
        def mapped(place: int) -> Any:
            return self.maps.map_row(self._row(task.rows, place))

        return self._row_loader.load(mapped, range(task.size or 1), seed, task.first)
