"""Columns of dynamic ids: in ready-made estimators, job files, warm starts and exports."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import torchest as te
from tests.dynamic import jobs
from tests.support import toy
from torchest import feature_column as fc
from torchest.cli.job import Job

WORDS, NUMBERS = ["a", "b", "né", "007", "e"], [-(2**63), -5, 0, 7, 2**63 - 1]
_generator = np.random.default_rng(0)
_LENGTHS = _generator.integers(0, 4, 40)
FEATURES = {
    "word": [[*WORDS, ""][n] for n in _generator.integers(0, 6, 40)],
    "item": np.array([*NUMBERS, -1])[_generator.integers(0, 6, 40)],
    "seen": [[NUMBERS[n] for n in _generator.integers(0, 5, size)] for size in _LENGTHS],
    "times": [_generator.uniform(0.5, 2, size).tolist() for size in _LENGTHS],
}
LABELS = _generator.normal(size=40).astype(np.float32)
UNKNOWN = {"word": ["new"], "item": np.array([99]), "seen": [[98]], "times": [[1.0]]}
MISSING = {"word": [""], "item": np.array([-1]), "seen": [[]], "times": [[]]}


def batches():
    for rows in (slice(first, first + 8) for first in range(0, 40, 8)):
        yield {key: value[rows] for key, value in FEATURES.items()}, LABELS[rows]


def dynamic(key, known):
    return fc.categorical_column_with_dynamic_ids(key, str if known is WORDS else torch.int64)


def estimator(folder, column=dynamic, strategy=None, **options):
    word, item, seen = column("word", WORDS), column("item", NUMBERS), column("seen", NUMBERS)
    weighted, same = fc.weighted_categorical_column(seen, "times"), lambda rows: rows.fill_(0.4)
    fixed = fc.crossed_column(["word", "item"], 11)
    return te.DNNLinearCombinedRegressor(
        model_dir=folder,
        linear_feature_columns=[word, weighted, fixed],
        dnn_feature_columns=[
            fc.embedding_column(word, 3, initializer=same, max_norm=0.5),
            *fc.shared_embeddings([item, weighted], 2, "sqrtn", same, "items"),
        ],
        dnn_hidden_units=[4],
        dnn_optimizer={"type": "Adagrad", "lr": 0.1},
        linear_optimizer={"type": "Ftrl", "lr": 0.1},
        config=te.RunConfig(random_seed=0, train_distribute=strategy),
        **options,
    )


def listed(folder, **options):
    return estimator(folder, fc.categorical_column_with_vocabulary_list, **options)


def predictions(job, features=FEATURES):
    return np.array([row["predictions"] for row in job.predict([features])])


STRATEGIES = [
    None,
    pytest.param(toy.mirrored(2), marks=pytest.mark.processes),
    pytest.param(te.distribute.ParameterServerStrategy(1, 2), marks=pytest.mark.processes),
]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return estimator(tmp_path_factory.mktemp("job")).train(batches, epochs=2)


@pytest.mark.parametrize("strategy", STRATEGIES, ids=repr)
def test_they_train_like_columns_that_list_all_values(tmp_path, strategy):
    expected = listed(tmp_path / "listed").train(batches, epochs=2)
    start = te.WarmStartSettings(tmp_path / "listed/model.ckpt-0", "dnn.(hidden|logits)")
    found = estimator(tmp_path / "dynamic", strategy=strategy, warm_start_from=start)
    found.train(batches, epochs=2)
    np.testing.assert_allclose(predictions(found), predictions(expected), atol=1e-5)
    assert found.evaluate(batches)["loss"] == pytest.approx(expected.evaluate(batches)["loss"])
    assert found.load_model().dnn.inputs.tables["items_embedding"].ids().tolist() == NUMBERS


def test_minus_one_and_empty_text_are_ids_only_in_a_list(tmp_path):
    layer = fc.LinearModel([dynamic("item", NUMBERS), dynamic("word", WORDS)])
    optimizer = torch.optim.SGD(layer.parameters(), lr=1)
    for features, rows in ((MISSING, 0), ({"item": [[-1]], "word": [[""]]}, 1)):
        layer(features).sum().backward()
        optimizer.step()
        assert [table.num_rows for table in layer.tables.values()] == [rows, rows]


@pytest.mark.parametrize("strategy", STRATEGIES[::2], ids=repr)
def test_a_fixed_table_with_its_vocabulary_starts_a_dynamic_one(tmp_path, strategy):
    words, numbers = (te.VocabInfo(known, -1, 0, known) for known in (WORDS, NUMBERS))
    infos = {"linear/word": words, "dnn.inputs/word_embedding": words}
    infos |= {"linear/seen_weighted_by_times": numbers, "dnn.inputs/items": numbers}
    old = listed(tmp_path / "old").train(batches)
    start = te.WarmStartSettings(old.model_dir, var_name_to_vocab_info=infos)
    found = estimator(tmp_path / "new", strategy=strategy, warm_start_from=start)
    np.testing.assert_allclose(predictions(found), predictions(old), atol=1e-6)
    expected = listed(tmp_path / "listed", warm_start_from=old.model_dir).train(batches)
    np.testing.assert_allclose(predictions(found.train(batches)), predictions(expected), atol=1e-5)
    with pytest.raises(te.CheckpointError, match="nothing says which id each stored row"):
        estimator(tmp_path / "bare", warm_start_from=old.model_dir).train(batches)


@pytest.mark.parametrize(
    "where", [{}, pytest.param(jobs.on_servers(2), marks=pytest.mark.processes)], ids=len
)
def test_a_dynamic_table_starts_another_with_its_counts_and_ages(tmp_path, where):
    old = jobs.estimator(tmp_path / "old", policy={"min_count": 3}).train(jobs.batches, steps=6)
    new = jobs.estimator(tmp_path / "new", warm_start_from=old.model_dir, **where)
    new.train(jobs.batches, steps=1)
    expected = toy.weights(old)
    for key in ("table.last_used", "table.last_counted", "table.step"):
        expected[key] -= 6
    toy.assert_same_bits(new.load_model(f"{new.model_dir}/model.ckpt-0").state_dict(), expected)


def test_an_export_predicts_alike_from_files_that_it_maps(trained, tmp_path):
    receiver = te.export.build_raw_serving_input_receiver_fn(FEATURES)
    model = te.export.load(trained.export_saved_model(tmp_path, receiver))
    for features in (FEATURES, UNKNOWN, MISSING):
        found = model(features)["predictions"]
        np.testing.assert_allclose(found, predictions(trained, features), atol=1e-6)
    assert Path("/proc/self/maps").read_text().count(f"{model.path}/tables/") == 4


@pytest.mark.parametrize("rows", [0, 1, 2])
def test_a_table_of_few_rows_is_exported_too(tmp_path, rows):
    ids, mask = torch.tensor([[5, 6, 0]]), torch.arange(3)[None] < rows
    job = jobs.estimator(tmp_path / "job", policy={})
    job.train([({"ids": ids, "mask": mask}, torch.ones(1))])
    asked = {"ids": torch.tensor([[5, 6, 0], [7, 4, 5]]), "mask": torch.ones(2, 3) > 0}
    path = job.export_saved_model(tmp_path, te.export.build_raw_serving_input_receiver_fn(asked))
    expected = [row["y"] for row in job.predict([asked])]
    np.testing.assert_allclose(te.export.load(path)(asked)["y"], expected, atol=1e-6)


def test_a_stored_export_of_format_3_gives_its_answers(tmp_path):
    folder = Path(__file__).parents[1] / "export/formats/version_3"
    model = te.export.load(shutil.copytree(folder, tmp_path / "export"))
    expected = json.loads((folder / "assets.extra/answers.json").read_text())
    np.testing.assert_allclose(model(FEATURES)["predictions"], expected, atol=1e-6)


def test_a_job_file_names_them(tmp_path):
    (tmp_path / "rows.csv").write_text("user,y\n9007199254740993,1\n9007199254740992,0\n" + "5,1\n")
    (tmp_path / "job.yaml").write_text(f"""
