"""A parameter's gradient hook runs once on each part of the gradient, or the job says why not."""

import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchest as te
from tests.support import toy

pytestmark = pytest.mark.processes

SHARDED = te.distribute.FullyShardedStrategy(2, num_gpus=0)
SERVERS = te.distribute.ParameterServerStrategy(1, 1)
each_sum = pytest.mark.parametrize("fast_paths", [True, False], ids=["shared memory", "gloo"])


def damp(weight):
    weight.register_hook(lambda gradient: gradient * 0.1)


def damped():
    damp((model := toy.net())[0].weight)
    return model


def plain_sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


@each_sum
@pytest.mark.parametrize("micro_batch_size", [None, 1])
def test_replicas_scale_a_gradient_once(tmp_path, caplog, fast_paths, micro_batch_size):
    torch.manual_seed(0)
    optimizer = toy.sgd(model := damped())
    for features, labels in toy.plain_batches(11):  # one replica has none of the last batch
        optimizer.zero_grad()
        F.cross_entropy(model(features["x"]), labels).backward()
        optimizer.step()

    settings = {"fast_paths": fast_paths, "micro_batch_size": micro_batch_size}
    estimator = toy.estimator(tmp_path, 2, model=damped, **settings).train(toy.rows().batch(11))
    toy.assert_close(toy.weights(estimator), model.state_dict())
    assert "A gradient hook ('0.weight')" in caplog.text


@each_sum
def test_a_hook_after_accumulation_runs_once_a_step(tmp_path, fast_paths):
    def model():
        weight = (made := toy.net())[0].weight
        weight.register_post_accumulate_grad_hook(lambda _: notes.add(toy.rank()))
        return made

    notes = toy.Notes(tmp_path / "notes")
    toy.estimator(tmp_path / "run", 2, model=model, fast_paths=fast_paths).train(toy.batches)
    assert sorted(notes.read()) == [0] * 5 + [1] * 5


class Lookup(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.table = table

    def forward(self, x):
        return self.table(x[:, 0].abs().long())


def damped_table(kind, *sizes, **options):
    def model():
        damp((table := kind(*sizes, **options)).weight)
        return Lookup(table)

    return model


class DampsLater(te.Hook):
    def after_step(self, run):
        damp(run.model[0].weight)


@pytest.mark.parametrize(
    ("strategy", "model", "hooks"),
    [
        (SHARDED, damped, []),
        (SHARDED, toy.net, [DampsLater()]),
        (SERVERS, damped_table(nn.Embedding, 9, 3, sparse=True), []),
        (None, damped_table(te.distribute.DynamicEmbedding, 3), []),
    ],
    ids=["sharded", "sharded, later", "table on servers", "dynamic table"],
)
def test_a_hook_that_would_never_run_is_refused(tmp_path, strategy, model, hooks):
    estimator = toy.estimator(tmp_path, model=model, optimizer=plain_sgd, train_distribute=strategy)
    with pytest.raises(te.TorchestError, match="has a gradient hook"):
        estimator.train(toy.batches, hooks)


def test_a_hook_on_the_meta_device_is_said_to_be_lost(tmp_path, caplog):
    def model():
        with torch.device("meta"):
            return damped()

    toy.estimator(tmp_path, model=model).train(toy.batches)
    assert "The gradient hook of 0.weight is lost" in caplog.text


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = nn.Parameter(torch.randn(9, 3))

    def forward(self, x):
        return F.embedding(x[:, 0].abs().long(), self.rows, sparse=True)


@each_sum
def test_a_sparse_gradient_outside_a_table_is_named_and_not_taken_for_a_lost_peer(
    tmp_path, fast_paths
):
    excepthook = sys.excepthook
    estimator = toy.estimator(tmp_path, 2, model=Functional, fast_paths=fast_paths)
    with pytest.raises(te.ModelFnError, match="rows has a sparse gradient"):
        estimator.train(toy.batches)
    assert sys.excepthook is excepthook
