"""A ready-made `model_fn` for supervised learning."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from torchest.core.errors import ConfigTypeError, ModelFnError
from torchest.core.estimator_spec import EstimatorSpec, ModeKeys
from torchest.distribute.strategy import get_strategy
from torchest.metrics import Metric, accuracy

MetricFn = Callable[[Any, Any], Metric]

_IGNORED = -100  # torch's default ignore_index


def supervised(
    loss: Callable[[Any, Any], torch.Tensor], metrics: Mapping[str, MetricFn] | None = None
) -> Callable[..., EstimatorSpec]:
    """A `model_fn` that runs `model(features)`, and predicts the model's outputs.

    Args:
        loss: Takes `(outputs, labels)`, as torch's losses do, and returns their mean.
        metrics: Names, each with a function of `(labels, outputs)`, as those in `te.metrics` are.
            `te.metrics.accuracy` is given the class that scores highest.
    """
    if isinstance(loss, type) or not callable(loss):
        raise ConfigTypeError(
            f"loss must be a function such as F.cross_entropy, or an instance such as "
            f"nn.MSELoss(), but is {loss!r}."
        )
    if not isinstance(metrics, Mapping | None) or not all(map(callable, (metrics or {}).values())):
        raise ConfigTypeError(
            f'metrics must be a dict such as {{"accuracy": te.metrics.accuracy}}, not {metrics!r}.'
        )
    reduction = "sum" if getattr(loss, "reduction", None) == "sum" else "mean"
    over_classes = reduction == "mean" and (
        isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) or loss in (F.cross_entropy, F.nll_loss)
    )

    def model_fn(
        features: Any, labels: Any, mode: ModeKeys, model: nn.Module, config: Any
    ) -> EstimatorSpec:
        outputs = model(features)
        if mode is ModeKeys.PREDICT:
            return EstimatorSpec(mode, predictions=outputs)
        if labels is None:
            raise ModelFnError("te.supervised needs labels: yield batches of (features, labels).")
        measured = {}
        if mode is ModeKeys.EVAL:
            measured = {name: _measure(fn, labels, outputs) for name, fn in (metrics or {}).items()}
        # The divisor is needed only to combine losses, and computing it forces a GPU sync.
        combined = (
            mode is ModeKeys.EVAL
            or config.micro_batch_size
            or get_strategy().num_replicas_in_sync > 1
        )
        return EstimatorSpec(
            mode,
            outputs,
            loss(outputs, labels),
            eval_metric_ops=measured,
            loss_weight=_divisor(loss, labels) if over_classes and combined else None,
            loss_reduction=reduction,
        )

    return model_fn


def _divisor(loss: Any, labels: torch.Tensor) -> torch.Tensor | None:
    """The denominator of a mean cross-entropy, which class weights and ignored labels change."""
    weight, ignored = getattr(loss, "weight", None), getattr(loss, "ignore_index", _IGNORED)
    if not isinstance(labels, torch.Tensor) or labels.is_floating_point():
        return None
    counted = labels != ignored
    return counted.sum() if weight is None else weight[labels[counted].long()].sum()


def _measure(fn: MetricFn, labels: Any, outputs: Any) -> Metric:
    if fn is accuracy and outputs.is_floating_point():
        if outputs.ndim != labels.ndim + 1 or outputs.shape[1] == 1:
            raise ModelFnError(
                "te.metrics.accuracy needs classes, and these outputs are not one score per class. "
                "Say how to decide: lambda labels, logits: te.metrics.accuracy(labels, logits > 0)."
            )
        outputs = outputs.argmax(1)
    return fn(labels, outputs)
