"""The mode that a `model_fn` receives, and the spec that it returns."""

import enum
from collections.abc import Mapping
from typing import Any, TypedDict

import torch
from typing_extensions import Unpack

from torchest.core.errors import ConfigTypeError, ModelFnError, suggest


class ModeKeys(str, enum.Enum):
    """What a `model_fn` is being called for. The values are TensorFlow's."""

    TRAIN = "train"
    EVAL = "eval"
    PREDICT = "infer"

    def __str__(self) -> str:
        return self.value


_PASS_HOOKS = "Pass hooks to train(), evaluate() or predict(): model_fn runs once per batch."
_REPLACED = {
    "train_op": "torchest runs backward and the update. Return only the loss, and pass "
    "Estimator(optimizer=lambda model: torch.optim.Adam(model.parameters())).",
    "scaffold": "Set the model up in its factory, Estimator(model=...).",
    "export_outputs": "An exported model returns its predictions.",
    "training_hooks": _PASS_HOOKS,
    "training_chief_hooks": _PASS_HOOKS,
    "evaluation_hooks": _PASS_HOOKS,
    "prediction_hooks": _PASS_HOOKS,
}


class _TensorFlowArguments(TypedDict, total=False):
    """The names in `_REPLACED`, for type checkers. Only None is accepted."""

    train_op: None
    scaffold: None
    export_outputs: None
    training_hooks: None
    training_chief_hooks: None
    evaluation_hooks: None
    prediction_hooks: None


class EstimatorSpec:
    """What a `model_fn` computed for one batch.

    Args:
        mode: The mode that `model_fn` was given.
        predictions: A tensor or a dict, with one entry per row. Needed to predict.
        loss: The mean loss over the rows given. Needed to train and to evaluate.
        eval_metric_ops: Names, each with a value from `te.metrics`.
        loss_weight: What `loss` is a mean over, if that is not the rows: tokens, for example.
        loss_reduction: `"sum"` if `loss` is a sum and not a mean.
        optimize: The name of the optimizer to step, or several names. By default all step.
    """

    __slots__ = (
        "eval_metric_ops",
        "loss",
        "loss_reduction",
        "loss_weight",
        "mode",
        "optimize",
        "predictions",
    )

    def __init__(
        self,
        mode: ModeKeys | str,
        predictions: Any = None,
        loss: torch.Tensor | None = None,
        *,
        eval_metric_ops: Mapping[str, Any] | None = None,
        loss_weight: torch.Tensor | float | None = None,
        loss_reduction: str = "mean",
        optimize: str | tuple[str, ...] | list[str] | None = None,
        **unsupported: Unpack[_TensorFlowArguments],
    ) -> None:
        for name, value in unsupported.items():
            if name not in _REPLACED:
                hint = suggest(name, self.__slots__)
                raise ConfigTypeError(f"EstimatorSpec has no argument {name!r}. {hint}")
            if value is not None:
                raise ModelFnError(f"EstimatorSpec takes no {name}. {_REPLACED[name]}")
        try:
            self.mode = mode if isinstance(mode, ModeKeys) else ModeKeys(mode)
        except ValueError:
            raise ModelFnError(
                f"EstimatorSpec's first argument is the mode that model_fn was given, not {mode!r}."
            ) from None
        if self.mode is ModeKeys.PREDICT:
            if predictions is None:
                raise ModelFnError("To predict, return EstimatorSpec(mode, predictions=...).")
        elif loss is None:
            raise ModelFnError(f"In mode {self.mode.name}, return EstimatorSpec(mode, loss=...).")
        if loss_reduction not in ("mean", "sum"):
            raise ModelFnError(f'loss_reduction must be "mean" or "sum", not {loss_reduction!r}.')
        if eval_metric_ops is not None and not isinstance(eval_metric_ops, Mapping):
            raise ModelFnError(
                f"eval_metric_ops must be a dict, but is a {type(eval_metric_ops).__name__}. "
                'Write {"accuracy": te.metrics.accuracy(labels, predictions)}.'
            )
        self.predictions = predictions
        self.loss = None if loss is None else _scalar_loss(loss)
        self.eval_metric_ops = {} if eval_metric_ops is None else eval_metric_ops
        self.loss_weight = loss_weight
        self.loss_reduction = loss_reduction
        self.optimize = optimize

    def __repr__(self) -> str:
        return f"EstimatorSpec(mode={self.mode.name}, loss={self.loss})"


def _scalar_loss(loss: object) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor):
        raise ModelFnError(
            f"The loss must be a tensor, but is a {type(loss).__name__}. Do not call .item() on it."
        )
    if loss.ndim == 0:
        return loss
    if loss.numel() != 1:
        raise ModelFnError(
            f"The loss must be one number, but has shape {list(loss.shape)}. Take its .mean()."
        )
    return loss.reshape(())


def loss_weight(spec: EstimatorSpec, rows: int) -> float:
    """The weight of this batch's loss in a mean over batches."""
    if spec.loss_weight is None:
        return rows
    try:
        weight = float(spec.loss_weight)
    except (TypeError, ValueError, RuntimeError):
        weight = float("nan")
    if not 0 <= weight < float("inf"):
        raise ModelFnError(
            f"loss_weight must be one number, 0 or more, but is {spec.loss_weight!r}. "
            "Give the count that the loss is a mean over."
        )
    return weight
