"""TensorFlow Serving's gRPC API. Tensors are checked against TensorBoard's `TensorProto`."""

import json
import os
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.util.tensor_util import make_ndarray, make_tensor_proto

import torchest as te
from tests.support.cluster import wait_for
from tests.support.serving import Server
from torchest.export.serving.grpc_messages import CLASSES, ENUMS, MESSAGES
from torchest.export.serving.grpc_tensors import read_tensor, write_tensor

TENSORFLOW = os.environ.get("TORCHEST_TF_SERVING_PYTHON")
ROWS = [{"x": 1.0, "tags": ["a", "b"]}, {"x": -2.0, "tags": ["c"]}]
RECORDS = list(map(te.data.serialize_example, ROWS))
RAW = {"x": [[1.0], [-2.0]], "tags": [["a", "b"], ["c", ""]]}
KINDS = {"Classify": "Classification", "Regress": "Regression"}
Code = grpc.StatusCode


def ours(tensor):
    return CLASSES["TensorProto"].FromString(tensor.SerializeToString())


def theirs(tensor):
    return make_ndarray(TensorProto.FromString(tensor.SerializeToString()))


def call(server, method, data=None, **fields):
    service = "Model" if method == "GetModelStatus" else "Prediction"
    kind, fields = KINDS.get(method, method), {"model_spec": {"name": "m"}} | fields
    data = data or CLASSES[f"{kind}Request"](**fields).SerializeToString()
    with grpc.insecure_channel(server.grpc) as channel:
        answer = channel.unary_unary(f"/tensorflow.serving.{service}Service/{method}")(data, 30)
    return CLASSES[f"{kind}Response"].FromString(answer)


def tensors(**values):
    return {name: ours(make_tensor_proto(value)) for name, value in values.items()}


def predict(server, signature, inputs, **fields):
    spec = {"name": "m", "signature_name": signature}
    response = call(server, "Predict", model_spec=spec, inputs=tensors(**inputs), **fields)
    return {name: theirs(own) for name, own in response.outputs.items()}


@pytest.mark.parametrize("dtype", "f2 f4 f8 i1 i2 i4 i8 u1 u2 ? c8 c16".split())  # noqa: SIM905
@pytest.mark.parametrize("shape", [(), (1,), (2, 3)], ids=str)
def test_a_tensor_keeps_its_type_shape_and_values(dtype, shape):
    array = np.asarray(np.arange(1, 7)[: int(np.prod(shape))].reshape(shape) * 1.5).astype(dtype)
    write_tensor("x", array, written := CLASSES["TensorProto"]())
    for found in theirs(written), read_tensor("x", ours(make_tensor_proto(array))):
        np.testing.assert_array_equal(found, array, strict=True)


def test_the_last_value_fills_a_tensor_and_one_too_many_is_refused():
    tensor = CLASSES["TensorProto"](dtype="DT_INT64", int64_val=[1, 2**63 - 1])
    tensor.tensor_shape.dim.add(size=3)
    assert read_tensor("x", tensor).tolist() == [1, 2**63 - 1, 2**63 - 1]
    tensor.int64_val.extend([3, 4])
    with pytest.raises(te.InputError, match="do not fit"):
        read_tensor("x", tensor)
    with pytest.raises(te.InputError, match="do not fit"):
        read_tensor("x", CLASSES["TensorProto"](dtype="DT_UINT8", int_val=[256]))


@pytest.mark.processes
def test_predict_answers_by_signature(both, ready_made):
    expected = ready_made[1]
    for signature, inputs in ("raw", RAW), ("predict", {"examples": RECORDS}):
        found = predict(both, signature, inputs)
        assert found.keys() == expected.keys()
        np.testing.assert_allclose(found["logits"], expected["logits"], rtol=1e-5)
    found = predict(both, "", {"inputs": RECORDS})
    assert found["classes"].tolist() == [[b"no", b"yes"]] * 2
    np.testing.assert_allclose(found["scores"], expected["probabilities"], rtol=1e-5)
    assert list(predict(both, "regression", {"inputs": RECORDS})) == ["outputs"]
    assert list(predict(both, "raw", RAW, output_filter=["logits"])) == ["logits"]
    assert both.metric("torchest_request_seconds_count", protocol="grpc", status="200") >= 5


@pytest.mark.processes
def test_classify_and_regress_read_examples_and_their_context(both, ready_made):
    examples, expected = list(map(CLASSES["Example"].FromString, RECORDS)), ready_made[1]
    response = call(both, "Classify", input={"example_list": {"examples": examples}})
    assert response.model_spec.version.value == 5
    rows = [row.classes for row in response.result.classifications]
    assert [[own.label for own in row] for row in rows] == [["no", "yes"]] * 2
    scores = [[own.score for own in row] for row in rows]
    np.testing.assert_allclose(scores, expected["probabilities"], rtol=1e-5)
    shared = {"examples": [{}, {}], "context": examples[1]}
    found = call(both, "Regress", input={"example_list_with_context": shared}).result.regressions
    np.testing.assert_allclose([own.value for own in found], expected["logistic"][1, 0], rtol=1e-5)


