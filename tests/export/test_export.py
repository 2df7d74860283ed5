import contextlib
import json
import random
import re
import shutil
import uuid
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import torchest as te
from tests.export import models, stored
from tests.export.models import TOY_RECEIVER, assert_same_predictions, people, predicted
from tests.support import toy
from tests.support.serving import respond_to
from torchest.checkpoint.documents import write_document
from torchest.core import files
from torchest.core.logs import warn_once
from torchest.export import export_dir
from torchest.export.serving.registry import ModelRegistry

STORED = Path(__file__).parent / "formats"
raw = te.export.build_raw_serving_input_receiver_fn
parsing = te.export.build_parsing_serving_input_receiver_fn


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return models.classifier(tmp_path_factory.mktemp("classifier"))


@pytest.fixture(scope="module")
def exported(classifier):
    return te.export.load(classifier.export_saved_model(f"{classifier.model_dir}/export/columns"))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return toy.estimator(tmp_path_factory.mktemp("toy")).train(toy.batches)


def predicting(predictions, trained):
    """The toy model's weights, with other predictions."""

    def model_fn(features, mode, model):
        return te.EstimatorSpec(mode, predictions=predictions(features, model))

    return toy.estimator(trained.model_dir, model_fn=model_fn)


@pytest.mark.parametrize("rows", [1, 2, 3, 1000])
def test_an_export_of_text_and_ragged_features_matches_predict(classifier, exported, rows):
    features = people(rows, seed=rows)
    assert_same_predictions(exported(features), predicted(classifier, features))


def test_rows_without_values_and_missing_numbers_get_their_defaults(classifier, exported):
    features = {"city": ["", "Oslo"], "tags": [[], []]}
    expected = predicted(classifier, {**features, "age": [30.0, 30.0]})
    assert_same_predictions(exported(features), expected)
    assert_same_predictions(exported({**features, "age": [None, 30]}), expected)


def test_one_short_example_row_does_not_fix_any_size(classifier, tmp_path):
    receiver = raw({"age": np.float32([20]), "city": ["Oslo"], "tags": [["a"]]})
    model, features = te.export.load(classifier.export_saved_model(tmp_path, receiver)), people(40)
    assert_same_predictions(model(features), predicted(classifier, features))


def test_a_parsing_export_takes_serialized_examples(classifier, tmp_path):
    spec = te.feature_column.make_parse_example_spec(models.WIDE + models.DEEP)
    model, features = (
        te.export.load(classifier.export_saved_model(tmp_path, parsing(spec))),
        people(9),
    )
    rows = [{name: column[row] for name, column in features.items()} for row in range(9)]
    records = [te.data.serialize_example({k: v for k, v in r.items() if np.size(v)}) for r in rows]
    assert_same_predictions(model({"examples": records}), predicted(classifier, features))
    with pytest.raises(te.InputError, match=r"not a tf\.Example"):
        model({"examples": [b"\x0a\xff"]})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"age": [[1, 2], [3, 4]]}, r"'age' must have rows of shape \[1\], but they are \[2\]"),
        ({"age": ["old", "young"]}, "'age' must hold numbers, but holds 'old'"),
        ({"age": [1.0]}, "equally many, but .*'age' has 1"),
        ({"city": [1, 2]}, "'city' holds integers"),
        ({"city": None}, "'city' has 0"),
    ],
)
def test_a_bad_feature_is_named(exported, change, message):
    with pytest.raises(te.InputError, match=message):
        exported({**people(2), **change})


def test_other_axes_are_dynamic_on_request_and_bad_ids_are_the_callers_fault(tmp_path):
    def model_fn(features, mode, model):
        scores = model(features).mean(1)
        return te.EstimatorSpec(mode, predictions=scores, loss=scores.sum())

    tokens = torch.arange(6).reshape(2, 3)
    estimator = toy.estimator(tmp_path, model_fn=model_fn, model=lambda: nn.Embedding(9, 2))
    estimator.train(lambda: [tokens])
    model = te.export.load(
        estimator.export_saved_model(tmp_path / "e", raw(tokens, dynamic_axes={"input": 1}))
    )
    table = estimator.get_variable_value("weight")
    for ids in [[4]], [[1, 8, 2, 2, 0]] * 4:
        np.testing.assert_allclose(model(ids)["output"], table[np.array(ids)].mean(1), rtol=1e-6)
    for ids, message in ([[9]], "out of range"), ([[1.5]], "int64, which cannot hold 1.5"):
        with pytest.raises(te.InputError, match=message):
            model(ids)


