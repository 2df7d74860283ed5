"""The shapes of requests and responses are those in TensorFlow Serving's REST documentation."""

import base64
import json
import math
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import torchest as te
from tests.compatibility import surface
from tests.export import models, stored
from tests.export.models import assert_same_predictions, people, predicted
from tests.support import toy
from tests.support.cluster import Cluster, wait_for
from tests.support.serving import Server, respond_to
from torchest.export.serving.registry import ModelRegistry

FEATURES = people(4)
COLUMNS = {**FEATURES, "age": FEATURES["age"].tolist()}
ROWS = [dict(zip(COLUMNS, row, strict=True)) for row in zip(*COLUMNS.values(), strict=True)]
DEEP = json.loads("[" * 40 + "null" + "]" * 40)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return models.classifier(tmp_path_factory.mktemp("classifier"))


@pytest.fixture(scope="module")
def server(classifier, tmp_path_factory):
    base = tmp_path_factory.mktemp("served") / "people"
    Path(classifier.export_saved_model(base)).rename(base / "123")
    processes = Cluster(base.parent / "logs", {})
    yield Server(processes, base, "--max-body-mb", 0.1)
    processes.close()


def answer(model, method, **request):
    return json.loads(respond_to(model, method, json.dumps(request).encode()))


def b64(data):
    return {"b64": base64.b64encode(data).decode()}


def adding(folder, amount):
    """Exports x -> x / 2 + amount."""

    def model_fn(features, mode, model):
        return te.EstimatorSpec(mode, predictions=features / 2 + amount, loss=model.bias.sum())

    estimator = toy.estimator(folder, model_fn=model_fn, model=lambda: nn.Linear(1, 1))
    receiver = te.export.build_raw_serving_input_receiver_fn(torch.zeros(2))
    return Path(
        estimator.train(lambda: [torch.zeros(2)]).export_saved_model(folder / "e", receiver)
    )


@pytest.mark.processes
def test_status_and_metadata(server):
    assert server.url.hostname == "127.0.0.1"
    ok = {"error_code": "OK", "error_message": ""}
    status = {"model_version_status": [{"version": "123", "state": "AVAILABLE", "status": ok}]}
    assert server.ask() == server.ask("/versions/123") == status
    found = server.ask("/versions/123/metadata")
    assert found["model_spec"] == {"name": "people", "signature_name": "", "version": "123"}
    signature = found["metadata"]["signature_def"]["signature_def"]["serving_default"]
    assert {name: info["dtype"] for name, info in signature["inputs"].items()} == {
        "age": "DT_FLOAT",
        "city": "DT_STRING",
        "tags": "DT_STRING",
    }
    shape = signature["outputs"]["probabilities"]["tensor_shape"]
    assert [axis["size"] for axis in shape["dim"]] == ["-1", "3"]


@pytest.mark.processes
def test_the_routes_of_every_release_are_served(server):
    routes = {tuple(route) for release in surface.released() for route in release["routes"]}
    for method, route in routes:
        path = route.replace("models/m", "models/people").format(version=123)
        body = {"instances" if route.endswith(":predict") else "examples": ROWS}
        status, reply = server.call(body=body if method == "POST" else None, path=path)
        # A classifier's default signature cannot regress, which shows that the route is there.
        assert status == (400 if route.endswith(":regress") else 200), (route, reply)


@pytest.mark.processes
def test_rows_columns_and_classes_equal_predict(server, classifier):
    expected = predicted(classifier, FEATURES)
    binary = {**COLUMNS, "city": [b64(city.encode()) for city in COLUMNS["city"]]}
    assert_same_predictions(server.ask(":predict", {"inputs": binary})["outputs"], expected)
    rows = server.ask("/versions/123:predict", {"instances": ROWS})["predictions"]
    assert_same_predictions({name: [row[name] for row in rows] for name in rows[0]}, expected)

    examples = [{"age": row["age"], "tags": row["tags"]} for row in ROWS]
    results = server.ask(":classify", {"context": {"city": "Lima"}, "examples": examples})[
        "results"
    ]
    assert [[label for label, _ in row] for row in results] == [["low", "mid", "high"]] * 4
    scores = predicted(classifier, {**FEATURES, "city": ["Lima"] * 4})["probabilities"]
    np.testing.assert_allclose([[score for _, score in row] for row in results], scores, rtol=1e-5)


