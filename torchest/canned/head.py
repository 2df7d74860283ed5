"""The base of heads: the part of a `model_fn` that comes after the logits."""

import abc
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from torchest import metrics
from torchest.core.callables import UserFn
from torchest.core.checks import check_choice
from torchest.core.errors import ConfigError, ConfigTypeError, InputError, ModelFnError
from torchest.core.estimator_spec import EstimatorSpec, ModeKeys
from torchest.core.torch_internals import assert_on_device
from torchest.core.whole_graph import is_traced
from torchest.feature_column.builders import numeric_column
from torchest.feature_column.columns import NumericColumn
from torchest.feature_column.raw import RawBatch, read_numbers
from torchest.nn.descriptions import Described, Description

SUM_OVER_BATCH_SIZE = "sum_over_batch_size"
LINK = "link function"  # the description's key for the scale of the logits
Features = Mapping[str, Any]
LossFn = Callable[..., torch.Tensor]
Metrics = dict[str, metrics.Metric]
WeightColumn = str | NumericColumn | None


class Head(abc.ABC, Described):
    """Turns logits into a loss, metrics and predictions. It holds no weights.

    If it is an attribute of the model, checkpoints are checked against its link function and
    its label vocabulary.

    Attributes:
        logits_dimension: How many logits a row needs.
        loss_reduction: `"sum_over_batch_size"` or `"sum"`.
        name: A suffix for the name of each metric, as in `accuracy/name`.
    """

    logits_dimension: int
    loss_reduction: str = SUM_OVER_BATCH_SIZE
    name: str | None = None
    noun = "head"

    def describe(self) -> Description:
        """What the logits stand for."""
        return {"": {}}

    def features_read(self) -> list[str] | None:
        """The raw features that it reads, or None if a user's code in it might read any."""
        return None

    @abc.abstractmethod
    def loss(self, labels: Any, logits: Any, features: Features | None = None) -> torch.Tensor:
        """The weighted loss of a batch, reduced to one number."""

    @abc.abstractmethod
    def metrics(self, labels: Any, logits: Any, features: Features | None = None) -> Metrics:
        """The metrics of a batch."""

    @abc.abstractmethod
    def predictions(self, logits: Any) -> dict[Any, Any]:
        """The predictions for a batch."""

    def _loss_and_gradient(
        self, labels: Any, logits: torch.Tensor, features: Features
    ) -> tuple[torch.Tensor, np.ndarray]:
        """For `ManualBackward`: the loss, and its gradient with respect to float32 `logits`."""
        loss = self.loss(labels, logits.requires_grad_(), features)
        return loss.detach(), torch.autograd.grad(loss, logits)[0].numpy()

    def create_estimator_spec(
        self,
        features: Features | None,
        mode: ModeKeys,
        logits: Any,
        labels: Any = None,
        *,
        regularization_losses: Sequence[torch.Tensor] = (),
    ) -> EstimatorSpec:
        """What a `model_fn` returns in `mode`. `regularization_losses` are added to the loss."""
        if mode == ModeKeys.PREDICT:
            return EstimatorSpec(mode, predictions=self.predictions(logits))
        if labels is None:
            raise InputError("To train or evaluate, the input must give (features, labels).")
        loss = self.loss(labels, logits, features)
        if regularization_losses:
            if self.loss_reduction == "sum":
                raise ModelFnError(
                    'With loss_reduction="sum", each replica would add the regularization_losses '
                    "again. Use the default reduction, or the optimizer's own penalties."
                )
            loss = loss + sum(regularization_losses)
        return EstimatorSpec(
            mode,
            loss=loss,
            eval_metric_ops=self.metrics(labels, logits, features) if mode == ModeKeys.EVAL else {},
            loss_reduction="sum" if self.loss_reduction == "sum" else "mean",
        )