def test_text_passes_through_and_no_example_value_is_exported(trained, tmp_path):
    estimator = predicting(lambda f, model: {"id": f["id"], "a": {"b": model(f["x"])}}, trained)
    example = {"x": torch.full((2, 4), 1234.5678), "id": ["secret", "secret"]}
    path = Path(estimator.export_saved_model(tmp_path, raw(example)))
    found = te.export.load(path)({"x": toy.X[:3], "id": ["p", b"q", "r"]})
    assert found["id"].tolist() == ["p", "q", "r"]
    np.testing.assert_allclose(found["a/b"], predicted(trained, {"x": toy.X[:3]})["logits"])
    stored = b"".join(file.read_bytes() for file in path.rglob("*.*"))
    assert b"secret" not in stored
    assert np.float32(1234.5678).tobytes() not in stored


def branches(features, model):
    if features["x"].sum() > 0:
        return model(features["x"])
    return model(-features["x"])


def counts_rows(features, model):
    return model(features["x"] + torch.zeros(len(features["x"]), 4))


def reads_text(features, model):
    return model(features["x"]) * torch.tensor([[float(len(n))] for n in features["name"]])


@pytest.mark.parametrize("predictions", [branches, counts_rows, reads_text])
def test_a_trial_names_the_line_that_cannot_be_exported(predictions, trained, capsys):
    exporter = te.LatestExporter("a", raw({"x": toy.X[:2], "name": ["a", "bb"]}))
    line = predictions.__code__.co_firstlineno + 1
    with pytest.raises(te.ExportError, match=f'test_export.py", line {line}, in'):
        exporter.rehearse(predicting(predictions, trained))
    assert "torch.ops" not in capsys.readouterr().err


def test_a_trace_that_would_answer_differently_is_refused(tmp_path):
    def model_fn(features, mode, model):
        return te.EstimatorSpec(mode, predictions=model({**features, "x": features["x"] * 2}))

    columns = [te.feature_column.numeric_column("x")]
    estimator = toy.estimator(
        tmp_path, None, model_fn, lambda: te.feature_column.DenseFeatures(columns)
    )
    with pytest.raises(te.ExportError, match="may not change a feature before a column reads it"):
        te.FinalExporter("a").rehearse(estimator)


def test_a_trial_allocates_no_huge_table_writes_nothing_and_draws_nothing(tmp_path):
    ids = te.feature_column.categorical_column_with_hash_bucket("id", 2**40)
    estimator = te.DNNClassifier([2], [te.feature_column.embedding_column(ids, 64)], tmp_path / "m")
    state = torch.get_rng_state()
    te.LatestExporter("a").rehearse(estimator)
    assert torch.equal(state, torch.get_rng_state())
    assert not (tmp_path / "m").exists()


@pytest.mark.parametrize("remote", [False, True], ids=["local", "url"])
def test_an_export_is_whole_or_absent(trained, tmp_path, monkeypatch, remote):
    base = f"memory://{uuid.uuid4().hex}" if remote else str(tmp_path / "export")
    (source := tmp_path / "notes.txt").write_text("hello")
    first = trained.export_saved_model(base, TOY_RECEIVER, {"docs/notes.txt": source})
    assert files.read(f"{first}/assets.extra/docs/notes.txt") == b"hello"
    write, seen = files.write, []

    def fill_the_disk(path, *chunks):
        seen.append(export_dir.list_exports(base))
        if "signature" in path:
            raise OSError(28, "No space left on device")
        write(path, *chunks)

    monkeypatch.setattr(files, "write", fill_the_disk)
    with pytest.raises(te.ExportError, match="No space left"):
        trained.export_saved_model(base, TOY_RECEIVER)
    assert seen == [[first]] * 3
    assert files.list_names(base) == [files.split(first)[1]]
    assert_same_predictions(te.export.load(base)({"x": toy.X}), predicted(trained, {"x": toy.X}))


def test_damage_and_a_newer_format_are_told_apart(trained, tmp_path):
    path = Path(trained.export_saved_model(tmp_path / "export/a", TOY_RECEIVER))
    with pytest.raises(te.ExportError, match=re.escape(f"Did you mean {path.parent}?")):
        te.export.load(tmp_path)
    (path / "program.pt2").write_bytes((path / "program.pt2").read_bytes()[:-1])
    with pytest.raises(te.ExportError, match=r"damaged: program\.pt2"):
        te.export.load(path)
    write_document(str(path / "signature.json"), "export", 4, {})
    with pytest.raises(te.ExportError, match=r"version 4.*Upgrade"):
        te.export.load(path)


