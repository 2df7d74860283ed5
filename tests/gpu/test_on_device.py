"""What only a GPU can show. `make gpu` runs these. Most also run on the CPU, to keep them sound."""

import contextlib
import math
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import torchest as te
from tests.checkpoint import test_shared_tensors as frozen
from tests.distribute.mirrored.test_exactness import Zoo, dense_and_sparse
from tests.metrics.test_readback import every_metric
from tests.support import toy
from torchest.cluster.collectives.connection import _Connection
from torchest.cluster.collectives.rendezvous import rendezvous
from torchest.distribute import MirroredStrategy, OneDeviceStrategy, ParameterServerStrategy
from torchest.distribute.mirrored import strategy as mirrored

CUDA = pytest.param("cuda", marks=toy.ON_GPU)
on_both = pytest.mark.parametrize("device", ["cpu", CUDA])
on_gpu = pytest.mark.parametrize("device", [CUDA])
each_path = pytest.mark.parametrize(
    "path", [{}, {"gpu_fast_paths": True}, {"gpu_fast_paths": True, "cuda_graphs": True}], ids=str
)
ZOO = {"model_fn": te.supervised(F.cross_entropy), "model": Zoo, "optimizer": dense_and_sparse}


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.01)


def loss_alone(features, labels, mode, model):
    return te.EstimatorSpec(mode, loss=F.cross_entropy(model(features["x"]), labels))


def job(folder, device, **arguments):
    return toy.estimator(folder, **{"train_distribute": OneDeviceStrategy(device), **arguments})


def trained(folder, device, **arguments):
    estimator = job(folder, device, **arguments)
    specs = te.TrainSpec(toy.batches, epochs=3), te.EvalSpec(toy.batches)
    return te.train_and_evaluate(estimator, *specs)[0], toy.weights(estimator)


def convolutional():
    """With kernels that add in any order unless they are told not to, and with random draws."""
    layers = nn.Linear(4, 256), nn.Unflatten(1, (4, 8, 8)), nn.Conv2d(4, 32, 3), nn.BatchNorm2d(32)
    return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.5), nn.Linear(32 * 36, 3))


@pytest.mark.parametrize(
    ("device", "settings", "tolerance"),
    [
        pytest.param("cuda", {}, 1e-5, marks=toy.ON_GPU),
        pytest.param("cuda", {"compile": True}, 1e-4, marks=toy.ON_GPU),
        pytest.param("cuda", {"precision": "bf16"}, 0.05, marks=toy.ON_GPU),
        pytest.param("cuda", {"precision": "fp16"}, 0.02, marks=toy.ON_GPU),
        ("cpu", {"precision": "bf16"}, 0.05),
    ],
    ids=str,
)
def test_it_learns_what_the_cpu_does_in_fp32(tmp_path, device, settings, tolerance):
    metrics, weights = trained(tmp_path / "device", device, **settings)
    expected_metrics, expected = trained(tmp_path / "plain", "cpu")
    toy.assert_close(weights, expected, tolerance)
    assert metrics["loss"] == pytest.approx(expected_metrics["loss"], abs=10 * tolerance)


@on_both
@each_path
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_deterministic_resume_is_exact(tmp_path, device, path, precision):
    def train(name, *hooks):
        model = {"model_fn": loss_alone, "model": convolutional, "optimizer": adam}
        settings = {"deterministic": True, "precision": precision, "save_checkpoints_steps": 8}
        estimator = job(tmp_path / name, device, **model, **settings, **path)
        return toy.weights(estimator.train(toy.endless, hooks, max_steps=20))

    with pytest.raises(toy.Crash):
        train("resumed", toy.At(11, toy.crash))
    toy.assert_same_bits(train("resumed"), train("whole"))


@on_both
def test_fp16_skips_an_overflow_as_a_hand_written_loop_does_also_across_a_resume(tmp_path, device):
    def loss_at(step, model, features, labels):
        return F.cross_entropy(model(features["x"].to(device)), labels.to(device)) * factors[step]

    def model_fn(features, labels, mode, model, global_step):
        return te.EstimatorSpec(mode, loss=loss_at(global_step, model, features, labels))

    factors = [0.1, 1e6, 0.1, 1e6, 0.1]
    settings = {"precision": "fp16", "deterministic": True, "save_checkpoints_steps": 2}
    estimator = job(tmp_path, device, model_fn=model_fn, **settings)
    with pytest.raises(toy.Crash):
        estimator.train(toy.batches, [toy.At(3, toy.crash)])
    seen = []
    estimator.train(toy.batches, [toy.At(5, lambda run: seen.append(float(run.loss)))])

    model = estimator.load_model(tmp_path / "model.ckpt-0").to(device)
    optimizer, scaler = toy.sgd(model), torch.amp.GradScaler(device)
    for step, batch in enumerate(toy.plain_batches()):
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            loss = loss_at(step, model, *batch)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2**16 / 4, "two steps have overflowed"
    assert seen == [pytest.approx(loss.item())]
    toy.assert_close(toy.weights(estimator), model.cpu().state_dict())