class SingleHead(Head):
    """A head for one task. A subclass reads the labels, and says what to compute from them."""

    def __init__(
        self,
        logits_dimension: int,
        weight_column: WeightColumn,
        loss_reduction: str,
        loss_fn: LossFn | None,
        name: str | None,
    ) -> None:
        check_choice("loss_reduction", loss_reduction, (SUM_OVER_BATCH_SIZE, "sum"))
        if isinstance(weight_column, str):
            weight_column = numeric_column(weight_column)
        if not isinstance(weight_column, NumericColumn | None):
            raise ConfigTypeError(
                f"weight_column must be a name or a numeric_column, not {weight_column!r}."
            )
        self.logits_dimension = logits_dimension
        self.loss_reduction = loss_reduction
        self.name = name
        self.weight_column = weight_column
        offered = ("labels", "logits", "features")
        self._loss_fn = loss_fn and UserFn(loss_fn, "loss_fn", offered)

    @abc.abstractmethod
    def _targets(self, labels: Any, logits: torch.Tensor) -> torch.Tensor:
        """The labels, checked, as a tensor with as many axes as `logits`."""

    @abc.abstractmethod
    def _losses(self, targets: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        """The losses, neither weighted nor reduced, with as many axes as `logits`."""

    @abc.abstractmethod
    def _metrics(self, targets: torch.Tensor, logits: torch.Tensor, weights: Any) -> Metrics:
        """All metrics but `average_loss`."""

    @abc.abstractmethod
    def _predictions(self, logits: torch.Tensor) -> dict[str, Any]: ...

    def features_read(self) -> list[str] | None:
        if self._loss_fn is not None or not type(self).__module__.startswith("torchest."):
            return None
        return [self.weight_column.key] if self.weight_column else []

    def loss(self, labels: Any, logits: Any, features: Features | None = None) -> torch.Tensor:
        logits = self._checked(logits)
        losses = self._chosen_losses(self._targets(labels, logits), logits, features)
        if (weights := self._weights(features, losses)) is not None:
            losses = losses * weights
        return losses.sum() if self.loss_reduction == "sum" else losses.mean()

    def metrics(self, labels: Any, logits: Any, features: Features | None = None) -> Metrics:
        logits = self._checked(logits).detach()
        targets = self._targets(labels, logits)
        losses = self._chosen_losses(targets, logits, features)
        weights = self._weights(features, losses)
        found = self._metrics(targets, logits, weights)
        found["average_loss"] = metrics.mean(losses, weights)
        suffix = f"/{self.name}" if self.name else ""
        return {name + suffix: metric for name, metric in found.items()}

    def predictions(self, logits: Any) -> dict[Any, Any]:
        return self._predictions(self._checked(logits))

    def _checked(self, logits: Any) -> torch.Tensor:
        shape = logits.shape if isinstance(logits, torch.Tensor) else ()
        if len(shape) < 2 or shape[-1] != self.logits_dimension:
            raise ModelFnError(
                f"{type(self).__name__} takes logits of shape [rows, {self.logits_dimension}], but "
                f"got {list(shape) or type(logits).__name__}. Size the model's last layer by the "
                "head's logits_dimension."
            )
        return logits if logits.dtype == torch.float64 else logits.float()

    def _chosen_losses(
        self, targets: torch.Tensor, logits: torch.Tensor, features: Features | None
    ) -> torch.Tensor:
        if self._loss_fn is None:
            return self._losses(targets, logits)
        losses = self._loss_fn(labels=targets, logits=logits, features=features)
        if losses.shape == logits.shape[:-1]:
            return losses.unsqueeze(-1)
        if losses.shape[:-1] != logits.shape[:-1]:
            raise ModelFnError(
                f"loss_fn must return a loss for each row, but returned shape {list(losses.shape)} "
                f'for logits of shape {list(logits.shape)}. Pass reduction="none" to a torch loss.'
            )
        return losses

    def _weights(self, features: Features | None, losses: torch.Tensor) -> torch.Tensor | None:
        if (column := self.weight_column) is None:
            return None
        raw = RawBatch({} if features is None else features)
        weights = column.values(raw) if column.normalizer_fn else raw.numbers(column.key)
        check_finite(weights, f"The weights in {column.key!r}")
        given = list(weights.shape)
        weights = weights.reshape(*given, *[1] * (losses.ndim - weights.ndim))
        sizes = zip(weights.shape[1:], losses.shape[1:], strict=False)
        fits = weights.ndim == losses.ndim and all(own in (1, size) for own, size in sizes)
        if not fits or len(weights) != len(losses):
            raise InputError(
                f"The weights in {column.key!r} have shape {given}, which does not fit losses of "
                f"shape {list(losses.shape)}. Give one weight for each row."
            )
        return weights.to(losses)


def numeric_labels(labels: Any, logits: torch.Tensor, width: int) -> torch.Tensor:
    """`labels` on the device of `logits`, with `width` on their last axis."""
    values = read_numbers(labels, "The labels")
    shape = (*logits.shape[:-1], width)
    if values.shape != shape:
        if width != 1 or values.shape != shape[:-1]:
            raise InputError(
                f"The labels must have shape {list(shape)}, but have {list(values.shape)}. "
                "Fix the input, or the head's label_dimension or n_classes."
            )
        values = values.unsqueeze(-1)
    return values.to(logits.device)


def check_finite(values: torch.Tensor, what: str) -> None:
    """Refuses NaN and infinity. GPU tensors are skipped, to avoid a sync on each step."""
    is_readable = values.is_cpu and not (is_traced() or torch.compiler.is_compiling())
    checked = is_readable and values.is_floating_point()
    if checked and not math.isfinite(values.detach().sum()) and not values.isfinite().all():
        raise InputError(
            f"{what} hold NaN or infinity, as an empty cell gives. Fill those in, or drop the rows."
        )


def check_range(labels: torch.Tensor, high: float, fix: str) -> None:
    """Refuses labels that are not between 0 and `high`."""
    if labels.dtype == torch.bool or not labels.numel():
        return
    least, most = torch.aminmax(labels)
    if is_traced() or not labels.is_cpu:  # reading would make every step wait for the device
        assert_on_device((least >= 0) & (most <= high), f"A label is out of range. {fix}")
    elif not 0 <= least.item() <= most.item() <= high:
        allowed = "0 or more" if high == math.inf else f"from 0 to {high}"
        odd = most if least >= 0 else least
        raise InputError(f"The labels must be {allowed}, but one is {odd.item()}. {fix}")


def check_thresholds(thresholds: Sequence[float] | None) -> tuple[float, ...]:
    """`thresholds` as a tuple of probabilities."""
    values = () if thresholds is None else thresholds
    if not isinstance(values, (list, tuple)) or not all(
        isinstance(value, float) and 0 < value < 1 for value in values
    ):
        raise ConfigError(f"thresholds must be a list of numbers between 0 and 1, not {values!r}.")
    return tuple(values)
