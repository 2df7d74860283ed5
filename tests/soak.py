"""A long job on every role, watched for leaks. Run it with `make soak`."""

import argparse
import contextlib
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch

import torchest as te
from tests.support import toy
from tests.support.cluster import Cluster

CLUSTERS = {
    "mirrored": {"chief": 1, "worker": 1, "evaluator": 1},
    "servers": {"chief": 1, "worker": 1, "ps": 1, "evaluator": 1},
}
ALLOWED_GROWTH = {"MB": 8, "threads": 1, "descriptors": 2}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.table = toy.net(dropout=0.3), te.distribute.Embedding(toy.ROWS, 3)

    def forward(self, x):
        return self.net(x) + self.table((x[:, 0].abs() * 5).long().clamp(max=toy.ROWS - 1))


def usage(pid):
    status = dict(
        line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines()
    )
    return {
        "MB": int(status["RssAnon"].split()[0]) / 1024,
        "threads": int(status["Threads"]),
        "descriptors": len(os.listdir(f"/proc/{pid}/fd")),
    }


def soak(strategy, steps, checkpoints):
    folder = Path(tempfile.mkdtemp(prefix="soak-"))

    def run():
        estimator = toy.estimator(
            folder / "run",
            model=Model,
            optimizer=lambda model: torch.optim.Adagrad(model.parameters(), 0.05),
            save_checkpoints_steps=steps // checkpoints,
        )
        return te.train_and_evaluate(
            estimator, te.TrainSpec(toy.endless, steps), te.EvalSpec(toy.batches)
        )

    with contextlib.closing(Cluster(folder / "logs", CLUSTERS[strategy])) as cluster:
        tasks, samples = cluster.start_all(run), []
        while all(task.process.wait(0) is None for task in tasks.values()):
            with contextlib.suppress(OSError, KeyError):  # a task that is just ending
                done = max(toy.saved_steps(folder / "run"), default=0) / steps
                samples.append(
                    (done, {name: usage(task.process.pid) for name, task in tasks.items()})
                )
            time.sleep(0.3)
        assert all(task.result()[0]["global_step"] == steps for task in tasks.values())
    leaks = []
    for name in tasks:
        line = f"{strategy:9}{name:12}"
        for what, allowed in ALLOWED_GROWTH.items():
            early, late = (
                statistics.median(
                    sample[name][what] for done, sample in samples if low <= done < low + 0.1
                )
                for low in (0.1, 0.89)
            )
            line += f"{what} {early:.0f} -> {late:.0f}   "
            leaks += [(name, what)] * (late - early > allowed)
        print(line, flush=True)
    assert not leaks, f"These grew: {leaks}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--checkpoints", type=int, default=500)
    arguments = parser.parse_args()
    for strategy in CLUSTERS:
        soak(strategy, arguments.steps, arguments.checkpoints)
