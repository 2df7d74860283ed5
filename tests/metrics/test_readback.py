"""Evaluations that read from the device only at their end, on a stand-in for a GPU."""

import logging
import math
import pickle

import pytest
import torch
import torch.nn.functional as F

import torchest as te
from tests.support import toy
from tests.support.pretend_gpu import DEVICE
from torchest.core.logs import warn_once
from torchest.metrics import readback

metrics = te.metrics


def every_metric(logits, labels, weights):
    true, scores = labels == 0, logits.softmax(-1)[:, 0]
    found = {
        "mean": metrics.mean(logits, 2),
        "accuracy": metrics.accuracy(labels, logits.argmax(-1), weights),
        "float classes": metrics.accuracy(labels.float(), logits.argmax(-1).float()),
        "top_k": metrics.top_k_accuracy(labels, logits, 2, weights),
        "precision": metrics.precision(true.long(), scores, weights, 0.3),
        "recall": metrics.recall(true, scores, weights, 0.3),
        "f1": metrics.f1_score(true, scores, weights, 0.3),
        "grouped_auc": metrics.grouped_auc(true, scores, logits.argmax(-1), weights),
        "ndcg": metrics.ndcg(labels[:, None] == logits.argsort(-1), logits, 2, weights),
        "grouped ndcg": metrics.ndcg(labels, scores, groups=logits.argmax(-1)),
        "mae": metrics.mean_absolute_error(labels, scores),
        "rmse": metrics.root_mean_squared_error(labels, scores, weights),
        "rows": metrics.collect(lambda *own: [x.tolist() for x in own], true, logits.bfloat16()),
    }
    for bins in ("uniform", "logit", "exact"):
        found[bins] = metrics.auc(true, scores, weights, bins=bins)
    return found | te.BinaryClassHead(name="head").metrics(true.float(), logits[:, :1])


def model_fn(features, labels, mode, model, params):
    logits, weights = model(features["x"]), features["id"] // 5 % 3  # some batches have none
    losses = F.cross_entropy(logits, labels, reduction="none")
    loss = {
        "mean": {"loss": losses.mean()},
        "sum": {"loss": losses.sum(), "loss_reduction": "sum"},
        "weighted": {
            "loss": losses @ weights.float() / weights.sum(),
            "loss_weight": weights.sum(),
        },
    }[params["loss"]]
    found = params["metrics"](logits, labels, weights)
    return te.EstimatorSpec(mode, eval_metric_ops=found, **loss | params.get("spec", {}))


@pytest.fixture
def evaluate(tmp_path, pretend_gpu):
    """Evaluates. Returns the results, and how often the host waited from the first batch on."""
    toy.estimator(tmp_path, train_distribute=te.distribute.OneDeviceStrategy("cpu")).train(
        toy.batches
    )

    class Counting(te.Hook):
        def begin(self, run):
            pretend_gpu.waits.clear()

    def run(measure=every_metric, loss="mean", device=DEVICE, input_fn=toy.batches, **settings):
        params = {"metrics": measure, "loss": loss, "spec": settings.pop("spec", {})}
        given = {"gpu_fast_paths": True, **settings, "params": params}
        strategy = te.distribute.OneDeviceStrategy(device)
        estimator = toy.estimator(tmp_path, None, model_fn, train_distribute=strategy, **given)
        return estimator.evaluate(input_fn, hooks=[Counting()]), len(pretend_gpu.waits)

    return run


@pytest.mark.parametrize("loss", ["mean", "sum", "weighted"])
@pytest.mark.parametrize("micro_batch_size", [None, 2])
def test_one_read_gives_the_results_of_the_cpu(evaluate, loss, micro_batch_size):
    given = {"loss": loss, "micro_batch_size": micro_batch_size}
    assert evaluate(**given) == (evaluate(device="cpu", **given)[0], 1)


@pytest.mark.parametrize("off", ["gpu_fast_paths", "fast_paths"])
def test_without_either_switch_each_batch_is_read(evaluate, off):
    results, waits = evaluate(**{off: False})
    assert results == evaluate()[0]
    assert waits > 5


@pytest.mark.parametrize(("budget", "reads"), [(readback.BUDGET_BYTES, 1), (2**19, 4)])
def test_a_long_evaluation_reads_once_more_for_each_budget(evaluate, monkeypatch, budget, reads):
    def measure(logits, labels, weights):
        return {"auc": metrics.auc(labels == 0, logits[:, 0].sigmoid(), bins="logit")}

    monkeypatch.setattr(readback, "BUDGET_BYTES", budget)
    given = {"measure": measure, "input_fn": toy.rows().repeat(26).batch(2)}  # 299 batches
    assert evaluate(**given) == (evaluate(device="cpu", **given)[0], reads)


MISTAKES = {
    "fractions": lambda logits, labels: metrics.accuracy(labels, logits[:, 0]),
    "class": lambda logits, labels: metrics.top_k_accuracy(labels * 4 - 1, logits, 1),
    "labels": lambda logits, labels: metrics.recall(labels, logits[:, 0]),
    "nan": lambda logits, labels: metrics.auc(labels == 0, logits[:, 0] * math.nan),
    "scores": lambda logits, labels: metrics.auc(labels == 0, logits[:, 0] * 100),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_bad_input_raises_the_error_that_it_does_on_the_cpu(evaluate, pretend_gpu, mistake):
    def error(device):
        with pytest.raises(te.ModelFnError) as raised:
            evaluate(lambda x, y, _: {"metric": MISTAKES[mistake](x, y)}, device=device)
        return str(raised.value)

    assert error("cpu") == error(DEVICE)
    assert len(pretend_gpu.waits) == 1


@pytest.mark.parametrize("weight", [-1.0, math.nan, math.inf])
def test_a_bad_loss_weight_is_refused(evaluate, weight):
    with pytest.raises(te.ModelFnError, match="loss_weight must be one number, 0 or more"):
        evaluate(spec={"loss_weight": torch.full((), weight, device=DEVICE)})


def test_warnings_still_come(evaluate, caplog):
    def measure(logits, labels, weights):
        return {"accuracy": metrics.accuracy(labels.float(), logits[:, 0], -weights)}

    warn_once.cache_clear()
    with caplog.at_level(logging.WARNING):
        assert evaluate(measure)[1] == 1
    assert "negative weights" in caplog.text
    assert "not whole numbers" in caplog.text


def test_outside_an_evaluation_bad_input_raises_at_once(pretend_gpu):
    with pytest.raises(te.ModelFnError, match="labels of 0 and 1"):
        metrics.recall(toy.Y.to(DEVICE), toy.X[:, 0].to(DEVICE))


def test_rows_keep_their_values_and_can_be_asked_for_early_or_pickled(pretend_gpu):
    rows = torch.arange(6, device=DEVICE)
    with readback.Readback(DEVICE):
        first, second = metrics.collect(list, rows[::2]), metrics.collect(list, rows[:0])
        rows.zero_()
        assert not pretend_gpu.waits
        assert pickle.loads(pickle.dumps(first.merge(second))).result() == [0, 2, 4]
    assert first.result() == [0, 2, 4]
    assert len(pretend_gpu.waits) == 1


def test_an_error_that_model_fn_swallows_is_raised_again(pretend_gpu):
    with (waiting := readback.Readback(DEVICE)):
        labels = toy.Y.to(DEVICE)
        metrics.recall(labels, labels)
        rows = metrics.collect(list, labels)
    for read in (rows.result, waiting.read):
        with pytest.raises(te.ModelFnError, match="labels of 0 and 1"):
            read()
