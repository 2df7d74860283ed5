"""The pipelines of an in-memory `Dataset`, which gather each batch by index."""

import abc
import dataclasses
import itertools
import math
import sys
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from torchest.core import nest, seeds
from torchest.data.formats import storage
from torchest.data.ops.batch import Batches
from torchest.data.order import Arrangement, Order
from torchest.data.pipeline import MapTask, Pipeline
from torchest.data.rows import SAMPLED_ROWS, identity_of, spaced_rows
from torchest.data.source import Partition, ReadRequest
from torchest.data.stream import Blocks, Cardinality, Mark, Pass, State, Stream
from torchest.data.stream_blocks import Block, Part, Stacked

_PLANNED_ROWS = 16_384  # indices are worked out this many at a time, to share NumPy's overhead
_STREAMED_ROWS = 1024


class _ByIndex(Pipeline):
    """A pipeline that works out which rows each position holds."""

    @abc.abstractmethod
    def choose(self, request: ReadRequest) -> Iterator[tuple[int, np.ndarray]]:
        """Each requested position that exists, and the indices of its rows."""

    def part_of(self, rows: np.ndarray) -> Part:
        """Some chosen rows, for a stream."""
        return Stacked(self._gather(rows))

    def _unmapped(self) -> Stream:
        return _Streamed(self)

    def _plan(self, request: ReadRequest) -> Iterator[MapTask]:
        part = request.part if self.batched else Partition()
        for position, rows in self.choose(request):
            if request.first_batch_probe is None and part.total > 1:
                request.first_batch_probe = self._gather(rows)  # unmapped: runs no user code
            first, last = part.bounds(len(rows))
            whole_rows = len(rows) if self.batched else None
            yield MapTask(position, rows[first:last], first, last - first, whole_rows)

    def _row(self, rows: np.ndarray, place: int) -> Any:
        return nest.map_leaves(_only_row, self._gather(rows[place : place + 1]))


def _only_row(leaf: Any) -> Any:
    return leaf if nest.leaf_rows(leaf) is None else leaf[0]


