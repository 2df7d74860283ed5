"""The answers that TensorFlow 2.15.1 gave.

One thing differs on purpose in every case: `loss` in an evaluation is the mean over all rows, and
not the mean of the batches' losses. `expected_metrics` works it out from the other answers.
And where a metric has nothing to measure, TensorFlow gives 0 or 1, and torchest gives NaN.
"""

import numpy as np
import pytest
import torch

from tests.feature_column import reference
from tests.optim.test_optimizers import cases as optimizer_cases
from tests.optim.test_optimizers import check_against_tensorflow, first_weight
from torchest import canned
from torchest import feature_column as fc
from torchest.core import nest
from torchest.core.errors import InputError
from torchest.core.estimator_spec import ModeKeys
from torchest.estimator.hooks import Hook
from torchest.optim.adagrad import Adagrad

REFERENCE = reference.load("canned.json")
CLOSE = {"rtol": 1e-5, "atol": 1e-5}

_AREAS = ("auc", "auc_precision_recall")
_MEANS = ("accuracy", "accuracy_baseline", "average_loss", "label/mean", "prediction/mean")
UNDEFINED = {
    "head_binary_all_negative": (*_AREAS, "recall"),
    "head_binary_all_positive": _AREAS,
    "head_binary_soft_labels": _AREAS,  # each counts as positive
    "head_binary_zero_weights": (*_AREAS, *_MEANS, "precision", "recall"),
}


def cases(kind):
    found = [case for case in REFERENCE["cases"] if case["kind"] == kind]
    return pytest.mark.parametrize("case", found, ids=lambda case: case["id"])


def in_batches(features, labels, size):
    whole = reference.features(features), reference.feature(labels)
    return [nest.slice_rows(whole, i, i + size) for i in range(0, nest.count_rows(whole), size)]


def expected_metrics(case, features):
    expected = dict(case["expect"]["evaluate"])
    weights = features["w"]["dense"] if "weight_column" in case["kwargs"] else 1
    average = expected.get("average_loss", expected.get("average_loss/h"))
    return {**expected, "loss": average * np.mean(weights)}


def check_predictions(batches, expected):
    assert batches[0].keys() == expected.keys()
    for key, wanted in expected.items():
        found = np.concatenate([batch[key] for batch in batches])
        assert list(found.shape[1:]) == wanted["shape"]
        if wanted["dtype"] == "string":
            assert found.tolist() == wanted["values"]
        else:
            assert found.dtype == wanted["dtype"]
            np.testing.assert_allclose(found, wanted["values"], **CLOSE)


def weights_by_tensorflows_names(model):
    """Views of the model's weights, laid out as the reference has them."""
    found = {}
    for path, layer in model.named_modules():
        if isinstance(layer, (fc.LinearModel, fc.DenseFeatures)):
            kind = "linear/weights" if path == "linear" else "dnn/embedding"
            for name, (parameter, rows) in layer.weight_rows().items():
                found[f"{kind}/{name}"] = layer.get_parameter(parameter).data[rows]
    norms = {"weight": "gamma", "bias": "beta", "running_mean": "moving_mean"}
    for key, value in model.state_dict().items():
        match key.split("."):
            case ["linear", "bias"]:
                found["linear/bias"] = value
            case ["dnn", "batch_norm", number, name]:
                found[f"dnn/batch_norm_{number}/{norms.get(name, 'moving_variance')}"] = value
            case ["dnn", "hidden" | "logits" as layer, *number, name]:
                name = "kernel" if name == "weight" else name
                found[f"dnn/{'_'.join([layer, *number])}/{name}"] = value.t()
    return found


class Recorder(Hook):
    def __init__(self, first_weights=None):
        self.first_weights, self.losses, self.weights = first_weights, [], []

    def begin(self, run):
        self.optimizers = run.optimizers
        if self.first_weights:
            weights = weights_by_tensorflows_names(run.model)
            assert weights.keys() == self.first_weights.keys()
            for name, weight in weights.items():
                weight.copy_(torch.tensor(self.first_weights[name]))

    def after_step(self, run):
        self.losses.append(run.spec.loss.item())
        self.weights.append(
            {k: v.clone() for k, v in weights_by_tensorflows_names(run.model).items()}
        )

    def check_optimizers(self, used):
        assert {part for optimizer in used for part in optimizer["trains"]} == set(self.optimizers)
        for wanted in used:
            optimizer = self.optimizers[wanted["trains"][0]]
            assert type(optimizer).__name__ == wanted["class"]
            for name, value in {**wanted, "lr": wanted["learning_rate"]}.items():
                assert optimizer.defaults.get(name, value) == pytest.approx(value)


