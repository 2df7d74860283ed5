"""Calls that a worker saves or overlaps, against the plain protocol, with real processes."""

import itertools
import os
import signal
import time
from collections import Counter

import pytest
import torch
from torch import nn

import torchest as te
from tests.support import toy
from tests.support.cluster import wait_for
from tests.support.transports import each_transport
from torchest.canned.manual_backward import ManualBackward
from torchest.distribute import ParameterServerStrategy
from torchest.distribute.parameter_server.worker import parameter_client
from torchest.optim.adagrad import Adagrad

pytestmark = pytest.mark.processes

ROWS, WORKERS = 150, 3


class Tally(nn.Module):
    """Counts the updates of each worker, and on each of two servers those of each row."""

    def __init__(self):
        super().__init__()
        self.by_worker = nn.Parameter(torch.zeros(WORKERS))
        self.by_row = te.distribute.Embedding(2 * ROWS, 1, initializer=nn.init.zeros_)


def ids():
    return te.data.Dataset.from_tensor_slices(torch.arange(2 * ROWS).view(2, ROWS).T.contiguous())


def global_batches():
    return ids().shuffle().batch(1)


def shards(input_context):
    return ids().shard(WORKERS, input_context.input_pipeline_id).batch(1)


def tallying(folder, strategy, at_step=lambda rank, taken: None, **settings):
    """Notes each step, and how many of the worker's own updates its weights lack."""
    notes, counter = toy.Notes(folder / "notes"), itertools.count()

    def model_fn(features, mode, model, config, global_step):
        rank, taken = config.global_id_in_cluster, next(counter)
        notes.add([global_step, taken - int(model.by_worker[rank])])
        at_step(rank, taken)
        time.sleep(0.002)
        return te.EstimatorSpec(mode, loss=-model.by_worker[rank] - model.by_row(features).sum())

    def sgd(model):
        return torch.optim.SGD(model.parameters(), 1.0)

    settings |= {"save_checkpoints_steps": 70, "keep_checkpoint_max": None}
    return notes, toy.estimator(
        folder / "run", None, model_fn, Tally, sgd, train_distribute=strategy, **settings
    )


def assert_exact(estimator, steps, epochs):
    assert toy.saved_steps(estimator.model_dir) == [*range(0, steps, 70), steps]
    for step in toy.saved_steps(estimator.model_dir):
        model = estimator.load_model(f"{estimator.model_dir}/model.ckpt-{step}")
        first, second = model.by_row.weight.view(2, ROWS)
        assert first.tolist() == second.tolist()
        assert first.sum() == model.by_worker.sum() == step
        assert first.max() - first.min() <= 1
    assert first.max() == epochs


@each_transport
@pytest.mark.parametrize("input_fn", [global_batches, shards])
def test_workers_that_run_ahead_apply_each_batch_once_and_save_and_end_exactly(
    tmp_path, input_fn, transport
):
    notes, estimator = tallying(tmp_path, ParameterServerStrategy(WORKERS, 2, transport=transport))
    estimator.train(input_fn, max_steps=400, epochs=None)
    steps, lags = zip(*notes.read(), strict=True)
    assert sorted(steps) == list(range(400))
    assert set(lags) == {0, 1}
    assert_exact(estimator, 400, 3)


@pytest.mark.parametrize("reason", ["plain", "bounded", "hook", "list", "alone"])
def test_otherwise_each_step_sees_the_workers_last_update(tmp_path, reason):
    workers, bound = 1 if reason == "alone" else WORKERS, 5 if reason == "bounded" else None
    strategy = ParameterServerStrategy(workers, 2, max_staleness=bound)
    notes, estimator = tallying(tmp_path, strategy, fast_paths=reason != "plain")
    input_fn = list(global_batches()) if reason == "list" else global_batches
    estimator.train(input_fn, [toy.At(0, None)] * (reason == "hook"))
    assert {lag for _, lag in notes.read()} == {0}
    assert_exact(estimator, ROWS, 1)


@pytest.mark.parametrize("input_fn", [global_batches, shards])
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP], ids=str)
def test_the_tickets_of_a_worker_that_ran_ahead_are_used_once(tmp_path, cluster, input_fn, fault):
    struck, is_back = tmp_path / "struck", tmp_path / "is back"

    def run():
        def at_step(rank, taken):
            if rank == 2 and taken == 20 and not struck.exists():
                struck.touch()
                os.kill(os.getpid(), fault)
            if rank != 2 and not is_back.exists():
                time.sleep(0.2)  # so that there are batches left for it

        _, estimator = tallying(tmp_path, ParameterServerStrategy(), at_step)
        estimator.train(input_fn, epochs=2)

    tasks = cluster(chief=1, worker=2, ps=2)
    others = tasks.start_all(run)
    victim = others.pop("worker:1")
    if fault == signal.SIGSTOP:
        wait_for(victim.is_stopped, "the freeze")
        wait_for(lambda: "(rank 2) is silent" in others["ps:0"].stderr, "the eviction")
        time.sleep(1)  # it is right either way, but after the fences its pushes are refused
        victim.signal(signal.SIGCONT)
    else:
        assert victim.wait() != 0
        victim = tasks.start("worker:1", run)
    is_back.touch()
    assert [task.wait() for task in others.values()] == [0] * 4
    victim.signal(signal.SIGKILL)  # a replacement may have come after the end
    model = tallying(tmp_path, None)[1].load_model()
    assert model.by_row.weight.flatten().tolist() == [2] * 2 * ROWS
    assert model.by_worker.sum() == 2 * ROWS