@pytest.mark.parametrize(
    ("task", "writes"), [("chief", True), ("worker", False), ("evaluator", True)]
)
def test_only_the_chief_or_an_evaluator_writes(trained, tmp_path, monkeypatch, task, writes):
    cluster = {"chief": ["127.0.0.1:1"], "worker": ["127.0.0.1:2"]}
    monkeypatch.setenv(
        "TF_CONFIG", json.dumps({"cluster": cluster, "task": {"type": task, "index": 0}})
    )
    path = toy.estimator(trained.model_dir).export_saved_model(tmp_path, TOY_RECEIVER)
    assert [str(made) for made in tmp_path.iterdir()] == ([path] if writes else [])


@pytest.mark.parametrize("name", ["program.pt2", "signature.json", "assets.extra/docs/notes.txt"])
def test_a_changed_or_missing_file_is_noticed_even_among_the_assets(trained, tmp_path, name):
    (source := tmp_path / "notes.txt").write_text("hello")
    path = Path(
        trained.export_saved_model(tmp_path / "e", TOY_RECEIVER, {"docs/notes.txt": source})
    )
    assert export_dir.is_intact(path)
    data = (path / name).read_bytes()
    (path / name).write_bytes(data[:2] + b"?" + data[3:])
    assert not export_dir.is_intact(path)
    with pytest.raises(te.ExportError, match="damaged"):
        te.export.load(path)
    (path / name).unlink()
    assert not export_dir.is_intact(path)
    assert not export_dir.is_intact(tmp_path / "nowhere")


def test_a_newer_folder_without_a_signature_draws_one_warning(trained, tmp_path, caplog):
    older, newer = (trained.export_saved_model(tmp_path, TOY_RECEIVER) for _ in range(2))
    versions = ModelRegistry(str(tmp_path))

    def warnings():
        return [record.message for record in caplog.records if record.levelname == "WARNING"]

    assert not warnings()
    Path(newer, "signature.json").unlink()
    for _ in range(2):
        versions.refresh()
    (message,) = warnings()
    assert f"{newer} has no signature.json" in message
    warn_once.cache_clear()
    assert te.export.load(tmp_path).path == older
    assert warnings() == [message] * 2


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_weights_that_are_not_finite_are_not_exported(value, tmp_path):
    weights = toy.net().state_dict()
    weights["3.bias"][1] = value
    safetensors.torch.save_file(weights, tmp_path / "w.safetensors")
    estimator = toy.estimator(tmp_path / "m", warm_start_from=tmp_path / "w.safetensors")
    with pytest.raises(te.ExportError, match=r"'3\.bias' holds NaN or infinity"):
        estimator.export_saved_model(tmp_path / "e", TOY_RECEIVER)
    assert not export_dir.list_exports(tmp_path / "e")


@pytest.mark.parametrize(
    ("name", "value", "exported"),
    [
        ("running_var", torch.inf, False),
        ("phase", complex("nan"), False),
        ("mask", -torch.inf, True),
    ],
)
def test_only_a_mask_may_hold_infinity_in_an_export(name, value, exported, tmp_path):
    def net():
        model = toy.net()
        model.register_buffer(name, torch.tensor([value]), persistent=False)
        return model

    safetensors.torch.save_file(toy.net().state_dict(), tmp_path / "w.safetensors")
    estimator = toy.estimator(tmp_path / "m", model=net, warm_start_from=tmp_path / "w.safetensors")
    with contextlib.nullcontext() if exported else pytest.raises(te.ExportError, match=name):
        estimator.export_saved_model(tmp_path / "e", TOY_RECEIVER)
    assert len(export_dir.list_exports(tmp_path / "e")) == exported


def regressor(folder, *columns, **features):
    estimator = te.LinearRegressor(columns, folder, optimizer="SGD")
    return estimator.train([(features, [1.0, 2.0])])


def test_a_normalizer_that_would_be_frozen_is_refused_even_before_training(tmp_path):
    column = te.feature_column.numeric_column("x", normalizer_fn=lambda x: x + random.random())
    estimator = regressor(tmp_path, column, x=[1.0, 2.0])
    for attempt in (
        lambda: te.LatestExporter("a").rehearse(estimator),
        lambda: estimator.export_saved_model(tmp_path / "e"),
    ):
        with pytest.raises(te.ExportError, match="normalizer_fn of 'x' cannot be saved"):
            attempt()