@pytest.mark.processes
def test_status_and_metadata(both):
    (status,) = call(both, "GetModelStatus").model_version_status
    assert (status.version, status.state) == (5, 30)
    packed = call(both, "GetModelMetadata", metadata_field=["signature_def"]).metadata
    found = CLASSES["SignatureDefMap"].FromString(packed["signature_def"].value).signature_def
    assert [axis.size for axis in found["raw"].inputs["x"].tensor_shape.dim] == [-1, 1]


VAST = {"dtype": "DT_FLOAT", "float_val": [1], "tensor_shape": {"dim": [{"size": 2**40}]}}


@pytest.mark.processes
@pytest.mark.parametrize(
    ("fields", "code", "message"),
    [
        ({"model_spec": {"name": "other"}}, Code.NOT_FOUND, "The model here is 'm'"),
        ({"model_spec": {"name": "m", "version": {}}}, Code.NOT_FOUND, "Version 0 is not"),
        ({"model_spec": {"name": "m", "version_label": "a"}}, Code.INVALID_ARGUMENT, "labels"),
        ({"model_spec": {"name": "m", "signature_name": "é"}}, Code.INVALID_ARGUMENT, "'é'. There"),
        ({}, Code.INVALID_ARGUMENT, "needs the features"),
        ({"inputs": tensors(inputs=[b"\xff"])}, Code.INVALID_ARGUMENT, "xample"),
        ({"inputs": tensors(inputs=[1.0])}, Code.INVALID_ARGUMENT, "list of bytes"),
        ({"inputs": tensors(y=[1.0])}, Code.INVALID_ARGUMENT, "no input 'y'"),
        ({"inputs": tensors(x=1.0, tags="a")}, Code.INVALID_ARGUMENT, "rows"),
        ({"inputs": tensors(**RAW), "output_filter": ["y"]}, Code.INVALID_ARGUMENT, "no output"),
        ({"inputs": {"x": CLASSES["TensorProto"](**VAST)}}, Code.RESOURCE_EXHAUSTED, "max-values"),
        ({"data": b"\xff\xff"}, Code.INVALID_ARGUMENT, "not a valid PredictRequest"),
        ({"data": bytes(2**20 + 1)}, Code.RESOURCE_EXHAUSTED, "larger than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_its_code(both, fields, code, message):
    with pytest.raises(grpc.RpcError) as refused:
        call(both, "Predict", **fields)
    assert (refused.value.code(), message in refused.value.details()) == (code, True), refused.value


@pytest.mark.processes
def test_no_call_fails_while_versions_change_and_a_stalled_one_ends(ready_made, tmp_path, cluster):
    shutil.copytree(ready_made[0], tmp_path / "m/1")
    flags = "--grpc-port", 0, "--poll-secs", 0.02, "--timeout-secs", 3
    server, done, seen = Server(cluster(), tmp_path / "m", *flags), threading.Event(), set()

    def client():
        while not done.is_set():
            seen.add(call(server, "Predict", inputs=tensors(**RAW)).model_spec.version.value)

    with ThreadPoolExecutor(3) as pool, grpc.insecure_channel(server.grpc) as channel:
        clients = [pool.submit(client) for _ in range(3)]
        try:
            method = channel.stream_unary("/tensorflow.serving.PredictionService/Predict")
            stalled = method.future(iter(done.wait, True))
            for version in 2, 3:
                shutil.copytree(ready_made[0], tmp_path / f"m/{version}")
                wait_for(lambda version=version: version in seen, "the new version")
                shutil.rmtree(tmp_path / f"m/{version - 1}")
            assert stalled.exception(30).code() == Code.DEADLINE_EXCEEDED
        finally:
            done.set()
    assert [own.exception() for own in clients] == [None] * 3


@pytest.mark.slow
@pytest.mark.processes
@pytest.mark.skipif(not TENSORFLOW, reason="TORCHEST_TF_SERVING_PYTHON is not set")
def test_tensorflow_servings_own_client_and_definitions_agree(both, ready_made):
    # The stubs of tensorflow-serving-api 2.15.1 import only under protobuf's Python runtime.
    env = os.environ | {"PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION": "python"}
    command = [TENSORFLOW, Path(__file__).with_name("tensorflow_client.py"), both.grpc]
    done = subprocess.run(command, capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stderr
    found, expected = json.loads(done.stdout), ready_made[1]
    for name, fields in MESSAGES.items():
        assert {own.strip() for own in fields.split(",")} <= set(found["messages"][name]), name
    for name, values in ENUMS.items():
        assert values.items() <= found["messages"][name].items()
    for scores in (
        found["default"]["scores"],
        found["predict"]["probabilities"],
        found["raw"]["probabilities"],
        [[score for _, score in row] for row in found["classify"]],
    ):
        np.testing.assert_allclose(scores, expected["probabilities"], rtol=1e-5)
    np.testing.assert_allclose(found["regression"]["outputs"], expected["logistic"], rtol=1e-5)
    np.testing.assert_allclose(found["regress"], expected["logistic"].ravel(), rtol=1e-5)
    assert found["default"]["classes"] == [["no", "yes"]] * 2
    assert found["predict"]["classes"] == expected["classes"].tolist()
    assert found["methods"]["classification"] == "tensorflow/serving/classify"
    assert found["status"] == [[5, "AVAILABLE"]]
