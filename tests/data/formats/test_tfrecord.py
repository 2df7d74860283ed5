import itertools
import json
import re
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.extension import with_and_without  # noqa: F401
from torchest.core import protobuf
from torchest.core.errors import ConfigError, ConfigTypeError, InputError
from torchest.data import (
    Dataset,
    FixedLenFeature,
    FixedLenSequenceFeature,
    TFRecordWriter,
    VarLenFeature,
    parse_example,
    serialize_example,
)
from torchest.data.formats import storage
from torchest.data.source import ReadRequest

RECORDS = Path(__file__).parents[2] / "reference" / "records"
CASES = json.loads((RECORDS / "records.json").read_text())["cases"]
quick = settings(derandomize=True, deadline=None, max_examples=60)
pytestmark = pytest.mark.usefixtures("with_and_without")


def cases(kind):
    return pytest.mark.parametrize(
        "case", [pytest.param(case, id=case["id"]) for case in CASES if case["kind"] == kind]
    )


def read_until_error(path, **options):
    records = []
    try:
        for record in Dataset.from_tfrecord(path, **options):
            records.append(record)
    except InputError as error:
        return records, str(error)
    return records, None


def write(path, records, compression=None):
    with TFRecordWriter(path, compression) as writer:
        for record in records:
            writer.write(record)
    return path


@cases("read")
def test_reads_the_records_that_tensorflow_reads(case):
    records, error = read_until_error(RECORDS / case["file"], compression_type=case["compression"])
    assert [record.hex() for record in records] == case["expect"]["records_hex"]
    assert (error is not None) == ("then_error" in case["expect"])
    assert error is None or re.search(rf"{case['file']}, (after )?offset \d+", error)


def feature_of(spec):
    dtype = bytes if spec["dtype"] == "string" else spec["dtype"]
    if spec["type"] == "VarLen":
        return VarLenFeature(dtype)
    if spec["type"] == "FixedLen":
        return FixedLenFeature(spec["shape"], dtype, spec["default_value"])
    return FixedLenSequenceFeature(spec["shape"], dtype, True, spec["default_value"])


def as_recorded(value):
    if isinstance(value, list):
        return [as_recorded(item) for item in value]
    if isinstance(value, bytes):
        text = value.decode(errors="ignore")
        return text if text.encode() == value else {"hex": value.hex()}
    if isinstance(value, float):
        return float(str(np.float32(value))) if np.isfinite(value) else json.dumps(value)
    return value


@cases("parse")
@pytest.mark.parametrize("copies", [1, 30])  # a large batch is taken apart by other code
def test_parses_what_tensorflow_parses(case, copies):
    records = list(Dataset.from_tfrecord(RECORDS / case["file"])) * copies
    features = {name: feature_of(spec) for name, spec in case["spec"].items()}
    if "error" in case:
        with pytest.raises(
            InputError, match=rf"Example \d of the batch: feature '{min(features)}'"
        ):
            parse_example(records, features)
        return
    parsed = parse_example(records, features)
    assert parsed.keys() == case["expect"].keys()
    for name, expected in case["expect"].items():
        if "rows" in expected:
            assert as_recorded(parsed[name]) == expected["rows"] * copies
        else:
            assert as_recorded(parsed[name].tolist()) == expected["dense"] * copies


def test_writes_the_bytes_that_tensorflow_writes(tmp_path):
    original = RECORDS / "examples.tfrecord"
    copy = write(tmp_path / "new" / "copy", Dataset.from_tfrecord(original))
    assert copy.read_bytes() == original.read_bytes()


def test_parsed_rows_have_natural_types_and_a_label():
    features = {
        "id": FixedLenFeature((), torch.int64),
        "name": FixedLenFeature((), str),
        "grid": FixedLenFeature((2, 2), torch.float64),
        "tags": VarLenFeature(str),
    }
    names = ["", "ann", "日本語"]
    dataset = Dataset.from_tfrecord(
        RECORDS / "examples.tfrecord.zlib", features, label="name", label_vocabulary=names
    )
    ((batch, labels),) = dataset.batch(3)
    assert labels.tolist() == [1, 2, 0]
    assert batch["id"].tolist() == [1, -(2**63), -7]
    assert (batch["grid"].dtype, batch["grid"].shape) == (torch.float64, (3, 2, 2))
    assert batch["tags"] == [["a", "b"], [], []]


@quick
@given(
    st.lists(st.binary(max_size=40), max_size=8),
    st.sampled_from([None, "GZIP", "ZLIB"]),
    st.integers(1, 60),
    st.data(),
)
def test_damage_never_yields_a_wrong_record_nor_hides_one(records, compression, block, data):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(storage, "BLOCK_BYTES", block)
        path = write(Path(folder) / "a", records, compression)
        assert read_until_error(path) == (records, None)
        if not (good := path.read_bytes()):
            return
        at, bit = data.draw(st.integers(0, len(good) - 1)), data.draw(st.integers(0, 7))

        path.write_bytes(good[:at] + bytes([good[at] ^ 1 << bit]) + good[at + 1 :])
        found, error = read_until_error(path)
        assert found == records[: len(found)]
        assert error or (compression and found == records)  # gzip has unchecked header fields

        path.write_bytes(good[:at])
        found, error = read_until_error(path)
        assert found == records[: len(found)]
        between_records = at == (0 if compression else sum(len(r) + 16 for r in found))
        assert (error is None) == between_records


