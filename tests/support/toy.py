"""A small classification problem, and ways to look at what a job did with it."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import torchest as te

ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="No CUDA")]

ROWS = 23
_generator = torch.Generator().manual_seed(1)
X = torch.randn(ROWS, 4, generator=_generator)
Y = (X[:, :3] + 0.3 * torch.randn(ROWS, 3, generator=_generator)).argmax(1)
IDS = torch.arange(ROWS)


def net(dropout=0.0):
    return nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Dropout(dropout), nn.Linear(16, 3))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def model_fn(features, labels, mode, model):
    logits = model(features["x"])
    if mode == te.ModeKeys.PREDICT:
        return te.EstimatorSpec(mode, predictions={"class": logits.argmax(-1), "logits": logits})
    metrics = {"accuracy": te.metrics.accuracy(labels, logits.argmax(-1))}
    return te.EstimatorSpec(mode, loss=F.cross_entropy(logits, labels), eval_metric_ops=metrics)


def rows():
    return te.data.Dataset.from_tensor_slices(({"x": X, "id": IDS}, Y))


def batches():
    return rows().batch(5)


def endless():
    return rows().shuffle().repeat().batch(5)


def plain_batches(size=5):
    """The same as `batches`, without torchest."""
    parts = zip(X.split(size), IDS.split(size), Y.split(size), strict=True)
    return [({"x": x, "id": ids}, y) for x, ids, y in parts]


def mirrored(replicas):
    return te.distribute.MirroredStrategy(replicas, num_gpus=0)


def estimator(folder, replicas=None, model_fn=model_fn, model=net, optimizer=sgd, **settings):
    own = ("params", "lr_scheduler", "lr_scheduler_interval", "warm_start_from")
    arguments = {name: settings.pop(name) for name in own if name in settings}
    if replicas is not None:
        settings["train_distribute"] = mirrored(replicas)
    config = te.RunConfig(**{"random_seed": 0, **settings})
    return te.Estimator(model_fn, folder, config, model=model, optimizer=optimizer, **arguments)


def weights(estimator):
    return estimator.load_model().state_dict()


def assert_same_bits(first, second):
    torch.testing.assert_close(dict(first), dict(second), rtol=0, atol=0)


def assert_close(first, second, atol=1e-6):
    torch.testing.assert_close(dict(first), dict(second), rtol=1e-6, atol=atol)


def events(folder):
    return EventAccumulator(str(folder)).Reload()


def steps_in_tensorboard(folder, tag):
    """The steps of a curve, from the reader behind TensorBoard's pages, which has its own rules."""
    reader = plugin_event_accumulator.EventAccumulator(str(folder)).Reload()
    return [event.step for event in reader.Tensors(tag)]


def curves(folder):
    """The scalars in a folder's events, by tag, as TensorBoard's own reader finds them."""
    reader = events(folder)
    return {t: [(e.step, e.value) for e in reader.Scalars(t)] for t in reader.Tags()["scalars"]}


def saved_steps(folder):
    return sorted(int(p.parent.name.split("-")[1]) for p in Path(folder).glob("*/manifest.json"))


class Notes:
    """A list that any process can append to."""

    def __init__(self, path):
        self.path = Path(path)

    def add(self, value):
        with self.path.open("a") as file:
            file.write(json.dumps(value) + "\n")

    def read(self):
        lines = self.path.read_text().splitlines() if self.path.exists() else []
        return [json.loads(line) for line in lines]


class At(te.Hook):
    """Calls `action(run)` after the step `step`, on the replica `rank` or on all."""

    def __init__(self, step, action, rank=None):
        self.step, self.action, self.rank = step, action, rank

    def after_step(self, run):
        if run.global_step == self.step and self.rank in (None, run.config.global_id_in_cluster):
            self.action(run)


class Crash(Exception):
    pass


def crash(run):
    raise Crash


def stop(run):
    run.request_stop()


def rank():
    return te.distribute.get_replica_context().replica_id_in_sync_group
