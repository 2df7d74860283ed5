"""`TensorProto`s as arrays, and back."""

import math
from typing import Any

import numpy as np

from torchest.core.errors import InputError
from torchest.core.nest import object_array
from torchest.export.serving.grpc_messages import ENUMS
from torchest.feature_column.hashing import as_bytes

_CODES = ENUMS["DataType"]
_STRING, _BFLOAT16 = _CODES["DT_STRING"], _CODES["DT_BFLOAT16"]
# For each type: its array's type, the field with its values, and the type that those have there.
_TYPES = {
    _CODES[f"DT_{name}"]: (np.dtype(dtype), f"{field}_val", np.dtype(listed))
    for name, dtype, field, listed in [
        ("BFLOAT16", "<u2", "half", "<u2"),
        ("HALF", "<f2", "half", "<u2"),
        ("FLOAT", "<f4", "float", "<f4"),
        ("DOUBLE", "<f8", "double", "<f8"),
        ("INT8", "i1", "int", "i1"),
        ("INT16", "<i2", "int", "<i2"),
        ("INT32", "<i4", "int", "<i4"),
        ("INT64", "<i8", "int64", "<i8"),
        ("UINT8", "u1", "int", "u1"),
        ("UINT16", "<u2", "int", "<u2"),
        ("UINT32", "<u4", "uint32", "<u4"),
        ("UINT64", "<u8", "uint64", "<u8"),
        ("BOOL", "?", "bool", "?"),
        ("COMPLEX64", "<c8", "scomplex", "<f4"),
        ("COMPLEX128", "<c16", "dcomplex", "<f8"),
        ("STRING", "O", "string", "O"),
    ]
}
_CODE_OF = {own[0]: code for code, own in _TYPES.items() if code != _BFLOAT16}
_MOST_AXES = 32


def cost_of(name: str, tensor: Any) -> int:
    """How many values `tensor` comes to. A short message may declare any number of them."""
    shape = _shape(name, tensor)
    count, given = math.prod(max(size, 1) for size in shape), len(tensor.string_val)
    # Each repeat of a text is decoded and hashed anew, so it counts by its length.
    return count + (max(count - given, 0) * (len(tensor.string_val[-1]) // 8) if given else 0)


def read_tensor(name: str, tensor: Any) -> np.ndarray:
    """`tensor` as an array. As in TensorFlow, the last value that is listed fills the rest."""
    if tensor.dtype not in _TYPES:
        raise InputError(f"Input {name!r:.60} has the DataType {tensor.dtype}, which is not read.")
    dtype, field, listed = _TYPES[tensor.dtype]
    count = math.prod(shape := _shape(name, tensor))
    try:
        if content := tensor.tensor_content:
            values = np.frombuffer(content, dtype).copy()
        else:
            given = list(getattr(tensor, field))
            values = object_array(given) if dtype.kind == "O" else np.array(given, listed)
            if listed.kind in "iu" and values.tolist() != given:
                raise ValueError("a value is out of range")
            values = values if dtype.kind == "O" else values.view(dtype)
            if 0 < len(values) < count:
                values = np.concatenate([values, values[-1:].repeat(count - len(values))])
        values = values.reshape(shape)
    except (ValueError, OverflowError) as error:
        raise InputError(
            f"The values of input {name!r:.60} do not fit its type and its shape {shape}: {error}."
        ) from None
    if tensor.dtype == _BFLOAT16:
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values


def write_tensor(name: str, array: np.ndarray, tensor: Any) -> None:
    """Fills `tensor` with `array`, in the typed fields, as TensorFlow Serving does."""
    items = array.ravel()
    if array.dtype.kind in "OUS" and all(isinstance(item, str | bytes) for item in items):
        tensor.dtype = _STRING
        tensor.string_val.extend(as_bytes(v) if isinstance(v, str) else v for v in items.tolist())
    else:
        if array.dtype == object:
            return write_tensor(name, _stacked(name, array), tensor)
        tensor.dtype = _CODE_OF[array.dtype]
        _, field, listed = _TYPES[tensor.dtype]
        getattr(tensor, field).extend(np.ascontiguousarray(items).view(listed).tolist())
    tensor.tensor_shape.SetInParent()
    for size in array.shape:
        tensor.tensor_shape.dim.add(size=size)


def _stacked(name: str, array: np.ndarray) -> np.ndarray:
    try:
        stacked = np.array(array.tolist(), object)
        if all(isinstance(item, str | bytes) for item in stacked.flat):
            return stacked
        if all(isinstance(item, int | float | np.number) for item in stacked.flat):
            return np.array(stacked.tolist())
    except ValueError:
        pass
    raise InputError(
        f"The prediction {name!r} has gaps or rows of unequal length, which a tensor cannot hold. "
        "Leave it out with output_filter, or ask over REST."
    )


def _shape(name: str, tensor: Any) -> list[int]:
    shape = [axis.size for axis in tensor.tensor_shape.dim[: _MOST_AXES + 1]]
    if tensor.tensor_shape.unknown_rank or len(shape) > _MOST_AXES or min(shape, default=0) < 0:
        raise InputError(f"Input {name!r:.60} needs a known shape of up to {_MOST_AXES} axes.")
    return shape
