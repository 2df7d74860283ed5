"""The commands that use a trained job."""

import csv
import json
import logging
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from click.testing import CliRunner

import torchest as te
from tests.export.models import assert_same_predictions, predicted
from tests.support import toy
from tests.support.serving import Server
from torchest.cli.job import Job
from torchest.cli.main import main
from torchest.examples import census

CENSUS_JOB = Path(__file__).parents[2] / "configs" / "census.yaml"
CENSUS_DIR = os.environ.get("TORCHEST_CENSUS_DIR")
SHOPS = """\
estimator:
  type: LinearClassifier
  feature_columns:
    - {type: numeric_column, key: price, default_value: 2.0}
    - {type: categorical_column_with_vocabulary_list, key: zip, vocabulary_list: ["10", "20"]}
    - {type: crossed_column, keys: [zip, floor], hash_bucket_size: 50}
run: {model_dir: FOLDER, random_seed: 0, save_checkpoints_steps: 2}
train: {input_fn: "tests.cli.test_trained_job:shops", epochs: 4}
eval:
  input_fn: tests.cli.test_trained_job:shops
  exporters: [{type: LatestExporter, exports_to_keep: 1}]
"""
TOY = """\
estimator:
  model_fn: tests.support.toy:model_fn
  model: tests.support.toy:net
  optimizer: tests.support.toy:sgd
run: {model_dir: FOLDER}
train: {input_fn: "tests.support.toy:batches"}
"""
FEATURES = {"price": [1.5, 2.0, 0.25], "zip": ["10", "20", "10"], "floor": [1, 2, 3]}


def shops():
    return [(FEATURES, [0, 1, 1])]


@pytest.fixture(autouse=True)
def _log_as_it_was(monkeypatch):
    for name in ("handlers", "propagate", "level"):
        logger = logging.getLogger("torchest")
        monkeypatch.setattr(logger, name, getattr(logger, name))


