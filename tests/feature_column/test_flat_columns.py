"""Columns on text in flat buffers. tests/core/native compares them with objects at random."""

import numpy as np
import pytest
import torch

import torchest as te
from tests.support.extension import with_and_without  # noqa: F401
from torchest import feature_column as fc
from torchest.core import native
from torchest.core.errors import InputError
from torchest.core.flat import FlatText, LazyDict, flat_bytes
from torchest.feature_column import flat_vocabulary, raw

pytestmark = pytest.mark.usefixtures("with_and_without")

ROWS = [{"city": f"c{n % 5}", "tags": ["a", "b", "zz"][: n % 3 + 1], "y": n % 2} for n in range(12)]
SPEC = {
    "city": te.data.FixedLenFeature((), str),
    "tags": te.data.VarLenFeature(str),
    "y": te.data.FixedLenFeature((), int),
}
KNOWN = fc.categorical_column_with_vocabulary_list("tags", ["a", "b"], num_oov_buckets=3)
COLUMNS = [
    fc.categorical_column_with_hash_bucket("city", 100),
    KNOWN,
    fc.crossed_column(["city", "tags"], 1000),
    fc.crossed_column(["city", "city", KNOWN], 1000),
]


def flat(**columns):
    return LazyDict({k: flat_bytes([w.encode() for w in words]) for k, words in columns.items()})


def ids_of(column, features):
    (ids,) = fc.FeatureEncoder(linear=[column])(features).values()
    return ids[:, 0].tolist()


def test_training_on_records_makes_no_object_for_a_cell(tmp_path, monkeypatch):
    with te.data.TFRecordWriter(tmp_path / "a") as writer:
        for row in ROWS:
            writer.write(te.data.serialize_example(row))
    batches = te.data.Dataset.from_tfrecord(tmp_path / "a", SPEC, label="y").batch(4)
    as_objects = [(dict(features), labels) for features, labels in batches]

    def trained(name, given):
        config = te.RunConfig(model_dir=tmp_path / name, random_seed=0)
        estimator = te.canned.LinearClassifier(COLUMNS, config=config).train(lambda: given)
        return {key: estimator.get_variable_value(key) for key in estimator.get_variable_names()}

    expected, converted, to_objects = trained("objects", as_objects), [], FlatText.to_objects
    monkeypatch.setattr(FlatText, "to_objects", lambda x: converted.append(x) or to_objects(x))
    np.testing.assert_equal(trained("flat", batches), expected)
    assert bool(converted) == (native.loops() is None)  # FarmHash's Python binding takes objects


@pytest.mark.parametrize(
    ("word", "given"), [("x", " x"), ("x", "x\u3000"), ("x", "\xa0x"), ("x ", "x")]
)
def test_a_word_that_differs_only_in_spaces_draws_the_warning(word, given, caplog):
    key = f"{word!a} as {given!a} with {native.loops()}"  # each message is logged only once
    column = fc.categorical_column_with_vocabulary_list(key, [word], num_oov_buckets=1)
    assert ids_of(column, flat(**{key: [word, given]})) == [0, 1]
    assert "only in the spaces" in caplog.text


def test_words_with_one_fingerprint_keep_their_own_ids(monkeypatch):
    for module in (flat_vocabulary, raw):
        monkeypatch.setattr(module, "fingerprints", lambda text: np.ones(text.shape, np.uint64))
    column = fc.categorical_column_with_vocabulary_list("w", ["a", "b", "c"], num_oov_buckets=1)
    assert ids_of(column, flat(w=["c", "d", "a", "b"])) == [2, 3, 0, 1]


def test_flat_text_is_converted_for_a_cross_that_was_trained_on_integers():
    model = fc.LinearModel([fc.crossed_column(["zip", "city"], 1000)])
    for weights in model.parameters():
        torch.nn.init.normal_(weights)
    expected = model({"zip": torch.tensor([75001, 10115]), "city": ["Paris", "Berlin"]})
    text = flat(zip=["75001", "10115"], city=["Paris", "Berlin"])
    with pytest.raises(InputError, match="trained on integers"):
        model(text)
    assert torch.equal(model.eval()(text), expected)
