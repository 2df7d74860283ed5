"""What `torchest predict` copies, where it writes, and in which format."""

import base64
import csv
import io
import json
import os
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import torchest as te
from tests.cli.test_trained_job import refusal, torchest, write_job
from torchest.cli.job import Job
from torchest.cli.main import main

JOB = """\
estimator:
  type: LinearClassifier
  feature_columns:
    - {type: numeric_column, key: amount, default_value: 2.0}
    - {type: crossed_column, keys: [code, zip], hash_bucket_size: 1000}
run: {model_dir: FOLDER, random_seed: 0}
train: {input_fn: "tests.cli.test_predict:sales", epochs: 2}
"""
FEATURES = {"amount": [1.5, 2.0], "code": ["10", "20"], "zip": [75001, 10115]}
CSV = "amount,code,zip\n1.5,10,75001\n2,20,10115\n"


def sales():
    return [(FEATURES, [0, 1])]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    path = write_job(tmp_path_factory.mktemp("sales"), JOB)
    Job(str(path)).estimator.train(sales, steps=2)
    return path


@pytest.fixture(scope="module")
def scores(job):
    rows = Job(str(job)).estimator.predict(lambda: [FEATURES])
    return pytest.approx([row["logistic"].item() for row in rows], rel=1e-6)


@pytest.fixture
def source(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.csv").write_text(CSV)
    return tmp_path / "in/a.csv"


def json_rows(*arguments):
    lines = torchest("predict", *arguments, "--key", "logistic").splitlines()
    return [json.loads(line, parse_float=Decimal) for line in lines]


def scores_in(rows):
    return [float(row["logistic"][0]) for row in rows]


def kept_cells(name, *arguments):
    text = torchest("predict", *arguments, "--keep", name, "--key", "logistic", "--format", "csv")
    return [row[name] for row in csv.DictReader(io.StringIO(text, newline=""))]


def test_a_kept_feature_is_the_cell_and_not_what_the_model_read(job, source):
    cells = ["19999999.99", "1.10", "", "1e3", "-0.50"]
    source.write_text("amount,code,zip\n" + "".join(f"{cell},10,75001\n" for cell in cells))
    assert kept_cells("amount", job, source, "--batch-size", 2) == cells
    found = [row["amount"] for row in json_rows(job, source, "--keep", "amount")]
    assert found == [Decimal(cell) if cell else None for cell in cells]


@pytest.mark.parametrize(
    ("values", "cells"),
    [
        (pa.array([19999999.99, 0.1]), ["19999999.99", "0.1"]),
        (pa.array([2**63 + 1, None], pa.uint64()), [str(2**63 + 1), ""]),
        (pa.array([Decimal("1.10"), Decimal(10**25)]), ["1.10", f"{10**25}.00"]),
        (pa.array(["007", "a\rb"]), ["007", "a\rb"]),
        (pa.array([[1], [2, 3]]), ["[1]", "[2, 3]"]),
    ],
    ids=["double", "unsigned", "decimal", "text", "lists"],
)
def test_a_kept_parquet_column_keeps_its_values_and_its_type(job, tmp_path, values, cells):
    pq.write_table(pa.table({**FEATURES, "id": values}), source := tmp_path / "in.parquet")
    assert kept_cells("id", job, source) == cells
    torchest("predict", job, source, "--keep", "id", "-o", tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet")["id"].combine_chunks().equals(values)


def test_binary_ids_stay_distinct(job, tmp_path):
    ids = [b"\xff\x01", b"\xfe\x01"]
    pq.write_table(pa.table({**FEATURES, "id": ids}), source := tmp_path / "in.parquet")
    rows = json_rows(job, source, "--keep", "id")
    assert [base64.b64decode(row["id"]["b64"]) for row in rows] == ids


@pytest.mark.parametrize("ids", [[2**60 + 1, 7], ["a", "é"], [[1, 2], [3]]])
def test_a_kept_feature_of_an_example_has_the_type_that_it_is_stored_in(job, scores, tmp_path, ids):
    with te.data.TFRecordWriter(source := tmp_path / "part-00000") as writer:
        for row in pa.table({**FEATURES, "id": ids}).to_pylist():
            writer.write(te.data.serialize_example(row))
    assert "--input-format" in refusal("predict", job, source)
    rows = json_rows(job, source, "--input-format", "tfrecord", "--keep", "id")
    assert ([row["id"] for row in rows], scores_in(rows)) == (ids, scores)


@pytest.mark.parametrize("added", ["1,x,1", "1,007,1", "1,10,01234", "1,10,", "1,10,7.0", ",,1"])
def test_a_rows_score_does_not_depend_on_another_row(job, scores, source, added):
    source.write_text(f"{CSV}{added}\n")
    assert scores_in(json_rows(job, source))[:2] == scores


def test_a_cell_that_is_not_of_the_type_of_training_is_refused(job, source):
    source.write_text("amount,code,zip\n1,10,SW1A\n")
    assert "'zip'" in refusal("predict", job, source)


def test_a_row_that_gets_no_prediction_is_named(job, source):
    source.write_text(CSV.replace("\n2,", "\n,,\n2,"))
    result = CliRunner().invoke(main, ["predict", str(job), str(source)])
    assert len(result.stdout.splitlines()) == 2
    assert "a.csv, line 3: this row is empty" in result.stderr
    assert len(json_rows(job, source, "--read", "skip_blank_rows=false")) == 3


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (CSV.replace(",", "\x01"), ["delimiter=\\x01"]),
        (CSV.replace(",", "::"), ["delimiter=::"]),
        ('amount\tcode\tzip\tt\n1.5\t10\t75001\t"a\n2\t20\t10115\tb"\n', ["quote=None"]),
    ],
)
def test_the_readers_options_can_be_typed_in_a_shell(job, scores, source, content, options):
    source.write_text(content)
    assert scores_in(json_rows(job, source, *(f"--read={one}" for one in options))) == scores


