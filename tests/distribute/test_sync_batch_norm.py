"""`sync_batch_norm` against torch's own BatchNorm on whole batches."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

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


def test_it_is_refused_with_micro_batches():
    with pytest.raises(te.ConfigError, match="all of a batch's rows at once"):
        te.RunConfig(sync_batch_norm=True, micro_batch_size=4)
