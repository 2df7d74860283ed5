"""The pipelines of an in-memory `Dataset`, which gather each batch by index."""

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from torchest.core import nest
from torchest.data.order import Batches, Order
from torchest.data.pipeline import Pipeline
from torchest.data.rows import SAMPLED_ROWS, identity_of, spaced_rows
from torchest.data.source import ReadRequest
from torchest.data.stages import Arrangement, Batching

_PLANNED_ROWS = 16_384  # indices are worked out this many at a time, to share NumPy's overhead


@dataclass(frozen=True, eq=False)
class IndexedPipeline(Pipeline):
    """Rows in memory, or a `range`. Its stages reduce to a row order and a batch order."""

    columns: Any
    size: int
    rows: Order
    batches: Batches | None = None

    @classmethod
    def of(cls, columns: Any, size: int) -> "IndexedPipeline":
        """The `size` rows of `columns`, in order."""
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
        # The first rows in their order show which part of the columns a take() or skip() chose.
        chosen = (rows.tolist() for _, rows in self._choose(ReadRequest()))
        first = list(itertools.islice(itertools.chain.from_iterable(chosen), SAMPLED_ROWS))
        samples = [self._gather(np.array(first, np.int64)), self._gather(spaced_rows(self.size))]
        return identity_of(self.rows.length, samples)

    def _arranged(self, stage: Arrangement) -> "IndexedPipeline":
        if isinstance(stage, Batching):
            batches = Batches.of(self.rows, stage.size, stage.drop_remainder)
        elif self.batches is None:
            return dataclasses.replace(self, rows=self.rows.then(stage))
        else:
            batches = dataclasses.replace(self.batches, order=self.batches.order.then(stage))
        return dataclasses.replace(self, batches=batches)

    def _choose(self, request: ReadRequest) -> Iterator[tuple[int, np.ndarray]]:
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
class StoredBatches(Pipeline):
    """Finished batches in memory, kept separate because each may be padded differently.

    Attributes:
        bounds: Where each batch starts and the last one ends, counting rows through all of them.
    """

    values: list[Any]
    bounds: np.ndarray
    order: Order

    @classmethod
    def of(cls, values: list[Any]) -> "StoredBatches":
        """The batches `values`, in order."""
        return cls(values, np.cumsum([0, *map(nest.count_rows, values)]), Order.of(len(values)))

    @property
    def length(self) -> int | None:  # type: ignore[override]
        return self.order.length

    @property
    def batched(self) -> bool:
        return True

    def fingerprint(self) -> Any:
        return {"rows": int(self.bounds[-1]), "batches": self.length}

    def identity(self) -> str:
        samples = [self.values[number] for number in spaced_rows(len(self.values))[::8]]
        return identity_of(int(self.bounds[-1]), samples)

    def _arranged(self, stage: Arrangement) -> "StoredBatches":
        assert not isinstance(stage, Batching)
        return dataclasses.replace(self, order=self.order.then(stage))

    def _choose(self, request: ReadRequest) -> Iterator[tuple[int, np.ndarray]]:
        for position in request.positions:
            if self.length is not None and position >= self.length:
                return
            (batch,) = self.order.resolve(np.array([position]), request) % len(self.values)
            yield position, np.arange(self.bounds[batch], self.bounds[batch + 1])

    def _gather(self, rows: np.ndarray) -> Any:
        batch = int(self.bounds.searchsorted(rows[0], "right")) - 1 if len(rows) else 0
        return nest.take_rows(self.values[batch], rows - self.bounds[batch])
