"""`torchest predict` with an export, under torchrun and across a kill."""

import gzip
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import torchest as te
from torchest.cli import predict_parts, predictors
from torchest.cli.main import main

fc, ROWS = te.feature_column, 103
TABLE = pd.DataFrame(
    {
        "id": [f"{n:04d}" for n in range(ROWS)],
        "zip": [f"0{n % 7}" for n in range(ROWS)],
        "item": 2**60 + np.arange(ROWS) % 5,
        "x": np.linspace(-1, 1, ROWS, dtype=np.float32),
    }
)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A folder of exports, and what the estimator itself predicts."""
    folder = tmp_path_factory.mktemp("trained")
    columns = [
        fc.categorical_column_with_hash_bucket("zip", 50),
        fc.categorical_column_with_dynamic_ids("item", "int64"),
        fc.numeric_column("x"),
    ]
    features = {name: TABLE[name].to_numpy() for name in TABLE}
    estimator = te.LinearRegressor(columns, folder / "run")
    estimator.train([(features, np.arange(ROWS, dtype=np.float32))], epochs=3)
    estimator.export_saved_model(folder / "exports")
    return str(folder / "exports"), [row["predictions"][0] for row in estimator.predict([features])]


@pytest.fixture
def rows(tmp_path):
    TABLE.to_csv(tmp_path / "rows.csv", index=False)
    return str(tmp_path / "rows.csv")


def predict(*arguments):
    given = ["predict", *map(str, arguments), "--keep", "id", "--batch-size", "10"]
    return CliRunner().invoke(main, given)


def check(path, expected):
    name = path.name
    if "parquet" in name:
        found = pd.read_parquet(path)
    elif "jsonl" in name:
        found = pd.read_json(path, lines=True, dtype={"id": str})
    else:
        found = pd.read_csv(path, dtype={"id": str})
    assert found["id"].tolist() == TABLE["id"].tolist()
    np.testing.assert_allclose(np.ravel(found["predictions"].tolist()), expected, rtol=1e-5)


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet", "tfrecord"])
def test_an_export_scores_each_kind_of_file_in_the_types_it_was_trained_on(tmp_path, trained, kind):
    path = tmp_path / f"rows.{kind}"
    if kind == "tfrecord":
        with te.data.TFRecordWriter(path) as writer:
            for row in TABLE.to_dict("records"):
                writer.write(te.data.serialize_example(row))
    elif kind == "jsonl":
        TABLE.to_json(path, orient="records", lines=True)
    else:
        getattr(TABLE, f"to_{kind}")(path, index=False)
    result = predict(trained[0], path, "-o", tmp_path / "out.csv")
    assert result.exit_code == 0, result.output
    check(tmp_path / "out.csv", trained[1])


def test_inspect_shows_what_an_export_takes_and_gives(trained):
    found = json.loads(CliRunner().invoke(main, ["inspect", trained[0], "--json"]).stdout)
    assert {row["name"]: row["dtype"] for row in found["inputs"]}["item"] == "int64"
    assert "predictions" in [row["name"] for row in found["outputs"]]
    assert found["exports"][0]["step"] == 3


@pytest.fixture
def scored(monkeypatch):
    """The batches that have been scored. The seventh is fatal, and each is a part."""
    calls, real = [], predictors._ExportPredictor.__call__

    def call(self, features):
        calls.append(len(features["x"]))
        if len(calls) == 7:
            raise KeyboardInterrupt
        return real(self, features)

    monkeypatch.setattr(predict_parts, "_LONGEST_SECS", -1)
    monkeypatch.setattr(predictors._ExportPredictor, "__call__", call)
    return calls


@pytest.mark.parametrize("name", ["out.csv", "out.csv.gz", "out.jsonl.xz", "out.parquet"])
def test_a_run_that_was_killed_goes_on_and_shows_nothing_before(
    tmp_path, trained, rows, scored, name
):
    assert predict(trained[0], rows, "-o", tmp_path / name).exit_code == 130
    assert [path.name for path in tmp_path.iterdir() if path.name[0] != "."] == ["rows.csv"]
    assert predict(trained[0], rows, "-o", tmp_path / name).exit_code == 0
    assert sum(scored) == ROWS + 10
    check(tmp_path / name, trained[1])
    assert {path.name for path in tmp_path.iterdir()} == {"rows.csv", name}
    if name.endswith(".gz"):
        assert gzip.decompress((tmp_path / name).read_bytes()).count(b"predictions") == 1


def test_the_parts_of_another_input_are_not_used(tmp_path, trained, rows, scored):
    TABLE[::-1].to_csv(rows, index=False)
    predict(trained[0], rows, "-o", tmp_path / "out.csv")
    TABLE.to_csv(rows, index=False)
    assert "Starting anew" in predict(trained[0], rows, "-o", tmp_path / "out.csv").stderr
    check(tmp_path / "out.csv", trained[1])


@pytest.mark.processes
def test_under_torchrun_each_row_is_written_once_and_in_order(tmp_path, trained, rows):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    arguments = ["-m", "torchest", "predict", trained[0], rows, "--keep=id", "--batch-size=10"]
    done = subprocess.run([*launcher, *arguments], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    (tmp_path / "out.jsonl").write_text(done.stdout)
    check(tmp_path / "out.jsonl", trained[1])


def test_what_only_a_job_file_takes_is_refused_for_an_export(trained, rows):
    assert "is for a job file" in predict(trained[0], rows, "--checkpoint", "best").stderr
