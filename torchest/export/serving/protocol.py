"""TensorFlow Serving's JSON: from the body of a request to that of its response."""

import base64
import json
from collections.abc import Callable
from typing import Any

import numpy as np

from torchest.core.errors import InputError, listing
from torchest.export.serving.served_version import (
    INPUTS,
    Arrays,
    Endpoint,
    ModelCall,
    ServedVersion,
    classes_and_scores,
    example_features,
    regression_values,
    rows_to_columns,
)
from torchest.export.signature import EXAMPLES
from torchest.feature_column.hashing import as_bytes

Json = dict[str, Any]
Plan = tuple[Any, Callable[[Arrays], Json]]  # the features, and how to answer with the outputs


def read_request(version: ServedVersion, method: str, body: bytes, limit: int) -> ModelCall:
    """A call of one of `METHODS`. A bad request raises `InputError`."""
    try:
        request = _DECODER.decode(body.decode(json.detect_encoding(body), "surrogatepass"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(request, dict):
        raise InputError('The body must be a JSON object, such as {"instances": [...]}.')
    endpoint = version.endpoint(request.get("signature_name"))
    features, respond = METHODS[method](endpoint, request, limit)
    return ModelCall(
        endpoint, features, lambda found: _ENCODER.encode(respond(endpoint.select(found))).encode()
    )


def predict(endpoint: Endpoint, request: Json, limit: int) -> Plan:
    """`:predict`, by row (`instances`) or by column (`inputs`). The response takes that form."""
    if ("instances" in request) == ("inputs" in request):
        raise InputError('The body must have either "instances" or "inputs", and not both.')
    by_row = "instances" in request
    features: Any = _rows(request, "instances") if by_row else request["inputs"]
    count = len(features) if by_row else 0
    if by_row and any(isinstance(row, dict) for row in features):
        features = rows_to_columns(features)
    rename: Callable[[Arrays], Arrays] = dict
    if endpoint.is_called_as_in_tensorflow(features):
        features[EXAMPLES], rename = features.pop(INPUTS), endpoint.as_in_tensorflow
    if isinstance(features, dict):
        (endpoint.refuse_unknown if by_row else endpoint.warn_of_unknown)(features)
    elif endpoint.kind and len(endpoint.outputs) > 1:  # one output goes without a name in both
        rename = endpoint.with_both_keys

    def respond(arrays: Arrays) -> Json:
        outputs = {name: _listed(name, value) for name, value in rename(arrays).items()}
        if len(outputs) == 1:
            return {"predictions" if by_row else "outputs": outputs.popitem()[1]}
        if not by_row:
            return {"outputs": outputs}
        if odd := [n for n, v in outputs.items() if not isinstance(v, list) or len(v) != count]:
            raise InputError(
                f'{listing(odd)} has no entry for each row. Ask by column, with "inputs".'
            )
        rows = zip(*outputs.values(), strict=True)
        return {"predictions": [dict(zip(outputs, row, strict=True)) for row in rows]}

    return features, respond


def classify(endpoint: Endpoint, request: Json, limit: int) -> Plan:
    """`:classify`: a label and a score for each class of each example."""

    def respond(outputs: Arrays) -> Json:
        rows = zip(*(part.tolist() for part in classes_and_scores(outputs)), strict=True)
        return {"results": [list(zip(*row, strict=True)) for row in rows]}

    return _examples(endpoint, request, limit), respond


def regress(endpoint: Endpoint, request: Json, limit: int) -> Plan:
    """`:regress`: one number for each example."""
    features, count = _examples(endpoint, request, limit), len(request["examples"])
    return features, lambda outputs: {"results": regression_values(outputs, count)}


METHODS: dict[str, Callable[[Endpoint, Json, int], Plan]] = {
    "predict": predict,
    "classify": classify,
    "regress": regress,
}


def _rows(request: Json, key: str) -> list[Any]:
    rows = request.get(key)
    if not isinstance(rows, list) or not rows:
        raise InputError(f'The body must have "{key}": a list of one or more rows.')
    return rows


def _examples(endpoint: Endpoint, request: Json, limit: int) -> dict[str, list[Any]]:
    rows, context = _rows(request, "examples"), request.get("context", {})
    if not isinstance(context, dict):
        raise InputError('"context" must be an object of the features that all examples share.')
    return example_features(endpoint, rows, context, limit)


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
    is_binary = name.endswith("_bytes") and array.dtype == object
    return _as_binary(array.tolist()) if is_binary else array.tolist()


def _as_binary(item: Any) -> Any:
    if isinstance(item, list | np.ndarray):
        return [_as_binary(part) for part in item]
    return _b64(as_bytes(item) if isinstance(item, str) else item)


def _plain(value: Any) -> Any:
    return bytes_to_json(value) if isinstance(value, bytes) else value.tolist()


def bytes_to_json(value: bytes) -> Any:
    """`value` as text if it is UTF-8, and otherwise as `{"b64": ...}`."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return _b64(value)


def _b64(value: Any) -> Any:
    return {"b64": base64.b64encode(value).decode()} if isinstance(value, bytes) else value


_DECODER = json.JSONDecoder(object_hook=_binary)
_ENCODER = json.JSONEncoder(default=_plain)
