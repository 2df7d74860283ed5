"""Reported values as the protocol buffers that TensorBoard reads."""

from typing import Any

from tensorboard.compat.proto import summary_pb2, tensor_pb2, types_pb2

from torchest.summary.entries import Histogram, Image, Value

_Value: Any = summary_pb2.Summary.Value


def event_value(tag: str, value: Value) -> Any:
    """`value` as a `Summary.Value`."""
    if isinstance(value, Histogram):
        result = _Value(tag=tag)
        result.histo.num = sum(value.counts)
        if value.counts:
            result.histo.min, result.histo.max = value.edges[0], value.edges[-1]
            result.histo.sum, result.histo.sum_squares = value.sum, value.sum_squares
            result.histo.bucket.extend(value.counts)
            result.histo.bucket_limit.extend(value.edges[1:])
        return result
    if isinstance(value, Image):
        size = {"height": value.height, "width": value.width, "colorspace": value.channels}
        return _Value(tag=tag, image={**size, "encoded_image_string": value.png})
    if isinstance(value, str):
        tensor = tensor_pb2.TensorProto(dtype=types_pb2.DT_STRING, string_val=[value.encode()])
        return _Value(tag=tag, tensor=tensor, metadata={"plugin_data": {"plugin_name": "text"}})
    return _Value(tag=tag, simple_value=value)