def test_a_record_above_the_limit_is_refused_with_its_offset(tmp_path):
    records, error = read_until_error(write(tmp_path / "a", [b"ok", bytes(9)]), max_record_bytes=8)
    assert records == [b"ok"]
    assert re.search("a, offset 18: .* 9 bytes.* max_record_bytes", error)


def test_a_record_above_the_limit_is_passed_over_without_being_held(tmp_path):
    path = write(tmp_path / "a", [b"before", bytes(40 << 20), b"after"], "GZIP")
    dataset = Dataset.from_tfrecord(path, max_record_bytes=1000).ignore_errors()
    tracemalloc.start()
    try:
        assert list(dataset) == [b"before", b"after"]
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()


@quick
@given(
    st.lists(st.sampled_from(["good", "good", "data", "checksum", "long", "other"]), max_size=9),
    st.integers(1, 300),
)
def test_ignore_errors_skips_only_the_damaged_records(fates, block):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(storage, "BLOCK_BYTES", block)
        path, content, fates = Path(folder) / "a", b"", [*fates, "good"]
        for row, fate in enumerate(fates):
            example = {"other" if fate == "other" else "x": row, "pad": "p" * 99 * (fate == "long")}
            framed = bytearray(write(path, [serialize_example(example)]).read_bytes())
            framed[14] ^= fate == "data"
            framed[-1] ^= fate == "checksum"
            content += framed
        path.write_bytes(content)
        rows = Dataset.from_tfrecord(path, {"x": FixedLenFeature((), int)}, max_record_bytes=90)
        expected = [row for row, fate in enumerate(fates) if fate == "good"]
        source = rows.ignore_errors().batch(1).pipeline.opened()
        assert [batch.value["x"].item() for batch in source.read(ReadRequest())] == expected
        for start in range(len(expected)):
            request = ReadRequest(positions=itertools.count(start), state=source.state(start))
            resumed = source.opened().read(request)
            assert [batch.value["x"].item() for batch in resumed] == expected[start:]


def test_a_damaged_length_loses_the_rest_of_its_file_and_says_so(tmp_path, caplog):
    path = write(tmp_path / "a", [b"one", b"two", b"three"])
    path.write_bytes(path.read_bytes()[:19] + b"\x04" + path.read_bytes()[20:])
    write(tmp_path / "b", [b"four"])
    assert list(Dataset.from_tfrecord(tmp_path).ignore_errors()) == [b"one", b"four"]
    assert re.search("a, offset 19: .*length.* The rest of this file is skipped", caplog.text)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (serialize_example({"x": 1}), "'y' is missing"),
        (serialize_example({"x": 300, "y": "a"}), "300, which does not fit uint8"),
        (serialize_example({"x": 1, "y": b"\xff"}), "not UTF-8"),
        (serialize_example({"x": 1, "y": "b"}), "label 'b' is not in label_vocabulary"),
        (b"plain text", "not a tf.Example"),
    ],
)
def test_a_bad_example_is_named_by_file_and_offset(tmp_path, bad, message):
    good = serialize_example({"x": 1, "y": "a"})
    path = write(tmp_path / "a", [good] * 40 + [bad, good])
    features = {"x": FixedLenFeature((), torch.uint8), "y": FixedLenFeature((), str)}
    with pytest.raises(InputError, match=f"a, offset {40 * (len(good) + 16)}: .*{message}"):
        list(Dataset.from_tfrecord(path, features, label="y", label_vocabulary=["a"]))


def protobuf_example(packed):
    """tf.Example, as a class of the protobuf library."""
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto2")

    def message(name, *members, repeated=False):
        added = file.message_type.add(name=name)
        for number, (member, kind) in enumerate(members, 1):
            typed = {"type_name": kind} if isinstance(kind, str) else {"type": kind}
            label = field.LABEL_REPEATED if repeated else field.LABEL_OPTIONAL
            added.field.add(name=member, number=number, label=label, **typed)
        return added

    message("Bytes", ("value", field.TYPE_BYTES), repeated=True)
    for name, kind in (("Floats", field.TYPE_FLOAT), ("Integers", field.TYPE_INT64)):
        message(name, ("value", kind), repeated=True).field[0].options.packed = packed
    message("Feature", ("b", "Bytes"), ("f", "Floats"), ("i", "Integers"))
    message("Entry", ("key", field.TYPE_BYTES), ("value", "Feature"))
    message("Features", ("entries", "Entry"), repeated=True)
    message("Example", ("features", "Features"))
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


