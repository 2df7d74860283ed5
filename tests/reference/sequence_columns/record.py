"""Records the answers of TensorFlow's sequence columns. Run it from the root, with version 2.15.1.

python tests/reference/sequence_columns/record.py
"""

import json
import random
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

fc = tf.feature_column
WORDS, NUMBERS = ["a", "b", "né", "007", "zz", ""], [0, 1, 2, 3, 4, -1]
CATEGORICAL = [
    ("identity", [5], NUMBERS[:-1]),
    ("identity", [4, 2], NUMBERS),
    ("hash_bucket", [7], WORDS),
    ("hash_bucket", [7, "int64"], NUMBERS),
    ("vocabulary_list", [WORDS[:3]], WORDS),
    ("vocabulary_list", [[3, 0, 1], "int64", 1], NUMBERS),
    ("vocabulary_list", [WORDS[:3], "string", -1, 2], WORDS),
    ("vocabulary_file", ["FILE"], WORDS),
    ("vocabulary_file", ["FILE", 3, 2], WORDS),
]
WRAPPERS = [None, ("mean", None), ("sqrtn", 0.8), ("sum", None)]
chance = random.Random(0)


def vectors(shape, dtype=None, **_):
    return tf.constant(np.sin(np.arange(np.prod(shape))).reshape(shape), tf.float32)


def build(spec, file):
    if spec["kind"] == "numeric":
        double = (lambda x: x.with_values(x.values * 2 + 1)) if spec["normalized"] else None
        return fc.sequence_numeric_column(spec["key"], *spec["args"], normalizer_fn=double)
    named = {"FILE": file, "int64": tf.int64, "string": tf.string}
    args = [named.get(arg, arg) if isinstance(arg, str) else arg for arg in spec["args"]]
    column = getattr(fc, f"sequence_categorical_column_with_{spec['kind']}")(spec["key"], *args)
    if spec["embedding"] is None:
        return fc.indicator_column(column)
    combiner, max_norm = spec["embedding"]
    return fc.embedding_column(column, 2, combiner, vectors, max_norm=max_norm)


def draw(values, form, lengths):
    if form == "padded":
        blank = "" if isinstance(values[0], str) else -1
        return [chance.choices(values, k=n) + [blank] * (4 - n) for n in lengths]
    if form == "lists":
        return [chance.choices(values, k=n) for n in lengths]
    return [[chance.choices(values, k=chance.randrange(4)) for _ in range(n)] for n in lengths]


def cases():
    for kind, args, values in CATEGORICAL:
        for form in ("lists", "steps", "padded"):
            for embedding in WRAPPERS if form == "steps" else WRAPPERS[:2]:
                column = {"kind": kind, "key": "x", "args": args, "embedding": embedding}
                yield [column], form, {"x": draw(values, form, [3, 0, 1, 2])}
    for normalized in (False, True):
        for shape, form, rows in (
            ([1], "lists", [[0.5, 0.0, -1.0], [], [2.0]]),
            ([2], "lists", [[1.0, 2.0, 3.0, 4.0], [5.0, 6.0], []]),
            ([2, 2], "lists", [[1.0, 2.0, 3.0, 4.0], [5.0, 6.0, 7.0, 8.0] * 2]),
            ([2], "steps", [[[1.0, 2.0], [], [3.0, 4.0]], [[5.0, 6.0], []], []]),
        ):
            column = {"kind": "numeric", "key": "x", "args": [shape, 9.0], "normalized": normalized}
            yield [column], form, {"x": rows}
    several = [
        {"kind": "numeric", "key": "b", "args": [], "normalized": False},
        {"kind": "hash_bucket", "key": "c", "args": [3], "embedding": None},
        {"kind": "identity", "key": "a", "args": [5], "embedding": WRAPPERS[1]},
    ]
    features = {"a": [[1, 4], [0]], "b": [[0.5, 1.5], [2.5]], "c": [["p", "q"], ["r"]]}
    yield several, "lists", features
    yield several, "lists", features | {"b": [[0.5], [1.5, 2.5]]}


def answer(columns, form, features):
    given = {
        key: tf.constant(rows) if form == "padded" else tf.ragged.constant(rows).to_sparse()
        for key, rows in features.items()
    }
    spec = {key: own.dtype.name for key, own in fc.make_parse_example_spec(columns).items()}
    try:
        values, lengths = tf.keras.experimental.SequenceFeatures(columns)(given)
    except tf.errors.InvalidArgumentError:
        return {"spec": spec, "error": True}
    values = values.numpy().astype(float).round(6).tolist()
    return {"spec": spec, "values": values, "lengths": lengths.numpy().tolist()}


def main():
    lines = []
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder) / "words").write_text("\n".join(WORDS[:4]) + "\n", "utf-8")
        for number, (specs, form, features) in enumerate(cases()):
            case = {"id": f"{number}-{specs[0]['kind']}-{form}", "columns": specs, "form": form}
            found = answer([build(spec, str(file)) for spec in specs], form, features)
            lines.append(json.dumps(case | {"features": features} | found))
    text = f'{{"source": "tensorflow {tf.__version__}", "cases": [\n' + ",\n".join(lines) + "\n]}\n"
    Path(__file__).with_name("answers.json").write_text(text)


if __name__ == "__main__":
    main()