@dataclass(frozen=True, eq=False)
class IndexedPipeline(_ByIndex):
    """Rows in memory, or a `range`. Its operations reduce to a row order and a batch order.

    Attributes:
        files: If the rows are paths, the files. They identify the data, wherever it is kept.
    """

    columns: Any
    size: int
    rows: Order
    batches: Batches | None = None
    files: Sequence[storage.File] = ()

    @classmethod
    def of(cls, columns: Any) -> "IndexedPipeline":
        """The rows of `columns`, in order."""
        size = len(columns) if isinstance(columns, range) else nest.count_rows(columns)
        return cls(columns, size, Order.of(size))

    @property
    def length(self) -> int | None:  # type: ignore[override]
        return self.rows.length if self.batches is None else self.batches.order.length

    @property
    def batched(self) -> bool:
        return self.batches is not None

    def fingerprint(self) -> Any:
        size = self.batches.size if self.batches else None
        return {"rows": self.size, "batch_size": size, "batches": self.length}

    def identity(self) -> str:
        if self.files:
            return storage.checksum(self.files)
        # The first rows in their order show which part of the columns a take() or skip() chose.
        chosen = (rows.tolist() for _, rows in self.choose(ReadRequest()))
        first = list(itertools.islice(itertools.chain.from_iterable(chosen), SAMPLED_ROWS))
        samples = [self._gather(np.array(first, np.int64)), self._gather(spaced_rows(self.size))]
        return identity_of(self.rows.length, samples)

    def arranged(self, arrangement: Arrangement) -> Pipeline:
        if self.batches is None:
            return dataclasses.replace(self, rows=arrangement.of_order(self.rows))
        batches = dataclasses.replace(self.batches, order=arrangement.of_order(self.batches.order))
        return dataclasses.replace(self, batches=batches)

    def in_batches(self, size: int, drop_remainder: bool) -> Pipeline:
        return dataclasses.replace(self, batches=Batches.of(self.rows, size, drop_remainder))

    def part_of(self, rows: np.ndarray) -> Part:
        if isinstance(self.columns, range):
            return super().part_of(rows)
        return Stacked(self.columns, rows)

    def choose(self, request: ReadRequest) -> Iterator[tuple[int, np.ndarray]]:
        batches = self.batches or Batches.of(self.rows, 1, drop_remainder=False)
        length = self.length
        planned: list[np.ndarray] = []
        start = 0
        for position in request.positions:
            if length is not None and position >= length:
                return
            if not 0 <= position - start < len(planned):
                ahead = max(1, min(2 * len(planned) + 8, _PLANNED_ROWS // batches.size))
                start, stop = position, position + ahead
                planned = batches.resolve(start, min(stop, length or stop), request, self.size)
            yield position, planned[position - start]

    def _gather(self, rows: np.ndarray) -> Any:
        if isinstance(self.columns, range):
            return torch.from_numpy(self.columns.start + rows * self.columns.step)
        return nest.take_rows(self.columns, rows)


@dataclass(frozen=True, eq=False)
class StoredBatches(_ByIndex):
    """Finished batches in memory, kept separate because each may be padded differently.

    Attributes:
        bounds: Where each batch starts and the last one ends, counting rows through all of them.
    """

    values: list[Any]
    bounds: np.ndarray
    order: Order
    batched = True

    @classmethod
    def of(cls, values: list[Any]) -> "StoredBatches":
        """The batches `values`, in order."""
        return cls(values, np.cumsum([0, *map(nest.count_rows, values)]), Order.of(len(values)))

    @property
    def length(self) -> int | None:  # type: ignore[override]
        return self.order.length

    def fingerprint(self) -> Any:
        return {"rows": int(self.bounds[-1]), "batches": self.length}

    def identity(self) -> str:
        samples = [self.values[number] for number in spaced_rows(len(self.values))[::8]]
        return identity_of(int(self.bounds[-1]), samples)

    def arranged(self, arrangement: Arrangement) -> Pipeline:
        return dataclasses.replace(self, order=arrangement.of_order(self.order))

    def in_batches(self, size: int, drop_remainder: bool) -> Pipeline:
        raise AssertionError("Batches are not batched again.")

    def choose(self, request: ReadRequest) -> Iterator[tuple[int, np.ndarray]]:
        for position in request.positions:
            if self.length is not None and position >= self.length:
                return
            (batch,) = self.order.resolve(np.array([position]), request) % len(self.values)
            yield position, np.arange(self.bounds[batch], self.bounds[batch + 1])

    def _gather(self, rows: np.ndarray) -> Any:
        batch = int(self.bounds.searchsorted(rows[0], "right")) - 1 if len(rows) else 0
        return nest.take_rows(self.values[batch], rows - self.bounds[batch])


@dataclass(frozen=True, eq=False)
class _Streamed(Stream):
    """The unmapped elements of a pipeline in memory. A mark is a position."""

    pipeline: _ByIndex = field(repr=False)

    @property
    def batched(self) -> bool | None:
        return self.pipeline.batched

    @property
    def schema(self) -> Mapping[str, Hashable]:
        columns = getattr(self.pipeline, "columns", None)
        if isinstance(columns, range):
            return {"element": torch.int64}
        leaves = nest.named_leaves(columns, "element")
        return {path: leaf.dtype for path, leaf in leaves if isinstance(leaf, torch.Tensor)}

    def blocks(self, pass_: Pass, mark: Mark) -> Blocks:
        pipeline, seed, epoch, first = self.pipeline, pass_.seed, pass_.epoch, mark or 0
        if pass_.lap:
            seed, epoch = pass_.key(), seeds.derive(epoch, pass_.lap)
        request = ReadRequest(seed, epoch, itertools.count(first))
        if pipeline.batched:
            for position, rows in pipeline.choose(request):
                yield position, Block.holding([Block.of(pipeline.part_of(rows))])
            return
        assert isinstance(pipeline, IndexedPipeline)
        end = sys.maxsize if pipeline.length is None else pipeline.length
        for start in range(first, end, _STREAMED_ROWS):
            rows = pipeline.rows.resolve(
                np.arange(start, min(start + _STREAMED_ROWS, end)), request
            )
            yield start, Block.of(pipeline.part_of(rows % pipeline.size))

    def cardinality(self, count_files: bool = False) -> Cardinality:
        return math.inf if self.pipeline.length is None else self.pipeline.length

    def state_at(self, pass_: Pass, position: int) -> State:
        return 0, position

    def fingerprint(self) -> dict[str, Any]:
        return self.pipeline.fingerprint()

    def identity(self) -> str | None:
        return self.pipeline.identity()
