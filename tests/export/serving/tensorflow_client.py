"""Calls a server with TensorFlow Serving's own client, and prints what it learned as JSON.

It runs under an interpreter that has tensorflow-serving-api, and imports nothing of torchest.
"""

import json
import sys

import grpc
import tensorflow as tf
from tensorflow_serving.apis import (
    classification_pb2,
    get_model_metadata_pb2,
    get_model_status_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_service_pb2_grpc,
    regression_pb2,
)


def definitions(message, found):
    """The fields of `message` and of all that it holds, written as in `grpc_messages`."""
    found[message.name] = fields = []
    for field in message.fields:
        prefix, typed = "*" * (field.label == field.LABEL_REPEATED), field
        if field.message_type and field.message_type.GetOptions().map_entry:
            prefix, typed = "{}", field.message_type.fields_by_name["value"]
        if typed.enum_type:
            found[typed.enum_type.name] = {own.name: own.number for own in typed.enum_type.values}
        if typed.message_type and typed.message_type.name not in found:
            definitions(typed.message_type, found)
        scalar = next(k for k in dir(field) if k[:5] == "TYPE_" and getattr(field, k) == typed.type)
        kind = getattr(typed.message_type or typed.enum_type, "name", scalar[5:].lower())
        fields.append(f"{field.number} {field.name} {prefix}{kind}")


def example(x, tags):
    own = tf.train.Example()
    own.features.feature["x"].float_list.value.append(x)
    own.features.feature["tags"].bytes_list.value.extend(tags)
    return own


def main(address):
    channel, spec = grpc.insecure_channel(address), {"name": "m"}
    stub = prediction_service_pb2_grpc.PredictionServiceStub(channel)
    examples = [example(1, [b"a", b"b"]), example(-2, [b"c"])]
    records, listed = [own.SerializeToString() for own in examples], {"examples": examples}

    def predict(signature, **inputs):
        tensors = {name: tf.make_tensor_proto(value) for name, value in inputs.items()}
        named = {**spec, "signature_name": signature}
        outputs = stub.Predict(predict_pb2.PredictRequest(model_spec=named, inputs=tensors)).outputs
        return {name: tf.make_ndarray(own).tolist() for name, own in outputs.items()}

    asked = {"model_spec": spec, "input": {"example_list": listed}}
    classes = stub.Classify(classification_pb2.ClassificationRequest(**asked)).result
    values = stub.Regress(regression_pb2.RegressionRequest(**asked)).result
    request = get_model_metadata_pb2.GetModelMetadataRequest(model_spec=spec)
    request.metadata_field.append("signature_def")
    signatures = get_model_metadata_pb2.SignatureDefMap()
    assert stub.GetModelMetadata(request).metadata["signature_def"].Unpack(signatures)
    request = get_model_status_pb2.GetModelStatusRequest(model_spec=spec)
    status = model_service_pb2_grpc.ModelServiceStub(channel).GetModelStatus(request)
    messages = {}
    modules = predict_pb2, classification_pb2, regression_pb2
    for module in *modules, get_model_metadata_pb2, get_model_status_pb2:
        for message in module.DESCRIPTOR.message_types_by_name.values():
            definitions(message, messages)
    found = {
        "default": predict("", inputs=records),
        "predict": predict("predict", examples=records),
        "regression": predict("regression", inputs=records),
        "raw": predict("raw", x=[[1.0], [-2.0]], tags=[["a", "b"], ["c", ""]]),
        "classify": [[[c.label, c.score] for c in row.classes] for row in classes.classifications],
        "regress": [own.value for own in values.regressions],
        "methods": {name: own.method_name for name, own in signatures.signature_def.items()},
        "status": [[own.version, own.State.Name(own.state)] for own in status.model_version_status],
        "messages": messages,
    }
    print(json.dumps(found, default=bytes.decode))


if __name__ == "__main__":
    main(sys.argv[1])
