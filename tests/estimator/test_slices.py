"""`slice_by`, against pandas with scikit-learn."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from click.testing import CliRunner
from sklearn import metrics

import torchest as te
from tests.support import toy
from torchest.cli.main import main

CITIES = ["Oslo", "=1+1", "", "São Paulo", "None"]
FEATURES = {
    "x": toy.X,
    "city": [CITIES[n * n % 7 % 5] for n in range(toy.ROWS)],
    "big": torch.tensor([2**60 + n % 2 for n in range(toy.ROWS)]),
    "tags": [["a", "b", "a"][: n % 4] for n in range(toy.ROWS)],
}


def batches():
    return te.data.Dataset.from_tensor_slices((FEATURES, toy.Y)).batch(11)


def model_fn(features, labels, mode, model):
    spec = toy.model_fn(features, labels, mode, model)
    if mode == te.ModeKeys.EVAL:
        classes = model(features["x"]).argmax(-1)
        spec.eval_metric_ops["f1"] = te.metrics.collect(_f1, labels, classes)
    return spec


def _f1(labels, classes):
    return metrics.f1_score(labels, classes, average="macro")


def by_pandas(estimator, name):
    logits = estimator.load_model()(toy.X).detach()
    losses = F.cross_entropy(logits, toy.Y, reduction="none")
    values = [sorted({*v}) if name == "tags" else v for v in np.array(FEATURES[name], object)]
    table = pd.DataFrame({"by": values, "y": toy.Y, "class": logits.argmax(-1), "loss": losses})
    return {
        value or None: {
            "rows": len(own),
            "accuracy": metrics.accuracy_score(own["y"], own["class"]),
            "f1": _f1(own["y"], own["class"]),
            "loss": own["loss"].mean(),
        }
        for value, own in table.explode("by").fillna("").groupby("by")
    }


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"micro_batch_size": 4},
        pytest.param({"eval_distribute": toy.mirrored(3)}, marks=pytest.mark.processes),
    ],
    ids=["alone", "micro-batches", "replicas"],
)
def test_each_value_gets_the_metrics_of_its_rows(tmp_path, settings):
    estimator = toy.estimator(tmp_path, model_fn=model_fn, **settings).train(batches, epochs=3)
    found = estimator.evaluate(batches, slice_by=["city", "big", "tags"])
    slices = found.pop("slices")
    assert found == estimator.evaluate(batches)
    for name, results in slices.items():
        expected = by_pandas(estimator, name)
        assert results.keys() == expected.keys()
        assert results == {value: pytest.approx(own) for value, own in expected.items()}
    assert list(slices["tags"]) == ["a", "b", None]


def test_a_job_file_stores_them_and_prints_them(tmp_path):
    rows = [f"{n % 2},{n % 5},{['007', 'b', ''][n % 3]}" for n in range(30)]
    (tmp_path / "rows.csv").write_text("\n".join(["y,x,shop", *rows]))
    data = f"{{files: {tmp_path}/rows.csv, label: y, batch_size: 8}}"
    (tmp_path / "job.yaml").write_text(f"""
run: {{model_dir: {tmp_path}/run}}
estimator: {{type: LinearClassifier, feature_columns: [{{type: numeric_column, key: x}}]}}
train: {{input: {data}, max_steps: 4}}
eval: {{input: {data}, slice_by: [shop]}}
""")
    first, *again = (
        json.loads(CliRunner().invoke(main, [name, f"{tmp_path}/job.yaml"]).stdout.splitlines()[-1])
        for name in ("run", "run", "evaluate")
    )
    assert {k: v["rows"] for k, v in first["slices"]["shop"].items()} == {
        "007": 10,
        "b": 10,
        "": 10,
    }
    assert "auc" in first["slices"]["shop"]["b"]
    assert again == [first, first]


def test_too_many_slices_an_unknown_feature_and_rows_that_depend_on_others_are_refused(tmp_path):
    def gathers(features, labels, mode, model):
        te.distribute.get_replica_context().all_gather(labels, 0)
        return toy.model_fn(features, labels, mode, model)

    estimator = toy.estimator(tmp_path).train(batches)
    many = [({"x": torch.zeros(1001, 4), "id": torch.arange(1001)}, torch.zeros(1001).long())]
    with pytest.raises(te.InputError, match="more than 1000 slices, of which 'id' has 1001"):
        estimator.evaluate(many, slice_by="id")
    with pytest.raises(te.InputError, match="Did you mean 'city'"):
        estimator.evaluate(batches, slice_by="citty")
    with pytest.raises(te.ConfigError, match="model_fn gathers"):
        toy.estimator(tmp_path, model_fn=gathers).evaluate(batches, slice_by="city")


def test_a_slice_is_under_the_value_that_was_written(tmp_path):
    is_odd = torch.arange(toy.ROWS) % 2 == 1
    features = {"x": toy.X, "odd": is_odd, "rate": torch.where(is_odd, 0.1, 0.3)}
    estimator = toy.estimator(tmp_path).train(batches)
    slices = estimator.evaluate([(features, toy.Y)], slice_by=["odd", "rate"])["slices"]
    assert list(map(str, slices["odd"])) == ["False", "True"]
    assert slices["rate"] == {0.1: slices["odd"][True], 0.3: slices["odd"][False]}
