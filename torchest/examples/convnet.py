"""A convolutional network with BatchNorm, for the images and the `model_fn` of `digits`."""

from typing import Any

from torch import nn


def model(params: dict[str, Any]) -> nn.Module:
    """Three convolutions, of which the last two halve the image's size."""
    width = params["channels"]
    return nn.Sequential(
        nn.Unflatten(1, (1, 8, 8)),
        _block(1, width, stride=1),
        _block(width, 2 * width, stride=2),
        _block(2 * width, 2 * width, stride=2),
        nn.Flatten(),
        nn.Linear(8 * width, 10),
    )


def _block(inputs: int, outputs: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.SiLU())
