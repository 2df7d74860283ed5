"""One task of a job with a large sharded table."""

import resource
import statistics
import time

import torch
import torch.nn.functional as F
from torch import nn

import torchest as te

WIDTH, BATCH, IDS_PER_ROW, STEPS = 32, 256, 8, 1500


class Times(te.Hook):
    def __init__(self):
        self.times = []

    def after_step(self, run):
        self.times.append(time.perf_counter())


def task(folder, rows):
    """One task's part. Adagrad keeps one value for each weight."""

    def batches():
        while True:
            ids = torch.randint(rows, (BATCH, IDS_PER_ROW))
            yield ids, (ids[:, :1] % 2).float()

    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    torch.optim.SGD([torch.zeros(1)])  # its first optimizer makes torch import much of itself
    interpreter, times = peak(), Times()
    te.Estimator(
        te.supervised(F.binary_cross_entropy_with_logits),
        folder,
        te.RunConfig(save_checkpoints_steps=STEPS),
        model=lambda: nn.Sequential(te.distribute.EmbeddingBag(rows, WIDTH), nn.Linear(WIDTH, 1)),
        optimizer=lambda model: torch.optim.Adagrad(model.parameters()),
    ).train(batches, [times], max_steps=STEPS)
    steps = [b - a for a, b in zip(times.times, times.times[1:], strict=False)]
    return {
        "interpreter": interpreter,
        "peak": peak(),
        "ms": 1000 * statistics.median(steps or [0]),
    }
