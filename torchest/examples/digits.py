"""Classifying the 8 × 8 handwritten digits that come with scikit-learn (UCI; Alpaydin, Kaynak)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import torchest as te


def model(params: dict[str, Any]) -> nn.Module:
    """A perceptron with two hidden layers."""
    width = params["hidden"]
    return nn.Sequential(
        nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)
    )


def optimizer(model: nn.Module, params: dict[str, Any]) -> torch.optim.Optimizer:
    """Adam."""
    return torch.optim.Adam(model.parameters(), lr=params["lr"])


def model_fn(features: Any, labels: Any, mode: te.ModeKeys, model: nn.Module) -> te.EstimatorSpec:
    """The loss, the accuracy or the predictions, as `mode` asks."""
    logits = model(features["pixels"])
    if mode == te.ModeKeys.PREDICT:
        predictions = {"digit": logits.argmax(-1), "probabilities": logits.softmax(-1)}
        return te.EstimatorSpec(mode, predictions=predictions)
    loss = F.cross_entropy(logits, labels)
    if mode == te.ModeKeys.TRAIN:
        return te.EstimatorSpec(mode, loss=loss)
    accuracy = te.metrics.accuracy(labels, logits.argmax(-1))
    return te.EstimatorSpec(mode, loss=loss, eval_metric_ops={"accuracy": accuracy})


def input_fn(mode: te.ModeKeys, params: dict[str, Any]) -> te.data.Dataset:
    """Four images in five to train on, and the fifth to evaluate on."""
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        raise te.ConfigError(
            "The digits come with scikit-learn: pip install scikit-learn"
        ) from None
    pixels, digits = load_digits(return_X_y=True)
    pixels, digits = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
    training = mode == te.ModeKeys.TRAIN
    chosen = (torch.arange(len(digits)) % 5 != 0) == training
    rows = te.data.Dataset.from_tensor_slices(({"pixels": pixels[chosen]}, digits[chosen]))
    return (rows.shuffle().repeat() if training else rows).batch(params["batch_size"])
