"""A request gets the answer that it would get alone, whatever it is computed with."""

import asyncio
import base64
import functools
import json
import threading
import tracemalloc

import numpy as np
import pytest
import torch
from torch import nn

import torchest as te
from tests.export import models
from tests.support import toy
from tests.support.serving import respond_to
from torchest.export.model import load_signatures
from torchest.export.serving import protocol
from torchest.export.serving.admission import RequestError, ServingLimits, as_refusal
from torchest.export.serving.merging import answer_all
from torchest.export.serving.request_queue import RequestQueue
from torchest.export.serving.served_version import ServedVersion

fc = te.feature_column
LIMITS = ServingLimits()
ROW = {"age": 20.0, "city": "Oslo", "tags": ["a"]}


@pytest.fixture(scope="module")
def people(tmp_path_factory):
    folder = tmp_path_factory.mktemp("people")
    return ServedVersion(
        load_signatures(models.classifier(folder).export_saved_model(folder / "e"))
    )


def version_of(folder, make, compute, example, receiver=None):
    def model_fn(features, mode, model):
        return te.EstimatorSpec(mode, compute(model, features), model["unused"].bias.sum())

    def model():
        return nn.ModuleDict({"layer": make(), "unused": nn.Linear(1, 1)})

    estimator = toy.estimator(folder, model_fn=model_fn, model=model).train([example])
    return ServedVersion(load_signatures(estimator.export_saved_model(folder / "e", receiver)))


def read(version, request, method="predict"):
    return protocol.read_request(version, method, json.dumps(request).encode(), LIMITS.values)


def numbers(value):
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return [len(value), *(leaf for item in items for leaf in numbers(item))]
    return [value]


def calls_for(version, requests):
    """The rows of each call of the model, once every answer has proved equal to that alone."""
    calls, rows = [read(version, request) for request in requests], []
    works = [(own, own.endpoint.sizer.measure(own.features, LIMITS.values)) for own in calls]
    for request, found in zip(requests, answer_all(works, LIMITS, rows.append), strict=True):
        call = read(version, request)
        try:
            alone = call.reply(call.endpoint.model(call.features))
        except te.InputError as error:
            assert (found.status, found.message) == (400, str(error))  # noqa: PT017
        else:
            expected = pytest.approx(numbers(json.loads(alone)), abs=1e-5)
            assert numbers(json.loads(found)) == expected
    return rows


def test_requests_with_lists_of_any_length_share_a_call(people):
    rows = [ROW | {"age": 20.0 + n, "tags": list("abcdef"[:n])} for n in range(1, 7)]
    requests = [{"instances": rows[:1]}, {"instances": rows[1:4]}, {"instances": rows[4:]}]
    assert calls_for(people, requests) == [6]
    assert calls_for(people, [{"instances": [ROW] * 100}] * 5) == [200, 200, 100]


def test_a_bad_request_fails_alone(people):
    others = [
        {"age": None},
        {"age": "x"},
        {"age": 1e39},
        {"city": 3},
        {"tags": []},
        {"age": [1, 2]},
    ]
    requests = [{"instances": [ROW | change]} for other in others for change in ({}, other)]
    # Each of these two is short of rows in a feature, and together they are not.
    requests += [{"inputs": {"age": [1.0, 2.0], "city": ["Oslo"], "tags": [["a"]]}}]
    requests += [{"inputs": {"age": [1.0], "city": ["Oslo"] * 2, "tags": [["a"]] * 2}}]
    assert len(calls_for(people, requests)) >= len(others)


def test_a_model_that_does_not_mask_its_sequences_never_sees_anothers_padding(tmp_path):
    column = fc.embedding_column(fc.sequence_categorical_column_with_identity("seen", 9), 2)
    make = functools.partial(fc.SequenceFeatures, [column], sparse=False)
    example = {"seen": [[1], [2, 3]]}

    def compute(model, features):
        return model["layer"](features)[0].mean(1)

    version = version_of(tmp_path, make, compute, example)
    requests = [{"instances": [row]} for row in ([1], [2, 3, 4], [5], [6, 7, 8], [])]
    assert calls_for(version, requests) == [2, 2, 1]
    parsing = te.export.build_parsing_serving_input_receiver_fn(
        fc.make_parse_example_spec([column])
    )
    version = version_of(tmp_path / "parsing", make, compute, example, parsing)
    records = [te.data.serialize_example({"seen": row}) for row in ([1], [2, 3, 4], [5])]
    requests = [{"instances": [{"b64": base64.b64encode(own).decode()}]} for own in records]
    assert calls_for(version, requests) == [2, 1]


