import json

import pytest
import torch

import torchest as te
from torchest.cli.job import Job
from torchest.core.errors import ConfigError, InputError
from torchest.data import Dataset, TFRecordWriter, serialize_example

JOB = """\
estimator:
  type: LinearClassifier
  feature_columns:
    - {type: categorical_column_with_hash_bucket, key: shop, hash_bucket_size: 16}
    - {type: numeric_column, key: x}
run: {random_seed: 3}
train:
  input:
    files: day-*.csv
    label: y
    cycle_length: 2
    shuffle_buffer: 8
    batch_size: 4
"""
ROWS = [{"shop": f"00{n % 3}", "x": n / 4, "y": n % 2} for n in range(24)]


def is_small(features, _):
    return features["x"] < 2


def doubled(features, labels):
    return {**features, "x": features["x"] * 2}, labels


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for day in range(3):
        rows = ROWS[day * 8 : day * 8 + 8]
        lines = [",".join(map(str, row.values())) for row in rows]
        (tmp_path / f"day-{day}.csv").write_text("\n".join(["shop,x,y", *lines, ""]))
        (tmp_path / f"day-{day}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        with TFRecordWriter(tmp_path / f"day.tfrecord-0{day}") as writer:
            for row in rows:
                writer.write(serialize_example(row))
    (tmp_path / "job.yaml").write_text(JOB)
    return lambda *keys: Job("job.yaml", ["run.model_dir=a", *(f"train.{key}" for key in keys)])


def seen(job):
    return sorted(x for features, _ in job.train_spec.input_fn() for x in features["x"].tolist())


@pytest.mark.parametrize(
    "keys",
    [
        (),
        ("input.files=[day-0.jsonl, day-1.jsonl, day-2.jsonl]",),
        ("input.files=day.tfrecord-*", "input.features={y: int64}"),
    ],
)
def test_files_train_as_the_same_pipeline_in_python_does(load, keys):
    job = load(*keys)
    job.estimator.train(job.train_spec.input_fn, epochs=2)
    fc = te.feature_column
    columns = [fc.categorical_column_with_hash_bucket("shop", 16), fc.numeric_column("x")]
    written = te.LinearClassifier(columns, "b", config=te.RunConfig(random_seed=3))
    rows = Dataset.from_csv("day-*.csv", label="y", dtypes={"shop": str}, cycle_length=2)
    written.train(rows.shuffle(8).batch(4), epochs=2)
    torch.testing.assert_close(
        job.estimator.load_model().state_dict(), written.load_model().state_dict(), rtol=0, atol=0
    )


@pytest.mark.processes
def test_a_filter_and_a_parallel_map_are_applied(load):
    here = "tests.cli.test_job_input"
    job = load(
        f"input.filter={here}:is_small", f"input.map={here}:doubled", "input.num_parallel_calls=2"
    )
    assert seen(job) == [n / 2 for n in range(8)]


def test_bad_records_are_skipped_only_on_request_and_up_to_a_limit(load, tmp_path):
    with (tmp_path / "day-1.csv").open("a") as file:
        file.write("001,oops,1\n001,2,1,too many\n")
    for keys, message in [((), r"day-1\.csv"), (("input.max_errors=1",), "max_errors is 1")]:
        with pytest.raises(InputError, match=message):
            seen(load(*keys))
    for key in ("input.max_errors=2", "input.ignore_errors=true"):
        assert seen(load(key)) == [row["x"] for row in ROWS]


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("input.shufle_buffer=3", "unknown key. Did you mean 'shuffle_buffer'"),
        ("input.delimeter=x", "Did you mean 'delimiter'"),
        ("input.files=days.csv/part", "do not tell their format"),
        ("input.files={a: 1}", "must be a path or a pattern"),
        ("input.batch_size=0", "batch_size must be"),
        ("input.num_parallel_calls=2", "is for a map"),
        ("input_fn=a:b", "takes the place of input_fn"),
        ("input=", "input_fn: this key is required"),
    ],
)
def test_a_mistake_is_explained_before_any_file_is_read(load, key, message):
    with pytest.raises(ConfigError, match=message):
        _ = load(key).train_spec
