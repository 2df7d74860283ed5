"""Records TensorFlow 2.15.1's answers for SequenceExamples and single records, in this folder."""

import json
from pathlib import Path

import tensorflow as tf

FOLDER = Path(__file__).parent
LISTS = {
    "int64": lambda values: {"int64_list": {"value": values}},
    "float32": lambda values: {"float_list": {"value": values}},
    "string": lambda values: {"bytes_list": {"value": [value.encode() for value in values]}},
}
TYPES = {"user": "int64", "city": "string", "tags": "string", "ids": "int64", "words": "string"}
TYPES |= {"points": "float32", "baskets": "int64", "notes": "string", "gaps": "int64"}
ROWS = [
    (
        {"user": [7], "city": ["Zürich"], "tags": ["a", "b"]},
        {
            "ids": [[1], [-2], [300]],
            "words": [["the"], [""], ["日本語"]],
            "points": [[0.5, 1.5], [2.5, -3.0]],
            "baskets": [[1, 2], [], [3]],
            "notes": [["x", "y"], ["z"]],
            "gaps": [[1], None, [2]],  # None is a Feature without a list
        },
    ),
    ({"user": [-(2**63)]}, {"ids": [[9]], "words": [], "points": [[4.0, 5.0]], "baskets": [[4]]}),
    ({"user": [3], "tags": ["c"]}, {"ids": []}),
]


def fixed(name, shape=(), default=None):
    return {name: ["FixedLenFeature", list(shape), TYPES[name], default]}


def steps(name, shape=(), allow_missing=True):
    return {name: ["FixedLenSequenceFeature", list(shape), TYPES[name], allow_missing]}


def ragged(name):
    return {name: ["VarLenFeature", TYPES[name]]}


CASES = {
    "context": (fixed("user") | fixed("city", default="?") | ragged("tags"), {}),
    "context_with_shape": (fixed("user", [1]) | fixed("tags", [2], ["p", "q"]), {}),
    "missing_context": (fixed("city"), {}),
    "scalar_steps": (fixed("user"), steps("ids", allow_missing=False) | steps("words")),
    "shaped_steps": ({}, steps("points", [2]) | steps("ids", [1])),
    "matrix_steps": ({}, steps("points", [1, 2])),
    "ragged_steps": ({}, ragged("baskets") | ragged("notes") | ragged("gaps")),
    "missing_list": ({}, steps("words", allow_missing=False)),
    "wrong_shape": ({}, steps("points")),
    "uneven_steps": ({}, steps("baskets")),
    "step_without_list": ({}, steps("gaps")),
    "wrong_dtype": ({}, {"ids": ["FixedLenSequenceFeature", [], "float32", True]}),
    "list_asked_as_context": (fixed("ids", default=0), ragged("user")),
}


def serialized(context, lists):
    def feature(name, values):
        return tf.train.Feature(**({} if values is None else LISTS[TYPES[name]](values)))

    lists = {
        name: tf.train.FeatureList(feature=[feature(name, values) for values in own])
        for name, own in lists.items()
    }
    return tf.train.SequenceExample(
        context={"feature": {name: feature(name, values) for name, values in context.items()}},
        feature_lists={"feature_list": lists},
    ).SerializeToString(deterministic=True)


def spec_of(features):
    def feature(kind, *arguments):
        typed = (tf.as_dtype(a) if isinstance(a, str) and a in LISTS else a for a in arguments)
        return getattr(tf.io, kind)(*typed)

    return {name: feature(*own) for name, own in features.items()}


def plain(value):
    if isinstance(value, tf.SparseTensor):
        return {"indices": plain(value.indices), "values": plain(value.values)}
    if isinstance(value, tf.Tensor):
        flat = tf.reshape(value, [-1]).numpy().tolist()
        flat = [item.decode() if isinstance(item, bytes) else item for item in flat]
        return {"shape": value.shape.as_list(), "flat": flat}
    if isinstance(value, dict):
        return {name: plain(own) for name, own in value.items()}
    return [plain(own) for own in value]


def answer(parse, *arguments):
    try:
        return plain(parse(*arguments))
    except tf.errors.InvalidArgumentError:
        return None


records = [serialized(*row) for row in ROWS]
with tf.io.TFRecordWriter(str(FOLDER / "sequences.tfrecord")) as writer:
    for record in records:
        writer.write(record)
lines = []
for name, (context, lists) in CASES.items():
    specs = spec_of(context), spec_of(lists)
    case = {"id": name, "context": context, "lists": lists}
    case["batch"] = answer(tf.io.parse_sequence_example, records, *specs)
    case["singles"] = [answer(tf.io.parse_single_sequence_example, r, *specs) for r in records]
    if not lists:
        case["examples"] = [answer(tf.io.parse_single_example, r, specs[0]) for r in records]
    lines.append(json.dumps(case))
(FOLDER / "answers.json").write_text("[\n" + ",\n".join(lines) + "\n]\n")
