import pytest
import torch

import torchest as te
from torchest.cli.job import Job

JOB = """\
estimator:
  type: DNNLinearCombinedEstimator
  head: {type: MultiClassHead, n_classes: 3, label_vocabulary: [01, 02, x]}
  linear_optimizer: {call: torch.optim:SGD, lr: 0.5}
  linear_feature_columns:
    - &shop {type: categorical_column_with_vocabulary_list, key: 7, vocabulary_list: [007, a]}
    - type: crossed_column
      keys: [*shop, city]
      hash_bucket_size: 9
  dnn_optimizer: {type: Adam, lr: 0.1}
  dnn_activation_fn: tanh
  dnn_hidden_units: [3]
  dnn_feature_columns:
    - {type: numeric_column, key: x, normalizer_fn: {type: Standardize, mean: 1, stddev: 2}}
    - {type: numeric_column, key: y, normalizer_fn: "torch:log1p"}
    - type: shared_embeddings
      dimension: 2
      categorical_columns:
        - *shop
        - {type: categorical_column_with_hash_bucket, key: city, hash_bucket_size: 2}
run: {random_seed: 3}
train:
  input_fn: tests.cli.test_job_canned:input_fn
"""


def input_fn():
    features = {"7": ["007", "a", "7"], "city": ["u", "v", "u"], "x": [1, 2, 3], "y": [0, 4, 9]}
    return [(features, ["01", "x", "02"])] * 3


def estimator_from(tmp_path, *overrides, text=JOB):
    (tmp_path / "job.yaml").write_text(text)
    return Job(str(tmp_path / "job.yaml"), [f"run.model_dir={tmp_path}/a", *overrides]).estimator


def test_a_job_file_builds_the_estimator_that_python_builds(tmp_path):
    fc = te.feature_column
    shop = fc.categorical_column_with_vocabulary_list("7", ["007", "a"])
    written = te.DNNLinearCombinedEstimator(
        te.MultiClassHead(3, label_vocabulary=["01", "02", "x"]),
        tmp_path / "b",
        linear_feature_columns=[shop, fc.crossed_column([shop, "city"], 9)],
        linear_optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.5),
        dnn_feature_columns=[
            fc.numeric_column("x", normalizer_fn=lambda x: (x - 1) / 2),
            fc.numeric_column("y", normalizer_fn=torch.log1p),
            *fc.shared_embeddings([shop, fc.categorical_column_with_hash_bucket("city", 2)], 2),
        ],
        dnn_optimizer={"type": "Adam", "lr": 0.1},
        dnn_hidden_units=[3],
        dnn_activation_fn=torch.tanh,
        config=te.RunConfig(random_seed=3),
    )
    models = [each.train(input_fn).load_model() for each in (estimator_from(tmp_path), written)]
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        (
            "CombinedEstimator",
            "CombinedEstimater",
            ":2: .*Did you mean 'DNNLinearCombinedEstimator'",
        ),
        ("  type: DNNLinearCombinedEstimator\n", "", "estimator.type: this key is required"),
        ("crossed_column", "cross_column", ":7: .*Did you mean 'crossed_column'"),
        ("hash_bucket_size: 9", "hash_buckets: 9", ":9: .*Did you mean 'hash_bucket_size'"),
        ("hash_bucket_size: 9", "hash_bucket_size: 0", ":9: .*whole number of 1 or more"),
        ("      dimension: 2\n", "", ":16: .*dimension: this key is required"),
        ("stddev: 2", "stddev: 0", ":14: .*above 0"),
        ("torch:log1p", "torch:logg1p", ":15: .*Did you mean 'log1p'"),
        ("dnn_activation_fn: tanh", "batch_norm: no", ":11: .*true or false"),
        ("dnn_activation_fn: tanh", "model_dir: x", ":11: .*in the section 'run'"),
        ("lr: 0.1", "lr: fast", ":10: .*lr must be a number"),
    ],
)
def test_a_mistake_is_reported_with_its_line(tmp_path, right, wrong, message):
    with pytest.raises(te.ConfigError, match=message):
        estimator_from(tmp_path, text=JOB.replace(right, wrong))


def test_an_override_reaches_into_a_column(tmp_path):
    estimator = estimator_from(tmp_path, "estimator.linear_feature_columns.1.hash_bucket_size=20")
    table = estimator.train(input_fn).get_variable_value("linear.table.weight")
    assert table.shape == (2 + 20 + 1, 3)


def test_a_column_with_a_function_may_be_repeated_by_an_alias(tmp_path):
    column = '&y {type: numeric_column, key: y, normalizer_fn: {call: "torch:clamp", max: 4}}'
    text = JOB.replace("    - &shop", f"    - {column}\n    - &shop")
    text = text.replace('{type: numeric_column, key: y, normalizer_fn: "torch:log1p"}', "*y")
    estimator = estimator_from(tmp_path, text=text).train(input_fn)
    features = {"7": ["a"] * 3, "city": ["u"] * 3, "x": [1] * 3, "y": [0, 4, 9]}
    low, limit, above = (row["logits"].tolist() for row in estimator.predict(lambda: [features]))
    assert low != limit == above


def test_a_merge_keeps_the_spelling_and_the_line_of_a_value(tmp_path):
    text = JOB.replace("        - *shop\n", "        - {<<: *shop, key: city}\n").replace(
        "key: city, hash", "key: town, hash"
    )
    (tmp_path / "job.yaml").write_text(text)
    job = Job(str(tmp_path / "job.yaml"), [f"run.model_dir={tmp_path}/a"])
    assert job.estimator is not None
    merged = "estimator", "dnn_feature_columns", 2, "categorical_columns", 0, "vocabulary_list"
    column = job._document.data["estimator"]["dnn_feature_columns"][2]["categorical_columns"][0]
    assert column["vocabulary_list"] == ["007", "a"]
    assert job._document.origin(merged).endswith("job.yaml:6")
