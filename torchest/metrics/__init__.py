"""Metrics as mergeable statistics, so that a result is the same however the rows were split.

Each function takes one batch and returns a `Metric` for `EstimatorSpec(eval_metric_ops=...)`.
`weights` may be one number, one per row, or one per value.
"""

from torchest.metrics.by_group import grouped_auc, ndcg
from torchest.metrics.curves import auc
from torchest.metrics.metric import Metric, collect
from torchest.metrics.ratios import (
    accuracy,
    f1_score,
    mean,
    mean_absolute_error,
    mean_squared_error,
    precision,
    recall,
    root_mean_squared_error,
    top_k_accuracy,
)

__all__ = [
    "Metric",
    "accuracy",
    "auc",
    "collect",
    "f1_score",
    "grouped_auc",
    "mean",
    "mean_absolute_error",
    "mean_squared_error",
    "ndcg",
    "precision",
    "recall",
    "root_mean_squared_error",
    "top_k_accuracy",
]
