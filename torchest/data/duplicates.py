"""Noticing an `IterableDataset` of which every loader worker yields the whole."""

import logging
from typing import Any

from torchest.core.checksums import batch_checksum
from torchest.data.batches import measure, slice_batch

logger = logging.getLogger(__name__)

_MOST_ROWS = 20_000  # past these it stops looking, so that a long pass pays nothing


class DuplicateRows:
    """Compares what the workers of one `DataLoader` yield. It takes their batches in turn."""

    def __init__(self, dataset: Any, workers: int) -> None:
        self._name = type(dataset).__name__
        self._sums = [0] * workers  # of the rows' checksums, so the rows' order does not matter
        self._batches = self._rows = 0
        self._is_looking = workers > 1

    def add(self, batch: Any) -> None:
        """Takes the next batch of the first pass."""
        if not self._is_looking:
            return
        layout, workers = measure(batch, allow_rows=True), len(self._sums)
        rows = (slice_batch(batch, row, row + 1) for row in range(layout.rows))
        checksums = map(batch_checksum, [batch] if layout.obstacle else rows)
        self._sums[self._batches % workers] += sum(checksums)
        self._batches, self._rows = self._batches + 1, self._rows + layout.rows
        if self._batches % workers == 0 and len(set(self._sums)) == 1:
            self._is_looking = False
            logger.warning(
                "All %d workers of this DataLoader yield the same rows, so each row is used %d "
                "times in a pass. In %s.__iter__, divide the rows by "
                "torch.utils.data.get_worker_info(), or set num_workers to 1.",
                workers,
                workers,
                self._name,
            )
        elif self._rows > _MOST_ROWS:
            self._is_looking = False