@pytest.mark.parametrize("file", ["in", "in/*.csv", "in/a.csv", "link.csv"])
@pytest.mark.parametrize("output", ["in/a.csv", "in/../in/a.csv", "link.csv", "folder/a.csv"])
def test_no_input_is_overwritten(job, source, tmp_path, file, output):
    (tmp_path / "link.csv").symlink_to(source)
    (tmp_path / "folder").symlink_to(source.parent)
    error = refusal("predict", job, tmp_path / file, "-o", tmp_path / output)
    assert "would replace the input" in error
    assert source.read_text() == CSV


def test_the_job_file_is_not_overwritten(job, source):
    assert "would replace the input" in refusal("predict", job, source, "-o", job)


def test_a_pipe_is_written_to_and_not_replaced(job, source, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        torchest("predict", job, source, "--key", "logistic", "-o", pipe)
        assert len(reader.read().splitlines()) == 2
    assert pipe.is_fifo()


def test_a_formula_stays_text_in_csv_only(job, tmp_path):
    formulas, others = ["=1+1", "+A1", "-A1", "@SUM(A1)", "\t=1", " =1"], ["-5", "+1.5", "a=b"]
    rows = [{"amount": 1, "code": "10", "zip": 1, "=t": text} for text in formulas + others]
    pq.write_table(pa.Table.from_pylist(rows), source := tmp_path / "in.parquet")
    arguments = ["predict", str(job), str(source), "--keep", "=t", "--format", "csv"]
    result = CliRunner().invoke(main, arguments)
    cells = [row[0] for row in csv.reader(io.StringIO(result.stdout))]
    assert cells == ["'" + text for text in ["=t", *formulas]] + others
    assert "7 cells start like a formula" in result.stderr
    assert kept_cells("=t", job, source, "--raw-cells") == formulas + others
    assert [row["=t"] for row in json_rows(job, source, "--keep", "=t")] == formulas + others


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("out.parquet", pd.read_parquet),
        ("out.csv.gz", pd.read_csv),
        ("OUT.CSV", pd.read_csv),
        ("out.csv.xz", pd.read_csv),
        ("out.tsv", pd.read_table),
        ("out.jsonl.bz2", lambda path: pd.read_json(path, lines=True)),
    ],
)
def test_the_output_is_what_its_name_says(job, scores, source, tmp_path, name, read):
    torchest("predict", job, source, "--keep", "zip", "--key", "logistic", "-o", tmp_path / name)
    frame = read(tmp_path / name).explode("logistic")
    assert (list(map(int, frame["zip"])), list(frame["logistic"])) == (FEATURES["zip"], scores)


@pytest.mark.parametrize("name", ["out.xlsx", "out.csv.zip", "out.npy", "out.tfrecord.gz"])
def test_a_format_that_is_not_written_is_refused(job, source, tmp_path, name):
    assert "are not written" in refusal("predict", job, source, "-o", tmp_path / name)
    assert not (tmp_path / name).exists()


def test_an_output_that_is_a_link_is_written_through(job, source, tmp_path):
    (target := tmp_path / "old.jsonl").write_text("old\n")
    (link := tmp_path / "latest.jsonl").symlink_to(target)
    torchest("predict", job, source, "-o", link)
    assert link.is_symlink()
    assert len(target.read_text().splitlines()) == 2
    assert target.stat().st_mode == source.stat().st_mode


def test_a_failure_leaves_the_old_output_and_nothing_else(job, source, tmp_path):
    (output := tmp_path / "out/a.csv").parent.mkdir()
    output.write_text("old")
    refusal("predict", job, source, "--key", "absent", "-o", output)
    assert (os.listdir(output.parent), output.read_text()) == (["a.csv"], "old")


def test_the_output_may_be_a_url(job, source, tmp_path):
    torchest("predict", job, source, "-o", url := f"memory://{tmp_path}/out.csv.gz")
    assert len(pd.read_csv(url)) == 2


@pytest.mark.parametrize(
    ("name", "options"), [("a.jsonl", []), ("a.ndjson", []), ("a.txt", ["--input-format", "jsonl"])]
)
@pytest.mark.parametrize("ids", [[2**62 + 1, None], [2**70 + 1, 1], ["007", "x"], [[1], []]])
def test_json_lines_are_scored_and_keep_their_ids(job, scores, tmp_path, name, options, ids):
    rows = [{"amount": 1.5, "code": "10", "zip": 75001}, {"code": "20", "zip": 10115}]
    lines = (json.dumps(row | {"id": own}) for row, own in zip(rows, ids, strict=True))
    (source := tmp_path / name).write_text("\n".join(lines))
    found = json_rows(job, source, "--keep", "id", "--keep", "amount", *options)
    assert [float(row["logistic"][0]) for row in found] == scores
    assert [(row["id"], row["amount"]) for row in found] == [(ids[0], 1.5), (ids[1], None)]


def test_a_kept_key_that_json_lines_lack_is_refused(job, tmp_path):
    (source := tmp_path / "a.jsonl").write_text('{"code": "10", "zip": 1, "ident": 1}\n')
    assert "Did you mean 'ident'" in refusal("predict", job, source, "--keep", "iden")


def test_predict_does_not_mix_the_rows_of_its_files(job, source):
    assert "--read takes" in refusal("predict", job, source, "--read", "cycle_length=2")
