"""A checkpoint is only ever read for the columns and labels that it was trained with."""

import shutil

import numpy as np
import pytest
import torch

import torchest as te
from torchest import feature_column as fc
from torchest.core.logs import warn_once

FEATURES = {
    "a": [0, 1, 2],
    "b": [2, 1, 0],
    "z": [0, 1, 2],
    "x": [0.5, 2.0, 7.0],
    "y": [1.0, 3.0, 5.0],
    "country": ["de", "fr", "us"],
    "job": ["cook", "pilot", "nurse"],
}
BATCHES = [(FEATURES, ["yes", "no", "no"])]
SETTINGS = {
    "sizes": (10, 20),
    "first_key": "a",
    "words": ["de", "fr", "us"],
    "labels": ["no", "yes"],
    "boundaries": [1, 3],
    "hash_sizes": (7, 9),
    "hash_key": None,
    "cross": ["job", "country"],
    "standardize": fc.Standardize(3, 2),
    "function": lambda y: (y - 2.5) / 1.5,
    "numeric_key": "y",
    "combiner": "mean",
    "indicated": ["cook", "pilot"],
    "activation": "relu",
}


def columns(**changes):
    s = SETTINGS | changes
    job = fc.categorical_column_with_hash_bucket("job", s["hash_sizes"][0])
    wide = [
        fc.categorical_column_with_identity(s["first_key"], s["sizes"][0]),
        fc.categorical_column_with_identity("b", s["sizes"][1]),
        fc.categorical_column_with_vocabulary_list("country", s["words"]),
        fc.bucketized_column(fc.numeric_column("x"), s["boundaries"]),
        fc.crossed_column(s["cross"], s["hash_sizes"][1], s["hash_key"]),
        job,
    ]
    deep = [
        fc.numeric_column("x", normalizer_fn=s["standardize"]),
        fc.numeric_column(s["numeric_key"], normalizer_fn=s["function"]),
        fc.embedding_column(job, 2, s["combiner"]),
        fc.indicator_column(fc.categorical_column_with_vocabulary_list("job", s["indicated"])),
    ]
    return wide, deep


def estimator(folder, warm_start_from=None, config=None, **changes):
    wide, deep = columns(**changes)
    return te.DNNLinearCombinedClassifier(
        folder,
        linear_feature_columns=wide,
        linear_optimizer={"type": "SGD", "lr": 0.5},
        dnn_feature_columns=deep,
        dnn_hidden_units=[3],
        dnn_activation_fn=(SETTINGS | changes)["activation"],
        label_vocabulary=(SETTINGS | changes)["labels"],
        warm_start_from=warm_start_from,
        config=config,
    )


def scores(job):
    return [row["logits"].item() for row in job.predict(BATCHES)]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return estimator(tmp_path_factory.mktemp("trained")).train(BATCHES, epochs=3)


@pytest.fixture(autouse=True)
def _no_warning_has_been_given():
    warn_once.cache_clear()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sizes": (20, 10)}, "'a' has the num_buckets 10 in the checkpoint and 20 in the model"),
        ({"first_key": "z"}, "only the checkpoint has the column 'a', only the model has .*'z'"),
        ({"words": ["us", "de", "fr"]}, "'country' has the vocabulary"),
        ({"words": ["de", "fr", "us", "uk"]}, "'country' has the vocabulary"),
        ({"labels": ["yes", "no"]}, "the head has the label_vocabulary"),
        ({"boundaries": [1, 4]}, "'x_bucketized' has the boundaries"),
        ({"hash_sizes": (9, 7)}, "'job' has the hash_bucket_size 7"),
        ({"hash_key": 5}, "'country_X_job' has the hash_key"),
        ({"cross": ["country", "job"]}, "'country_X_job' has the keys job, country"),
        ({"standardize": fc.Standardize(3.01, 2)}, "'x' has another normalizer_fn"),
        ({"standardize": None}, "'x' has another normalizer_fn"),
        ({"function": lambda y: (y - 2.5) / 1.6}, "'y' has another normalizer_fn"),
        ({"numeric_key": "z"}, "only the checkpoint has the column 'y'"),
        ({"combiner": "sum"}, "'job_embedding' has the combiner mean"),
        ({"indicated": ["pilot", "cook"]}, "'job_indicator' has the vocabulary"),
        ({"activation": "gelu"}, "the network has another activation_fn"),
        ({"activation": None}, "the network has another activation_fn"),
    ],
)
def test_a_changed_column_is_named_by_every_use_of_the_checkpoint(trained, change, message):
    job = estimator(trained.model_dir, **change)
    for use in (
        lambda: job.train(BATCHES),
        lambda: job.evaluate(BATCHES),
        lambda: scores(job),
        lambda: job.export_saved_model(f"{trained.model_dir}/export"),
    ):
        with pytest.raises(te.CheckpointError, match=f"{message}.*warm_start_from"):
            use()
    assert trained.latest_checkpoint().endswith("ckpt-3")


