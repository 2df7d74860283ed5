"""What all pipelines share: choosing a batch's rows, keeping one part of them, and mapping it."""

import abc
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from torchest.core import nest, seeds
from torchest.core.checksums import batch_checksum
from torchest.core.errors import InputError
from torchest.data.rows import RowLoader, collate
from torchest.data.source import Batch, Partition, ReadRequest, Source
from torchest.data.stages import Arrangement, Batching, Map, Prefetch, Stage
from torchest.data.workers import load_ahead


class _MapTask(NamedTuple):
    position: int
    rows: np.ndarray
    first: int
    whole_rows: int
    seed: int | None
    parts: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Pipeline(Source):
    """The source behind a `Dataset`. It shuffles, selects and batches first, and maps last.

    Maps act on each element alone, so they commute with the other stages. Running them last means
    that they never see a row that is skipped, or that another replica will take.
    """

    row_maps: tuple[Map, ...] = ()
    batch_maps: tuple[Map, ...] = ()
    prefetch: int = 0
    _row_loader: RowLoader = field(default_factory=RowLoader, init=False)

    @property
    def endless(self) -> bool:  # type: ignore[override]
        return self.length is None

    @property
    @abc.abstractmethod
    def batched(self) -> bool:
        """Whether the elements are batches rather than single rows."""

    @abc.abstractmethod
    def _arranged(self, stage: Arrangement) -> "Pipeline":
        """A new pipeline whose elements are arranged by `stage`."""

    @abc.abstractmethod
    def _choose(self, request: ReadRequest) -> Iterator[tuple[int, np.ndarray]]:
        """Each requested position that exists, and an array with an item for each of its rows."""

    @abc.abstractmethod
    def _gather(self, rows: np.ndarray) -> Any:
        """The batch of some chosen rows: a copy, so that a map may work in place."""

    def then(self, stage: Stage) -> "Pipeline":
        """A new pipeline that ends with `stage`."""
        if isinstance(stage, Prefetch):
            return dataclasses.replace(self, prefetch=stage.size)
        if isinstance(stage, Map):
            if self.batched:
                return dataclasses.replace(self, batch_maps=(*self.batch_maps, stage))
            return dataclasses.replace(self, row_maps=(*self.row_maps, stage))
        if isinstance(stage, Batching) and self.batched:
            raise InputError("This dataset is batched already. Call batch() once.")
        return self._arranged(stage)

    def read(self, request: ReadRequest) -> Iterator[Batch]:
        jobs = self._plan(request)
        if self.prefetch and self._mapped:  # without maps there is no work to overlap
            return load_ahead(self._load, jobs, self.prefetch)
        return map(self._load, jobs)

    @property
    def _mapped(self) -> bool:
        return bool(self.row_maps or self.batch_maps)

    def _plan(self, request: ReadRequest) -> Iterator[_MapTask]:
        seeded = request.reseed and self._mapped
        part = request.part if self.batched else Partition()
        for position, rows in self._choose(request):
            if request.first_batch_probe is None and part.total > 1:
                request.first_batch_probe = self._gather(rows)  # unmapped: runs no user code
            first, last = part.bounds(len(rows))
            seed = seeds.derive(request.seed, position) if seeded else None
            yield _MapTask(position, rows[first:last], first, len(rows), seed, part.total)

    def _load(self, job: _MapTask) -> Batch:
        if not self.batched:
            return Batch(job.position, self._mapped_rows(job)[0], None)
        if not len(job.rows) and self._mapped:
            return Batch(job.position, None, job.whole_rows)  # maps never see an empty batch
        value = collate(self._mapped_rows(job)) if self.row_maps else self._gather(job.rows)
        if self.batch_maps and job.seed is not None:
            seeds.seed_all(seeds.derive(job.seed, job.first))
        for stage in self.batch_maps:
            value = nest.as_batch(stage(value))
        if not self._mapped or job.seed is None:
            return Batch(job.position, value, job.whole_rows)
        checksum = job.parts, batch_checksum(value, sampled=True)
        return Batch(job.position, value, job.whole_rows, len(job.rows), checksum)

    def _mapped_rows(self, job: _MapTask) -> list[Any]:
        def mapped(place: int) -> Any:
            row = nest.map_leaves(_only_row, self._gather(job.rows[place : place + 1]))
            for stage in self.row_maps:
                row = stage(row)
            return row

        return self._row_loader.load(mapped, range(len(job.rows)), job.seed, job.first)


def _only_row(leaf: Any) -> Any:
    return leaf if nest.leaf_rows(leaf) is None else leaf[0]
