"""Tensors and text as the values of a `LogEntry`."""

import io
from typing import Any

import numpy as np
import PIL.Image
import torch

from torchest.core import nest
from torchest.core.errors import ModelFnError
from torchest.summary.entries import Histogram, Image

_HISTOGRAM_BINS = 30


def scalar(tag: str, value: Any) -> float:
    """One number."""
    array = _array(value.result() if hasattr(value, "merge") else value)  # duck-types a Metric
    if array.size != 1:
        raise ModelFnError(
            f"The summary {tag!r} needs one number, but got shape {list(array.shape)}. "
            "Take its mean, or use te.summary.histogram."
        )
    return float(array.item())


def histogram(tag: str, value: Any) -> Histogram:
    """The distribution of the finite values."""
    array = _array(value).astype(np.float64).ravel()
    array = array[np.isfinite(array)]
    if not array.size:
        return Histogram()
    # Halved, so that no width overflows. Values that are too close for bins share one.
    edges = 2 * np.linspace(array.min() / 2, array.max() / 2, _HISTOGRAM_BINS + 1)
    edges = np.unique([array.min(), *edges[1:-1].clip(array.min(), array.max()), array.max()])
    counts, edges = np.histogram(array, edges if len(edges) > 1 else edges.repeat(2))
    sums = float(array.sum()), float(array @ array)
    return Histogram(tuple(edges.tolist()), tuple(counts.tolist()), *sums)


def image(tag: str, value: Any) -> Image:
    """One image, as a PNG."""
    array = _array(value)
    array = array[None] if array.ndim == 2 else array
    if array.ndim != 3 or len(array) not in (1, 3, 4):
        raise ModelFnError(
            f"The summary {tag!r} needs an image of shape [H, W] or [C, H, W], with C of 1, 3 or "
            f"4, but got {list(array.shape)}. Move the channels first with .movedim(-1, -3)."
        )
    if array.dtype.kind in "fb":
        array = np.nan_to_num(array.astype(np.float32)) * 255
    pixels = array.round().clip(0, 255).astype(np.uint8).transpose(1, 2, 0)
    height, width, channels = pixels.shape
    png = io.BytesIO()
    PIL.Image.fromarray(pixels[..., 0] if channels == 1 else pixels).save(png, "PNG")
    return Image(png.getvalue(), height, width, channels)


def text(tag: str, value: Any) -> str:
    """A string that UTF-8 can hold."""
    data = value if isinstance(value, bytes) else str(value).encode(errors="replace")
    return data.decode(errors="replace")


def _array(value: Any) -> np.ndarray:
    return nest.to_numpy(value) if isinstance(value, torch.Tensor) else np.asarray(value)
