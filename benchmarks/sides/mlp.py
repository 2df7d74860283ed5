"""The perceptron that every side trains, and the hand-written loops. It needs only torch."""

import resource
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

BATCH = 64
SMALL = {"width": 128, "rows": 64_000, "epochs": 2}
LARGE = {"width": 2200, "rows": 6_400, "epochs": 1}  # five million parameters


def problem(width, rows, epochs):
    """Rows, the classes that a linear teacher gives them, and a factory for the student."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(rows, 64, generator=generator)
    y = (x @ torch.randn(64, 10, generator=generator)).argmax(1)

    def model():
        torch.manual_seed(0)
        layers = nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
        return nn.Sequential(*layers, nn.Linear(width, 10))

    return x, y, model


def figures(seconds, model, x, y, epochs):
    with torch.no_grad():
        accuracy = (model(x[:4000]).argmax(1) == y[:4000]).float().mean().item()
    return {
        "ms per step": 1000 * seconds / (epochs * len(x) // BATCH),
        "peak MB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        "learned": accuracy,
    }


def loader(x, y, shuffle=True):
    return DataLoader(TensorDataset(x, y), BATCH, shuffle=shuffle)


def _loop(model, optimizer, batches, epochs):
    began = time.perf_counter()
    for _ in range(epochs):
        for features, labels in batches():
            optimizer.zero_grad()
            loss = F.cross_entropy(model(features), labels)
            loss.backward()
            optimizer.step()
    return time.perf_counter() - began


def usual(size=SMALL):
    x, y, build = problem(**size)
    model, batches = build(), loader(x, y)
    seconds = _loop(model, torch.optim.Adam(model.parameters()), lambda: batches, size["epochs"])
    return figures(seconds, model, x, y, size["epochs"])


def tuned():
    x, y, build = problem(**SMALL)

    def batches():
        for rows in torch.randperm(len(x)).split(BATCH):
            yield x.index_select(0, rows), y.index_select(0, rows)

    model = build()
    seconds = _loop(
        model, torch.optim.Adam(model.parameters(), fused=True), batches, SMALL["epochs"]
    )
    return figures(seconds, model, x, y, SMALL["epochs"])


def ddp_replica(size):
    """One replica's part, in a group that is there already. Unshuffled, so that sides agree."""
    x, y, build = problem(**size)
    model, rows = build(), TensorDataset(x, y)
    batches = DataLoader(
        rows, BATCH // dist.get_world_size(), sampler=DistributedSampler(rows, shuffle=False)
    )
    optimizer = torch.optim.Adam(model.parameters())
    seconds = _loop(DistributedDataParallel(model), optimizer, lambda: batches, size["epochs"])
    return figures(seconds, model, x, y, size["epochs"])


def first_step():
    """The whole life of a process that takes one step."""
    x, y, build = problem(128, BATCH, 1)
    model = build()
    _loop(model, torch.optim.Adam(model.parameters()), lambda: [(x, y)], 1)
    return {"at": time.time()}
