"""TensorFlow Serving's gRPC methods: from the message of a request to that of its response."""

from typing import Any

from google.protobuf import json_format

from torchest.core.errors import InputError, suggest
from torchest.export.serving import served_version
from torchest.export.serving.admission import check_values
from torchest.export.serving.grpc_messages import CLASSES, PACKAGE
from torchest.export.serving.grpc_tensors import cost_of, read_tensor, write_tensor
from torchest.export.serving.served_version import INPUTS, Arrays, ModelCall, ServedVersion
from torchest.export.serving.signature_defs import signature_defs
from torchest.export.signature import EXAMPLES

Spec = dict[str, Any]  # the `model_spec` of a response


def predict(version: ServedVersion, request: Any, spec: Spec, limit: int) -> ModelCall:
    """`Predict`."""
    endpoint, wanted = version.endpoint(spec["signature_name"]), list(request.output_filter)
    check_values(sum(cost_of(*item) for item in request.inputs.items()), limit)
    features: dict[str, Any] = {n: read_tensor(n, own) for n, own in request.inputs.items()}
    if is_theirs := endpoint.is_called_as_in_tensorflow(features):
        features[EXAMPLES] = features.pop(INPUTS)
    endpoint.refuse_unknown(features)
    if endpoint.model.signature.parse_spec and EXAMPLES in features:
        features[EXAMPLES] = features[EXAMPLES].tolist()

    def reply(found: Arrays) -> bytes:
        outputs = endpoint.select(found)
        outputs = endpoint.as_in_tensorflow(outputs) if is_theirs else outputs
        response = CLASSES["PredictResponse"](model_spec=spec)
        for name in dict.fromkeys(wanted or outputs):
            if name not in outputs:
                raise InputError(f"There is no output {name!r:.60}. {suggest(name[:60], outputs)}")
            write_tensor(name, outputs[name], response.outputs[name])
        return response.SerializeToString()

    return ModelCall(endpoint, features, reply)


def classify(version: ServedVersion, request: Any, spec: Spec, limit: int) -> ModelCall:
    """`Classify`."""
    endpoint = version.endpoint(spec["signature_name"])

    def reply(found: Arrays) -> bytes:
        labels, scores = served_version.classes_and_scores(endpoint.select(found))
        rows = [
            {"classes": [{"label": k, "score": v} for k, v in zip(*row, strict=True)]}
            for row in zip(labels.tolist(), scores.tolist(), strict=True)
        ]
        result = {"classifications": rows}
        return CLASSES["ClassificationResponse"](model_spec=spec, result=result).SerializeToString()

    features = served_version.example_features(endpoint, *_examples(request, limit), limit)
    return ModelCall(endpoint, features, reply)


def regress(version: ServedVersion, request: Any, spec: Spec, limit: int) -> ModelCall:
    """`Regress`."""
    endpoint, (rows, context) = version.endpoint(spec["signature_name"]), _examples(request, limit)
    count = len(rows)

    def reply(found: Arrays) -> bytes:
        values = served_version.regression_values(endpoint.select(found), count)
        result = {"regressions": [{"value": value} for value in values]}
        return CLASSES["RegressionResponse"](model_spec=spec, result=result).SerializeToString()

    features = served_version.example_features(endpoint, rows, context, limit)
    return ModelCall(endpoint, features, reply)


def metadata(version: ServedVersion, request: Any, spec: Spec) -> bytes:
    """`GetModelMetadata`."""
    if set(request.metadata_field) != {"signature_def"}:
        raise InputError('metadata_field must be ["signature_def"], which is all that there is.')
    found = from_json("SignatureDefMap", {"signature_def": signature_defs(version)})
    packed = {"type_url": f"type.googleapis.com/{PACKAGE}.SignatureDefMap", "value": found}
    response = CLASSES["GetModelMetadataResponse"](model_spec=spec | {"signature_name": ""})
    response.metadata["signature_def"].CopyFrom(CLASSES["Any"](**packed))
    return response.SerializeToString()


def from_json(name: str, content: dict[str, Any]) -> bytes:
    """The message `name`, serialized, from the JSON form in which REST gives it."""
    return json_format.ParseDict(content, CLASSES[name]()).SerializeToString()


def _examples(request: Any, limit: int) -> tuple[list[Any], dict[str, Any]]:
    shared = request.input.example_list_with_context
    if not (examples := request.input.example_list.examples or shared.examples):
        raise InputError("The input must hold one or more examples.")
    check_values(len(examples), limit)
    return list(map(_features, examples)), _features(shared.context)


def _features(example: Any) -> dict[str, list[Any]]:
    return {
        name: list(own.bytes_list.value or own.float_list.value or own.int64_list.value)
        for name, own in example.features.feature.items()
    }
