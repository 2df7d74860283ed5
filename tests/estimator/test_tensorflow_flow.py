"""The flow of train, evaluate and predict, against what tf.estimator did with the same model."""

import itertools
import re

import numpy as np
import pytest
import torch
from torch import nn

import torchest as te
from tests.support import toy
from tests.support.reference import each_case

ERRORS = {
    "ValueError": ValueError,
    "TypeError": TypeError,
    "NotFoundError": te.NotFoundError,
    "NanLossDuringTrainingError": te.NanLossDuringTrainingError,
}
X = torch.arange(1.0, 6.0)


class Line(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(()))


def model_fn(features, labels, mode, params, model, global_step):
    x = features["x"]
    y = model.w * x
    if mode == te.ModeKeys.PREDICT:
        total = {"total": y.sum()[None]} if params.get("total") else {}
        return te.EstimatorSpec(mode, y if params.get("bare") else {"y": y, "x": x, **total})
    loss = (y - labels).square().mean()
    if global_step >= params.get("nan_at", np.inf):
        loss = loss + float(params["bad"])
    if mode == te.ModeKeys.TRAIN:
        te.summary.scalar("custom", model.w)
    names = {"mean_x", params.get("metric", "mean_x")}
    return te.EstimatorSpec(mode, loss=loss, eval_metric_ops={n: te.metrics.mean(x) for n in names})


def data(repeat):
    return te.data.Dataset.from_tensor_slices(({"x": X}, 2 * X)).batch(2).repeat(repeat)


def build(folder, params, **config):
    lr = params.get("lr", 0.01)
    return te.Estimator(
        model_fn,
        folder,
        te.RunConfig(**config),
        params,
        model=Line,
        optimizer=lambda model: torch.optim.SGD(model.parameters(), abs(lr), maximize=lr < 0),
    )


def mean_over_rows(w):
    """TensorFlow reports the mean of the batches' means. The mean over rows is this."""
    return float(((w - 2) * X).square().mean())


def assert_events(folder, expected):
    found = toy.curves(folder) if folder.exists() else {}
    for own in ("learning_rate", "input_wait"):
        found.pop(own, None)
    assert found.keys() == expected.keys()
    for tag, points in expected.items():
        assert [step for step, _ in found[tag]] == [step for step, _ in points]
        if tag != "global_step/sec":
            wanted = pytest.approx([value for _, value in points], rel=1e-4)
            assert [value for _, value in found[tag]] == wanted


class SavedAt(te.CheckpointSaverListener):
    def __init__(self):
        self.steps = []

    def after_save(self, run, global_step):
        self.steps.append(global_step)


@each_case("estimator_flow", "train")
def test_training(case, tmp_path):
    expected = case["expect"]
    if case["id"] in ("nan_loss", "infinite_loss"):  # either raises, before its step is saved
        state = 'model_checkpoint_path: "model.ckpt-2"\n' + "".join(
            f'all_model_checkpoint_paths: "model.ckpt-{step}"\n' for step in (0, 2)
        )
        after = {"input_fn_calls": 1, "saved_at": [0, 2], "on_disk": [0, 2], "global_step": 2}
        after |= {"w": 0.575, "error": "NanLossDuringTrainingError"}
        expected = {**expected, "after_each_call": [after], "checkpoint_file": state}
    estimator = build(tmp_path, case["params"], **case["config"])
    for arguments, after in zip(case["calls"], expected["after_each_call"], strict=True):
        listener, calls = SavedAt(), []

        def input_fn(calls=calls):
            calls.append(1)
            return data(case["repeat"])

        if "error" in after:
            with pytest.raises(ERRORS[after["error"]]):
                estimator.train(input_fn, saving_listeners=[listener], **arguments)
        else:
            assert estimator.train(input_fn, saving_listeners=[listener], **arguments) is estimator
        assert len(calls) == after["input_fn_calls"]
        assert listener.steps == after["saved_at"]
        assert toy.saved_steps(tmp_path) == after["on_disk"]
        if after["global_step"] is not None:
            assert estimator.get_variable_value("global_step") == after["global_step"]
            assert estimator.get_variable_value("w") == pytest.approx(after["w"], rel=1e-5)
    state = tmp_path / "checkpoint"
    assert (state.read_text() if state.exists() else None) == expected["checkpoint_file"]
    assert_events(tmp_path, expected["events"])


def call(estimator, case, folder):
    method, arguments = getattr(estimator, case["method"]), dict(case["kwargs"])
    if "checkpoint_path" in arguments:
        arguments["checkpoint_path"] = folder / arguments["checkpoint_path"]
    if case["method"] == "export_saved_model":
        receiver = te.export.build_raw_serving_input_receiver_fn({"x": X})
        return method(folder / "export", receiver)
    if case["method"] not in ("evaluate", "predict"):
        return method(**arguments)
    result = method(lambda: data(case["repeat"]), **arguments)
    return result if case["method"] == "evaluate" else list(result)