@pytest.mark.parametrize(
    ("normalizer", "compute"),
    [
        (None, lambda x: x.softmax(0)),
        (None, lambda x: {"x": x, "three": torch.arange(3.0)}),
        (lambda x: x / x.max().clamp(min=100), lambda x: x),
    ],
    ids=["mixes rows", "not by row", "normalizer"],
)
def test_a_model_that_may_mix_rows_takes_requests_one_by_one(tmp_path, normalizer, compute):
    version = version_of(
        tmp_path,
        lambda: fc.DenseFeatures([fc.numeric_column("x", normalizer_fn=normalizer)]),
        lambda model, features: compute(model["layer"](features)),
        {"x": [1.0, 2.0]},
    )
    assert calls_for(version, [{"inputs": [x]} for x in (1.0, 500.0, 3.0)]) == [1, 1, 1]


def test_rows_of_unequal_length_are_served_and_joined_only_with_their_like(tmp_path):
    example = {"x": torch.ones(1, 2), "id": torch.ones(1, dtype=torch.int64)}
    receiver = te.export.build_raw_serving_input_receiver_fn(example, dynamic_axes={"x": 1})
    version = version_of(
        tmp_path, nn.Identity, lambda _, own: own | {"mean": own["x"].mean(1)}, example, receiver
    )
    short, long = {"x": [1], "id": 2**53 + 1}, {"x": [1, 2, 6], "id": 1}
    requests = [[short], [long], [short], [short | {"id": 3.0}], [long, short]]
    assert calls_for(version, [{"instances": rows} for rows in requests]) == [2, 1, 1, 2]
    body = json.dumps({"instances": [long, short]}).encode()
    found = json.loads(respond_to(version.models["serving_default"], "predict", body))
    assert found["predictions"] == [long | {"mean": 3}, short | {"mean": 1}]


MANY = 20_000


@pytest.mark.parametrize(
    ("method", "content", "status"),
    [
        ("predict", {"instances": [ROW | {"tags": ["a"] * MANY}, *[ROW] * MANY]}, 413),
        ("predict", {"instances": [ROW | {"tags": ["a"] * MANY, "city": ["a"] * MANY}]}, 413),
        ("predict", {"instances": [ROW | {"age": "x" * MANY}, *[ROW] * MANY]}, 400),
        ("classify", {"examples": [{}] * MANY, "context": {"age": [1] * MANY}}, 413),
        ("classify", {"examples": [{}] * MANY, "context": {"tags": [["a"] * MANY]}}, 413),
        ("classify", {"examples": [{}] * MANY, "context": {"city": "a" * MANY}}, 413),
    ],
    ids=["padded", "crossed", "text for a number", "context", "nested context", "long context"],
)
def test_a_small_request_cannot_take_much_memory(people, method, content, status):
    body = json.dumps(content).encode()
    tracemalloc.start()
    try:
        with pytest.raises((RequestError, te.InputError)) as refused:
            respond_to(people.models["serving_default"], method, body)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert as_refusal(refused.value).status == status
    assert peak < 30 * 2**20


def test_a_full_queue_refuses_at_once_and_what_waited_too_long_is_not_computed(people):
    gate, entered, rows = threading.Event(), threading.Event(), []

    def held():
        entered.set()
        gate.wait()
        return read(people, {"instances": [ROW]})

    async def overfill(queue):
        waiting = [asyncio.create_task(queue.submit(held, 1)) for _ in range(3)]
        await asyncio.sleep(0)
        try:
            with pytest.raises(RequestError, match="queue is full") as refused:
                await queue.submit(held, 1)
            assert refused.value.status == 503
            assert entered.wait(30)
            await asyncio.sleep(1.1)
        finally:
            gate.set()
        first, *late = await asyncio.gather(*waiting, return_exceptions=True)
        assert [error.status for error in late] == [503, 503]
        assert await queue.submit(held, 1) == first

    queue = RequestQueue(ServingLimits(queue=3, timeout_secs=1), rows.append)
    with queue.running():
        asyncio.run(overfill(queue))
    assert (rows, queue.waiting) == ([1, 1], 0)


def test_large_uploads_are_bounded_together_and_leave_room_for_small_requests():
    queue = RequestQueue(LIMITS, np.sum)
    for _ in range(4):
        queue.resize_upload(0, LIMITS.body_bytes)
    with pytest.raises(RequestError, match="Too many large requests"):
        queue.resize_upload(0, 2**20)
    queue.check_room(1000)
    queue.resize_upload(LIMITS.body_bytes, 0)
    queue.check_room(LIMITS.body_bytes)