PACKED, UNPACKED = protobuf_example(True), protobuf_example(False)
SPEC = {"b": VarLenFeature(bytes), "f": VarLenFeature(torch.float32), "i": VarLenFeature(int)}
examples = st.fixed_dictionaries(
    {},
    optional={
        "b": st.lists(st.binary(max_size=200), max_size=3),
        "f": st.lists(st.floats(width=32, allow_nan=False), max_size=3),
        "i": st.lists(st.integers(-(2**63), 2**63 - 1), max_size=3),
    },
)


def protobuf_bytes(example, kind=PACKED):
    message = kind()
    for name, values in example.items():
        getattr(message.features.entries.add(key=name.encode()).value, name).value.extend(values)
    return message.SerializeToString()


def columns_of(rows):
    return {name: [row.get(name, []) for row in rows] for name in SPEC}


@quick
@given(
    st.lists(examples, max_size=4), st.sampled_from([PACKED, UNPACKED]), st.sampled_from([1, 25])
)
def test_parses_what_protobuf_writes(rows, kind, copies):
    records = [protobuf_bytes(row, kind) for row in rows] * copies
    parsed = parse_example(records, SPEC)
    assert {name: list(column) for name, column in parsed.items()} == columns_of(rows * copies)


@quick
@given(examples)
def test_protobuf_parses_what_is_written(row):
    entries = PACKED.FromString(serialize_example(row)).features.entries
    found = {e.key.decode(): list(getattr(e.value, e.key.decode()).value) for e in entries}
    assert columns_of([found]) == columns_of([row])


@quick
@given(examples, examples)
def test_the_later_of_two_joined_examples_wins_and_unknown_fields_are_passed_over(first, second):
    unknown = (
        b"\x78\x81\x01" + b"\x79" + bytes(8) + b"\x7d" + bytes(4) + protobuf.bytes_field(99, b"?")
    )
    record = protobuf_bytes(first) + unknown + protobuf_bytes(second)
    for copies in (1, 25):
        assert parse_example([record] * copies, SPEC) == columns_of([first | second] * copies)


def outcome(records):
    try:
        return repr({name: column[-1] for name, column in parse_example(records, SPEC).items()})
    except InputError:
        return None


@settings(quick, max_examples=200)
@given(
    examples,
    st.lists(st.tuples(st.integers(0, 60), st.integers(0, 2), st.binary(max_size=12)), max_size=2),
)
def test_mangled_bytes_are_parsed_or_refused_alike_in_any_batch(row, edits):
    record = protobuf_bytes(row)
    for at, removed, added in edits:
        at %= len(record) + 1
        record = record[:at] + added + record[at + removed :]
    assert outcome([record]) == outcome([record] * 25)


def test_an_example_cut_anywhere_is_refused_as_protobuf_refuses_it():
    record = protobuf_bytes({"b": [b"abc"], "f": [1.0], "i": [-1, 300]})
    for size in range(1, len(record)):
        with pytest.raises(DecodeError):
            PACKED.FromString(record[:size])
        with pytest.raises(InputError, match=r"Example 30 of the batch: this is not a tf\.Example"):
            parse_example([record] * 30 + [record[:size], record], SPEC)


def test_arrays_and_tensors_are_written_flat():
    record = serialize_example({"f": torch.eye(2), "i": np.array([True]), "b": np.str_("é")})
    assert parse_example([record], SPEC) == {"f": [[1, 0, 0, 1]], "i": [[1]], "b": [["é".encode()]]}


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: parse_example(b"one", SPEC), ConfigTypeError, "list of bytes"),
        (lambda: parse_example([b""], {"a": int}), ConfigTypeError, "FixedLenFeature"),
        (lambda: serialize_example({"a": [1, "x"]}), InputError, "one kind"),
        (lambda: serialize_example({"a": 2**63}), InputError, "64-bit"),
        (lambda: FixedLenFeature([2], int, [1, 2, 3]), ConfigError, "does not fit"),
        (lambda: FixedLenFeature([], int, "x"), ConfigError, "does not fit"),
        (lambda: VarLenFeature("flaot32"), ConfigError, "Did you mean 'float32'"),
        (lambda: TFRecordWriter("memory://a", "zip"), ConfigError, "compression_type"),
        (lambda: TFRecordWriter("memory://a").write({}), ConfigTypeError, "serialize_example"),
        (lambda: Dataset.from_tfrecord(__file__, SPEC, label="y"), ConfigError, "one of features"),
    ],
)
def test_a_mistake_is_explained(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


def test_a_list_of_a_sequence_example_is_refused_and_its_context_is_read():
    steps = protobuf.bytes_field(1, protobuf.bytes_field(3, protobuf.bytes_field(1, b"\x07")))
    entry = protobuf.bytes_field(
        1, protobuf.bytes_field(1, b"clicks") + protobuf.bytes_field(2, steps)
    )
    record = serialize_example({"user": 3}) + protobuf.bytes_field(2, entry)
    assert parse_example([record], {"user": VarLenFeature(int)}) == {"user": [[3]]}
    for feature in (VarLenFeature(int), FixedLenFeature((), int, 0)):
        with pytest.raises(InputError, match=r"tf\.SequenceExample, and 'clicks'"):
            parse_example([record], {"clicks": feature})
