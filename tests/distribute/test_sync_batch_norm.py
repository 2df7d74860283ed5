"""`sync_batch_norm` against torch's own BatchNorm on whole batches."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchest as te
from tests.support import toy


class Activated(nn.BatchNorm1d):
    def forward(self, values):
        return super().forward(values).tanh()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.BatchNorm2d(1, affine=False, momentum=None)
        self.rest = nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2), nn.ReLU())
        self.last = nn.Sequential(
            Activated(8), nn.Linear(8, 3), nn.BatchNorm1d(3, track_running_stats=False)
        )

    def forward(self, x):
        values = self.rest(self.first(x.view(-1, 1, 2, 2) + 100))
        return self.last(values.view(len(values), -1))  # which fails on no rows


def net():
    return Net().double()


def batches():
    return [
        ({"x": own["x"].double()}, labels) for own, labels in toy.plain_batches(7)
    ]  # the last has 2


@pytest.mark.processes
@pytest.mark.parametrize(
    "kind", [te.distribute.MirroredStrategy, te.distribute.FullyShardedStrategy]
)
def test_three_replicas_learn_what_a_plain_loop_does(tmp_path, caplog, kind):
    torch.manual_seed(0)
    optimizer = toy.sgd(model := net())
    for features, labels in batches() * 2:
        optimizer.zero_grad()
        F.cross_entropy(model(features["x"]), labels).backward()
        optimizer.step()
    model.eval()
    losses = [F.cross_entropy(model(own["x"]), y, reduction="sum").item() for own, y in batches()]

    settings = {"train_distribute": kind(3, num_gpus=0), "sync_batch_norm": True}
    estimator = toy.estimator(tmp_path, model=net, **settings)
    metrics, _ = te.train_and_evaluate(
        estimator, te.TrainSpec(batches, epochs=2), te.EvalSpec(batches)
    )
    toy.assert_close(toy.weights(estimator), model.state_dict())
    assert metrics["loss"] == pytest.approx(sum(losses) / toy.ROWS)
    assert "depends on the number of replicas" not in caplog.text


class Recomputed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.first, self.last, self.reentrant = nn.Linear(4, 5), nn.Linear(5, 3), reentrant
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Tanh()) for _ in range(2)
        )
        self.double()

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            if self.reentrant is None:
                x = block(x)
            else:
                x = checkpoint(block, x, use_reentrant=self.reentrant)
        return self.last(x)


def few_rows_count(features, labels, mode, model):
    losses = F.cross_entropy(model(features["x"]), labels, reduction="none")
    counts = features["counts"]
    loss = (losses * counts).sum() / counts.sum()
    return te.EstimatorSpec(mode, loss=loss, loss_weight=counts.sum())


def sparse_batches():
    """On three replicas, the last one's rows weigh nothing, and in the end it has none."""
    return [({**own, "counts": torch.arange(len(y)) % 7 < 4}, y) for own, y in batches()]


@pytest.mark.processes
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize(
    "kind", [te.distribute.MirroredStrategy, te.distribute.FullyShardedStrategy]
)
def test_a_replica_whose_loss_does_not_count_keeps_in_step(tmp_path, kind, reentrant):
    torch.manual_seed(0)
    optimizer = toy.sgd(model := Recomputed(reentrant))
    for features, labels in sparse_batches():
        optimizer.zero_grad()
        few_rows_count(features, labels, te.ModeKeys.TRAIN, model).loss.backward()
        optimizer.step()

    settings = {"train_distribute": kind(3, num_gpus=0), "sync_batch_norm": True}
    estimator = toy.estimator(
        tmp_path, None, few_rows_count, lambda: Recomputed(reentrant), **settings
    )
    toy.assert_close(toy.weights(estimator.train(sparse_batches)), model.state_dict())


def test_it_is_refused_with_micro_batches():
    with pytest.raises(te.ConfigError, match="all of a batch's rows at once"):
        te.RunConfig(sync_batch_norm=True, micro_batch_size=4)