@pytest.mark.processes
def test_parameter_servers_refuse_a_changed_vocabulary(trained, tmp_path):
    shutil.copytree(trained.model_dir, tmp_path / "m")
    strategy = te.distribute.ParameterServerStrategy(num_workers=1, num_ps=1)
    config = te.RunConfig(train_distribute=strategy)
    with pytest.raises(te.TorchestError, match="'country' has the vocabulary"):
        estimator(tmp_path / "m", config=config, words=["us", "de", "fr"]).train(BATCHES)


def test_the_same_meaning_in_other_words_and_another_folder_is_accepted(trained, tmp_path, caplog):
    shutil.copytree(trained.model_dir, tmp_path / "moved")
    same = {"standardize": lambda x: x / 2 - 1.5, "function": fc.Standardize(2.5, 1.5)}
    same["activation"] = torch.nn.ReLU(inplace=True)
    job = estimator(tmp_path / "moved", words=np.array(SETTINGS["words"]), **same)
    assert scores(job) == pytest.approx(scores(trained), abs=1e-6)
    assert not caplog.messages


def test_a_vocabulary_file_counts_by_its_content_and_not_by_its_path(tmp_path):
    def job(name, words):
        (tmp_path / name).write_text("\n".join(words))
        column = fc.categorical_column_with_vocabulary_file("country", tmp_path / name)
        return te.LinearClassifier([column], tmp_path / "m", label_vocabulary=["no", "yes"])

    words = ["de", "fr", "us", *(f"word{number}" for number in range(50))]
    expected = scores(job("a.txt", words).train(BATCHES))
    assert scores(job("b.txt", words)) == expected
    with pytest.raises(te.CheckpointError, match=r"'country' has the vocabulary.*53 entries"):
        scores(job("a.txt", [*words[:-2], words[-1], words[-2]]))


def test_the_fixes_that_errors_advise_can_be_added_to_a_job_under_way(tmp_path):
    def job(default=None, fill=None, names=None):
        ids = fc.categorical_column_with_identity("a", 3, default)
        number = fc.numeric_column("x", normalizer_fn=fill)
        return te.LinearClassifier([ids, number], tmp_path, label_vocabulary=names)

    expected = scores(job().train([(FEATURES, [1, 0, 0])]))
    assert scores(job(0, torch.nan_to_num, ["no", "yes"])) == expected


def test_a_model_of_ones_own_is_checked_with_the_head_that_it_holds(tmp_path):
    class Net(torch.nn.Module):
        def __init__(self, params):
            super().__init__()
            self.inputs = fc.DenseFeatures(columns(**params)[1], sparse=False)
            self.top = torch.nn.Linear(self.inputs.out_features, 1)
            self.head = te.BinaryClassHead(label_vocabulary=(SETTINGS | params)["labels"])

    def model_fn(features, labels, mode, model):
        logits = model.top(model.inputs(features))
        return model.head.create_estimator_spec(features, mode, logits, labels)

    def job(**params):
        return te.Estimator(
            model_fn,
            tmp_path,
            params=params,
            model=Net,
            optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1),
        )

    assert scores(job().train(BATCHES)) == scores(job())
    for name, value in {"labels": ["yes", "no"], "indicated": ["pilot", "cook"]}.items():
        with pytest.raises(te.CheckpointError, match="vocabulary"):
            scores(job(**{name: value}))


@pytest.mark.parametrize(("was", "now"), [(40, 41), (0.5, 0.6), (2000, 2500), (-5, -10)])
def test_a_threshold_that_has_moved_is_another_normalizer(tmp_path, was, now):
    def job(threshold):
        column = fc.numeric_column("x", normalizer_fn=lambda x: (x > threshold).float())
        return te.LinearRegressor([column], tmp_path)

    job(was).train([(FEATURES, FEATURES["y"])])
    job(was).load_model()
    with pytest.raises(te.CheckpointError, match="'x' has another normalizer_fn"):
        job(now).load_model()