@each_case("estimator_flow", "call")
def test_calls(case, tmp_path):
    estimator = build(tmp_path, case["params"], save_checkpoints_steps=2)
    if case["trained"]:
        estimator.train(data(-1), steps=4)
    # Without a checkpoint there is an error, and not an answer from random weights.
    untrained = case["id"] in ("evaluate_untrained", "predict_untrained")
    if error := "ValueError" if untrained else case.get("error"):
        with pytest.raises(ERRORS[error]):
            call(estimator, case, tmp_path)
        return
    result, expected = call(estimator, case, tmp_path), case["expect"]
    if case["method"] == "predict":
        for found, wanted in zip(result, expected["yields"], strict=True):
            assert isinstance(found, dict) == isinstance(wanted, dict)
            if isinstance(wanted, dict):
                assert found.keys() == wanted.keys()
                found, wanted = np.hstack([found[k] for k in wanted]), np.hstack([*wanted.values()])
            np.testing.assert_allclose(found, wanted, rtol=1e-5)
    elif case["method"] == "evaluate":
        wanted = dict(expected["result"])
        if case["repeat"] == 0:  # model_fn never ran, so it named no metric
            del wanted["mean_x"]
            wanted["loss"] = float("nan")  # TensorFlow reports 0, which would rank best
        elif case["kwargs"].get("steps") != 1:
            path = tmp_path / f"model.ckpt-{wanted['global_step']}"
            wanted["loss"] = mean_over_rows(float(te.load_variable(path, "w")))
        assert result == pytest.approx(wanted, rel=1e-5, nan_ok=True)
        assert estimator.eval_dir(case["kwargs"].get("name")) == str(
            tmp_path / expected["eval_dir"]
        )
        assert toy.curves(tmp_path / expected["eval_dir"])["loss"][0][0] == wanted["global_step"]
    elif case["method"] == "latest_checkpoint" and result is not None:
        assert result == str(tmp_path / expected["result"])
    else:
        assert result == expected["result"]


class Logging(te.Hook):
    def __init__(self, name, log, stop_in=None):
        self.name, self.log, self.stop_in = name, log, stop_in

    def note(self, run, event):
        self.log.append(f"{self.name}.{event}")
        if event == self.stop_in:
            run.request_stop()

    def begin(self, run):
        self.note(run, "begin")

    def before_step(self, run):
        self.note(run, "before_run")

    def after_step(self, run):
        self.note(run, "after_run")

    def end(self, run):
        self.note(run, "end")


class LoggingListener(te.CheckpointSaverListener):
    def __init__(self, log, stops):
        self.log, self.stops = log, stops

    def begin(self):
        self.log.append("listener.begin")

    def before_save(self, run, step):
        self.log.append(f"listener.before_save({step})")

    def after_save(self, run, step):
        self.log.append(f"listener.after_save({step})")
        return self.stops and step > 0

    def end(self, run, step):
        self.log.append(f"listener.end({step})")


@each_case("estimator_flow", "hooks")
def test_hooks(case, tmp_path):
    """`Hook` replaces `SessionRunHook`: there is no session, and a spec carries no hooks.

    No step begins at the end of the input. A checkpoint follows `after_step`, so that it holds the
    hooks' state; the hooks' order and the listener's are therefore compared apart.
    """
    log, method = [], case["method"]
    estimator = build(tmp_path, case["params"], save_checkpoints_steps=2)
    hooks = [Logging("a", log, case["stop_in"]), Logging("b", log)]
    expected = [e for e in case["expect"]["log"] if not re.match(r"chief|spec|.*session", e)]
    if method == "train":
        listeners = [LoggingListener(log, case["stop_in"] == "after_save")]
        train = lambda: estimator.train(data(case["repeat"]), hooks, case["steps"], None, listeners)  # noqa: E731
        if "error" in case["expect"]:  # the step with the NaN is never completed
            pytest.raises(te.NanLossDuringTrainingError, train)
            expected = expected[: expected.index("listener.before_save(2)")]
        else:
            train()
            assert estimator.get_variable_value("global_step") == case["expect"]["global_step"]
    elif method == "evaluate":
        estimator.train(data(1)).evaluate(data(case["repeat"]), case["steps"], hooks)
    else:
        for _ in estimator.train(data(1)).predict(data(1), None, hooks, None, False):
            log.append("yield")
    if case["repeat"] == 1:
        last = len(expected) - expected[::-1].index("a.before_run") - 1
        del expected[last : last + 2]
    for keep in (filter, itertools.filterfalse):
        is_listener = re.compile("listener").match
        assert list(keep(is_listener, log)) == list(keep(is_listener, expected))


@each_case("estimator_flow", "model_fn_signature")
def test_model_fn_signatures(case, tmp_path):
    fn = eval(f"lambda {case['arguments']}: None")
    if "error" in case:
        with pytest.raises(ValueError, match="model_fn"):
            te.Estimator(fn, tmp_path)
    else:
        assert te.Estimator(fn, tmp_path).model_fn is fn