def argument(name, value):
    if name.endswith("feature_columns"):
        return [reference.column(column) for column in REFERENCE["columns"][value]]
    if name.endswith("optimizer") and isinstance(value, dict):
        options = dict(value["kwargs"])
        return {"type": value["class"], "lr": options.pop("learning_rate"), **options}
    return value


@cases("model")
def test_estimators_train_evaluate_and_predict_like_tensorflows(case, tmp_path):
    arguments = {name: argument(name, value) for name, value in case["kwargs"].items()}
    estimator = getattr(canned, case["estimator"])(model_dir=tmp_path, **arguments)
    batches = in_batches(REFERENCE["features"], REFERENCE["labels"][case["labels"]], 4)
    recorder, expect = Recorder(case["initial_weights"]), case["expect"]

    estimator.train(batches, [recorder], steps=5, epochs=None)

    recorder.check_optimizers(expect["optimizers_used"])
    np.testing.assert_allclose(recorder.losses, expect["train_loss"], **CLOSE)
    for step in 1, 5:
        for name, values in expect[f"weights_after_{step}"].items():
            np.testing.assert_allclose(
                recorder.weights[step - 1][name], values, **CLOSE, err_msg=name
            )
    expected = expected_metrics(case, REFERENCE["features"])
    assert estimator.evaluate(batches) == pytest.approx(expected, abs=1e-5)
    predictions = list(estimator.predict(batches, yield_single_examples=False))
    check_predictions(predictions, expect["predict"])


@cases("default_optimizer")
def test_default_rates_do_not_depend_on_the_number_of_columns(case, tmp_path):
    keys = [f"x{number}" for number in range(case["numeric_columns"])]
    role = "feature_columns" if case["estimator"] == "LinearRegressor" else "linear_feature_columns"
    columns = {role: [fc.numeric_column(key) for key in keys]}
    recorder = Recorder()
    estimator = getattr(canned, case["estimator"])(model_dir=tmp_path, **columns)
    estimator.train([({key: [1.0] for key in keys}, [1.0])], [recorder])
    recorder.check_optimizers(case["expect"]["optimizers_used"])


@cases("head")
def test_heads_give_tensorflows_metrics_and_predictions(case):
    head = getattr(canned, case["head"])(**case["kwargs"])
    batches = in_batches(case["features"], case["labels"], case["batch_size"])

    def specs(mode):
        return [head.create_estimator_spec(x, mode, x["logits"], y) for x, y in batches]

    if "error" in case:
        with pytest.raises(InputError, match="label"):
            specs(ModeKeys.EVAL)
        return
    first, *others = evaluated = specs(ModeKeys.EVAL)
    found = {"loss": np.mean([spec.loss for spec in evaluated]), "global_step": 0}
    for name, metric in first.eval_metric_ops.items():
        for spec in others:
            metric = metric.merge(spec.eval_metric_ops[name])
        found[name] = metric.result()
    expected = case["expect"]["evaluate"] | dict.fromkeys(UNDEFINED.get(case["id"], ()), np.nan)
    assert found == pytest.approx(expected, abs=1e-5, nan_ok=True)
    predictions = [spec.predictions for spec in specs(ModeKeys.PREDICT)]
    check_predictions(predictions, case["expect"]["predict"])


@optimizer_cases("Adagrad")
@pytest.mark.parametrize("contiguous", [True, False], ids=["fused", "unfused"])
def test_adagrad_takes_tensorflows_steps(case, contiguous):
    weight = first_weight()
    if not contiguous:
        weight.data = weight.data.t().contiguous().t()
    check_against_tensorflow(Adagrad, case, weight)
