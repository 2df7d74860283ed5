"""Counts of positive and negative rows by score, in bins that are equally fine at any rate."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from torchest.metrics.metric import Metric

BINS_PER_LOGIT = 2**14
_LARGEST_LOGIT = 750  # beyond that of any float64 between 0 and 1
_SLACK = 2**14

_Chunk = tuple[np.ndarray, np.ndarray]  # twice the bin plus the label, and the weight


@dataclass(frozen=True, eq=False)
class LogitHistogram(Metric):
    """Bins of equal width in log-odds. Only those that hold a row take memory.

    Attributes:
        finish: Turns the weights of negatives and positives, `[2, bins]`, into the value.
        summed: Entries, each of which is there once.
        pending: Entries that are yet to be added to those.
        pending_size: How many there are.
    """

    finish: Callable[[torch.Tensor], float]
    summed: _Chunk
    pending: tuple[_Chunk, ...] = ()
    pending_size: int = 0

    @classmethod
    def of(
        cls,
        true: torch.Tensor,
        probabilities: torch.Tensor,
        weight: torch.Tensor,
        finish: Callable[[torch.Tensor], float],
    ) -> "LogitHistogram":
        """The histogram of one batch."""
        logits = probabilities.double().logit().clamp(-_LARGEST_LOGIT, _LARGEST_LOGIT)
        cells = 2 * (logits * BINS_PER_LOGIT).floor().int() + true
        return cls(finish, _sum([(cells.cpu().numpy(), weight.cpu().numpy())]))

    def merge(self, other: "LogitHistogram") -> "LogitHistogram":
        pending = (*self.pending, other.summed, *other.pending)
        size = self.pending_size + other.pending_size + len(other.summed[0]) + 64
        # Summing only when the entries have doubled keeps the time linear in the rows.
        if size > len(self.summed[0]) + _SLACK:
            return LogitHistogram(self.finish, _sum([self.summed, *pending]))
        return LogitHistogram(self.finish, self.summed, pending, size)

    def result(self) -> float:
        cells, weights = _sum([self.summed, *self.pending])
        bins, places = np.unique(cells >> 1, return_inverse=True)
        counts = np.zeros((2, len(bins)))
        counts[cells & 1, places] = weights
        return self.finish(torch.from_numpy(counts))


def _sum(chunks: list[_Chunk]) -> _Chunk:
    cells, weights = map(np.concatenate, zip(*chunks, strict=True))
    distinct, places = np.unique(cells, return_inverse=True)
    return distinct, np.bincount(places, weights, len(distinct))
