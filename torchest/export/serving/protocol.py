"""TensorFlow Serving's JSON: from the body of a request to that of its response."""

import base64
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from torchest.core.errors import InputError, listing, suggest
from torchest.core.nest import object_array
from torchest.export.model import ExportedModel
from torchest.export.signature import EXAMPLES, Input, Output
from torchest.feature_column.hashing import as_bytes

Json = dict[str, Any]

_DEFAULT_SIGNATURE = "serving_default"
_SIGNATURES = (_DEFAULT_SIGNATURE, "predict", "classification", "regression")
_DTYPES = {
    "str": "STRING",
    "bytes": "STRING",
    "float16": "HALF",
    "float32": "FLOAT",
    "float64": "DOUBLE",
}


def answer(model: ExportedModel, method: str, body: bytes) -> bytes:
    """The response to a call of one of `METHODS`. A bad request raises `InputError`."""
    try:
        request = json.loads(body, object_hook=_binary)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(request, dict):
        raise InputError('The body must be a JSON object, such as {"instances": [...]}.')
    try:
        return json.dumps(METHODS[method](model, request), default=bytes_to_json).encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{error.object!r:.40} is not text. Send binary data as b64.") from None


def predict(model: ExportedModel, request: Json) -> Json:
    """`:predict`, by row (`instances`) or by column (`inputs`). The response takes that form."""
    if ("instances" in request) == ("inputs" in request):
        raise InputError('The body must have either "instances" or "inputs", and not both.')
    by_row = "instances" in request
    features = _rows(request, "instances") if by_row else request["inputs"]
    if by_row and any(isinstance(row, dict) for row in features):
        features = _columns(features)
    if isinstance(features, dict):
        _refuse_unknown(features, {*model.input_names, *_inputs(model)})
    outputs = {name: _listed(name, v) for name, v in _run(model, request, features).items()}
    if len(outputs) == 1:
        return {"predictions" if by_row else "outputs": outputs.popitem()[1]}
    if not by_row:
        return {"outputs": outputs}
    count = len(request["instances"])
    if odd := [n for n, v in outputs.items() if not isinstance(v, list) or len(v) != count]:
        raise InputError(f'{listing(odd)} has no entry for each row. Ask by column, with "inputs".')
    rows = zip(*outputs.values(), strict=True)
    return {"predictions": [dict(zip(outputs, row, strict=True)) for row in rows]}


def classify(model: ExportedModel, request: Json) -> Json:
    """`:classify`: a label and a score for each class of each example."""
    outputs = _run(model, request, _examples(model, request))
    scores = outputs.get("probabilities")
    if scores is None or scores.ndim != 2:
        raise _unfit(":classify", "'probabilities' of shape [rows, classes]", outputs)
    named = (outputs[name] for name in ("all_classes", "classes") if name in outputs)
    labels = next((v for v in named if v.shape == scores.shape), np.full(scores.shape, ""))
    rows = zip(labels.astype(str).tolist(), scores.tolist(), strict=True)
    return {"results": [list(zip(*row, strict=True)) for row in rows]}


def regress(model: ExportedModel, request: Json) -> Json:
    """`:regress`: one number for each example."""
    outputs = _run(model, request, _examples(model, request))
    names = outputs if len(outputs) == 1 else ("predictions", "logistic")
    values = next((outputs[name] for name in names if name in outputs), None)
    if values is None or values.dtype == object or values.size != len(request["examples"]):
        raise _unfit(":regress", "'predictions' with one number for each row", outputs)
    return {"results": values.ravel().tolist()}


METHODS: dict[str, Callable[[ExportedModel, Json], Json]] = {
    "predict": predict,
    "classify": classify,
    "regress": regress,
}


def metadata(model: ExportedModel, name: str, version: int) -> Json:
    """The model's inputs and outputs, as a `SignatureDef`."""
    inputs = {
        key: _tensor_info(key, spec, (None, None) if spec.ragged else (None, *spec.shape))
        for key, spec in _inputs(model).items()
    }
    outputs = {key: _tensor_info(key, v, v.shape) for key, v in model.signature.outputs.items()}
    signature = {"inputs": inputs, "outputs": outputs, "method_name": "tensorflow/serving/predict"}
    return {
        "model_spec": {"name": name, "signature_name": "", "version": str(version)},
        "metadata": {"signature_def": {"signature_def": {_DEFAULT_SIGNATURE: signature}}},
    }


def _inputs(model: ExportedModel) -> dict[str, Input]:
    signature = model.signature
    return {EXAMPLES: Input("bytes")} if signature.parse_spec else signature.inputs


