"""The pipeline of an in-memory `Dataset`, which gathers each batch by index."""

import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from torchest.core import nest, seeds
from torchest.core.errors import InputError
from torchest.data.ahead import load_ahead
from torchest.data.order import Batches, Order
from torchest.data.rows import RowLoader, collate
from torchest.data.source import Batch, Request
from torchest.data.stages import Batching, Map, Pipeline, Prefetch, Stage

_PLANNED_ROWS = 16_384  # indices are worked out this many at a time, to share NumPy's overhead


class _Job(NamedTuple):
    position: int
    indices: np.ndarray
    first: int
    whole_rows: int
    seed: int | None


@dataclass(frozen=True, eq=False)
class IndexedPipeline(Pipeline):
    """Rows in memory, or a `range`.

    Maps act on each element alone, so they commute with the stages that only reorder. Any chain of
    stages therefore comes down to one order of rows, one order of batches and two lists of maps.
    """

    columns: Any
    size: int
    rows: Order
    batches: Batches | None = None
    row_maps: tuple[Map, ...] = ()
    batch_maps: tuple[Map, ...] = ()
    prefetch: int = 0
    _row_loader: RowLoader = field(default_factory=RowLoader, init=False)

    @classmethod
    def of(cls, columns: Any, size: int) -> "IndexedPipeline":
        """The `size` rows of `columns`, in order."""
        return cls(columns, size, Order(size, max(size, 1)))

    def then(self, stage: Stage) -> "IndexedPipeline":
        replace = functools.partial(dataclasses.replace, self)
        if isinstance(stage, Prefetch):
            return replace(prefetch=stage.size)
        if isinstance(stage, Batching):
            if self.batches is not None:
                raise InputError("This dataset is batched already. Call batch() once.")
            return replace(batches=Batches.of(self.rows, stage.size, stage.drop_remainder))
        if self.batches is None:
            if isinstance(stage, Map):
                return replace(row_maps=(*self.row_maps, stage))
            return replace(rows=self.rows.then(stage))
        if isinstance(stage, Map):
            return replace(batch_maps=(*self.batch_maps, stage))
        order = self.batches.order.then(stage)
        return replace(batches=dataclasses.replace(self.batches, order=order))

    @property
    def length(self) -> int | None:  # type: ignore[override]
        return self.rows.length if self.batches is None else self.batches.order.length

    @property
    def endless(self) -> bool:  # type: ignore[override]
        return self.length is None

    @property
    def batched(self) -> bool:
        return self.batches is not None

    def fingerprint(self) -> Any:
        size = self.batches.size if self.batches else None
        return {"rows": self.size, "batch_size": size, "batches": self.length}

    def read(self, request: Request) -> Iterator[Batch]:
        jobs = self._plan(request)
        if self.prefetch and (self.row_maps or self.batch_maps):  # a gather leaves nothing to hide
            return load_ahead(self._load, jobs, self.prefetch)
        return map(self._load, jobs)

    def _plan(self, request: Request) -> Iterator[_Job]:
        batches = self.batches or Batches.of(self.rows, 1, drop_remainder=False)
        length, seeded = self.length, request.reseed and bool(self.row_maps or self.batch_maps)
        planned: list[np.ndarray] = []
        start = 0
        for position in request.positions:
            if length is not None and position >= length:
                return
            if not 0 <= position - start < len(planned):
                ahead = max(1, min(2 * len(planned) + 8, _PLANNED_ROWS // batches.size))
                start, stop = position, position + ahead
                planned = batches.resolve(start, min(stop, length or stop), request)
            indices = planned[position - start]
            first, last = request.part.bounds(len(indices))
            seed = seeds.derive(request.seed, position) if seeded else None
            yield _Job(position, indices[first:last] % self.size, first, len(indices), seed)

    def _load(self, job: _Job) -> Batch:
        if self.batches is None:
            (row,) = self._row_loader.load(self._row, job.indices.tolist(), job.seed, 0)
            return Batch(job.position, row, None)
        if not len(job.indices) and (self.row_maps or self.batch_maps):
            return Batch(job.position, None, job.whole_rows)  # maps never see an empty batch
        if self.row_maps:
            rows = self._row_loader.load(self._row, job.indices.tolist(), job.seed, job.first)
            value = collate(rows)
        else:
            value = self._gather(job.indices)
        if self.batch_maps and job.seed is not None:
            seeds.seed_all(seeds.derive(job.seed, job.first))
        for stage in self.batch_maps:
            value = nest.as_batch(stage(value))
        return Batch(job.position, value, job.whole_rows)

    def _gather(self, indices: np.ndarray) -> Any:
        if isinstance(self.columns, range):
            return torch.from_numpy(self.columns.start + indices * self.columns.step)
        return nest.take_rows(self.columns, indices)

    def _row(self, index: int) -> Any:
        # A gather copies, so a map that works in place cannot damage the data.
        one = self._gather(np.array([index]))
        row = nest.map_leaves(lambda leaf: leaf if nest.leaf_rows(leaf) is None else leaf[0], one)
        for stage in self.row_maps:
            row = stage(row)
        return row