class Columns(nn.Module):
    """Each table is called on one column of the ids. The middle server has none of their rows."""

    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(te.distribute.Embedding(30, 2) for _ in range(2))
        self.scale = nn.Parameter(torch.ones(2))

    def forward(self, ids):
        return sum(table(ids[:, n]) for n, table in enumerate(self.tables)) * self.scale


def train_columns(folder, monkeypatch, optimizer, bound=None, **settings):
    """Returns the weights, and the number of calls of each method."""
    calls, call_of = Counter(), parameter_client.call_of

    def counted(method, *arguments):
        calls[method.__name__] += 1
        return call_of(method, *arguments)

    ids = torch.arange(24).view(12, 2) % 7
    ids[5] += 20
    strategy = ParameterServerStrategy(1, 3, max_staleness=bound)
    model_fn = te.supervised(nn.functional.mse_loss)
    estimator = toy.estimator(
        folder, None, model_fn, Columns, optimizer, train_distribute=strategy, **settings
    )
    with monkeypatch.context() as patch:
        patch.setattr(parameter_client, "call_of", counted)
        estimator.train(te.data.Dataset.from_tensor_slices((ids, ids.float())).batch(1))
    return toy.weights(estimator), calls


@pytest.mark.parametrize(
    ("optimizer", "pushes"),
    [
        # After the first push, the last server hears only of one lookup and one update.
        (lambda model: Adagrad(model.parameters(), 0.1), 3 + 11 + 2),
        (lambda model: torch.optim.SGD(model.parameters(), 0.1), 3 + 11 + 2),
        (lambda model: torch.optim.SGD(model.parameters(), 0.01, momentum=0.9), 3 * 12),
        (lambda model: torch.optim.Adagrad(model.parameters(), 0.1, lr_decay=0.1), 3 * 12),
    ],
)
def test_a_server_that_a_step_leaves_alone_is_not_called(tmp_path, monkeypatch, optimizer, pushes):
    fast, few = train_columns(tmp_path / "a", monkeypatch, optimizer)
    plain, many = train_columns(tmp_path / "b", monkeypatch, optimizer, fast_paths=False)
    toy.assert_close(fast, plain)
    assert (few["push"], few["lookup"]) == (pushes, 2)
    assert (many["push"], many["lookup"]) == (3 * 12, 2 * 12)


def test_with_a_staleness_bound_the_rows_come_with_the_pull(tmp_path, monkeypatch):
    fast, few = train_columns(tmp_path / "a", monkeypatch, toy.sgd, bound=0)
    plain, many = train_columns(tmp_path / "b", monkeypatch, toy.sgd, bound=0, fast_paths=False)
    toy.assert_same_bits(fast, plain)
    assert (few["lookup"], many["lookup"]) == (2, 2 * 12)


@pytest.mark.parametrize("servers", [1, 2])
def test_a_ready_made_model_takes_its_shortcut_with_remote_rows(tmp_path, monkeypatch, servers):
    taken, run = [], ManualBackward.run

    def noting(*arguments):
        taken.append(spec := run(*arguments))
        return spec

    def trained(name, **settings):
        column = te.feature_column.categorical_column_with_identity("id", toy.ROWS)
        estimator = te.DNNLinearCombinedClassifier(
            model_dir=tmp_path / name,
            linear_feature_columns=[column],
            dnn_feature_columns=[te.feature_column.embedding_column(column, 3)],
            dnn_hidden_units=[4],
            n_classes=3,
            config=te.RunConfig(random_seed=0, **settings),
        )
        return toy.weights(estimator.train(toy.endless, steps=12))

    strategy = ParameterServerStrategy(1, servers)
    plain, alone = trained("plain", train_distribute=strategy, fast_paths=False), trained("alone")
    monkeypatch.setattr(ManualBackward, "run", noting)
    fast = trained("fast", train_distribute=strategy)
    assert [spec is not None for spec in taken] == [True] * 12
    toy.assert_close(fast, plain)
    toy.assert_same_bits(fast, alone)
