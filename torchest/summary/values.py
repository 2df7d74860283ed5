"""Tensors and text as the protocol buffers that TensorBoard reads."""

import io
from typing import Any

import numpy as np
import torch
from PIL import Image
from tensorboard.compat.proto import summary_pb2, tensor_pb2, types_pb2

from torchest.core import nest
from torchest.core.errors import ModelFnError

Value: Any = summary_pb2.Summary.Value
_HISTOGRAM_BINS = 30


def scalar(tag: str, value: Any) -> Any:
    """One number."""
    array = _array(value.result() if hasattr(value, "merge") else value)  # duck-types a Metric
    if array.size != 1:
        raise ModelFnError(
            f"The summary {tag!r} needs one number, but got shape {list(array.shape)}. "
            "Take its mean, or use te.summary.histogram."
        )
    return Value(tag=tag, simple_value=float(array.item()))


def histogram(tag: str, value: Any) -> Any:
    """The distribution of the finite values."""
    array = _array(value).astype(np.float64).ravel()
    array = array[np.isfinite(array)]
    result = Value(tag=tag)
    result.histo.num = array.size
    if array.size:
        # Halved, so that no width overflows. Values that are too close for bins share one.
        edges = 2 * np.linspace(array.min() / 2, array.max() / 2, _HISTOGRAM_BINS + 1)
        edges = np.unique([array.min(), *edges[1:-1].clip(array.min(), array.max()), array.max()])
        counts, edges = np.histogram(array, edges if len(edges) > 1 else edges.repeat(2))
        result.histo.min, result.histo.max = array.min(), array.max()
        result.histo.sum, result.histo.sum_squares = array.sum(), array @ array
        result.histo.bucket.extend(counts.tolist())
        result.histo.bucket_limit.extend(edges[1:].tolist())
    return result


def image(tag: str, value: Any) -> Any:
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
    Image.fromarray(pixels[..., 0] if channels == 1 else pixels).save(png, "PNG")
    result = Value(tag=tag)
    result.image.height, result.image.width, result.image.colorspace = height, width, channels
    result.image.encoded_image_string = png.getvalue()
    return result


def text(tag: str, value: Any) -> Any:
    """A string."""
    data = value if isinstance(value, bytes) else str(value).encode(errors="replace")
    result = Value(
        tag=tag, tensor=tensor_pb2.TensorProto(dtype=types_pb2.DT_STRING, string_val=[data])
    )
    result.metadata.plugin_data.plugin_name = "text"
    return result


def _array(value: Any) -> np.ndarray:
    return nest.to_numpy(value) if isinstance(value, torch.Tensor) else np.asarray(value)