run: {{model_dir: {tmp_path / "run"}, max_table_bytes: 1000000}}
estimator:
  type: LinearClassifier
  feature_columns:
    - {{type: categorical_column_with_dynamic_ids, key: user, dtype: int64, steps_to_live: 9}}
train:
  input: {{files: {tmp_path / "rows.csv"}, label: y, batch_size: 2}}
""")
    job = Job(str(tmp_path / "job.yaml"), [])
    job.estimator.train(job.train_spec.input_fn)
    assert te.load_variable(tmp_path / "run", "linear.tables.user.ids").tolist() == [
        5,
        2**53,
        2**53 + 1,
    ]


_ITEM = dynamic("item", NUMBERS)
_BOUNDED = fc.categorical_column_with_dynamic_ids("seen", torch.int64, max_rows=5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fc.indicator_column(_ITEM), "needs a fixed number of ids"),
        (lambda: fc.crossed_column([_ITEM, "word"], 9), "Cross the raw feature"),
        (lambda: fc.embedding_column(_ITEM, 2, initializer=np.ones((3, 2))), "warm_start_from"),
        (lambda: fc.shared_embeddings([_ITEM, _BOUNDED], 2), "the same dtype, min_count"),
        (lambda: fc.categorical_column_with_dynamic_ids("a", torch.float32), "cannot be float32"),
        (lambda: fc.LinearModel([_ITEM])({"item": torch.ones(2)}), "holds floats"),
    ],
)
def test_what_needs_a_size_or_would_round_an_id_is_refused(make, message):
    with pytest.raises(te.TorchestError, match=message):
        make()


def test_a_ready_made_estimator_refuses_an_optimizer_that_needs_dense_gradients(tmp_path):
    job = te.LinearRegressor([_ITEM], model_dir=tmp_path, optimizer="RMSProp")
    with pytest.raises(te.ConfigError, match="RMSprop cannot train the table"):
        job.train(batches)
