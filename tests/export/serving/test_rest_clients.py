"""What TensorFlow Serving's REST clients send, and what slow or greedy clients get."""

import base64
import contextlib
import gzip
import http.client
import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import torchest as te
from tests.support.cluster import wait_for
from tests.support.serving import Server

pytestmark = pytest.mark.processes

ROWS = [{"x": 1.0, "tags": ["a", "b"]}, {"x": -2.0, "tags": ["c"]}]
RECORDS = [{"b64": base64.b64encode(te.data.serialize_example(row)).decode()} for row in ROWS]
BODY = json.dumps({"instances": ROWS, "signature_name": "raw"}).encode()
HEAD = b"POST /v1/models/m:predict HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % len(BODY)
GZIP = {"Content-Encoding": "gzip"}


def connect(server, data=b""):
    connection = socket.create_connection((server.url.hostname, server.url.port), 30)
    connection.sendall(data)
    return connection


def status_on(connection):
    with contextlib.closing(http.client.HTTPResponse(connection)) as response:
        response.begin()
        assert json.loads(response.read())
        return response.status


@pytest.mark.parametrize("name", [None, "serving_default", "classification"])
def test_inputs_get_classes_and_scores(both, ready_made, name):
    found = both.ask(":predict", {"inputs": {"inputs": RECORDS}, "signature_name": name})["outputs"]
    assert found.keys() == {"classes", "scores"}
    assert found["classes"] == [["no", "yes"]] * 2
    np.testing.assert_allclose(found["scores"], ready_made[1]["probabilities"], rtol=1e-5)


def test_regression_gives_its_one_output(both, ready_made):
    body = {"instances": [{"inputs": own} for own in RECORDS], "signature_name": "regression"}
    found = both.ask(":predict", body)["predictions"]
    np.testing.assert_allclose(found, ready_made[1]["logistic"], rtol=1e-5)


def test_examples_get_our_keys_and_unnamed_ones_get_both_sets(both, ready_made):
    named = both.ask(":predict", {"inputs": {"examples": RECORDS}})["outputs"]
    assert named.keys() == ready_made[1].keys()
    unnamed = both.ask(":predict", {"inputs": RECORDS})["outputs"]
    assert unnamed == named | {"scores": named["probabilities"]}
    unnamed = both.ask(":predict", {"inputs": RECORDS, "signature_name": "regression"})["outputs"]
    assert unnamed == named | {"outputs": named["logistic"]}
    assert "`classes` is the predicted class" in both.task.stderr
    assert "For the bare numbers" in both.task.stderr


def test_signatures_are_listed_in_the_metadata_and_in_an_error(both):
    found = both.ask("/metadata")["metadata"]["signature_def"]["signature_def"]
    assert {name: sorted(own["inputs"]) for name, own in found.items()} == {
        "serving_default": ["examples"],
        "predict": ["examples"],
        "raw": ["tags", "x"],
        "classification": ["inputs"],
        "regression": ["inputs"],
    }
    status, reply = both.call(":predict", {"instances": ROWS, "signature_name": "<b>"})
    assert status == 400
    assert "no signature '<b>'. There are: serving_default, raw," in reply["error"]


def test_a_gzip_body_is_inflated_within_the_limit(both):
    packed = gzip.compress(BODY)
    assert both.call(":predict", packed, headers=GZIP) == (200, both.ask(":predict", BODY))
    assert both.call(":predict", gzip.compress(BODY + b" " * 2**20), headers=GZIP)[0] == 413
    for damaged in BODY, packed[:-4], packed + packed:
        assert both.call(":predict", damaged, headers=GZIP)[0] == 400
    assert both.call(":predict", BODY, headers={"Content-Encoding": "br"})[0] == 415


def test_an_extra_column_is_ignored_with_one_warning(both):
    columns = {"x": [1.0], "tags": [["a"]]}
    for _ in range(2):
        found = both.ask(":predict", {"inputs": columns | {"extra": "x"}})
        assert found == both.ask(":predict", {"inputs": columns})
    assert both.task.stderr.count("no input 'extra'") == 1
    both.ask(":classify", {"examples": [{"x": 1.0, "tag": "a"}]})
    assert "no input 'tag'. Did you mean 'tags'?" in both.task.stderr
    both.ask(":predict", {"inputs": {"examples": RECORDS, "x": [5.0, 5.0]}})
    assert "'x' is ignored beside 'examples'" in both.task.stderr


def test_concurrent_clients_get_their_own_answers_and_are_counted(both, ready_made):
    def ask(number):
        return both.ask(":predict", {"instances": [{"x": float(number), "tags": ["a"]}]})

    labels = {"protocol": "rest", "method": "predict", "status": "200"}
    before = both.metric("torchest_request_seconds_count", **labels)
    rows = both.metric("torchest_batch_rows_sum")
    with ThreadPoolExecutor(16) as pool:
        found = [own["predictions"][0]["logits"] for own in pool.map(ask, range(200))]
    expected = te.export.load(ready_made[0])({"x": np.arange(200), "tags": [["a"]] * 200})
    np.testing.assert_allclose(found, expected["logits"], rtol=1e-5, atol=1e-6)
    assert both.metric("torchest_request_seconds_count", **labels) == before + 200
    assert both.metric("torchest_batch_rows_sum") == rows + 200
    assert both.metric("torchest_version_available", version="5") == 1
    assert both.metric("torchest_queued_requests") == 0


def test_endless_headers_are_refused(both):
    with connect(both, b"GET / HTTP/1.1\r\nX: " + b"x" * 2**16) as connection:
        assert status_on(connection) == 431


def test_stalled_clients_are_bounded_in_number_and_in_time(ready_made, cluster):
    limits = "--max-connections", 3, "--timeout-secs", 2
    server = Server(cluster(), ready_made[0], "--name", "m", *limits)
    with contextlib.ExitStack() as stack:
        starts = b"", HEAD[:20], HEAD + BODY[:5], b""
        *stalled, extra = (stack.enter_context(connect(server, data)) for data in starts)
        assert status_on(extra) == 503
        for connection in stalled:
            assert status_on(connection) == 408
            assert connection.recv(1) == b""
    assert server.call(":predict", BODY)[0] == 200


def test_sigterm_ends_readiness_first_and_lets_a_request_finish(ready_made, cluster):
    server = Server(cluster(), ready_made[0], "--name", "m", "--drain-secs", 2, "--grpc-port", 0)

    def is_closed():
        with socket.socket() as probe:
            return probe.connect_ex((server.url.hostname, server.url.port)) != 0

    assert server.call(path="/ready") == (200, {"ready": True})
    with connect(server, HEAD + BODY[:5]) as connection:
        server.task.process.send_signal(signal.SIGTERM)
        wait_for(lambda: server.call(path="/ready")[0] == 503, "the drain")
        assert server.call(":predict", BODY)[0] == 200
        wait_for(is_closed, "the end of the drain")
        connection.sendall(BODY[5:])
        assert status_on(connection) == 200
    assert server.task.process.wait(30) == -signal.SIGTERM
    assert "Traceback" not in server.task.stderr
