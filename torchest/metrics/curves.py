"""Areas under the ROC and precision-recall curves."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from torchest.core.checks import check_choice, check_int
from torchest.core.logs import warn_once
from torchest.metrics.metric import (
    Metric,
    Sums,
    collect,
    deferred_when_traced,
    paired,
    weights_like,
)
from torchest.metrics.ratios import binary_labels
from torchest.metrics.readback import beside, is_unread, now, readback_for, refuse_if

BINS = ("uniform", "logit", "exact")
_TOLERATED_ERROR = 0.005
_BINS_PER_LOGIT = 2**14
_LARGEST_LOGIT = 750  # beyond that of any float64 between 0 and 1
_SLACK = 2**14

_Area = Callable[[torch.Tensor], float]
_Chunk = tuple[np.ndarray, np.ndarray]  # twice the bin plus the label, and the weight
_NO_ENTRIES: _Chunk = np.empty(0, np.int32), np.empty(0)


@deferred_when_traced
def auc(
    labels: Any,
    predictions: Any,
    weights: Any = None,
    num_thresholds: int | None = 200,
    curve: str = "ROC",
    *,
    bins: str = "uniform",
) -> Metric:
    """The area under the `"ROC"` curve, or under the precision-recall curve, `"PR"`.

    It is NaN unless there are rows of both classes. `bins` says how scores are counted:

    - `"uniform"`, as in TensorFlow: probabilities, between `num_thresholds` even thresholds. If
      that changes the area by more than 0.005, as it does for rare events, there is a warning.
    - `"logit"`: probabilities, in bins that are 2**-14 wide in log-odds. The result is within 0.001
      of scikit-learn's `roc_auc_score` or `average_precision_score` at any rate of positives.
    - `"exact"`, or `num_thresholds=None`: any scores. All are kept, and the result is
      scikit-learn's.
    """
    check_choice("curve", curve, ("ROC", "PR"))
    check_choice("bins", bins, BINS)
    check_int("num_thresholds", num_thresholds, 2, optional=True)
    wanted, scores = paired(labels, predictions)
    weight = weights_like(scores, weights).flatten()
    true = binary_labels(wanted.flatten(), weight)
    scores = scores.flatten().masked_fill(weight == 0, 0)
    refuse_if(scores.isnan(), "auc got predictions that are NaN. Look for NaNs in the input.")
    finest = _roc if curve == "ROC" else _average_precision
    if num_thresholds is None or bins == "exact":
        return collect(functools.partial(_exact_area, finest), true, scores, weight)
    refuse_if(
        (scores < 0) | (scores > 1),
        "auc takes probabilities, but got values from {:.3g} to {:.3g}. Apply a sigmoid, or pass "
        "bins='exact' for raw scores.",
        scores.aminmax,
    )
    if bins == "logit":
        return LogitHistogram.of(true, scores, weight, finest)
    count, area = num_thresholds - 1, _roc if curve == "ROC" else _interpolated_pr
    edges = (torch.arange(1, count, dtype=torch.float64) / count).float()
    cells = torch.bucketize(scores.float(), beside(edges, scores)) + count * true
    counts = weight.new_zeros(2 * count).index_add_(0, cells, weight).reshape(2, count)
    return _CheckedArea(counts, area, LogitHistogram.of(true, scores, weight, area))


@dataclass(frozen=True, eq=False)
class LogitHistogram(Metric):
    """Bins of equal width in log-odds. Only those that hold a row take memory.

    Attributes:
        finish: Turns the weights of negatives and positives, `[2, bins]`, into the value.
        summed: Entries without duplicates.
        pending: Entries that are yet to be added to those.
        pending_size: How many there are.
        deferred: The entries of batches that a `Readback` has been asked for.
    """

    finish: _Area
    summed: _Chunk
    pending: tuple[_Chunk, ...] = ()
    pending_size: int = 0
    deferred: tuple[Any, ...] = ()

    @classmethod
    def of(
        cls, true: torch.Tensor, probabilities: torch.Tensor, weight: torch.Tensor, finish: _Area
    ) -> "LogitHistogram":
        """The histogram of one batch."""
        logits = probabilities.double().logit().clamp(-_LARGEST_LOGIT, _LARGEST_LOGIT)
        cells = 2 * (logits * _BINS_PER_LOGIT).floor().int() + true
        if (readback := readback_for(cells)) is None:
            return cls(finish, _entries(cells, weight))
        return cls(finish, _NO_ENTRIES, deferred=(readback.later(_entries, cells, weight),))

    def merge(self, other: "LogitHistogram") -> "LogitHistogram":
        pending = (*self.pending, other.summed, *other.pending)
        size = self.pending_size + other.pending_size + len(other.summed[0]) + 64
        deferred = self.deferred + other.deferred
        if deferred and not is_unread(deferred[0]):
            arrived = [now(chunk) for chunk in deferred if not is_unread(chunk)]
            pending, size = (*pending, *arrived), size + sum(len(cells) for cells, _ in arrived)
            deferred = tuple(filter(is_unread, deferred))
        # Summing only when the entries have doubled keeps the time linear in the rows.
        if size > len(self.summed[0]) + _SLACK:
            return LogitHistogram(self.finish, _sum([self.summed, *pending]), deferred=deferred)
        return LogitHistogram(self.finish, self.summed, pending, size, deferred)

    def result(self) -> float:
        cells, weights = _sum([self.summed, *self.pending, *map(now, self.deferred)])
        bins, places = np.unique(cells >> 1, return_inverse=True)
        counts = np.zeros((2, len(bins)))
        counts[cells & 1, places] = weights
        return self.finish(torch.from_numpy(counts))


def _entries(cells: torch.Tensor, weight: torch.Tensor) -> _Chunk:
    return _sum([(cells.cpu().numpy(), weight.cpu().numpy())])


def _sum(chunks: list[_Chunk]) -> _Chunk:
    cells, weights = map(np.concatenate, zip(*chunks, strict=True))
    distinct, places = np.unique(cells, return_inverse=True)
    return distinct, np.bincount(places, weights, len(distinct))


@dataclass(frozen=True, eq=False)
class _CheckedArea(Sums):
    """The area by uniform bins, and the same area by fine ones to check it against."""

    fine: LogitHistogram

    def merge(self, other: Any) -> "_CheckedArea":
        return _CheckedArea(super().merge(other).totals, self.finish, self.fine.merge(other.fine))

    def result(self) -> float:
        area = super().result()
        if abs(area - self.fine.result()) > _TOLERATED_ERROR:
            warn_once(
                __name__,
                f"An auc is off by more than {_TOLERATED_ERROR}, because its evenly spaced "
                "thresholds cannot tell the scores apart, as happens with rare events. Give a "
                'head or a ready-made estimator auc_bins="logit", or te.metrics.auc bins="logit".',
            )
        return area


def _exact_area(area: _Area, true: np.ndarray, scores: np.ndarray, weight: np.ndarray) -> float:
    distinct, bins = np.unique(scores, return_inverse=True)
    counts = [np.bincount(bins, weight * (true == side), len(distinct)) for side in (False, True)]
    return area(torch.from_numpy(np.stack(counts)))


def _of_both_classes(counts: torch.Tensor) -> bool:
    return bool((counts.sum(1) > 0).all())


def _roc(counts: torch.Tensor) -> float:
    if not _of_both_classes(counts):
        return math.nan
    negatives, positives = counts.numpy()
    outranked = negatives.cumsum() - negatives / 2  # a tie counts half
    return float((positives * outranked).sum() / (positives.sum() * negatives.sum()))


def _average_precision(counts: torch.Tensor) -> float:
    if not _of_both_classes(counts):
        return math.nan
    negatives, positives = counts.flip(1).numpy()
    precision = _divide(positives.cumsum(), (positives + negatives).cumsum())
    return float((precision * positives).sum() / positives.sum())


def _interpolated_pr(counts: torch.Tensor) -> float:
    """Integrates precision over recall, with hits rising evenly through each bin.

    Precision itself is not linear between two thresholds (Davis and Goadrich, 2006).
    """
    if not _of_both_classes(counts):
        return math.nan
    negatives, positives = counts.flip(1).numpy()
    size = negatives + positives
    taken_before, hits_before = size.cumsum() - size, positives.cumsum() - positives
    rate = _divide(positives, size)
    growth = np.log1p(_divide(size, taken_before))
    area = rate * (positives + (hits_before - rate * taken_before) * growth)
    return float(area.sum() / positives.sum())


def _divide(top: Any, bottom: Any) -> Any:
    return np.where(bottom > 0, top / np.where(bottom > 0, bottom, 1), 0.0)
