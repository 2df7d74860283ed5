"""Areas under the ROC and precision-recall curves."""

import functools
from typing import Any

import numpy as np
import torch

from torchest.core.checks import check_choice, check_int
from torchest.core.errors import ModelFnError
from torchest.metrics.base import Metric, Sums, collect, paired, weights_like
from torchest.metrics.ratios import binary_labels


def auc(
    labels: Any,
    predictions: Any,
    weights: Any = None,
    num_thresholds: int | None = 200,
    curve: str = "ROC",
) -> Metric:
    """The area under the `"ROC"` curve, or under the precision-recall curve, `"PR"`.

    As in TensorFlow, `predictions` are probabilities, counted between `num_thresholds` even
    thresholds in constant memory. With `num_thresholds=None` any scores will do: all are kept, and
    the result is scikit-learn's `roc_auc_score` or `average_precision_score`.
    """
    check_choice("curve", curve, ("ROC", "PR"))
    check_int("num_thresholds", num_thresholds, 2, optional=True)
    wanted, scores = paired(labels, predictions)
    weight = weights_like(scores, weights).flatten()
    true = binary_labels(wanted.flatten(), weight)
    scores = scores.flatten().masked_fill(weight == 0, 0)
    if scores.isnan().any():
        raise ModelFnError("auc got predictions that are NaN. Look for NaNs in the input.")
    if num_thresholds is None:
        return collect(functools.partial(_exact_area, curve), true, scores, weight)
    if not ((scores >= 0) & (scores <= 1)).all():
        raise ModelFnError(
            f"auc takes probabilities, but got values from {scores.min():.3g} to "
            f"{scores.max():.3g}. Apply a sigmoid, or pass num_thresholds=None for raw scores."
        )
    bins = num_thresholds - 1
    edges = (torch.arange(1, bins, dtype=torch.float64) / bins).to(scores.device, torch.float32)
    cells = torch.bucketize(scores.float(), edges) + bins * true
    counts = weight.new_zeros(2 * bins).index_add_(0, cells, weight)
    return Sums(counts.reshape(2, bins), _binned_roc if curve == "ROC" else _binned_pr)


def _exact_area(curve: str, true: np.ndarray, scores: np.ndarray, weight: np.ndarray) -> float:
    distinct, bins = np.unique(scores, return_inverse=True)
    counts = [np.bincount(bins, weight * (true == side), len(distinct)) for side in (False, True)]
    if curve == "ROC":
        return _binned_roc(torch.from_numpy(np.stack(counts)))
    negatives, positives = counts[0][::-1], counts[1][::-1]
    precision = _divide(positives.cumsum(), (positives + negatives).cumsum())
    return float(_divide((precision * positives).sum(), positives.sum()))


def _binned_roc(counts: torch.Tensor) -> float:
    negatives, positives = counts.numpy()
    outranked = negatives.cumsum() - negatives / 2  # a tie counts half
    return float(_divide((positives * outranked).sum(), positives.sum() * negatives.sum()))


def _binned_pr(counts: torch.Tensor) -> float:
    """Integrates precision over recall, with hits rising evenly through each bin.

    Precision itself is not linear between two thresholds (Davis and Goadrich, 2006).
    """
    negatives, positives = counts.flip(1).numpy()
    size = negatives + positives
    taken_before, hits_before = size.cumsum() - size, positives.cumsum() - positives
    rate = _divide(positives, size)
    growth = np.log1p(_divide(size, taken_before))
    area = rate * (positives + (hits_before - rate * taken_before) * growth)
    return float(_divide(area.sum(), positives.sum()))


def _divide(top: Any, bottom: Any) -> Any:
    return np.where(bottom > 0, top / np.where(bottom > 0, bottom, 1), 0.0)
