"""One task of a job whose table has 16 values for each id, trained by Adagrad on two servers."""

import resource
import statistics
import time

import psutil
import torch
import torch.nn.functional as F
from torch import nn

import torchest as te
from benchmarks.sides.table import Times

WIDTH, BATCH, IDS_PER_ROW = 16, 512, 26
TIMED_STEPS = 400
SPREAD = 0x5851F42D4C957F2D  # odd, so that ids stay distinct when they wrap around


def _peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def _train(folder, table, batches, hooks, **settings):
    te.Estimator(
        te.supervised(F.binary_cross_entropy_with_logits),
        folder,
        te.RunConfig(random_seed=0, keep_checkpoint_max=1, **settings),
        model=lambda: nn.Sequential(table(), nn.Flatten(), nn.Linear(WIDTH * IDS_PER_ROW, 1)),
        optimizer=lambda model: torch.optim.Adagrad(model.parameters()),
    ).train(batches, hooks)


def _labelled(ids):
    return ids, (ids[:, :1] % 2).float()


def task(folder, ids, is_dynamic, fills):
    """Trains on each of `ids` ids once if it `fills`, and otherwise on random ones of them."""
    spread = SPREAD if is_dynamic else 1

    def batches():
        for first in range(0, ids, size := BATCH * IDS_PER_ROW) if fills else ():
            yield _labelled((torch.arange(first, first + size) % ids * spread).view(BATCH, -1))
        for _ in range(0 if fills else TIMED_STEPS):
            yield _labelled(torch.randint(ids, (BATCH, IDS_PER_ROW)) * spread)

    def table():
        kinds = te.distribute
        return kinds.DynamicEmbedding(WIDTH) if is_dynamic else kinds.Embedding(ids, WIDTH)

    torch.optim.SGD([torch.zeros(1)])  # its first optimizer makes torch import much of itself
    interpreter, times = _peak(), Times()
    _train(folder, table, batches, [times])
    steps = [b - a for a, b in zip(times.times, times.times[1:], strict=False)]
    return {
        "interpreter": interpreter,
        "peak": _peak(),
        "ms": 1000 * statistics.median(steps or [0]),
    }


def endless(folder, steps):
    """The memory of one process in which every id is new, after each quarter of `steps`."""
    sizes, began = [], time.perf_counter()

    class Memory(te.Hook):
        def after_step(self, run):
            if run.global_step % (steps // 4) == 0:
                sizes.append(psutil.Process().memory_info().rss / 2**20)

    def batches():
        for step in range(steps):
            ids = torch.arange(BATCH * IDS_PER_ROW) + step * BATCH * IDS_PER_ROW
            yield _labelled((ids * SPREAD).view(BATCH, -1))

    def table():
        return te.distribute.DynamicEmbedding(WIDTH, steps_to_live=100)

    _train(folder, table, batches, [Memory()], save_checkpoints_steps=steps // 8)
    return {"MB": sizes, "ms": 1000 * (time.perf_counter() - began) / steps}
