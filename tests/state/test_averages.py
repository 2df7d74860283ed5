"""`ema_decay` against torch's `AveragedModel`."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import swa_utils

import torchest as te
from tests.support import toy


def net():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))


@pytest.fixture(scope="module")
def expected():
    torch.manual_seed(0)
    optimizer = toy.sgd(model := net())
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))
    average.update_parameters(model)
    for features, labels in toy.plain_batches() * 2:
        optimizer.zero_grad()
        F.cross_entropy(model(features["x"]), labels).backward()
        optimizer.step()
        average.update_parameters(model)
    return model, average.module.eval()


def test_evaluation_prediction_and_exports_use_the_averages(tmp_path, expected):
    estimator = toy.estimator(tmp_path, model=net, ema_decay=0.9, save_checkpoints_steps=3)
    specs = te.TrainSpec(toy.batches, epochs=2), te.EvalSpec(toy.batches)
    inline, _ = te.train_and_evaluate(estimator, *specs)
    toy.assert_close(estimator.load_model(use_ema=False).state_dict(), expected[0].state_dict())
    toy.assert_close(toy.weights(estimator), expected[1].state_dict())

    logits = expected[1](toy.X).detach()
    assert inline == estimator.evaluate(toy.batches)
    assert inline["loss"] == pytest.approx(F.cross_entropy(logits, toy.Y).item())
    predicted = [row["logits"].tolist() for row in estimator.predict(toy.batches)]
    receiver = te.export.build_raw_serving_input_receiver_fn({"x": toy.X})
    exported = te.export.load(estimator.export_saved_model(tmp_path / "export", receiver))
    for found in (predicted, exported({"x": toy.X})["logits"]):
        torch.testing.assert_close(torch.as_tensor(found), logits)


def test_a_resume_is_exact(tmp_path):
    def job(name):
        return toy.estimator(tmp_path / name, model=net, ema_decay=0.9, save_checkpoints_steps=3)

    with pytest.raises(toy.Crash):
        job("a").train(toy.batches, [toy.At(7, toy.crash)], epochs=2)
    toy.assert_same_bits(*(toy.weights(job(name).train(toy.batches, epochs=2)) for name in "ab"))


def test_a_weight_is_averaged_from_its_first_step_and_in_32_bits(tmp_path):
    def model():
        weights = {name: torch.ones(1, dtype=torch.bfloat16) for name in ("early", "late")}
        return nn.ParameterDict(weights)

    class Thaw(te.Hook):
        def before_step(self, run):
            run.model["late"].requires_grad_(run.global_step >= 3)

    estimator = toy.estimator(
        tmp_path,
        model_fn=lambda features, mode, model: te.EstimatorSpec(mode, loss=sum(model.values())),
        model=model,
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.25),
        ema_decay=0.999,
    )
    path = estimator.train(toy.batches, [Thaw()]).latest_checkpoint()
    for name, steps in (("early", 5), ("late", 2)):
        average = 1.0
        for step in range(1, steps + 1):
            average += 0.001 * (1 - 0.25 * step - average)
        assert te.load_variable(path, f"{name}/ExponentialMovingAverage") == pytest.approx(average)


@pytest.mark.parametrize("decay", [1, -0.1, "0.9"])
def test_a_decay_that_is_no_share_is_refused(decay):
    with pytest.raises(te.ConfigError, match="ema_decay"):
        te.RunConfig(ema_decay=decay)


@pytest.mark.processes
def test_parameter_servers_refuse_it(tmp_path):
    strategy = te.distribute.ParameterServerStrategy(1, 1)
    with pytest.raises(te.ConfigError, match="no fixed order"):
        toy.estimator(tmp_path, ema_decay=0.9, train_distribute=strategy).train(toy.batches)
