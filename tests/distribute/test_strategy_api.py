"""Scopes, replica contexts, `launch` and variables, with and without an Estimator."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from torch import nn

import torchest as te
from tests.support import toy
from torchest import distribute as td


def state():
    """Who is in scope, for whom the code speaks, and whether any of that was asked for."""
    return (
        td.get_strategy(),
        td.get_replica_context(),
        td.get_cross_replica_context(),
        td.has_strategy(),
    )


@pytest.fixture(autouse=True)
def outside():
    before = state()
    yield before
    assert state() == before


def test_outside_any_scope_code_speaks_for_the_one_replica_of_the_default_strategy(outside):
    default, replica, across, has_one = outside
    assert (replica.strategy, across, has_one) == (default, None, False)
    assert (replica.replica_id_in_sync_group, default.num_replicas_in_sync) == (0, 1)
    assert replica.merge_call(lambda *given: (given, state()), 5) == (
        (default, 5),
        (default, None, default, False),
    )


def test_scope_run_and_merge_call_switch_between_the_contexts():
    strategy = td.OneDeviceStrategy("cpu")
    across = strategy, None, strategy, True

    def step(a, *, b):
        replica = td.get_replica_context()
        assert replica.merge_call(lambda own: (own, state())) == (strategy, across)
        assert replica.merge_call(lambda _, x, y: x - y, args=(a,), kwargs={"y": b}) == a - b
        assert state() == (strategy, replica, None, True)
        return a * b

    with strategy.scope():
        with strategy.scope():
            assert strategy.call_for_each_replica(step, 3, b=4) == 12
        assert state() == across
    assert strategy.run(step, (2,), {"b": 5}) == 10


def test_calls_in_the_wrong_context_are_refused():
    strategy = td.Strategy()
    with pytest.raises(RuntimeError, match=r"inside `with strategy.scope"):
        strategy.call_for_each_replica(print)
    with pytest.raises(RuntimeError, match="already running on a replica"):
        strategy.run(strategy.run, (print,))
    with strategy.scope(), pytest.raises(RuntimeError, match="Cannot enter the scope"):
        td.OneDeviceStrategy().run(print)


def test_an_exception_restores_each_context_on_its_way_out():
    def step():
        before = state()
        with pytest.raises(toy.Crash):
            td.get_replica_context().merge_call(toy.crash)
        assert state() == before
        raise toy.Crash

    strategy = td.Strategy()
    with strategy.scope():
        with pytest.raises(toy.Crash):
            strategy.run(step)
        assert state() == (strategy, None, strategy, True)
    with pytest.raises(toy.Crash):
        strategy.launch(toy.crash, (None,))


def test_each_thread_has_its_own_scope(outside):
    def look(strategy):
        before = state()
        with strategy.scope():
            both_inside.wait(10)
            return before, td.get_strategy()

    strategies, both_inside = [td.Strategy(), td.Strategy()], threading.Barrier(2)
    with td.Strategy().scope(), ThreadPoolExecutor(2) as pool:
        assert list(pool.map(look, strategies)) == [(outside, one) for one in strategies]


@pytest.mark.parametrize("method", ["_call_for_each_replica", "_call_for_each_tower"])
def test_a_subclass_supplies_its_own_context_and_variables(method):
    class Loud(td.TowerContext):
        def merge_call(self, merge_fn, word):
            return word.upper()

    def call(self, fn, *args):
        with Loud(self, tower_id=4):
            return fn(*args)

    def create(self, next_creator, name, synchronization, aggregation, **others):
        return name, synchronization, aggregation

    def step(word):
        tower = td.get_tower_context()
        assert td.get_cross_tower_context() is None
        return tower.replica_id_in_sync_group, tower.merge_call(None, word), td.variable(0, "in")

    sync, agg = td.VariableSynchronization, td.VariableAggregation
    own = type("Own", (td.DistributionStrategy,), {method: call, "_create_variable": create})()
    with own.scope():
        assert td.has_distribution_strategy()
        assert td.get_distribution_strategy() is td.get_cross_tower_context() is own
        assert own.call_for_each_tower(step, "hi") == (4, "HI", ("in", sync.AUTO, agg.NONE))
        assert td.variable(0, "v", sync.ON_WRITE, "mean") == ("v", sync.ON_WRITE, agg.MEAN)
    assert isinstance(td.variable(0), td.Variable)


def test_a_variable_takes_part_in_arithmetic_and_follows_its_module():
    holder = nn.ModuleDict({"scale": td.variable([1.0, 2.0])})
    scale = holder.scale.assign_sub(0.5)
    assert (2 * scale - torch.ones(2)).tolist() == [0, 2]
    assert torch.cat([scale, scale]).tolist() == [0.5, 1.5, 0.5, 1.5]
    assert holder.double().state_dict()["scale.value"].dtype == torch.float64
    assert not list(holder.parameters())


def test_one_variable_can_be_written_to_another():
    total, part = td.variable(1.0), td.variable(2.0)
    assert float(total.assign(part).assign_add(part).assign_add(part).assign_sub(part)) == 4


def test_a_variable_that_is_written_keeps_its_own_precision():
    exact = td.variable(0.0, dtype=torch.float64)
    assert exact.assign(0.1).item() == 0.1
    assert exact.assign_sub(0.1).item() == 0


@pytest.mark.processes
def test_launch_runs_a_custom_loop_that_matches_one_process():
    def loop(batches):
        model = toy.net()
        optimizer = toy.sgd(model)
        for features, labels in strategy.distribute_dataset(batches):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(features["x"]), labels, reduction="sum").backward()
            sums = strategy.reduce("sum", [p.grad for p in model.parameters()])
            for parameter, total in zip(model.parameters(), sums, strict=True):
                parameter.grad = total
            optimizer.step()
        ids = strategy.run(lambda: td.get_replica_context().all_gather([toy.rank()]))
        return os.getpid(), ids.tolist(), strategy.worker_devices, model.state_dict()

    torch.manual_seed(3)
    model = toy.net()
    optimizer = toy.sgd(model)
    for features, labels in toy.plain_batches(7):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(features["x"]), labels, reduction="sum").backward()
        optimizer.step()

    strategy = toy.mirrored(3)
    torch.manual_seed(3)
    pids, ids, devices, weights = zip(*strategy.launch(loop, (toy.plain_batches(7),)), strict=True)
    assert (pids[0], len(set(pids))) == (os.getpid(), 3)
    assert (ids, devices) == (([0, 1, 2],) * 3, (("cpu",) * 3,) * 3)
    for own in weights:
        toy.assert_close(own, model.state_dict(), atol=1e-5)


def test_a_collective_outside_launch_says_how_to_start_the_replicas():
    with pytest.raises(te.ConfigError, match=r"strategy\.launch\(fn\)"):
        toy.mirrored(2).reduce("sum", 1.0)


@pytest.mark.processes
def test_an_error_on_one_replica_ends_launch_and_the_strategy_can_go_again():
    def total(failing):
        if strategy.run(toy.rank) == failing:
            raise ValueError("bad luck")
        return strategy.reduce("sum", 1).item()

    strategy = toy.mirrored(2)
    with pytest.raises(te.ReplicaError, match=r"(?s)worker:1.*bad luck"):
        strategy.launch(total, (1,))
    assert strategy.launch(total, kwargs={"failing": None}) == [2, 2]


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = toy.net()
        self.rows = td.variable(0, synchronization="ON_READ", aggregation="SUM")
        self.share = td.variable(0.0, synchronization="ON_READ", aggregation="MEAN")
        self.agreed = td.variable(0, synchronization="ON_WRITE", aggregation="SUM")

    def forward(self, x):
        for variable in self.rows, self.share, self.agreed:
            variable.assign_add(len(x))
        return self.net(x)


def counts(estimator):
    return [estimator.get_variable_value(f"{name}.value") for name in ("rows", "share", "agreed")]


@pytest.mark.processes
def test_a_modules_variables_are_checkpointed_and_resume_on_any_number_of_replicas(tmp_path):
    def train(replicas):
        return counts(toy.estimator(tmp_path, replicas, model=Counting).train(toy.batches))

    assert train(2) == [23, 11.5, 23]
    assert train(2) == [46, 23, 46]
    assert train(3) == pytest.approx([69, 23 + 23 / 3, 69])
    assert train(None) == pytest.approx([92, 46 + 23 / 3, 92])


@pytest.mark.processes
def test_a_warm_started_sum_is_counted_once(tmp_path):
    model = Counting()
    model(toy.X[:6])
    safetensors.torch.save_file(model.state_dict(), tmp_path / "old")
    estimator = toy.estimator(tmp_path / "new", 2, model=Counting, warm_start_from=tmp_path / "old")
    assert counts(estimator.train(toy.batches)) == [29, 17.5, 29]