@pytest.mark.processes
@pytest.mark.parametrize(
    ("suffix", "body", "status", "message"),
    [
        (":predict", b'{"instances": [', 400, "not valid JSON"),
        (":predict", b"\xff\xfe\xfd", 400, "not valid JSON"),
        (":predict", b"[" * 90_000, 400, "not valid JSON"),
        (":predict", [1], 400, "a JSON object"),
        (":predict", {"instances": ROWS, "inputs": COLUMNS}, 400, "not both"),
        (":predict", {"instances": []}, 400, "one or more rows"),
        (":predict", {"instances": [1, 2]}, 400, "a dict with the features"),
        (":predict", {"instances": [ROWS[0], 2]}, 400, "must be an object"),
        (":predict", {"instances": [{**ROWS[0], "agee": 1}]}, 400, "Did you mean 'age'"),
        (":predict", {"instances": [{"age": 1}]}, 400, "needs the features"),
        (":predict", {"instances": [{**ROWS[0], "age": 10**400}]}, 400, "'age' must hold numbers"),
        (":predict", {"instances": [{**ROWS[0], "tags": [{"a": 1}]}]}, 400, "'tags' must hold"),
        (":predict", {"instances": [{**ROWS[0], "city": {"b64": "!"}}]}, 400, "base64"),
        (":predict", {"instances": ROWS, "signature_name": "x"}, 400, "no signature 'x'"),
        (":predict", {"instances": [{**ROWS[0], "tags": ["\ud800"]}]}, 400, "is not text"),
        (":predict", {"instances": [{**ROWS[0], "age": DEEP}]}, 400, "'age' must hold numbers"),
        (":predict", {"instances": ROWS * 1000}, 413, "--max-body-mb"),
        (":classify", {"examples": ROWS, "context": {"age": 1}}, 400, "Give it once"),
        (":regress", {"examples": ROWS}, 400, "one number for each row"),
        (":predict", None, 405, "takes POST"),
        (":explain", {}, 404, "No such path"),
        ("/versions/7:predict", {"instances": ROWS}, 404, "Version 7 is not served"),
        ("x:predict", {"instances": ROWS}, 404, "The model here is 'people'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_a_json_error(server, suffix, body, status, message):
    found, reply = server.call(suffix, body)
    assert (found, list(reply)) == (status, ["error"])
    assert message in reply["error"]


@pytest.mark.parametrize("name", ["version_1/export", "version_2/export"])
def test_exports_of_earlier_versions_are_warmed_up_and_served(name):
    folder = Path(__file__).parents[1] / "formats" / name
    (version,) = ModelRegistry(str(folder)).available.values()
    model = version.models["serving_default"]
    found = answer(model, "predict", inputs=stored.FEATURES)["outputs"]["logits"]
    np.testing.assert_allclose(found, json.loads((folder.parent / "logits.json").read_text()), 1e-5)


def test_one_input_and_one_output_go_without_their_names(tmp_path):
    model = te.export.load(adding(tmp_path, 3))
    assert answer(model, "predict", instances=[1.0, 2, 5]) == {"predictions": [3.5, 4.0, 5.5]}
    assert answer(model, "predict", inputs=[math.inf]) == {"outputs": [math.inf]}
    assert answer(model, "regress", examples=[{"input": 1}, {"input": [2]}]) == {
        "results": [3.5, 4]
    }


def test_serialized_examples_and_the_heads_of_a_multi_head(tmp_path):
    columns = [te.feature_column.numeric_column("x")]
    head = te.MultiHead([te.RegressionHead(name="price"), te.BinaryClassHead(name="sold")])
    x = torch.tensor([[1.0], [2.0]])
    estimator = te.LinearEstimator(head, columns, tmp_path)
    estimator.train(lambda: [({"x": x}, {"price": x, "sold": torch.tensor([[0], [1]])})])
    spec = te.feature_column.make_parse_example_spec(columns)
    receiver = te.export.build_parsing_serving_input_receiver_fn(spec)
    model = te.export.load(estimator.export_saved_model(tmp_path / "e", receiver))
    prices = predicted(estimator, {"x": x})["price", "predictions"]
    records = [b64(te.data.serialize_example({"x": value})) for value in (1.0, 2.0)]
    found = answer(model, "predict", instances=records)["predictions"]
    np.testing.assert_allclose([row["price/predictions"] for row in found], prices)
    found = answer(
        model, "regress", signature_name="price/regression", examples=[{"x": 1}, {"x": 2}]
    )
    np.testing.assert_allclose(found["results"], prices.ravel())


def test_an_output_named_bytes_is_base64(tmp_path):
    def model_fn(features, mode, model):
        y = model(features["x"])
        return te.EstimatorSpec(mode, {"id_bytes": features["id"], "y": y}, y.sum())

    features = {"x": toy.X[:1], "id": [b"a"]}
    estimator = toy.estimator(tmp_path, model_fn=model_fn).train(lambda: [features])
    receiver = te.export.build_raw_serving_input_receiver_fn(features)
    model = te.export.load(estimator.export_saved_model(tmp_path / "e", receiver))
    ids = [b64(b"\xff\x00"), b64(b"text")]
    found = answer(model, "predict", inputs={"x": [[0] * 4] * 2, "id": ids})
    assert found["outputs"]["id_bytes"] == ids


@pytest.mark.processes
def test_a_new_export_takes_over_without_a_lost_request_and_a_broken_one_does_not(
    tmp_path, cluster
):
    old, new, base = adding(tmp_path / "old", 0), adding(tmp_path / "new", 10), tmp_path / "m"
    shutil.copytree(old, base / "1")
    server, done = Server(cluster(), base, "--poll-secs", 0.02), threading.Event()

    def states():
        return {s["version"]: s["state"] for s in server.ask()["model_version_status"]}

    def client():
        seen = []
        while True:
            last = done.is_set()
            seen += server.ask(":predict", {"instances": [2]})["predictions"]
            if last:
                return seen

    with ThreadPoolExecutor(3) as pool:
        clients = [pool.submit(client) for _ in range(3)]
        try:
            shutil.copytree(new, base / "2", ignore=shutil.ignore_patterns("program.pt2"))
            wait_for(lambda: states() == {"2": "END", "1": "AVAILABLE"}, "the failure")
            assert server.ask(":predict", {"instances": [2]}) == {"predictions": [1]}
            shutil.copy(new / "program.pt2", base / "2")
            wait_for(lambda: states() == {"2": "AVAILABLE"}, "the new version")
        finally:
            done.set()
    for seen in (one.result() for one in clients):
        assert seen == sorted(seen)
        assert set(seen) == {1, 11}
    assert "Version 2 is not served" in server.task.stderr


@pytest.fixture(scope="module")
def echo(tmp_path_factory):
    """An export that returns its features, and a row of a table for `row`."""

    def model_fn(features, mode, model):
        found = model.weight.gather(0, features["row"][:, None])
        return te.EstimatorSpec(mode, {**features, "found": found}, found.sum())

    dtypes = {"id": np.int64, "unsigned": np.uint8, "amount": np.float64, "small": np.float32}
    example = {name: np.zeros(2, dtype) for name, dtype in {**dtypes, "row": np.int64}.items()}
    folder = tmp_path_factory.mktemp("echo")
    estimator = toy.estimator(folder, model_fn=model_fn, model=lambda: nn.Linear(1, 3, False))
    estimator.train([{"row": torch.zeros(2, dtype=torch.int64)}])
    receiver = te.export.build_raw_serving_input_receiver_fn(example)
    return te.export.load(estimator.export_saved_model(folder / "e", receiver))


ECHOED = {
    "id": [2**63 - 1, -(2**53) - 1],
    "unsigned": [255, 0],
    "amount": [19999999.99, 1e-300],
    "small": [0.5, 3.0],
    "row": [0, 2],
}


def test_large_integers_and_doubles_come_back_as_they_were_sent(echo):
    found = answer(echo, "predict", inputs=ECHOED)["outputs"]
    assert {name: found[name] for name in ECHOED} == ECHOED


@pytest.mark.parametrize(
    "change",
    [
        {"id": [2**53 + 1, 3.0]},
        {"id": [2**63, 2**63 + 1]},
        {"id": [2**64, 1]},
        {"unsigned": [-1, 1]},
        {"small": [1e39, 1]},
    ],
    ids=str,
)
def test_a_value_that_its_type_cannot_hold_is_refused(echo, change):
    with pytest.raises(te.InputError, match=f"Feature {next(iter(change))!r}"):
        answer(echo, "predict", inputs=ECHOED | change)


@pytest.mark.parametrize("change", [{"id": np.uint64([2**63, 1])}, {"unsigned": np.int8([-1, 1])}])
def test_an_array_does_not_wrap_into_a_type_of_another_sign(echo, change):
    with pytest.raises(te.InputError, match="cannot hold"):
        echo(ECHOED | change)


def test_only_a_failure_on_the_callers_values_is_the_callers_fault(echo, monkeypatch):
    with pytest.raises(te.InputError, match="out of bounds"):
        echo(ECHOED | {"row": [0, 3]})
    monkeypatch.setattr(echo, "_program", lambda *arguments: torch.empty(2**60))
    with pytest.raises(RuntimeError, match="allocate") as caught:
        echo(ECHOED)
    assert not isinstance(caught.value, te.TorchestError)  # which would be answered with 400
