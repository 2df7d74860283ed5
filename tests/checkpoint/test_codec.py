"""State that is not a model's tensors, through JSON and back."""

import enum
import json
import math
import random
from collections import Counter, OrderedDict, deque

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchest as te
from torchest.checkpoint import codec


def round_trip(value, tensors=None):
    text = json.dumps(codec.encode(value, tensors), allow_nan=False)
    return codec.decode(json.loads(text), None if tensors is None else tensors.get)


atoms = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
keys = st.integers() | st.sampled_from(["$", "is", "1", "", None, (1, "a"), 0.5])
values = st.recursive(
    atoms,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(keys, inner, max_size=3)
    ),
    max_leaves=8,
)


@given(values)
def test_plain_values_come_back_with_their_types_and_order(value):
    assert repr(round_trip(value)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        Counter({30: 1, 80: 2}),
        OrderedDict(b=1, a=2),
        deque([1, (2,)], maxlen=5),
        {3},
        frozenset({(1, 2)}),
        {"$": "tensor", "is": "0"},
        torch.bfloat16,
        np.float32(0.1),
        np.float64(math.inf),
        np.array(7, np.uint8),
        np.array([["a", "bc"]]),
        np.array([b"\xff"]),
        np.zeros((0, 3), np.float16),
        pytest.param(random.Random(0).getstate(), id="random"),
        np.random.default_rng(0).bit_generator.state,
    ],
    ids=lambda value: type(value).__name__,
)
def test_containers_and_numpy_values_come_back(value):
    assert repr(round_trip(value)) == repr(value)


@pytest.mark.parametrize("apart", [False, True], ids=["inline", "apart"])
@pytest.mark.parametrize(
    "tensor",
    [
        torch.tensor(2**62),
        torch.tensor([[0.1, math.nan], [-math.inf, 3]], dtype=torch.bfloat16).t(),
        torch.zeros(0, 2, dtype=torch.bool),
        torch.eye(2).to_sparse(),
    ],
)
def test_tensors_come_back(tensor, apart):
    found = round_trip({"t": tensor}, {} if apart else None)["t"]
    torch.testing.assert_close(found, tensor, rtol=0, atol=0, equal_nan=True)


def test_a_tensor_is_copied_when_it_is_encoded():
    live, tensors = torch.zeros(2), {}
    encoded = codec.encode(live, tensors)
    live += 1
    assert codec.decode(encoded, tensors.get).tolist() == [0, 0]


@pytest.mark.parametrize("value", [print, object(), np.array([None]), enum.Enum("Kind", "A").A])
def test_what_would_need_code_to_load_is_refused_by_its_path(value):
    with pytest.raises(te.CheckpointError, match=r"hooks\['best'\]\[1\] is a .* cannot hold"):
        codec.encode({"best": [0, value]}, path="hooks")


def test_a_cycle_is_refused():
    cycle = []
    cycle.append(cycle)
    with pytest.raises(te.CheckpointError, match="nested more than 100"):
        codec.encode(cycle)


@pytest.mark.parametrize("data", [{"$": "pickle", "is": ""}, {"$": "dtype", "is": "load"}])
def test_decoding_looks_up_nothing_that_it_does_not_know(data):
    with pytest.raises(te.CheckpointError, match="This state holds"):
        codec.decode(data)