def _tensor_info(name: str, spec: Input | Output, shape: Sequence[int | None]) -> Json:
    axes = [{"size": str(-1 if size is None else size), "name": ""} for size in shape]
    return {
        "dtype": f"DT_{_DTYPES.get(spec.dtype, spec.dtype.upper())}",
        "tensor_shape": {"dim": axes, "unknown_rank": False},
        "name": f"{name}:0",
    }


def _run(model: ExportedModel, request: Json, features: Any) -> dict[str, np.ndarray]:
    """The predictions: all of them, or those of the head that `signature_name` begins with."""
    asked = request.get("signature_name") or _DEFAULT_SIGNATURE
    if asked in _SIGNATURES:
        return model(features)
    heads = {name.partition("/")[0] for name in model.output_names if "/" in name}
    known = [*_SIGNATURES, *heads, *(f"{head}/{name}" for head in heads for name in _SIGNATURES)]
    if asked not in known:
        raise InputError(f"There is no signature {asked!r:.60}. {suggest(asked, known)}")
    prefix = asked.partition("/")[0] + "/"
    return {k.removeprefix(prefix): v for k, v in model(features).items() if k.startswith(prefix)}


def _rows(request: Json, key: str) -> list[Any]:
    rows = request.get(key)
    if not isinstance(rows, list) or not rows:
        raise InputError(f'The body must have "{key}": a list of one or more rows.')
    return rows


def _columns(rows: list[Any]) -> dict[str, list[Any]]:
    """Rows as columns, with None where a row lacks a feature."""
    if not all(isinstance(row, dict) for row in rows):
        raise InputError('Each row must be an object, such as {"age": 39}.')
    names = dict.fromkeys(name for row in rows for name in row)
    if len(names) * len(rows) > 2**16 + 64 * sum(map(len, rows)):
        raise InputError("The rows must have the same features, but they have few in common.")
    return {name: [row.get(name) for row in rows] for name in names}


def _examples(model: ExportedModel, request: Json) -> dict[str, list[Any]]:
    """The features in `examples` and `context`, which are read as `tf.Example`s would be."""
    rows, context = _rows(request, "examples"), request.get("context", {})
    columns = _columns(rows)
    if not isinstance(context, dict):
        raise InputError('"context" must be an object of the features that all examples share.')
    if both := sorted(context.keys() & columns.keys()):
        raise InputError(f'{listing(both)} is in both "context" and "examples". Give it once.')
    signature = model.signature
    for name, spec in signature.inputs.items():
        if name not in columns and (name in context or spec.ragged or spec.default is not None):
            columns[name] = [context.get(name)] * len(rows)
        if spec.ragged and signature.parse_spec:
            columns[name] = [_as_list(value) for value in columns[name]]
        elif not spec.ragged and name in columns:
            columns[name] = [_shaped(value, spec.shape) for value in columns[name]]
    return columns


def _shaped(value: Any, shape: Sequence[int | None]) -> Any:
    """The flat values of an example in their feature's shape, if they fit it."""
    values = object_array(_as_list(value))
    try:
        return values.reshape([size or -1 for size in shape]).tolist() if values.size else None
    except ValueError:
        return value


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _refuse_unknown(features: Mapping[str, Any], known: Collection[str]) -> None:
    for name in features:
        if name not in known:
            raise InputError(f"The model has no input {name!r:.60}. {suggest(name, sorted(known))}")


def _unfit(method: str, needed: str, outputs: Mapping[str, Any]) -> InputError:
    return InputError(
        f"{method} needs a prediction {needed}, but the model has {listing(outputs, 12)}. "
        "Use :predict, or name one head in signature_name."
    )


def _binary(value: Json) -> Any:
    if value.keys() != {"b64"}:
        return value
    try:
        # Clients use both the standard and the URL-safe alphabet, and some omit the padding.
        text = "".join(value["b64"].split()).rstrip("=")
        return base64.b64decode(text + "=" * (-len(text) % 4), b"-_", validate=True)
    except (ValueError, AttributeError):
        raise ValueError(f'"b64" must be base64 text, but is {value["b64"]!r:.40}') from None


def _listed(name: str, array: np.ndarray) -> Any:
    """`array` as lists. Text under a name that ends in `_bytes` is binary."""

    def binary(item: Any) -> Any:
        if isinstance(item, list):
            return [binary(part) for part in item]
        return _b64(as_bytes(item) if isinstance(item, str) else item)

    is_binary = name.endswith("_bytes") and array.dtype == object
    return binary(array.tolist()) if is_binary else array.tolist()


def bytes_to_json(value: bytes) -> Any:
    """`value` as text if it is UTF-8, and otherwise as `{"b64": ...}`."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return _b64(value)


def _b64(value: Any) -> Any:
    return {"b64": base64.b64encode(value).decode()} if isinstance(value, bytes) else value
