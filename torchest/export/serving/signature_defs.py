"""An export's signatures as TensorFlow's `SignatureDef`s, in the JSON form of that message."""

from collections.abc import Sequence
from typing import Any

from torchest.export.serving.served_version import (
    CLASSIFICATION,
    INPUTS,
    REGRESSION,
    Endpoint,
    ServedVersion,
)
from torchest.export.signature import DEFAULT_SIGNATURE, EXAMPLES

_DTYPES = {
    "str": "STRING",
    "bytes": "STRING",
    "int": "INT64",
    "float16": "HALF",
    "float32": "FLOAT",
    "float64": "DOUBLE",
}


def signature_defs(version: ServedVersion) -> dict[str, Any]:
    """Those that were exported, and those that TensorFlow adds for a head."""
    found = {name: _predicting(version.endpoints[name]) for name in version.models}
    for name, endpoint in version.endpoints.items():
        if endpoint.kind and name.endswith((CLASSIFICATION, REGRESSION)):
            found.setdefault(name, _as_in_tensorflow(endpoint))
            found.setdefault("predict", found[DEFAULT_SIGNATURE])
    return found


def _predicting(endpoint: Endpoint) -> dict[str, Any]:
    signature = endpoint.model.signature
    inputs = {
        name: (spec.dtype, (None, None) if spec.ragged else (None, *spec.shape))
        for name, spec in signature.inputs.items()
    }
    outputs = {name: (own.dtype, own.shape) for name, own in signature.outputs.items()}
    taken = {EXAMPLES: ("bytes", (None,))} if signature.parse_spec else inputs
    return _signature_def(taken, outputs, "predict")


def _as_in_tensorflow(endpoint: Endpoint) -> dict[str, Any]:
    inputs, shape = {INPUTS: ("bytes", (None,))}, (None, None)
    if endpoint.kind == REGRESSION:
        return _signature_def(inputs, {"outputs": ("float32", shape)}, "regress")
    outputs = {"classes": ("str", shape), "scores": ("float32", shape)}
    return _signature_def(inputs, outputs, "classify")


def _signature_def(inputs: dict[str, Any], outputs: dict[str, Any], method: str) -> dict[str, Any]:
    return {
        "inputs": {name: _tensor_info(name, *own) for name, own in inputs.items()},
        "outputs": {name: _tensor_info(name, *own) for name, own in outputs.items()},
        "method_name": f"tensorflow/serving/{method}",
    }


def _tensor_info(name: str, dtype: str, shape: Sequence[int | None]) -> dict[str, Any]:
    axes = [{"size": str(-1 if size is None else size), "name": ""} for size in shape]
    return {
        "dtype": f"DT_{_DTYPES.get(dtype, dtype.upper())}",
        "tensor_shape": {"dim": axes, "unknown_rank": False},
        "name": f"{name}:0",
    }