def test_normalizers_hold_no_local_path_and_are_tried_at_load(tmp_path):
    column = te.feature_column.numeric_column("x", normalizer_fn=lambda x: x.log1p())
    path = Path(regressor(tmp_path, column, x=[1.0, 2.0]).export_saved_model(tmp_path / "e"))
    name = "encoder/normalizer_0.pt2"
    with zipfile.ZipFile(path / name) as archive:
        assert not any(b"test_export.py" in archive.read(part) for part in archive.namelist())
    (path / name).write_bytes(b"what another version of torch wrote")
    saved = export_dir.read_signature(str(path))
    saved["files"][name] = export_dir.checksum(str(path / name))
    write_document(str(path / "signature.json"), "export", export_dir.FORMAT_VERSION, saved)
    with pytest.raises(te.ExportError, match="cannot be loaded"):
        te.export.load(path)


@pytest.mark.parametrize(
    ("read", "raw_arguments"),
    [(lambda f: f["x3"], 1), (lambda f: f.get("x3"), 20), (lambda f: {**f}["x3"], 20)],
)
def test_the_program_takes_only_the_raw_features_that_it_reads(read, raw_arguments, tmp_path):
    columns = [te.feature_column.numeric_column(f"x{number}") for number in range(20)]
    features = {column.key: torch.rand(2, 1) for column in columns}

    def model_fn(features, mode, model):
        output = model(features) + read(features)
        return te.EstimatorSpec(mode, output, output.sum())

    estimator = toy.estimator(
        tmp_path, None, model_fn, lambda: te.feature_column.LinearModel(columns)
    )
    model = te.export.load(estimator.train([features]).export_saved_model(tmp_path / "e"))
    assert len(model.signature.arguments) == raw_arguments + 1
    np.testing.assert_allclose(model(features)["output"], predicted(estimator, features), 1e-6)


def test_a_listed_example_does_not_round_a_column_of_doubles(tmp_path):
    shift = te.feature_column.Standardize(1.7e9)
    column = te.feature_column.numeric_column("t", dtype="float64", normalizer_fn=shift)
    features = {"t": [1.7e9 + 1.5, 1.7e9 + 3]}
    estimator = regressor(tmp_path, column, **features)
    model = te.export.load(estimator.export_saved_model(tmp_path / "e", raw(features)))
    assert_same_predictions(model(features), predicted(estimator, features))


@pytest.mark.parametrize("version", [1, 2])
def test_each_version_of_the_format_loads_and_serves(version):
    model = te.export.load(STORED / f"version_{version}/export")
    expected = json.loads((STORED / f"version_{version}/logits.json").read_text())
    assert export_dir.read_signature(model.path)["version"] == version
    body = respond_to(model, "predict", json.dumps({"inputs": stored.FEATURES}).encode())
    np.testing.assert_allclose(json.loads(body)["outputs"]["logits"], expected, atol=1e-6)


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_encoder_still_feeds_a_layer_with_its_columns(version, tmp_path):
    (saved,) = (STORED / f"version_{version}/export").glob("*/encoder")
    encoded = te.feature_column.FeatureEncoder.load(saved)(stored.FEATURES)
    only_encoded = {name: value for name, value in encoded.items() if "encoded/" in name}
    estimator = stored.estimator(tmp_path).train(stored.BATCHES)
    assert_same_predictions(
        predicted(estimator, only_encoded), predicted(estimator, stored.FEATURES)
    )


def test_the_first_releases_checkpoint_serves_its_own_columns_only(tmp_path):
    shutil.copytree(STORED / "version_1/run", tmp_path / "run")
    expected = json.loads((STORED / "version_1/logits.json").read_text())
    estimator = stored.estimator(tmp_path / "run")
    np.testing.assert_allclose(predicted(estimator, stored.FEATURES)["logits"], expected, atol=1e-6)
    with pytest.raises(te.CheckpointError, match=r"'linear/a' has rows 0 to 2 .* and rows 0 to 4"):
        stored.estimator(tmp_path / "run", sizes=(5, 3)).load_model()
    assert estimator.train(stored.BATCHES).latest_checkpoint().endswith("ckpt-3")
