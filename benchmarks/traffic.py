"""Measures the bytes and the server time of one step, and models larger clusters from them.

Run it with `python -m benchmarks.traffic`. The network in the model is assumed, not measured.
"""

import math
import os
import tempfile
import time

import torch

import torchest as te
from benchmarks.sides import mlp
from torchest.cli.job import Job
from torchest.cluster.transport.torch_rpc import _RpcPeer

BYTES_PER_SECOND = 10e9 / 8  # each machine's link, in each direction
LATENCY_SECS = 50e-6
WORKERS = (8, 64, 512)
STEPS = 200


def size_of(value):
    if isinstance(value, torch.Tensor):
        return value.nbytes
    items = value.values() if isinstance(value, dict) else value
    return sum(map(size_of, items)) if isinstance(value, (dict, list, tuple)) else 0


class Meter(te.Hook):
    """Counts the tensors in a lone worker's calls, and the time that it waits for them."""

    def begin(self, run):
        self.sent = self.received = self.waited = 0
        self._send = send = _RpcPeer.send

        def metered(peer, call):
            began = time.perf_counter()
            wait = send(peer, call)
            if call.method not in ("push", "lookup"):
                return wait

            def result():
                reply = wait()
                self.sent += size_of(call.args)
                self.received += size_of(reply)
                self.waited += time.perf_counter() - began
                return reply

            return result

        _RpcPeer.send, self._began = metered, time.perf_counter()

    def after_step(self, run):
        self.seconds = time.perf_counter() - self._began

    def end(self, run):
        _RpcPeer.send = self._send


def census(folder, meter):
    overrides = [
        f"estimator.params.data_dir={os.environ['TORCHEST_CENSUS_DIR']}",
        f"run.model_dir={folder}",
    ]
    job = Job("configs/census.yaml", [*overrides, "strategy.type=parameter_server"])
    job.estimator.train(job.train_spec.input_fn, [meter], STEPS)


def large_mlp(folder, meter):
    x, y, model = mlp.problem(**mlp.LARGE)
    te.Estimator(
        te.supervised(torch.nn.functional.cross_entropy),
        folder,
        te.RunConfig(train_distribute=te.distribute.ParameterServerStrategy()),
        model=model,
        optimizer=lambda model: torch.optim.Adam(model.parameters()),
    ).train(mlp.loader(x, y), [meter], STEPS, epochs=None)


def report(train):
    with tempfile.TemporaryDirectory() as folder:
        train(folder, meter := Meter())
    sent, received, served = (total / STEPS for total in (meter.sent, meter.received, meter.waited))
    computed, wire = meter.seconds / STEPS - served, max(sent, received) / BYTES_PER_SECOND
    print(f"{train.__name__}: {sent / 1e3:.0f} kB sent, {received / 1e3:.0f} kB received per step")
    print(f"  {computed * 1e3:.2f} ms on the worker, {served * 1e3:.2f} ms in calls")
    print(f"  one server's link carries {1 / wire:.0f} steps/s, and its core {1 / served:.0f}")
    for workers in WORKERS:
        rate = workers / (computed + served + 2 * wire)
        ring = 2 * (workers - 1) * (sent / workers / BYTES_PER_SECOND + LATENCY_SECS)
        print(
            f"  {workers:3} workers: {rate:.0f} steps/s fill {math.ceil(rate * wire)} links and "
            f"{math.ceil(rate * served)} cores of servers; a ring all-reduce takes "
            f"{ring * 1e3:.1f} ms, {ring / (ring + computed):.0%} of a step"
        )


if __name__ == "__main__":
    report(census)
    report(large_mlp)
