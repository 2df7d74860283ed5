"""Metrics of the order that scores give to the items of each user or query."""

import functools
import math
from typing import Any

import numpy as np
import torch

from torchest.core.checks import check_choice, check_int
from torchest.core.errors import ModelFnError
from torchest.core.logs import warn_once
from torchest.metrics.group_rows import GroupRows, Ranking
from torchest.metrics.metric import Metric, deferred_when_traced, paired, weights_like
from torchest.metrics.ratios import binary_labels, mean
from torchest.metrics.readback import refuse_if

AVERAGES = ("rows", "positives", "uniform")
GAINS = ("linear", "exponential")


@deferred_when_traced
def grouped_auc(
    labels: Any, predictions: Any, groups: Any, weights: Any = None, *, average: str = "rows"
) -> Metric:
    """The mean over groups of the exact area under each one's ROC curve.

    A tie counts half, and a group of one class is left out. All rows are kept until the result.

    Args:
        labels: 0 or 1.
        predictions: Any scores.
        groups: The key of each row's group, such as its user: integers or text.
        weights: As for `auc`.
        average: Weighs each group by the weight of its `"rows"`, by that of its `"positives"`,
            or like any other (`"uniform"`).
    """
    check_choice("average", average, AVERAGES)
    wanted, scores, weight = _checked("grouped_auc", labels, predictions, weights)
    true = binary_labels(wanted, weight)
    return GroupRows.of(groups, true, scores, weight, functools.partial(_mean_area, average))


@deferred_when_traced
def ndcg(
    labels: Any,
    predictions: Any,
    k: int | None = None,
    weights: Any = None,
    *,
    groups: Any = None,
    gain: str = "linear",
) -> Metric:
    """The mean over lists of the discounted cumulative gain, as a share of the best possible.

    Items with equal scores share their places. A list with no relevant item is left out.

    Args:
        labels: The relevance of each item, from 0 up.
        predictions: Any scores. Without `groups`, their last axis is a whole list.
        k: Counts only this many places.
        weights: An item of weight 0 is not in its list. A list has the mean weight of its items.
        groups: The key of each row's list, such as its query: integers or text. A list may then
            be spread over batches, so all rows are kept until the result.
        gain: What an item is worth: its label (`"linear"`), or `2 ** label - 1` (`"exponential"`).
    """
    check_int("k", k, optional=True)
    check_choice("gain", gain, GAINS)
    wanted, scores, weight = _checked("ndcg", labels, predictions, weights)
    gains = wanted.double().masked_fill(weight == 0, 0)
    gains = gains if gain == "linear" else gains.exp2() - 1
    refuse_if(
        (gains < 0) | ~gains.isfinite(),
        "ndcg takes labels from 0 up whose gains are finite, but got others. Fix the labels, or "
        "give padding a weight of 0.",
    )
    if groups is not None:
        return GroupRows.of(groups, gains, scores, weight, functools.partial(_mean_ndcg, k))
    if scores.ndim < 2:
        raise ModelFnError(
            f"ndcg got predictions of shape {list(scores.shape)}. Give it [lists, items], or say "
            "which list each row is in with groups=."
        )
    if scores.shape[-1] == 1:
        warn_once(
            __name__,
            "ndcg got lists of one item, for which any model gets 1. If each row is an item, say "
            "which list it is in with groups=.",
        )
    return _ndcg_of_lists(gains, scores, weight, k)


def _checked(name: str, labels: Any, predictions: Any, weights: Any) -> tuple[torch.Tensor, ...]:
    wanted, scores = paired(labels, predictions)
    weight = weights_like(scores, weights)
    scores = scores.double().masked_fill(weight == 0, 0)
    refuse_if(scores.isnan(), f"{name} got predictions that are NaN. Look for NaNs in the input.")
    refuse_if(~weight.isfinite(), f"{name} got weights that are NaN or infinite. Fill them in.")
    return wanted, scores, weight


def _mean_area(average: str, rows: Ranking) -> float:
    groups, ties, true, weights = rows
    both = weights * true, weights * (1 - true)
    totals = [np.bincount(groups, own) for own in both]
    is_mixed = (totals[0] > 0) & (totals[1] > 0)
    # With shares of 1 in each group, a heavy group cannot swamp the running sum of the next.
    positives, negatives = (
        np.bincount(ties, own / np.where(is_mixed, total, np.inf)[groups])
        for own, total in zip(both, totals, strict=True)
    )
    owners = groups[_starts(ties)]
    above = positives.cumsum() - positives
    above -= above[_starts(owners)][owners]
    pairs = np.bincount(owners, positives) * np.bincount(owners, negatives)  # 1, up to rounding
    areas = np.bincount(owners, negatives * (above + positives / 2)) / np.where(is_mixed, pairs, 1)
    shares = {"rows": totals[0] + totals[1], "positives": totals[0], "uniform": is_mixed}[average]
    return _average(areas.clip(0, 1), is_mixed * shares)


def _mean_ndcg(k: int | None, rows: Ranking) -> float:
    groups, ties, gains, weights = rows
    places = np.arange(len(groups)) - _starts(groups)[groups]
    discounts = (places < (k or math.inf)) / np.log2(places + 2)
    shared = (np.bincount(ties, discounts) / np.bincount(ties))[ties]
    found = np.bincount(groups, gains * shared)
    best = np.bincount(groups, gains[np.lexsort((-gains, groups))] * discounts)
    shares = np.bincount(groups, weights) / np.bincount(groups)
    return _average(found / np.where(best > 0, best, 1), shares * (best > 0))


def _ndcg_of_lists(
    gains: torch.Tensor, scores: torch.Tensor, weight: torch.Tensor, k: int | None
) -> Metric:
    is_listed = weight != 0
    # NaN sorts last and equals nothing, so an item that is left out takes no place from another.
    ordered, order = (-scores).masked_fill(~is_listed, math.nan).sort(-1)
    ties = torch.zeros_like(order)
    ties[..., 1:] = (ordered[..., 1:] != ordered[..., :-1]).cumsum(-1)
    places = torch.arange(scores.shape[-1], dtype=torch.float64, device=scores.device)
    discounts = ((places < (k or math.inf)) / (places + 2).log2()).expand_as(scores)
    sizes = torch.zeros_like(scores).scatter_add_(-1, ties, torch.ones_like(scores))
    shared = torch.zeros_like(scores).scatter_add_(-1, ties, discounts) / sizes
    found = (gains.gather(-1, order) * shared.gather(-1, ties)).sum(-1)
    best = (gains.sort(-1, descending=True).values * discounts).sum(-1)
    return mean(found / best, (weight.sum(-1) / is_listed.sum(-1)).masked_fill(best == 0, 0))


def _starts(numbers: np.ndarray) -> np.ndarray:
    """Where each run of equal `numbers` begins."""
    return np.flatnonzero(np.r_[True, numbers[1:] != numbers[:-1]])


def _average(values: np.ndarray, weights: np.ndarray) -> float:
    total = weights.sum()
    return float((values * weights).sum() / total) if total > 0 else math.nan
