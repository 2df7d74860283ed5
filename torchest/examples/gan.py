"""A generative adversarial network, whose two optimizers take turns.

The data is synthetic: points scattered around a circle.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import torchest as te

RADIUS, SCATTER = 2.0, 0.1
NOISE_DIM = 2


def model(params: dict[str, Any]) -> nn.ModuleDict:
    """A generator from noise to points, and a discriminator from points to the logit of "real"."""

    def perceptron(inputs: int, outputs: int, width: int = params["hidden"]) -> nn.Module:
        hidden = nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
        return nn.Sequential(*hidden, nn.Linear(width, outputs))

    return nn.ModuleDict({"generator": perceptron(NOISE_DIM, 2), "discriminator": perceptron(2, 1)})


def optimizers(model: nn.ModuleDict, params: dict[str, Any]) -> dict[str, torch.optim.Optimizer]:
    """An Adam for each of the two networks, under its name."""
    return {
        name: torch.optim.Adam(network.parameters(), params["lr"][name], betas=(0.5, 0.999))
        for name, network in model.items()
    }


def model_fn(
    features: Any, mode: te.ModeKeys, model: nn.ModuleDict, global_step: int
) -> te.EstimatorSpec:
    """Trains the discriminator on even steps, and the generator on odd ones."""
    judge, fake = model["discriminator"], model["generator"](features["noise"])
    if mode == te.ModeKeys.PREDICT:
        return te.EstimatorSpec(mode, predictions={"point": fake})
    if mode == te.ModeKeys.TRAIN and global_step % 2 == 0:
        loss = F.softplus(-judge(features["point"])) + F.softplus(judge(fake.detach()))
        return te.EstimatorSpec(mode, loss=loss.mean(), optimize="discriminator")
    loss = F.softplus(-judge(fake)).mean()
    if mode == te.ModeKeys.TRAIN:
        return te.EstimatorSpec(mode, loss=loss, optimize="generator")
    distance = te.metrics.mean((fake.norm(dim=1) - RADIUS).abs())
    return te.EstimatorSpec(mode, loss=loss, eval_metric_ops={"distance_to_circle": distance})


def input_fn(mode: te.ModeKeys, params: dict[str, Any]) -> te.data.Dataset:
    """Real points, each beside noise. As input, the noise is the same on any number of replicas."""
    training = mode == te.ModeKeys.TRAIN
    count, generator = 50_000 if training else 2000, torch.Generator().manual_seed(int(training))
    angle = 2 * math.pi * torch.rand(count, generator=generator)
    radius = RADIUS + SCATTER * torch.randn(count, 1, generator=generator)
    rows = te.data.Dataset.from_tensor_slices(
        {
            "point": radius * torch.stack([angle.cos(), angle.sin()], dim=1),
            "noise": torch.randn(count, NOISE_DIM, generator=generator),
        }
    )
    return (rows.shuffle().repeat() if training else rows).batch(params["batch_size"])