@on_both
@each_path
def test_a_nan_names_its_step_and_is_never_saved(tmp_path, device, path):
    def batches():
        for step, (features, labels) in enumerate(toy.plain_batches()[:4] * 5, 1):
            yield {"x": features["x"] * (math.nan if step == 11 else 1)}, labels

    def train(name, steps):
        given = {"model_fn": loss_alone, "optimizer": adam, "save_checkpoints_steps": 8}
        return job(tmp_path / name, device, **given, **path).train(batches, steps=steps)

    with pytest.raises(te.NanLossDuringTrainingError, match="nan in step 11"):
        train("bad", 20)
    assert toy.saved_steps(tmp_path / "bad") == [0, 8]
    toy.assert_close(toy.weights(job(tmp_path / "bad", device)), toy.weights(train("good", 8)))


@on_both
def test_an_export_from_the_device_predicts_alike_on_the_cpu(tmp_path, device):
    estimator = job(tmp_path, device, gpu_fast_paths=True)
    receiver = te.export.build_raw_serving_input_receiver_fn({"x": toy.X})
    evaluation = te.EvalSpec(toy.batches, exporters=te.FinalExporter("final", receiver))
    _, (export,) = te.train_and_evaluate(estimator, te.TrainSpec(toy.batches), evaluation)
    expected = np.stack([row["logits"] for row in estimator.predict(toy.batches)])
    np.testing.assert_allclose(te.export.load(export)({"x": toy.X})["logits"], expected, atol=1e-5)


@on_both
def test_side_streams_give_the_checkpoints_of_plain_copies(tmp_path, device):
    def model_fn(features, labels, mode, model):
        if device == "cuda":  # the host runs ahead, so a copy that is out of order has an effect
            torch.cuda._sleep(20_000_000)
        return loss_alone(features, labels, mode, model)

    def model():
        return nn.Sequential(nn.BatchNorm1d(size), nn.Linear(size, size), nn.Dropout(0.5))

    def batches():
        while True:
            yield {"x": torch.randn(size, size)}, torch.randint(size, (size,))

    def checkpoints(name, **path):
        given = {"model_fn": model_fn, "model": model, "optimizer": adam, "deterministic": True}
        estimator = job(tmp_path / name, device, save_checkpoints_steps=6, **given, **path)
        estimator.train(batches, steps=18)
        paths = [tmp_path / name / f"model.ckpt-{step}" for step in (0, 6, 12, 18)]
        return {path.name: estimator.load_model(path).state_dict() for path in paths}

    size = 2048 if device == "cuda" else 32  # large enough for a copy to take a while
    toy.assert_same_bits(checkpoints("side", gpu_fast_paths=True), checkpoints("plain"))


@on_both
@each_path
def test_a_frozen_weight_is_read_again_only_once_it_has_changed(
    tmp_path, monkeypatch, device, path
):
    def edit(run):
        assert "cuda_graphs" in path or not hashed.notes.read()
        run.model[0][1].weight.data[7, 7] = 9

    hashed = frozen.BytesHashed(tmp_path / "hashed", monkeypatch)
    given = {"model_fn": loss_alone, "model": frozen.net, "save_checkpoints_steps": 1}
    job(tmp_path, device, **given, **path).train(toy.endless, [hashed, toy.At(9, edit)], 10)
    saved = [te.load_variable(tmp_path / f"model.ckpt-{step}", "0.1.weight") for step in (8, 9)]
    assert [weight[7, 7] == 9 for weight in saved] == [False, True]


def with_every_metric(features, labels, mode, model):
    spec = loss_alone(features, labels, mode, model)
    spec.eval_metric_ops = every_metric(model(features["x"]), labels, features["id"] % 3)
    spec.loss_weight = features["id"].sum()
    return spec


@on_both
def test_metrics_that_add_up_on_the_device_are_those_read_from_each_batch(tmp_path, device):
    plain = job(tmp_path, device, model_fn=with_every_metric).train(toy.batches)
    fast = job(tmp_path, device, model_fn=with_every_metric, gpu_fast_paths=True)
    results, expected = fast.evaluate(toy.batches), plain.evaluate(toy.batches)
    assert results.pop("rows") == expected.pop("rows")
    assert results == pytest.approx(expected, rel=1e-12, nan_ok=True)


