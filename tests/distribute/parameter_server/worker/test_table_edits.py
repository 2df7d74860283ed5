"""Hooks and factories that touch a table whose rows are on the servers."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchest as te
from tests.support import toy
from torchest.core.logs import warn_once
from torchest.distribute import DynamicEmbedding, Embedding, ParameterServerStrategy

pytestmark = pytest.mark.processes


@pytest.fixture(autouse=True)
def _no_earlier_warnings():
    warn_once.cache_clear()


class Net(nn.Module):
    def __init__(self, edit=None):
        super().__init__()
        self.dense, self.torchs = toy.net(), nn.Embedding(9, 3, sparse=True)
        self.ours, self.dynamic = Embedding(7, 3, padding_idx=1), DynamicEmbedding(3, min_count=2)
        if edit:
            edit(self.ours.weight)

    def forward(self, features):
        ids = features["id"]
        rows = self.torchs(ids % 9) + self.ours(ids % 7) + self.dynamic(ids % 11)
        return self.dense(features["x"]) + rows


class EditingGradients(te.Hook):
    def before_update(self, run):
        for weight in run.model.parameters():
            if run.global_step % 4 == 1:
                weight.grad.mul_(0.3)
            elif run.global_step % 4 == 2:
                weight.grad = weight.grad / (1 + weight.grad.to_dense().norm())
        if run.global_step == 3:
            run.model.zero_grad()


def job(folder, servers=None, edit=None):
    return toy.estimator(
        folder,
        model_fn=te.supervised(F.cross_entropy),
        model=lambda: Net(edit),
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.3),
        train_distribute=servers and ParameterServerStrategy(1, servers),
        clip_grad_norm=0.8,
    )


def test_a_hook_changes_their_gradients_as_in_one_process(tmp_path, caplog):
    def trained(name, servers):
        return job(tmp_path / name, servers).train(toy.batches, [EditingGradients()], epochs=3)

    toy.assert_close(toy.weights(trained("a", 2)), toy.weights(trained("b", None)))
    assert not caplog.messages


def test_a_hook_that_reads_their_rows_is_warned(tmp_path, caplog):
    class Reading(te.Hook):
        def before_update(self, run):
            assert run.model.ours.weight.norm().isnan()

    job(tmp_path, 1).train(toy.batches, [Reading()])
    assert "before_update uses a table's weight" in caplog.text


@pytest.mark.parametrize("reads", [False, True])
def test_a_scheduled_function_that_reads_their_gradients_is_warned(capfd, reads):
    def step(shared):
        with shared.step() as table:
            table.zero_grad()
            table(torch.tensor([1])).sum().backward()
            return reads and table.weight.grad

    with te.distribute.ClusterCoordinator(ParameterServerStrategy(1, 1)) as coordinator:
        model = nn.Embedding(3, 2, sparse=True)
        shared = coordinator.share(model, torch.optim.SGD(model.parameters()))
        coordinator.fetch([coordinator.schedule(step, (shared,)) for _ in range(2)])
    assert ("uses the grad of a table" in capfd.readouterr().err) == reads


@pytest.mark.parametrize("table", ["torchs", "ours"])
def test_a_hook_that_changes_their_rows_is_refused(tmp_path, table):
    edit = toy.At(2, lambda run: getattr(run.model, table).weight.data.clamp_(-0.1, 0.1))
    with pytest.raises(te.ModelFnError, match="changed a parameter in place"):
        job(tmp_path, 1).train(toy.batches, [edit])


@pytest.mark.parametrize("edit", [None, lambda weight: weight.data.zero_()], ids=["none", "zero"])
def test_a_factory_that_sets_their_rows_is_warned(tmp_path, capfd, caplog, edit):
    job(tmp_path, 1, edit).train(toy.batches)
    assert ("has been changed in place" in capfd.readouterr().err + caplog.text) == bool(edit)
