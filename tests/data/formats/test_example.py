"""SequenceExamples and single records. test_tfrecord.py has batches of plain examples."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support.extension import with_and_without  # noqa: F401
from tests.support.records import exactly
from torchest import data
from torchest.core.errors import ConfigError, ConfigTypeError, InputError
from torchest.data import (
    Dataset,
    FixedLenFeature,
    FixedLenSequenceFeature,
    TFRecordWriter,
    VarLenFeature,
    parse_example,
    parse_sequence_example,
    parse_single_example,
    parse_single_sequence_example,
    serialize_example,
    serialize_sequence_example,
)
from torchest.data.source import Partition, ReadRequest

FOLDER = Path(__file__).parents[2] / "reference" / "records" / "sequences"
CASES = json.loads((FOLDER / "answers.json").read_text())
STEPS = {"ids": FixedLenSequenceFeature((), int, allow_missing=True)}
pytestmark = pytest.mark.usefixtures("with_and_without")


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case["id"])


@pytest.fixture
def records():
    return list(Dataset.from_tfrecord(FOLDER / "sequences.tfrecord"))


def spec_of(recorded):
    return {name: getattr(data, kind)(*arguments) for name, (kind, *arguments) in recorded.items()}


def cells(nested, index=()):
    if not isinstance(nested, list):
        return [(index, nested)]
    return [cell for at, item in enumerate(nested) for cell in cells(item, (*index, at))]


def assert_recorded(found, expected):
    if isinstance(found, tuple):
        for own, its in zip(found, expected, strict=True):
            assert_recorded(own, its)
    elif isinstance(found, dict):
        assert found.keys() == expected.keys()
        for name in found:
            assert_recorded(found[name], expected[name])
    elif "indices" in expected:  # a sparse tensor, where torchest has lists
        assert [at for index, _ in cells(found) for at in index] == expected["indices"]["flat"]
        assert [value for _, value in cells(found)] == expected["values"]["flat"]
    else:
        array = np.array(found, object) if isinstance(found, str) else found
        assert {"shape": list(array.shape), "flat": array.reshape(-1).tolist()} == expected


def assert_parses(expected, parse, *arguments):
    if expected is None:
        with pytest.raises(InputError, match=r"xample.*: feature"):
            parse(*arguments)
    else:
        assert_recorded(parse(*arguments), expected)


@each(CASES)
def test_a_batch_of_sequences_is_parsed_as_tensorflow_parses_it(case, records):
    specs = spec_of(case["context"]), spec_of(case["lists"])
    assert_parses(case["batch"], parse_sequence_example, records, *specs)


@each(CASES)
def test_one_sequence_is_parsed_as_tensorflow_parses_it(case, records):
    specs = spec_of(case["context"]), spec_of(case["lists"])
    for record, expected in zip(records, case["singles"], strict=True):
        assert_parses(expected, parse_single_sequence_example, record, *specs)


@each([case for case in CASES if "examples" in case])
def test_one_example_is_parsed_as_tensorflow_parses_it(case, records):
    for record, expected in zip(records, case["examples"], strict=True):
        assert_parses(expected, parse_single_example, record, spec_of(case["context"]))


def test_a_sequence_is_written_as_tensorflow_writes_it(records):
    lists = {
        "baskets": [[4]],
        "ids": torch.tensor([9]),
        "points": np.array([[4.0, 5]]),
        "words": [],
    }
    assert serialize_sequence_example({"user": -(2**63)}, lists) == records[1]


def test_a_list_with_one_float_step_is_all_floats_and_keeps_its_empty_steps():
    record = serialize_sequence_example({}, {"x": [1, None, [2.5, 3], []]})
    _, lists = parse_single_sequence_example(record, sequence_features={"x": VarLenFeature(float)})
    assert lists == {"x": [[1.0], [], [2.5, 3.0], []]}


def test_parsing_each_row_and_batching_equals_parsing_the_batch():
    spec = {
        "n": FixedLenFeature((), torch.int32, -1),
        "pair": FixedLenFeature((2,), float, [0.5, 1]),
        "words": FixedLenFeature((1,), str, "?"),
        "tags": VarLenFeature(bytes),
    }
    rows = [{"n": 3, "tags": ["a", "b"]}, {"pair": [1.0, 2.0], "words": "é"}, {"tags": ""}]
    records = Dataset.from_tensor_slices(np.array(list(map(serialize_example, rows)), object))
    (early,) = records.map(lambda record: parse_single_example(record, spec)).batch(3)
    (late,) = records.batch(3).map(lambda batch: parse_example(batch, spec))
    assert exactly(early) == exactly(late)
    assert (late["n"].tolist(), late["tags"]) == ([3, -1, -1], [[b"a", b"b"], [], [b""]])


def test_specs_that_differ_only_in_the_sign_of_a_zero_are_not_confused():
    specs = [{"x": FixedLenFeature((), float, zero)} for zero in (0.0, -0.0)]
    assert [math.copysign(1, parse_single_example(b"", spec)["x"]) for spec in specs] == [1, -1]


def test_a_default_is_not_changed_through_a_result():
    spec = {"x": FixedLenFeature((2,), int, [1, 2])}
    parse_single_example(b"", spec)["x"].zero_()
    assert parse_single_example(b"", spec)["x"].tolist() == [1, 2]


PADDING = {
    "reader": (serialize_example, lambda path: Dataset.from_tfrecord(path, STEPS).batch(4)),
    "examples": (
        serialize_example,
        lambda path: Dataset.from_tfrecord(path).batch(4).map(lambda x: parse_example(x, STEPS)),
    ),
    "sequences": (
        lambda lists: serialize_sequence_example({}, lists),
        lambda path: (
            Dataset.from_tfrecord(path)
            .batch(4)
            .map(lambda x: parse_sequence_example(x, None, STEPS)[1])
        ),
    ),
}


@pytest.mark.parametrize("way", PADDING)
@pytest.mark.parametrize("replicas", [1, 2, 3])
def test_every_replica_pads_to_the_longest_row_of_the_whole_batch(tmp_path, way, replicas):
    (serialize, read), lengths = PADDING[way], [1, 0, 2, 5, 3, 1, 1, 1] * 3
    with TFRecordWriter(tmp_path / "a") as writer:
        for length in lengths:
            writer.write(serialize({"ids": [7] * length}))
    requests = (ReadRequest(part=Partition(number, replicas)) for number in range(replicas))
    parts = [list(read(tmp_path / "a").pipeline.opened().read(request)) for request in requests]
    rows = [row for own in zip(*parts, strict=True) for p in own for row in p.value["ids"].tolist()]
    widths = ([5] * 4 + [3] * 4) * 3
    assert rows == [[7] * n + [0] * (width - n) for n, width in zip(lengths, widths, strict=True)]


def test_the_reader_gives_single_rows_unpadded(tmp_path):
    with TFRecordWriter(tmp_path / "a") as writer:
        for ids in ([1], [2, 3, 4], []):
            writer.write(serialize_example({"ids": ids}))
    rows = Dataset.from_tfrecord(tmp_path / "a", STEPS)
    assert [row["ids"].tolist() for row in rows] == [[1], [2, 3, 4], []]


NEEDS_X = {"x": FixedLenFeature((), int)}


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: parse_example([b""], NEEDS_X, ["first"]), InputError, "Example 'first': feature"),
        (lambda: parse_example([b""], NEEDS_X, []), ConfigError, "0 names for 1 examples"),
        (lambda: parse_single_example(b"", NEEDS_X, "one"), InputError, "Example 'one': feature"),
        (lambda: parse_single_example([b""], NEEDS_X), ConfigTypeError, "use parse_example"),
        (lambda: parse_single_example(b"text", NEEDS_X), InputError, r"not a tf\.Example"),
        (lambda: parse_sequence_example(b"", NEEDS_X), ConfigTypeError, "parse_single_sequence"),
        (lambda: parse_sequence_example([b""]), ConfigError, "nothing to parse"),
        (
            lambda: parse_sequence_example([b""], None, NEEDS_X),
            ConfigTypeError,
            "sequence_features",
        ),
        (lambda: serialize_sequence_example({}, {"x": "word"}), ConfigTypeError, "each step"),
        (lambda: serialize_sequence_example({}, {"x": [1, "a"]}), InputError, "text and numbers"),
    ],
)
def test_a_mistake_is_explained(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()
