"""Replicas on NCCL, against one process. They share one GPU, as if each had its own machine."""

import signal

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule

import torchest as te
from tests.distribute import test_sync_batch_norm as batch_norm
from tests.distribute.fully_sharded import test_training as sharding
from tests.faults import test_handover as handover
from tests.gpu.test_on_device import ZOO, on_both
from tests.support import toy
from torchest.distribute import FullyShardedStrategy, MirroredStrategy, OneDeviceStrategy

pytestmark = [pytest.mark.processes, on_both]

ON_CPU = OneDeviceStrategy("cpu")
CAN_SHARD = pytest.mark.skipif(
    not hasattr(FSDPModule, "set_reduce_scatter_unused_params"), reason="It needs torch 2.13"
)
each_kind = pytest.mark.parametrize(
    "kind", [MirroredStrategy, pytest.param(FullyShardedStrategy, marks=CAN_SHARD)]
)


@pytest.fixture
def machines(cluster, monkeypatch):
    """A chief and two workers. NCCL refuses two ranks on one GPU unless their hosts differ."""
    made = cluster(chief=1, worker=2)
    start = made.start
    monkeypatch.setenv("NCCL_IB_DISABLE", "1")
    made.start = lambda name, fn: start(name, fn, environ={"NCCL_HOSTID": name})
    return made


def on(device, kind=MirroredStrategy):
    return kind(num_gpus=int(device == "cuda"))


def train_and_evaluate(estimator, batches, *hooks):
    specs = te.TrainSpec(batches, hooks=hooks, epochs=2), te.EvalSpec(batches)
    return te.train_and_evaluate(estimator, *specs)[0]["loss"], sharding.everything(estimator)


@pytest.mark.parametrize("path", [{}, {"gpu_fast_paths": True, "cuda_graphs": True}], ids=str)
def test_mirrored_replicas_reach_the_weights_of_the_cpu(tmp_path, machines, device, path):
    def run(name, strategy, *hooks):
        estimator = toy.estimator(tmp_path / name, train_distribute=strategy, **path)
        return train_and_evaluate(estimator, sharding.batches, *hooks)

    def check_backend(run):
        assert ("nccl" if device == "cuda" else "gloo") in str(dist.get_backend())

    found = machines.run(lambda: run("replicas", on(device), toy.At(1, check_backend)))["chief:0"]
    torch.testing.assert_close(found, run("plain", ON_CPU), rtol=1e-5, atol=1e-5)


def test_sparse_unused_and_tied_weights_reach_those_of_the_cpu(tmp_path, machines, device):
    def run(name, strategy):
        estimator = toy.estimator(tmp_path / name, train_distribute=strategy, **ZOO)
        return train_and_evaluate(estimator, sharding.batches)

    found = machines.run(lambda: run("replicas", on(device)))["chief:0"]
    torch.testing.assert_close(found, run("plain", ON_CPU), rtol=1e-5, atol=1e-5)


@each_kind
@pytest.mark.parametrize("name", list(sharding.SETTINGS)[:3])
def test_uneven_and_empty_slices_give_the_answer_of_the_cpu(tmp_path, machines, device, kind, name):
    def run(folder, strategy):
        estimator = sharding.job(tmp_path / folder, strategy, save_checkpoints_steps=4, **settings)
        return train_and_evaluate(estimator, sharding.batches, sharding.Unfreeze())

    settings, tolerance = sharding.SETTINGS[name]
    found = machines.run(lambda: run("replicas", on(device, kind)))["chief:0"]
    torch.testing.assert_close(found, run("plain", ON_CPU), rtol=tolerance, atol=tolerance)


@each_kind
def test_batch_norm_is_over_the_global_batch(tmp_path, machines, device, kind):
    def run(name, strategy):
        settings = {"train_distribute": strategy, "sync_batch_norm": True}
        estimator = toy.estimator(tmp_path / name, model=batch_norm.net, **settings)
        return train_and_evaluate(estimator, batch_norm.batches)

    found = machines.run(lambda: run("replicas", on(device, kind)))["chief:0"]
    torch.testing.assert_close(found, run("plain", ON_CPU))


@each_kind
@pytest.mark.parametrize(
    ("victim", "place"), [("worker:0", "model_fn"), ("chief:0", "before_update")]
)
def test_a_kill_does_not_change_a_bit(tmp_path, machines, device, kind, victim, place):
    settings = {"train_distribute": on(device, kind), "deterministic": True}
    whole = handover.undisturbed(machines, tmp_path / "whole", **settings)
    weights, log = handover.disturbed(machines, tmp_path / "killed", [victim], place, 7, **settings)
    toy.assert_same_bits(weights, whole)
    assert victim in log


def test_an_error_on_one_replica_ends_the_others(tmp_path, machines, device):
    def run():
        estimator = toy.estimator(tmp_path, train_distribute=on(device))
        estimator.train(toy.endless, [toy.At(3, toy.crash, rank=1)])

    tasks = machines.start_all(run)
    assert [task.wait() for task in tasks.values()] == [1, 1, 1]
    assert "worker:0" in tasks["chief:0"].stderr


def test_the_others_go_on_without_a_frozen_replica(tmp_path, machines, device):
    def run():
        strategy = MirroredStrategy(num_gpus=int(device == "cuda"), min_replicas=2)
        freeze = handover.killer(tmp_path, ["worker:1"], "step", 4, signal.SIGSTOP)
        hook = toy.At(4, lambda run: freeze("step", 4))
        estimator = toy.estimator(tmp_path / "run", train_distribute=strategy, timeout_secs=3)
        return toy.weights(estimator.train(toy.endless, [hook], max_steps=10))

    plain = toy.estimator(tmp_path / "plain", train_distribute=ON_CPU).train(toy.endless, steps=10)
    toy.assert_close(machines.start_all(run)["chief:0"].result(), toy.weights(plain), 1e-5)