def torchest(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    return result.stdout


def refusal(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == 1
    assert "Traceback" not in result.output
    return result.stderr


def write_job(folder, text):
    (folder / "job.yaml").write_text(text.replace("FOLDER", str(folder / "model")))
    return folder / "job.yaml"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    job = Job(str(path := write_job(tmp_path_factory.mktemp("shops"), SHOPS)))
    te.train_and_evaluate(job.estimator, job.train_spec, job.eval_spec)
    return path


@pytest.fixture(scope="module")
def expected(job):
    return predicted(Job(str(job)).estimator, FEATURES)


def test_evaluate_and_inspect_show_what_the_job_did(job):
    model_dir = job.parent / "model"
    found = json.loads(
        torchest("evaluate", job, "eval.name=again", "--checkpoint", model_dir / "model.ckpt-2")
    )
    assert found["global_step"] == 2
    assert found["loss"] == pytest.approx(dict(toy.curves(model_dir / "eval")["loss"])[2])
    report = json.loads(torchest("inspect", model_dir, "--json"))
    assert [row["step"] for row in report["checkpoints"]] == toy.saved_steps(model_dir)
    assert {row["name"]: row["shape"] for row in report["variables"]}["linear.bias"] == [1]
    assert [(row["name"], row["step"]) for row in report["evaluations"]] == [
        ("eval", 2),
        ("eval", 4),
        ("eval_again", 2),
    ]
    assert [(row["name"], row["step"]) for row in report["exports"]] == [("latest", 4)]
    assert report["exports"][0]["path"] in torchest("inspect", model_dir)
    assert "holds no checkpoint" in refusal("inspect", model_dir / "nothing")
    assert "its parent" in refusal("inspect", model_dir / "model.ckpt-4")


def test_predict_reads_csv_in_the_models_types_and_keeps_ids(job, expected, tmp_path):
    (tmp_path / "in.csv").write_text("Id;Zip;Price;Floor\n01;10;1,5;1\n02;20;;2\n03;10;0,25;3\n")
    options = "--keep", "id", "--key", "probabilities", "--key", "classes", "--batch-size", 2
    torchest("predict", job, tmp_path / "in.csv", "-o", tmp_path / "out.csv", *options)
    header, *rows = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert header == ["id", "probabilities_0", "probabilities_1", "classes"]
    assert [row[0] for row in rows] == ["01", "02", "03"]
    np.testing.assert_allclose(
        np.float32([row[1:3] for row in rows]), expected["probabilities"], rtol=1e-6
    )


def test_predict_writes_json_lines_from_parquet_and_from_csv_without_a_header(
    job, expected, tmp_path
):
    pyarrow.parquet.write_table(pa.table(FEATURES), tmp_path / "in.parquet")
    (tmp_path / "in.csv").write_text("1.5,10,1\n2,20,2\n0.25,10,3\n")
    for name, *options in ["in.parquet"], ["in.csv", "--read", "column_names=[price,zip,floor]"]:
        rows = list(
            map(json.loads, torchest("predict", job, tmp_path / name, *options).splitlines())
        )
        assert_same_predictions({key: [row[key] for row in rows] for key in rows[0]}, expected)


def test_predict_warns_of_rows_that_came_out_as_nan(job, tmp_path):
    (source := tmp_path / "in.csv").write_text("price,zip,floor\n1,10,1\n1,10,1\n,10,1\n")
    options = "--batch-size", "2", "--read", "defaults={price: .nan}"
    result = CliRunner().invoke(main, ["predict", str(job), str(source), *options])
    assert "1 of 3 rows have NaN in their output; the first is row 3" in result.stderr


def test_a_failed_predict_leaves_the_old_output_alone(job, tmp_path):
    (source := tmp_path / "in.csv").write_text("price,zip,floor\n1,10,1\n")
    (output := tmp_path / "out.csv").write_text("old")
    assert "Did you mean 'logits'" in refusal(
        "predict", job, source, "-o", output, "--key", "logit"
    )
    assert "would replace the input" in refusal("predict", job, source, "-o", source)
    assert output.read_text() == "old"


def test_export_takes_features_like_the_jobs_input(tmp_path):
    path = write_job(tmp_path, TOY)
    assert "There is no checkpoint" in refusal("export", path)
    torchest("run", path)
    model, features = te.export.load(torchest("export", path).strip()), {"x": toy.X, "id": toy.IDS}
    assert_same_predictions(model(features), predicted(Job(str(path)).estimator, features))


@pytest.mark.parametrize(
    ("exporter", "message"),
    [
        ("BestExportr", "Did you mean 'BestExporter'"),
        ("{type: BestExporter, metrics: auc}", "Did you mean 'metric'"),
        ("{type: BestExporter, metric: auc}", "needs a mode"),
        ("{type: FinalExporter, metric: auc}", "metric is no argument of a FinalExporter"),
        ("nowhere:exporter", "no module 'nowhere'"),
    ],
)
def test_a_mistake_in_an_exporter_names_its_line(tmp_path, exporter, message):
    path = write_job(
        tmp_path, SHOPS.replace("{type: LatestExporter, exports_to_keep: 1}", exporter)
    )
    error = refusal("run", path)
    assert message in error
    assert "job.yaml:11" in error


@pytest.mark.processes
@pytest.mark.skipif(not CENSUS_DIR, reason="TORCHEST_CENSUS_DIR does not name the census files")
def test_census_goes_from_run_to_an_http_prediction(tmp_path, cluster):
    overrides = f"estimator.params.data_dir={CENSUS_DIR}", f"run.model_dir={tmp_path / 'model'}"
    torchest("run", CENSUS_JOB, *overrides, "train.max_steps=200")
    estimator = Job(str(CENSUS_JOB), overrides).estimator
    features, _ = next(iter(census.input_fn(te.ModeKeys.EVAL, estimator.params)))
    expected = predicted(estimator, features)
    shutil.move(tmp_path / "model/export/best", tmp_path / "census")
    shutil.rmtree(tmp_path / "model")

    server = Server(cluster(), tmp_path / "census")
    names = server.ask("/metadata")["metadata"]["signature_def"]["signature_def"]
    inputs = {name: features[name].tolist() for name in names["serving_default"]["inputs"]}
    assert_same_predictions(server.ask(":predict", {"inputs": inputs})["outputs"], expected)