class Waits(te.Hook):
    """Counts how often the host waits for the GPU, from its step `first` on."""

    def __init__(self, first):
        self._first, self._steps = first, 0

    def before_step(self, run):
        self._steps += 1
        if self._steps == self._first:
            torch.cuda.set_sync_debug_mode("warn")

    @contextlib.contextmanager
    def counting(self):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode("default")
        waits = [own for own in caught if "called a synchronizing" in str(own.message)]
        self.places = [f"{own.filename}:{own.lineno}" for own in waits]


@on_gpu
@each_path
def test_steps_that_do_not_log_never_wait(tmp_path, device, path):
    given = {"model_fn": loss_alone, "optimizer": adam, "clip_grad_norm": 1.0}
    hooks = [waits := Waits(20), toy.At(90, lambda run: torch.cuda.set_sync_debug_mode("default"))]
    with waits.counting():
        job(tmp_path, device, **given, **path).train(toy.endless, hooks, 95)
    assert waits.places == []


@on_gpu
def test_an_evaluation_waits_once(tmp_path, device):
    estimator = job(tmp_path, device, model_fn=with_every_metric, gpu_fast_paths=True)
    estimator.train(toy.batches)
    with (waits := Waits(1)).counting():
        estimator.evaluate(toy.batches, hooks=[waits])
    assert len(waits.places) == 1, waits.places


@on_both
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_cuda_graphs_give_the_weights_of_eager_steps(tmp_path, monkeypatch, device, precision):
    def train(name, **path):  # each pass ends with a smaller batch
        given = {"model_fn": loss_alone, "model": convolutional, "deterministic": True}
        estimator = job(tmp_path / name, device, precision=precision, **given, **path)
        return toy.weights(estimator.train(toy.batches, epochs=6))

    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    toy.assert_same_bits(train("graphs", cuda_graphs=True), train("eager"))
    assert len(replays) >= 10 if device == "cuda" else not replays


@contextlib.contextmanager
def group_of_one(task, backend, timeouts, admission, check, share_memory):
    """Stands in for `join_group`, which makes no process group for a single replica."""
    task.launcher.hold_port(task)
    connection = _Connection(task, rendezvous(task, timeouts, admission, check), backend)
    try:
        yield connection.open(share_memory)
        connection.watchdog.finish()
    finally:
        connection.watchdog.close()
        connection.close()


@on_both
@pytest.mark.processes
def test_a_process_group_of_one_rank_reaches_the_weights_of_the_cpu(tmp_path, cluster, device):
    def run():
        mirrored.join_group, backends = group_of_one, []
        strategy = MirroredStrategy(num_gpus=int(device == "cuda"))
        estimator = job(tmp_path / "group", device, train_distribute=strategy, **ZOO)
        hook = toy.At(1, lambda run: backends.append(str(dist.get_backend())))
        estimator.train(toy.batches, [hook], epochs=3)
        return backends[0]

    backend = cluster(chief=1).run(run)["chief:0"]
    assert ("nccl" if device == "cuda" else "gloo") in backend
    weights = toy.weights(job(tmp_path / "group", "cpu", **ZOO))
    toy.assert_close(weights, trained(tmp_path / "plain", "cpu", **ZOO)[1], 1e-5)


@on_both
@pytest.mark.processes
@pytest.mark.parametrize("path", [{}, {"gpu_fast_paths": True}], ids=str)
def test_a_worker_on_the_device_with_servers_on_the_cpu(tmp_path, device, path):
    def model_fn(features, labels, mode, model):
        assert labels.device.type == model.head.weight.device.type == device
        return te.EstimatorSpec(mode, loss=F.cross_entropy(model(features), labels))

    strategy = ParameterServerStrategy(1, 2, num_gpus_per_worker=int(device == "cuda"))
    given = {**ZOO, **path, "model_fn": model_fn, "train_distribute": strategy}
    weights = trained(tmp_path / "servers", device, **given)[1]
    toy.assert_close(weights, trained(tmp_path / "plain", "cpu", **ZOO)[1], 1e-5)


@on_gpu
@pytest.mark.processes
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="It needs two GPUs")
def test_two_gpus_reach_the_weights_of_the_cpu(tmp_path, device):
    strategy = MirroredStrategy(num_gpus=2)
    weights = trained(tmp_path / "gpus", device, train_distribute=strategy, **ZOO)[1]
    toy.assert_close(weights, trained(tmp_path / "plain", "cpu", **ZOO)[1], 1e-5)
