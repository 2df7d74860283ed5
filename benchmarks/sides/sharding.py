"""A model of 200M parameters with Adam, on four replicas."""

import functools
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import torchest as te

RANKS, BLOCKS, WIDTH, BATCH, STEPS = 4, 24, 1024, 32, 6


def model():
    def block():
        return nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    return nn.Sequential(*(block() for _ in range(BLOCKS)))


@functools.cache
def _bare_megabytes():
    import torch.distributed.fsdp  # noqa: F401

    return _megabytes("VmRSS")


def on_meta():
    _bare_megabytes()
    with torch.device("meta"):
        return model()


def batches():
    return list(torch.randn(STEPS, BATCH, WIDTH, generator=torch.Generator().manual_seed(0)))


def _megabytes(field):
    (line,) = (x for x in Path("/proc/self/status").read_text().splitlines() if x.startswith(field))
    return int(line.split()[1]) / 1024


def _per_step(times):
    return 1000 * (times[-1] - times[1]) / (len(times) - 2)


def _estimator(strategy, folder, saves):
    def model_fn(features, mode, model):
        return te.EstimatorSpec(mode, loss=F.mse_loss(model(features), features))

    settings = {"save_checkpoints_secs": 600 if saves else None, "keep_checkpoint_max": 1}
    config = te.RunConfig(random_seed=0, train_distribute=strategy, **settings)
    return te.Estimator(
        model_fn,
        folder,
        config,
        model=on_meta,
        optimizer=lambda model: torch.optim.Adam(model.parameters()),
    )


def memory(kind):
    """The largest peak of any replica above its bare interpreter, through a save and a restore."""
    strategy = getattr(te.distribute, kind)(RANKS, num_gpus=0)

    peaks = []

    class Peak(te.Hook):
        def end(self, run):
            own = torch.tensor([_megabytes("VmHWM") - _bare_megabytes()])
            peaks.extend(te.distribute.get_strategy().gather(own).tolist())

    with tempfile.TemporaryDirectory() as folder:
        for _ in range(2):
            _estimator(strategy, folder, saves=True).train(batches, [Peak()], steps=2)
    return {"peak MB": max(peaks)}


def ours():
    times = []

    class Clock(te.Hook):
        def after_step(self, run):
            times.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        strategy = te.distribute.FullyShardedStrategy(RANKS, num_gpus=0)
        _estimator(strategy, folder, saves=False).train(batches, [Clock()])
    return {"ms per step": _per_step(times)}


def hand_written():
    """`launch` only starts the processes and their gloo group."""

    def replica():
        from torch.distributed.fsdp import fully_shard

        net, times = on_meta(), []
        mesh = dist.init_device_mesh("cpu", (RANKS,))
        for module in (*net, net):
            fully_shard(module, mesh=mesh)
        for layer in net.to_empty(device="cpu").modules():
            getattr(layer, "reset_parameters", lambda: None)()
        optimizer = torch.optim.Adam(net.parameters())
        for batch in batches():
            rows = batch.chunk(RANKS)[dist.get_rank()]
            optimizer.zero_grad()
            F.mse_loss(net(rows), rows).backward()
            optimizer.step()
            times.append(time.perf_counter())
        return {"ms per step": _per_step(times)}

    return te.distribute.MirroredStrategy(RANKS, num_gpus=0).launch(replica)[0]