@pytest.mark.parametrize(
    ("was", "alike", "other"),
    [
        (te.RegressionHead(), te.RegressionHead(inverse_link_fn=torch.exp), te.BinaryClassHead()),
        (te.BinaryClassHead(), te.LogisticRegressionHead(), te.PoissonRegressionHead()),
        (te.MultiClassHead(3), te.MultiClassHead(3, name="topic"), te.MultiLabelHead(3)),
    ],
)
def test_logits_are_not_read_on_another_scale_than_they_were_trained(tmp_path, was, alike, other):
    def job(head):
        return te.LinearEstimator(head, [fc.numeric_column("x")], tmp_path)

    job(was).train([(FEATURES, [1, 0, 0])])
    job(alike).load_model()
    with pytest.raises(te.CheckpointError, match="the head has the link function"):
        job(other).load_model()


def test_heads_that_trade_places_are_refused(tmp_path):
    def job(names):
        head = te.MultiHead([te.RegressionHead(name=name) for name in names])
        return te.LinearEstimator(head, [fc.numeric_column("x")], tmp_path)

    job("ab").train([(FEATURES, FEATURES)])
    with pytest.raises(te.CheckpointError, match="head 'a' has the position 0"):
        job("ba").load_model()


def test_a_warm_start_needs_to_be_told_of_a_changed_vocabulary(trained, tmp_path, caplog):
    words = ["us", "de", "fr"]
    with pytest.raises(te.CheckpointError, match=r"'linear/country'.*VocabInfo"):
        scores(estimator(tmp_path, trained.model_dir, words=words))
    moved = {"linear/country": te.VocabInfo(words, -1, 0, SETTINGS["words"])}
    settings = te.WarmStartSettings(trained.model_dir, var_name_to_vocab_info=moved)
    assert scores(estimator(tmp_path, settings, words=words)) == pytest.approx(scores(trained))
    assert not caplog.messages


@pytest.mark.parametrize(
    "change", [{"labels": ["yes", "no"]}, {"boundaries": [1, 4]}, {"indicated": ["pilot", "cook"]}]
)
def test_a_warm_start_warns_once_of_any_other_change(trained, tmp_path, caplog, change):
    job = estimator(tmp_path, trained.model_dir, **change)
    job.evaluate(BATCHES), job.train(BATCHES)
    assert sum("trained for other columns or labels" in text for text in caplog.messages) == 1


def one_column(folder, key, words, **options):
    column = fc.categorical_column_with_vocabulary_list(key, words)
    return te.LinearRegressor([column], folder, **options)


@pytest.mark.parametrize("words", [["a", "b"], [10, 20]])
@pytest.mark.parametrize("wrong", [None, "old_vocab", "new_vocab"])
def test_a_vocab_info_is_held_to_the_vocabularies_on_record(tmp_path, caplog, words, wrong):
    one_column(tmp_path / "old", "c", words).train([({"c": words}, [1.0, -1.0])])
    given = {"old_vocab": words, "new_vocab": words[::-1]}
    given = {side: own[::-1] if side == wrong else own for side, own in given.items()}
    info = {"linear/c": te.VocabInfo(new_vocab_size=-1, num_oov_buckets=0, **given)}
    settings = te.WarmStartSettings(tmp_path / "old", var_name_to_vocab_info=info)
    one_column(tmp_path / "new", "c", words[::-1], warm_start_from=settings).load_model()
    assert [text.split()[1] for text in caplog.messages] == ([wrong] if wrong else [])


def test_a_renamed_column_is_compared_with_its_former_self(tmp_path, caplog):
    old = one_column(tmp_path / "old", "c", ["a", "b"]).train([({"c": ["a", "b"]}, [1.0, -1.0])])
    former = {"linear/k": "linear/c"}
    settings = te.WarmStartSettings(old.model_dir, var_name_to_prev_var_name=former)
    renamed = one_column(tmp_path / "new", "k", ["a", "b"], warm_start_from=settings)
    assert next(renamed.predict([{"k": ["b"]}])) == next(old.predict([{"c": ["b"]}]))
    assert not caplog.messages
    with pytest.raises(te.CheckpointError, match=r"'linear/c' has the vocabulary.*VocabInfo"):
        one_column(tmp_path / "new", "k", ["b", "a"], warm_start_from=settings).load_model()
