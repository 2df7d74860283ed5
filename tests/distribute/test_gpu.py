"""What only a GPU can show. Run these with `pytest -m gpu`."""

import pytest
import torch

import torchest as te
from tests.distribute.mirrored.test_exactness import Zoo, dense_and_sparse
from tests.support import toy
from torchest.distribute import MirroredStrategy, OneDeviceStrategy, ParameterServerStrategy

pytestmark = toy.ON_GPU


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.01)


def trained(folder, strategy, **arguments):
    estimator = toy.estimator(folder, train_distribute=strategy, **arguments)
    specs = te.TrainSpec(toy.batches, epochs=3), te.EvalSpec(toy.batches)
    return te.train_and_evaluate(estimator, *specs)[0], toy.weights(estimator)


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({}, 1e-5),
        ({"compile": True}, 1e-4),
        ({"precision": "bf16"}, 0.05),
        ({"precision": "fp16"}, 0.02),
    ],
)
def test_one_gpu_learns_what_the_cpu_does(tmp_path, settings, tolerance):
    metrics, weights = trained(tmp_path / "gpu", OneDeviceStrategy("cuda"), **settings)
    expected_metrics, expected = trained(tmp_path / "cpu", OneDeviceStrategy("cpu"))
    toy.assert_close(weights, expected, tolerance)
    assert metrics["loss"] == pytest.approx(expected_metrics["loss"], abs=10 * tolerance)


def test_steps_that_do_not_log_never_wait_for_the_gpu(tmp_path):
    def model_fn(features, labels, mode, model):
        return te.EstimatorSpec(
            mode, loss=torch.nn.functional.cross_entropy(model(features["x"]), labels)
        )

    strict = [toy.At(3, lambda run: torch.cuda.set_sync_debug_mode("error"))]
    strict.append(toy.At(90, lambda run: torch.cuda.set_sync_debug_mode("default")))
    try:
        estimator = toy.estimator(tmp_path, None, model_fn, optimizer=adam, clip_grad_norm=1.0)
        assert estimator.train(toy.endless, strict, 95).get_variable_value("global_step") == 95
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_resume_with_dropout_is_exact(tmp_path):
    def job(name):
        return toy.estimator(
            tmp_path / name, model=lambda: toy.net(0.5), optimizer=adam, save_checkpoints_steps=4
        )

    with pytest.raises(toy.Crash):
        job("a").train(toy.endless, [toy.At(6, toy.crash)], max_steps=10)
    toy.assert_close(*(toy.weights(job(name).train(toy.endless, max_steps=10)) for name in "ab"))


@pytest.mark.parametrize(
    "strategy",
    [
        ParameterServerStrategy(1, 2, num_gpus_per_worker=1),
        pytest.param(
            MirroredStrategy(num_gpus=2),
            marks=pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs two GPUs"),
        ),
    ],
    ids=repr,
)
def test_strategies_on_gpus_reach_the_weights_of_the_cpu(tmp_path, strategy):
    model_fn = te.supervised(torch.nn.functional.cross_entropy)
    problem = {"model_fn": model_fn, "model": Zoo, "optimizer": dense_and_sparse}
    expected = trained(tmp_path / "cpu", OneDeviceStrategy("cpu"), **problem)[1]
    toy.assert_close(trained(tmp_path / "gpu", strategy, **problem)[1], expected, 1e-5)
