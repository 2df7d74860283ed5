import numpy as np
import pytest
import torch

import torchest as te
from torchest import canned
from torchest import feature_column as fc
from torchest.core.errors import ConfigError, TorchestError

RANDOM = np.random.default_rng(0)
FEATURES = {
    "x": RANDOM.normal(size=30).astype(np.float32),
    "color": RANDOM.choice(["red", "green", "blue", ""], 30).tolist(),
    "w": RANDOM.uniform(size=30).astype(np.float32),
}
LABELS = ((FEATURES["x"] > 0) ^ (np.array(FEATURES["color"]) == "red")).astype(np.int64)
COLOR = fc.categorical_column_with_hash_bucket("color", 11)
SIGN = fc.bucketized_column(fc.numeric_column("x"), [0])
WIDE = [COLOR, fc.numeric_column("w"), fc.crossed_column([SIGN, "color"], 50)]
DEEP = [fc.numeric_column("x"), SIGN, fc.embedding_column(COLOR, 2)]


def rows(labels=LABELS):
    return te.data.Dataset.from_tensor_slices((FEATURES, labels))


def wide_and_deep(folder, strategy=None, **options):
    return canned.DNNLinearCombinedClassifier(
        folder,
        linear_feature_columns=WIDE,
        dnn_feature_columns=options.pop("deep", DEEP),
        dnn_hidden_units=[4],
        weight_column="w",
        config=te.RunConfig(random_seed=0, train_distribute=strategy),
        **options,
    )


def weights(estimator):
    return estimator.load_model().state_dict()


def test_a_dataset_in_memory_is_encoded_once_and_trains_to_the_same_bits(tmp_path):
    def run(encode_once):
        sizes = []
        deep = [*DEEP, fc.numeric_column("w", normalizer_fn=lambda w: sizes.append(len(w)) or w)]
        estimator = wide_and_deep(tmp_path / str(encode_once), deep=deep, encode_once=encode_once)
        estimator.train(lambda params: rows().shuffle().batch(20), epochs=2)
        return sizes, weights(estimator), estimator.evaluate(rows().batch(20))

    (once, *fast), (each, *plain) = run(True), run(False)
    assert (once, each) == ([30, 30], [20, 10] * 3)
    torch.testing.assert_close(fast, plain, rtol=0, atol=0)


def test_a_stream_can_be_encoded_ahead_by_the_estimators_own_encoder(tmp_path):
    raw, encoded = wide_and_deep(tmp_path / "raw"), wide_and_deep(tmp_path / "encoded")
    raw.train(list(rows().batch(8)))
    encoded.train(rows().batch(8).map(encoded.feature_encoder))
    torch.testing.assert_close(weights(encoded), weights(raw), rtol=0, atol=0)


@pytest.mark.processes
def test_two_replicas_reach_the_weights_of_one_process(tmp_path):
    found = []
    for name, strategy in ("one", None), ("two", te.distribute.MirroredStrategy(num_replicas=2)):
        estimator = wide_and_deep(tmp_path / name, strategy, loss_reduction="sum")
        # The last batch has one row, which leaves a replica empty.
        found.append(weights(estimator.train(rows().take(29).shuffle().batch(7), epochs=2)))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize(
    ("optimizer", "sparse"),
    [
        (lambda model, params: torch.optim.AdamW(model.parameters(), params["lr"]), False),
        (lambda model: torch.optim.SGD(model.parameters(), 0.5, weight_decay=1e-4), False),
        (lambda model: te.optim.Ftrl(model.parameters(), 0.5), True),
        ({"type": "RMSProp", "lr": 0.05}, False),
        ("SGD", True),
    ],
)
def test_tables_are_sparse_only_for_optimizers_that_can_take_it(tmp_path, optimizer, sparse):
    estimator = canned.LinearClassifier(WIDE, tmp_path, optimizer=optimizer, params={"lr": 0.1})
    estimator.train(rows().batch(5), epochs=15)
    assert estimator.load_model()["linear"].table.sparse is sparse
    assert estimator.evaluate(rows().batch(30))["accuracy"] > 0.9


@pytest.mark.parametrize(
    "make",
    [
        lambda head, folder: canned.LinearEstimator(head, WIDE, folder),
        lambda head, folder: canned.DNNEstimator(head, [4], DEEP, folder, "SGD", dropout=0.1),
        lambda head, folder: canned.DNNLinearCombinedEstimator(head, folder, WIDE),
    ],
)
def test_any_head_fits_on_each_kind_of_model(tmp_path, make):
    def distance_to_x(logits, features):
        return (logits - features["x"][:, None]).square()

    heads = canned.BinaryClassHead(name="a"), canned.RegressionHead(loss_fn=distance_to_x, name="b")
    estimator = make(canned.MultiHead(heads), tmp_path)
    batches = rows({"a": LABELS, "b": LABELS}).batch(10)
    before = estimator.train(batches, steps=1).evaluate(batches)
    after = estimator.train(batches, epochs=5).evaluate(batches)
    assert after["loss/a"] + after["loss/b"] == pytest.approx(after["loss"])
    assert after["loss"] < before["loss"]
    assert next(estimator.predict(batches))["a", "probabilities"].sum() == pytest.approx(1)


def test_training_in_two_calls_equals_training_in_one(tmp_path):
    options = {"dnn_optimizer": "Adam", "batch_norm": True}
    whole, parts = (wide_and_deep(tmp_path / name, **options) for name in "ab")
    whole.train(rows().batch(29), epochs=2)
    parts.train(rows().batch(29)).train(rows().batch(29))
    torch.testing.assert_close(weights(parts), weights(whole), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"feature_columns": [COLOR]}, "Wrap it in embedding_column"),
        ({"feature_columns": ["x"]}, "list of columns"),
        ({"hidden_units": 8}, "must be a list"),
        ({"optimizer": "adam"}, "Did you mean 'Adam'"),
        ({"optimizer": {"type": "Adam", "learning_rate": 1}}, "Call it 'lr'"),
        ({"optimizer": {"type": "Adam", "lr": -1}}, "lr must be a number, 0 or more"),
        ({"optimizer": torch.optim.Adam}, "lambda model:"),
        ({"activation_fn": "rleu"}, "Did you mean 'relu'"),
        ({"dropout": 1}, "below 1"),
        ({"n_classes": 1}, "2 or more"),
    ],
)
def test_bad_arguments_are_refused_before_training(tmp_path, arguments, message):
    with pytest.raises(TorchestError, match=message):
        canned.DNNClassifier(**{"hidden_units": [4], "feature_columns": DEEP, **arguments})


def test_a_combined_model_needs_one_of_its_parts():
    with pytest.raises(ConfigError, match="linear_feature_columns, dnn_feature_columns or both"):
        canned.DNNLinearCombinedRegressor()


def test_rows_with_no_weight_have_no_loss_and_are_not_the_best(tmp_path, caplog):
    def batch(weight):
        return {"x": [1.0, 2.0], "w": [weight, 0.0]}, [1.0, 2.0]

    job = te.LinearRegressor([te.feature_column.numeric_column("x")], tmp_path, weight_column="w")
    found, exports = te.train_and_evaluate(
        job,
        te.TrainSpec([batch(1.0)], epochs=1),
        te.EvalSpec([batch(0.0)], exporters=[te.BestExporter("best")]),
    )
    assert np.isnan(found["loss"])
    assert exports == [None]
    assert "has any weight" in caplog.text
    some = job.evaluate([batch(0.0), batch(1.0)])
    assert some["loss"] == pytest.approx(some["average_loss"] / 4)
