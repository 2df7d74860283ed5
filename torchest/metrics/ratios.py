"""Metrics that are a ratio of weighted sums. Each is NaN if the total weight is 0."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torchest.core.checks import check_int
from torchest.core.errors import ModelFnError
from torchest.core.logs import warn_once
from torchest.metrics.metric import (
    Metric,
    Sums,
    as_values,
    deferred_when_traced,
    paired,
    weights_like,
)
from torchest.metrics.readback import readback_for, refuse_if, warn_if

_BOOLEANS = ("True", "False")  # NumPy compares booleans with text as these


@deferred_when_traced
def mean(values: Any, weights: Any = None) -> Metric:
    """The mean of all of `values`."""
    return _mean(as_values(values), weights)


@deferred_when_traced
def accuracy(labels: Any, predictions: Any, weights: Any = None) -> Metric:
    """The share of predicted classes, numbers or strings, that equal their labels."""
    if not isinstance(labels, torch.Tensor) and np.asarray(labels).dtype.kind in "OSU":
        _refuse_ids_for_names(labels, predictions)
        both = np.concatenate([np.ravel(labels), np.ravel(predictions)])
        _, ids = np.unique(both, return_inverse=True)
        count = np.size(labels)
        labels = ids[:count].reshape(np.shape(labels))
        predictions = ids[count:].reshape(np.shape(predictions))
    wanted, predicted = paired(labels, predictions)
    if predicted.is_floating_point() and (readback_for(predicted) or _has_fractions(predicted)):
        message = (
            "accuracy compares classes, but got predictions that are not whole numbers. Decide "
            "first: pass probabilities > 0.5, or logits.argmax(-1)."
        )
        if not wanted.is_floating_point():
            refuse_if(_has_fractions(predicted), message)
        else:  # Fractions can be classes, as half stars are, if the labels have them too.
            warn_if(~_has_fractions(wanted) & _has_fractions(predicted * 4), __name__, message)
    if wanted.is_floating_point() != predicted.is_floating_point():
        wanted, predicted = wanted.double(), predicted.double()  # or else the ids would be rounded
    return _mean(_nan_where(wanted.isnan() | predicted.isnan(), wanted == predicted), weights)


@deferred_when_traced
def top_k_accuracy(labels: Any, predictions: Any, k: int = 5, weights: Any = None) -> Metric:
    """The share of labels among the `k` classes that score highest.

    Ties get fractional credit, so constant scores do no better than chance.
    """
    check_int("k", k)
    scores = as_values(predictions)
    if k >= scores.shape[-1]:
        warn_once(
            __name__,
            f"top_k_accuracy has k={k} and scores for {scores.shape[-1]} classes, so any model "
            "gets 1. Lower k, and give it a score for each class on the last axis.",
        )
    wanted, _ = paired(labels, scores[..., 0])
    weight = weights_like(wanted, weights)
    classes = wanted.long().masked_fill(weight == 0, 0)
    odd = ((classes < 0) | (classes >= scores.shape[-1]) | (classes != wanted)) & (weight != 0)
    refuse_if(
        odd,
        "top_k_accuracy got the label {}, but has scores for the classes 0 to "
        f"{scores.shape[-1] - 1}. Fix the labels, or give padding a weight of 0.",
        lambda: [wanted.take(odd.byte().argmax())],
    )
    own = scores.gather(-1, classes.masked_fill(odd, 0).unsqueeze(-1))  # the error may come later
    hits = ((k - (scores > own).sum(-1)).double() / (scores == own).sum(-1)).clamp(0, 1)
    return _mean(hits.masked_fill(scores.isnan().any(-1), 0), weight)


@deferred_when_traced
def precision(labels: Any, predictions: Any, weights: Any = None, threshold: float = 0.5) -> Metric:
    """The share of predictions above `threshold` whose labels are true."""
    true, positive, weight = _decisions(labels, predictions, weights, threshold)
    return _mean(true, weight * positive)


@deferred_when_traced
def recall(labels: Any, predictions: Any, weights: Any = None, threshold: float = 0.5) -> Metric:
    """The share of true labels whose predictions are above `threshold`."""
    true, positive, weight = _decisions(labels, predictions, weights, threshold)
    return _mean(positive, weight * true)


@deferred_when_traced
def f1_score(labels: Any, predictions: Any, weights: Any = None, threshold: float = 0.5) -> Metric:
    """The harmonic mean of the `precision` and the `recall` of all rows."""
    true, positive, weight = _decisions(labels, predictions, weights, threshold)
    return _mean(true & positive, weight * true + weight * positive)


@deferred_when_traced
def mean_absolute_error(labels: Any, predictions: Any, weights: Any = None) -> Metric:
    """The mean distance between labels and predictions."""
    return _mean(_errors(labels, predictions).abs(), weights)


@deferred_when_traced
def mean_squared_error(labels: Any, predictions: Any, weights: Any = None) -> Metric:
    """The mean squared distance between labels and predictions."""
    return _mean(_errors(labels, predictions).square(), weights)


@deferred_when_traced
def root_mean_squared_error(labels: Any, predictions: Any, weights: Any = None) -> Metric:
    """The root of the mean squared error of all rows."""
    return _mean(_errors(labels, predictions).square(), weights, _root_of_ratio)


def binary_labels(labels: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """`labels` as booleans. One whose weight is zero may be anything."""
    if labels.dtype != torch.bool:
        refuse_if(
            (labels != 0) & (labels != 1) & (weight != 0),
            "f1_score, grouped_auc, precision, recall and auc take labels of 0 and 1. For one "
            "class among several, pass `labels == that_class`.",
        )
    return labels.bool()


def _has_fractions(values: torch.Tensor) -> torch.Tensor:
    return (values.frac().abs() > 0).any()


def _refuse_ids_for_names(labels: Any, predictions: Any) -> None:
    if not (torch.is_tensor(predictions) or np.asarray(predictions).dtype.kind in "biuf"):
        return
    for label in np.ravel(labels).tolist():
        if isinstance(label, str | bytes) and label[:1].isalpha() and label not in _BOOLEANS:
            raise ModelFnError(
                f"accuracy got labels that are names, such as {label!r:.40}, and predictions that "
                "are numbers, so none can match. Pass both as names, or both as ids."
            )


def _decisions(
    labels: Any, predictions: Any, weights: Any, threshold: float
) -> tuple[torch.Tensor, ...]:
    wanted, predicted = paired(labels, predictions)
    weight = weights_like(wanted, weights)
    true = binary_labels(wanted, weight)
    return true, predicted > threshold, _nan_where(predicted.isnan() & (weight != 0), weight)


def _nan_where(unknown: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return values.double().masked_fill(unknown, math.nan)


def _errors(labels: Any, predictions: Any) -> torch.Tensor:
    wanted, predicted = paired(labels, predictions)
    return predicted.double() - wanted.double()


def _ratio(totals: torch.Tensor) -> float:
    total, weight = totals.tolist()
    return total / weight if weight > 0 else math.nan


def _root_of_ratio(totals: torch.Tensor) -> float:
    return math.sqrt(_ratio(totals))


def _mean(
    values: torch.Tensor, weights: Any, finish: Callable[[torch.Tensor], float] = _ratio
) -> Metric:
    weight = weights_like(values, weights)
    weighted = values.double() * weight
    if weights is not None:  # a weight of zero masks a value, even one that is NaN
        weighted.masked_fill_(weight == 0, 0)
    return Sums(torch.stack([weighted.sum(), weight.sum()]), finish)
