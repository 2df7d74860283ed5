"""Sequence columns in a job: strategies, checkpoints, warm starts and exports."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchest as te
from tests.support import toy
from tests.support.serving import respond_to
from torchest import feature_column as fc

WORDS = ["a", "b", "c"]
_generator = np.random.default_rng(0)
LENGTHS = [0, 0, 0, 4, 1, 1, 1, 0, 2, 7, 3]
FEATURES = {
    "item": _generator.integers(0, 9, len(LENGTHS)),
    "seen": [_generator.integers(0, 9, n).tolist() for n in LENGTHS],
    "tags": [[WORDS[i % 3 :] for i in range(n, 2 * n)] for n in LENGTHS],
    "kind": [[WORDS[i % 3] for i in range(n)] for n in LENGTHS],
    "place": [_generator.normal(size=2 * n).tolist() for n in LENGTHS],
}
LABELS = torch.tensor(_generator.normal(size=len(LENGTHS))).float()


def rows(start, stop):
    return {key: value[start:stop] for key, value in FEATURES.items()}


def batches():
    return [(rows(a, b), LABELS[a:b]) for a, b in ((0, 5), (5, 6), (6, 11))]


class Model(nn.Module):
    def __init__(self, params):
        super().__init__()
        kind, argument = ("dynamic_ids", int) if params.get("dynamic") else ("identity", 9)
        item = getattr(fc, f"categorical_column_with_{kind}")("item", argument)
        seen = getattr(fc, f"sequence_categorical_column_with_{kind}")("seen", argument)
        item, seen = fc.shared_embeddings([item, seen], 3, shared_embedding_collection_name="ids")
        listed = fc.sequence_categorical_column_with_vocabulary_list
        columns = [
            seen,
            fc.embedding_column(listed("tags", params.get("words", WORDS)), 2, max_norm=0.7),
            fc.indicator_column(listed("kind", WORDS)),
            fc.sequence_numeric_column("place", 2, 5.0, normalizer_fn=torch.tanh),
        ]
        self.inputs = fc.SequenceFeatures(columns, [item])
        self.rnn = nn.GRU(10, 10, batch_first=True) if params.get("rnn") else None
        self.mix = nn.Linear(self.inputs.out_features, 3)

    def forward(self, features):
        steps, lengths = self.inputs(features)
        steps = self.rnn(steps)[0] if self.rnn else steps
        order = torch.arange(steps.shape[1])
        weights = (order < lengths[:, None]) / (order + 1)
        pooled = (self.mix(steps).tanh() * weights[..., None]).sum(1)
        return ((pooled + 1) * self.inputs.context(features)).sum(1), lengths


def model_fn(features, labels, mode, model):
    y, lengths = model(features)
    if mode == te.ModeKeys.PREDICT:
        return te.EstimatorSpec(mode, predictions={"y": y, "length": lengths})
    return te.EstimatorSpec(mode, loss=F.mse_loss(y, labels))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def estimator(folder, params, **settings):
    return toy.estimator(folder, None, model_fn, Model, sgd, params=params, **settings)


def predictions(job, features=FEATURES):
    return np.array([row["y"] for row in job.predict([features])])


@pytest.fixture(scope="module", params=[{}, {"dynamic": True}], ids=["fixed", "dynamic"])
def trained(request, tmp_path_factory):
    return estimator(tmp_path_factory.mktemp("job"), request.param).train(batches, epochs=2)


@pytest.mark.parametrize(
    "settings",
    [
        {"micro_batch_size": 2},
        pytest.param({"train_distribute": toy.mirrored(2)}, marks=pytest.mark.processes),
        pytest.param(
            {"train_distribute": toy.mirrored(3), "micro_batch_size": 1},
            marks=pytest.mark.processes,
        ),
        pytest.param(
            {"train_distribute": te.distribute.ParameterServerStrategy(1, 2)},
            marks=pytest.mark.processes,
        ),
    ],
    ids=["micro", "mirrored", "both", "servers"],
)
def test_any_split_gives_the_weights_of_one_process(trained, tmp_path, settings):
    found = estimator(tmp_path, trained.params, **settings).train(batches, epochs=2)
    toy.assert_close(toy.weights(found), toy.weights(trained), atol=1e-5)
    assert found.evaluate(batches) == pytest.approx(trained.evaluate(batches), rel=1e-4)


def test_features_that_were_encoded_ahead_train_alike(trained, tmp_path):
    encoder = fc.FeatureEncoder.of(Model(trained.params))
    encoded = encoder(FEATURES)
    assert not encoded.keys() & FEATURES.keys()
    parts = (slice(0, 5), slice(5, 6), slice(6, 11))
    ahead = [({key: value[own] for key, value in encoded.items()}, LABELS[own]) for own in parts]
    found = estimator(tmp_path, trained.params).train(lambda: ahead, epochs=2)
    toy.assert_close(toy.weights(found), toy.weights(trained), atol=1e-5)


@pytest.mark.parametrize("example", [None, FEATURES, rows(4, 7)], ids=["none", "long", "short"])
def test_an_export_takes_sequences_of_any_length(trained, tmp_path, example):
    receiver = example and te.export.build_raw_serving_input_receiver_fn(example)
    model = te.export.load(trained.export_saved_model(tmp_path, receiver))
    expected = predictions(trained)
    for start, stop in (0, 11), (0, 3), (0, 1), (4, 5), (4, 8), (8, 9), (9, 10):
        found = model(rows(start, stop))
        np.testing.assert_allclose(found["y"], expected[start:stop], atol=1e-5)
        assert found["length"].tolist() == LENGTHS[start:stop]
    request = {"inputs": rows(2, 5) | {"item": FEATURES["item"][2:5].tolist()}}
    served = json.loads(respond_to(model, "predict", json.dumps(request).encode()))
    np.testing.assert_allclose(served["outputs"]["y"], expected[2:5], atol=1e-5)
    with pytest.raises(te.InputError, match="equally many steps"):
        model(rows(4, 5) | {"seen": [[1, 2]]})


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_the_list_columns_of_files_are_sequences(trained, tmp_path, kind):
    features = FEATURES | {"tags": FEATURES["kind"]}
    table, path = pa.table(features), tmp_path / f"rows.{kind}"
    if kind == "parquet":
        pq.write_table(table, path)
    else:
        path.write_text("".join(f"{json.dumps(row)}\n" for row in table.to_pylist()))
    read = getattr(te.data.Dataset, f"from_{kind}")
    found = [row["y"] for row in trained.predict(lambda: read(path).batch(3))]
    np.testing.assert_allclose(found, predictions(trained, features), atol=1e-5)


def test_an_export_parses_examples(trained, tmp_path):
    spec = fc.make_parse_example_spec(Model(trained.params).inputs.columns)
    receiver = te.export.build_parsing_serving_input_receiver_fn(spec)
    model = te.export.load(trained.export_saved_model(tmp_path, receiver))
    features = FEATURES | {"tags": FEATURES["kind"]}
    each = ({key: value[row] for key, value in features.items()} for row in range(len(LENGTHS)))
    found = model(list(map(te.data.serialize_example, each)))["y"]
    np.testing.assert_allclose(found, predictions(trained, features), atol=1e-5)


def test_an_rnn_is_exported_for_lists_and_for_padded_arrays(tmp_path):
    job = estimator(tmp_path / "job", {"rnn": True}).train(batches)
    found = te.export.load(job.export_saved_model(tmp_path))(FEATURES)["y"]
    np.testing.assert_allclose(found, predictions(job), atol=1e-5)
    words = np.array([["a", "b", ""], ["c", "", ""]], object)
    padded = {"seen": np.array([[1, 2, -1], [3, -1, -1]]), "tags": words, "kind": words}
    padded |= {"item": np.array([1, 2]), "place": torch.ones(2, 3, 2)}
    path = job.export_saved_model(tmp_path, te.export.build_raw_serving_input_receiver_fn(padded))
    padded = {key: value[[1, 1, 0]] for key, value in padded.items()}
    expected = predictions(job, padded)
    np.testing.assert_allclose(te.export.load(path)(padded)["y"], expected, atol=1e-5)


def test_a_changed_vocabulary_is_refused_and_a_warm_start_follows_it(trained, tmp_path):
    params = {**trained.params, "words": ["new", *WORDS[::-1]]}
    reordered = {**trained.params, "words": WORDS[::-1]}
    with pytest.raises(te.CheckpointError, match="'tags_embedding' has the vocabulary"):
        estimator(trained.model_dir, reordered).evaluate(batches)
    with pytest.raises(te.CheckpointError, match="weights of other words"):
        estimator(tmp_path / "bare", reordered, warm_start_from=trained.model_dir).train(batches)
    infos = {"inputs/tags_embedding": te.VocabInfo(params["words"], -1, 0, WORDS)}
    start = te.WarmStartSettings(trained.model_dir, var_name_to_vocab_info=infos)
    found = estimator(tmp_path / "new", params, warm_start_from=start)
    np.testing.assert_allclose(predictions(found), predictions(trained), atol=1e-6)
