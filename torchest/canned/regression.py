"""Heads that predict numbers."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from torchest import metrics
from torchest.canned.head import (
    LINK,
    SUM_OVER_BATCH_SIZE,
    LossFn,
    Metrics,
    SingleHead,
    WeightColumn,
    check_finite,
    check_range,
    numeric_labels,
)
from torchest.core.checks import check_int
from torchest.nn.descriptions import Description


class RegressionHead(SingleHead):
    """`label_dimension` numbers for each row, with squared error.

    `inverse_link_fn` turns logits into predictions; the loss still sees the logits. See
    `BinaryClassHead` for the other arguments.
    """

    _link = "identity"  # relates the labels to the logits, regardless of `inverse_link_fn`

    def __init__(
        self,
        label_dimension: int = 1,
        weight_column: WeightColumn = None,
        loss_reduction: str = SUM_OVER_BATCH_SIZE,
        loss_fn: LossFn | None = None,
        inverse_link_fn: Callable[[torch.Tensor], torch.Tensor] | None = None,
        name: str | None = None,
    ) -> None:
        check_int("label_dimension", label_dimension)
        super().__init__(label_dimension, weight_column, loss_reduction, loss_fn, name)
        self._inverse_link_fn = inverse_link_fn

    def describe(self) -> Description:
        return {"": {LINK: self._link}}

    def _targets(self, labels: Any, logits: torch.Tensor) -> torch.Tensor:
        targets = numeric_labels(labels, logits, self.logits_dimension).to(logits.dtype)
        if self._loss_fn is None:  # a user's loss may take NaN for a label that is unknown
            check_finite(targets, "The labels")
        return targets

    def _losses(self, targets: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        return F.mse_loss(logits, targets, reduction="none")

    def _metrics(self, targets: torch.Tensor, logits: torch.Tensor, weights: Any) -> Metrics:
        return {
            "label/mean": metrics.mean(targets, weights),
            "prediction/mean": metrics.mean(self._predictions(logits)["predictions"], weights),
        }

    def _predictions(self, logits: torch.Tensor) -> dict[str, Any]:
        if self._inverse_link_fn is None:
            return {"predictions": logits}
        return {"predictions": self._inverse_link_fn(logits), "logits": logits}


class PoissonRegressionHead(RegressionHead):
    """Counts, with the Poisson loss. It predicts `exp(logits)`.

    `compute_full_loss` adds the term that depends only on the labels, by Stirling's formula.
    """

    _link = "log"

    def __init__(
        self,
        label_dimension: int = 1,
        weight_column: WeightColumn = None,
        loss_reduction: str = SUM_OVER_BATCH_SIZE,
        compute_full_loss: bool = True,
        name: str | None = None,
    ) -> None:
        super().__init__(label_dimension, weight_column, loss_reduction, None, torch.exp, name)
        self._full = compute_full_loss

    def _losses(self, targets: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        check_range(targets, math.inf, "For any numbers, use RegressionHead.")
        return F.poisson_nll_loss(logits, targets, full=self._full, reduction="none")


class LogisticRegressionHead(RegressionHead):
    """A number from 0 to 1, with sigmoid cross-entropy. It predicts `sigmoid(logits)`."""

    _link = "logit"

    def __init__(
        self,
        weight_column: WeightColumn = None,
        loss_reduction: str = SUM_OVER_BATCH_SIZE,
        name: str | None = None,
    ) -> None:
        super().__init__(1, weight_column, loss_reduction, None, torch.sigmoid, name)

    def _losses(self, targets: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        check_range(targets, 1, "For any numbers, use RegressionHead.")
        return F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
