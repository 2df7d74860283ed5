"""The Estimator on parameter servers, with real processes."""

import functools
import itertools
import os
import socket
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchest as te
from tests.support import toy
from tests.support.cluster import listening_addresses, wait_for
from tests.support.transports import each_transport
from torchest.distribute import ParameterServerStrategy
from torchest.distribute.parameter_server.worker.remote_table import RemoteTable

pytestmark = pytest.mark.processes


class Tables(nn.Module):
    """Each kind of table, one of them looked up twice, around a dense layer."""

    def __init__(self):
        super().__init__()
        self.ours = te.distribute.Embedding(40, 3, padding_idx=2)
        self.bag = te.distribute.EmbeddingBag(9, 3, mode="sum")
        self.torchs = nn.Embedding(5, 3, sparse=True)
        self.dense, self.unused = toy.net(dropout=0.2), nn.Linear(2, 2)
        self.frozen = nn.Linear(4, 4).requires_grad_(False)

    def forward(self, features):
        ids = features["id"]
        rows = self.ours(ids) + self.ours(ids // 2) + self.torchs(ids % 5)
        return (
            self.dense(self.frozen(features["x"]))
            + rows
            + self.bag(torch.stack([ids % 9, ids % 4], 1))
        )


def model_fn(features, labels, mode, model):
    return te.EstimatorSpec(mode, loss=F.cross_entropy(model(features), labels))


def optimizers(dense, sparse, **settings):
    def build(model):
        tables = [model.ours.weight, model.bag.weight, model.torchs.weight]
        groups = [
            {"params": model.dense[0].parameters(), "lr": 0.02},
            {"params": [*model.dense[3].parameters(), *model.unused.parameters()]},
        ]
        return {
            "dense": dense(groups, lr=0.05, weight_decay=0.01, **settings),
            "sparse": sparse(tables, lr=0.1, **settings),
        }

    return build


OPTIMIZERS = {
    "SGD": optimizers(torch.optim.SGD, torch.optim.SGD, momentum=0.5),
    "Adagrad": optimizers(torch.optim.Adagrad, torch.optim.Adagrad, initial_accumulator_value=0.1),
    "Adam": optimizers(torch.optim.Adam, torch.optim.SparseAdam),
}


def job(folder, strategy=None, optimizer="Adam", **settings):
    return toy.estimator(
        folder,
        None,
        model_fn,
        Tables,
        OPTIMIZERS[optimizer],
        lr_scheduler=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5),
        train_distribute=strategy,
        **settings,
    )


def shuffled():
    return toy.rows().shuffle().batch(5)


@pytest.mark.parametrize(("servers", "transport"), [(1, "rpc"), (2, "rpc"), (2, "zmq")])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_one_worker_reproduces_one_process(tmp_path, optimizer, servers, transport):
    def run(name, strategy):
        estimator = job(tmp_path / name, strategy, optimizer, save_checkpoints_steps=4)
        result, _ = te.train_and_evaluate(
            estimator, te.TrainSpec(shuffled, epochs=3), te.EvalSpec(toy.batches)
        )
        return toy.weights(estimator), result, toy.saved_steps(tmp_path / name)

    weights, result, saved = run(
        "servers", ParameterServerStrategy(1, servers, transport=transport)
    )
    expected_weights, expected_result, expected_saved = run("alone", None)
    toy.assert_close(weights, expected_weights)
    assert (result, saved) == (pytest.approx(expected_result), expected_saved)


class EditsItsIds(Tables):
    def forward(self, features):
        features["id"] += 1
        return super().forward(features)


@pytest.mark.parametrize(("model", "spared"), [(Tables, 1), (EditsItsIds, 0)])
def test_rows_that_come_with_the_push_are_those_of_a_lookup(tmp_path, monkeypatch, model, spared):
    calls, read = [], RemoteTable.read
    monkeypatch.setattr(RemoteTable, "read", lambda *call: calls.append(1) or read(*call))

    def trained(name, **settings):
        settings["train_distribute"] = ParameterServerStrategy(1, 2)
        estimator = toy.estimator(
            tmp_path / name, None, model_fn, model, OPTIMIZERS["Adagrad"], **settings
        )
        calls.clear()
        return toy.weights(estimator.train(toy.endless, steps=12)), len(calls)

    (fast, few), (plain, many) = trained("fast"), trained("plain", fast_paths=False)
    toy.assert_same_bits(fast, plain)
    # Of the four lookups in a step, one is of a leaf as it is. The first step shows that.
    assert (many, few) == (4 * 12, 4 * 12 - spared * 11)


def test_a_compiled_model_looks_its_rows_up(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    compiled = job(tmp_path / "a", ParameterServerStrategy(1, 2), "Adagrad", compile=True)
    plain = job(tmp_path / "b", None, "Adagrad")
    toy.assert_close(*(toy.weights(each.train(shuffled, steps=4)) for each in (compiled, plain)))


def test_clipping_and_micro_batches_are_those_of_one_process(tmp_path):
    def trained(name, strategy):
        estimator = job(tmp_path / name, strategy, "SGD", clip_grad_norm=0.2, micro_batch_size=2)
        return toy.weights(estimator.train(shuffled, epochs=2))

    toy.assert_close(trained("servers", ParameterServerStrategy(1, 2)), trained("alone", None))


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_checkpoint_moves_between_strategies_and_sizes_with_its_optimizer(tmp_path, optimizer):
    strategies = [
        None,
        ParameterServerStrategy(1, 2),
        ParameterServerStrategy(1, 3),
        toy.mirrored(1),
        None,
    ]
    for strategy in strategies:
        moved = job(tmp_path / "moved", strategy, optimizer)
        moved.train(shuffled, steps=3, epochs=None, resume_input=True)
    expected = job(tmp_path / "alone", None, optimizer).train(shuffled, steps=15, epochs=None)
    toy.assert_close(toy.weights(moved), toy.weights(expected))


def test_two_mirrored_replicas_go_on_from_the_servers_checkpoint(tmp_path):
    def trained(name, first, second):
        toy.estimator(tmp_path / name, train_distribute=first).train(toy.batches)
        return toy.weights(
            toy.estimator(tmp_path / name, train_distribute=second).train(toy.batches)
        )

    toy.assert_close(
        trained("a", ParameterServerStrategy(1, 2), toy.mirrored(2)), trained("b", None, None)
    )


def noting(notes, pause=0.0):
    def model_fn(features, labels, mode, model, global_step, config):
        if mode == te.ModeKeys.TRAIN:
            notes.add(
                {"step": global_step, "ids": features["id"].tolist(), "worker": config.task_id}
            )
            time.sleep(pause)
        return toy.model_fn(features, labels, mode, model)

    return model_fn


@each_transport
def test_workers_take_each_batch_and_each_step_once_and_follow_the_schedule(tmp_path, transport):
    notes, rates = toy.Notes(tmp_path / "notes"), toy.Notes(tmp_path / "rates")

    class Rates(te.Hook):
        def before_update(self, run):
            rates.add([run.global_step, run.optimizers["optimizer"].param_groups[0]["lr"]])

    estimator = toy.estimator(
        tmp_path / "run",
        None,
        noting(notes, 0.02),
        lr_scheduler=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
        train_distribute=ParameterServerStrategy(3, 2, transport=transport),
        save_checkpoints_steps=7,
    )
    estimator.train(toy.rows().shuffle().batch(2), [Rates()], epochs=2)
    assert sorted(note["step"] for note in notes.read()) == list(range(24))
    assert sorted(row for note in notes.read() for row in note["ids"]) == sorted(
        [*range(toy.ROWS)] * 2
    )
    assert {note["worker"] for note in notes.read()} == {0, 1, 2}
    assert [rate for _, rate in sorted(rates.read())] == pytest.approx(
        [0.1 * 0.9**k for k in range(24)]
    )
    assert toy.saved_steps(tmp_path / "run") == [0, 7, 14, 21, 24]


@each_transport
def test_every_server_has_applied_exactly_the_steps_of_each_checkpoint(tmp_path, transport):
    """The gradient is 1 everywhere, so each value counts the updates that it has had."""

    class Counters(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Parameter(torch.zeros(5)), nn.Parameter(torch.zeros(4))
            self.table = te.distribute.Embedding(6, 1, initializer=nn.init.zeros_)
            self.calls = te.distribute.variable(0, aggregation="SUM")

    def model_fn(features, mode, model):
        model.calls.assign_add(1)
        return te.EstimatorSpec(
            mode, loss=-(model.a.sum() + model.b.sum() + model.table(torch.arange(6)).sum())
        )

    estimator = toy.estimator(
        tmp_path,
        None,
        model_fn,
        Counters,
        lambda model: torch.optim.SGD(model.parameters(), 1.0),
        train_distribute=ParameterServerStrategy(3, 2, transport=transport),
        save_checkpoints_steps=25,
    )
    estimator.train(toy.endless, max_steps=110)
    assert toy.saved_steps(tmp_path) == [25, 50, 75, 100, 110]
    for step in toy.saved_steps(tmp_path):
        state = estimator.load_model(tmp_path / f"model.ckpt-{step}").state_dict()
        assert torch.cat([value.flatten() for value in state.values()]).tolist() == [step] * 16
    assert len(list(tmp_path.glob("model.ckpt-110/model-*"))) == 3  # each server's, and the chief's


@pytest.mark.parametrize("bound", [0, 1, None])
def test_staleness_is_bounded_and_is_a_curve(tmp_path, bound):
    def slow_chief(features, labels, mode, model, config):
        time.sleep(0.05 if config.is_chief else 0.002)
        return toy.model_fn(features, labels, mode, model)

    strategy = ParameterServerStrategy(3, 1, max_staleness=bound)
    toy.estimator(
        tmp_path, None, slow_chief, train_distribute=strategy, save_summary_steps=1
    ).train(toy.endless, steps=60)
    worst = max(value for _, value in toy.curves(tmp_path)["staleness"])
    assert worst > 1 if bound is None else worst <= bound


def test_no_worker_holds_a_tables_rows_and_initial_values_ignore_the_servers(tmp_path):
    def model():
        return nn.ModuleDict({"table": te.distribute.Embedding(150_001, 4)})

    def model_fn(features, mode, model):
        assert len(model.table.weight) == 0
        return te.EstimatorSpec(mode, loss=model.table(features["id"]).sum())

    torch.manual_seed(0)
    expected = model().state_dict()
    for servers in (1, 3):
        strategy = ParameterServerStrategy(2, servers)
        estimator = toy.estimator(
            tmp_path / str(servers), None, model_fn, model, train_distribute=strategy
        )
        first = estimator.train(toy.batches).load_model(tmp_path / str(servers) / "model.ckpt-0")
        toy.assert_same_bits(first.state_dict(), expected)


def test_a_self_started_job_listens_and_connects_on_loopback_only(tmp_path):
    pids, found = toy.Notes(tmp_path / "pids"), []

    def look(run):
        siblings = {os.getpid(), *children_of_zygote(wait_for(pids.read, "a worker")[0])}
        found.extend(itertools.chain(*map(listening_addresses, siblings)))

    def children_of_zygote(pid):
        with open(f"/proc/{pid}/task/{pid}/children") as file:
            return map(int, file.read().split())

    class Parent(te.Hook):
        def begin(self, run):
            if not run.is_chief:
                pids.add(os.getppid())

    servers = [ParameterServerStrategy(2, 2, transport=name) for name in ("rpc", "zmq")]
    for number, strategy in enumerate([*servers, toy.mirrored(2)]):
        found.clear()
        toy.estimator(tmp_path / str(number), train_distribute=strategy).train(
            toy.batches, [Parent(), toy.At(1, look, 0)]
        )
        assert len(found) >= 3
        assert set(found) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


@pytest.mark.parametrize("ending", ["max_steps", "input", "hook"])
def test_all_four_roles_exit_with_the_same_result_however_training_ends(tmp_path, cluster, ending):
    class StopFromAnyone(te.Hook):
        def after_step(self, run):
            if ending == "hook" and run.global_step >= 9:
                run.request_stop()

    def run():
        spec = te.TrainSpec(
            toy.batches if ending == "input" else toy.endless,
            12 if ending == "max_steps" else None,
            [StopFromAnyone()],
        )
        return te.train_and_evaluate(
            toy.estimator(tmp_path / "run"), spec, te.EvalSpec(toy.batches)
        )

    first, *others = cluster(chief=1, worker=2, ps=2, evaluator=1).run(run).values()
    assert others == [first] * 5
    assert first[0]["global_step"] == toy.saved_steps(tmp_path / "run")[-1]
    assert (
        first[0]["global_step"] in {"max_steps": [12], "input": [5], "hook": range(9, 40)}[ending]
    )


def test_the_chief_waits_for_a_slow_worker_that_comes_late(tmp_path, cluster):
    notes = toy.Notes(tmp_path / "notes")

    def run():
        def shard(input_context):
            return toy.endless().take(20 if input_context.input_pipeline_id else 2)

        toy.estimator(tmp_path / "run", None, noting(notes, 0.01)).train(shard)

    tasks = cluster(chief=1, worker=1, ps=1)
    early = [tasks.start(name, run) for name in ("chief:0", "ps:0")]
    wait_for(lambda: len(notes.read()) == 2, "the chief's two steps")
    assert [task.wait() for task in (tasks.start("worker:0", run), *early)] == [0, 0, 0]
    assert toy.saved_steps(tmp_path / "run") == [0, 22]


@each_transport
def test_a_slow_last_save_is_no_failure_and_several_calls_follow_each_other(
    tmp_path, cluster, transport
):
    class Slow(te.CheckpointSaverListener):
        def before_save(self, run, step):
            time.sleep(3.5 if step == 6 else 0)

    def run():
        estimator = toy.estimator(
            tmp_path / "run",
            timeout_secs=2,
            train_distribute=ParameterServerStrategy(transport=transport),
        )
        estimator.train(toy.endless, steps=3).train(toy.endless, steps=3, saving_listeners=[Slow()])
        return estimator.evaluate(toy.batches)["global_step"]

    tasks = cluster(chief=1, worker=2, ps=2).start_all(run)
    assert [(task.result(), task.stderr) for task in tasks.values()] == [(6, "")] * 5


@each_transport
def test_a_server_needs_none_of_the_job_and_takes_its_share_of_the_cores(
    tmp_path, cluster, transport
):
    tasks = cluster(worker=1, ps=1)
    spec = tasks.spec

    def serve():
        server = te.distribute.Server(
            spec, "ps", 0, te.RunConfig(num_cores=3), start=False, transport=transport
        )
        server.start()
        server.join()
        return server.target, torch.get_num_threads()

    server = tasks.spawn("server", serve)
    strategy = ParameterServerStrategy(transport=transport)
    worker = tasks.start(
        "worker:0", lambda: toy.weights(job(tmp_path / "a", strategy).train(shuffled))
    )
    toy.assert_close(worker.result(), toy.weights(job(tmp_path / "b").train(shuffled)))
    assert server.result() == (spec["ps"][0], 3)


class Clamping(te.Hook):
    def after_step(self, run):
        with torch.no_grad():
            run.model.dense[0].weight.clamp_(-0.1, 0.1)


class Synchronous(te.Hook):
    needs_synchronous_steps = True


@pytest.mark.parametrize(
    ("optimizer", "hooks", "message"),
    [
        (
            lambda model: torch.optim.LBFGS(model.parameters()),
            [],
            "cannot run the optimizer.*LBFGS",
        ),
        (lambda model: torch.optim.Adam(model.parameters()), [], "Adam.*sparse"),
        (OPTIMIZERS["SGD"], [Synchronous()], "hook Synchronous needs synchronous steps"),
        (OPTIMIZERS["SGD"], [Clamping()], "changed a parameter in place"),
    ],
)
def test_what_cannot_work_on_servers_is_refused(tmp_path, optimizer, hooks, message):
    estimator = toy.estimator(
        tmp_path, None, model_fn, Tables, optimizer, train_distribute=ParameterServerStrategy(1, 1)
    )
    with pytest.raises(te.TorchestError, match=message):
        estimator.train(shuffled, hooks)
    assert toy.saved_steps(tmp_path) in ([], [0])


@each_transport
def test_an_id_out_of_range_ends_every_task_and_names_the_worker(tmp_path, cluster, transport):
    def shard(input_context):
        far = 77 * input_context.input_pipeline_id
        return toy.endless().map(lambda f, y: ({**f, "id": f["id"] * 0 + far}, y))

    strategy = ParameterServerStrategy(transport=transport)
    tasks = cluster(worker=2, ps=2).start_all(lambda: job(tmp_path / "run", strategy).train(shard))
    for name, task in tasks.items():
        assert task.wait() == 1
        assert "Id 77 is out of range for the table ours.weight" in task.stderr
        assert name == "worker:1" or "worker:1 (rank 1) failed" in task.stderr


@each_transport
def test_a_worker_with_another_model_dir_is_turned_away(tmp_path, cluster, transport):
    go_on = tmp_path / "go on"

    def run(folder="run"):
        hold = toy.At(1, lambda run: wait_for(go_on.exists, "the stranger"))
        strategy = ParameterServerStrategy(transport=transport)
        estimator = toy.estimator(tmp_path / folder, train_distribute=strategy)
        return estimator.train(toy.batches, [hold], max_steps=5).get_variable_value("global_step")

    tasks = cluster(chief=1, worker=1, ps=1)
    chief, server = tasks.start("chief:0", run), tasks.start("ps:0", run)
    worker = tasks.start("worker:0", lambda: run("other"))
    assert worker.wait() == 1
    assert "MismatchError: The model_dir" in worker.stderr
    go_on.touch()
    assert chief.result() == server.result() == 5


@pytest.mark.parametrize(
    ("stranger", "message"),
    [
        ({"model": lambda: nn.Linear(4, 3)}, "the model differs"),
        ({"params": {"lr": 2}}, "params differs (lr"),
        (
            {"optimizer": lambda model: torch.optim.SGD(model.parameters(), lr=100.0)},
            "the optimizers' settings differs (optimizer differs (lr of group 0",
        ),
    ],
)
@each_transport
def test_a_worker_of_another_job_is_turned_away_and_the_job_goes_on(
    tmp_path, cluster, stranger, message, transport
):
    go_on = tmp_path / "go on"

    def run(**arguments):
        hold = toy.At(1, lambda run: wait_for(go_on.exists, "the stranger"))
        estimator = toy.estimator(
            tmp_path / "run",
            train_distribute=ParameterServerStrategy(transport=transport),
            **arguments,
        )
        return toy.weights(estimator.train(toy.batches, [hold], max_steps=5))

    tasks = cluster(chief=1, worker=1, ps=1)
    chief, server = tasks.start("chief:0", run), tasks.start("ps:0", run)
    worker = tasks.start("worker:0", lambda: run(**stranger))
    assert worker.wait() == 1
    assert (
        f"worker:0 (rank 1) does not match the job that the parameter servers are running: "
        f"{message}" in worker.stderr
    )
    go_on.touch()
    toy.assert_close(
        chief.result(), toy.weights(toy.estimator(tmp_path / "alone").train(toy.batches))
    )
    assert server.wait() == 0


@each_transport
def test_a_port_in_use_and_a_server_that_never_appears_are_named(tmp_path, cluster, transport):
    def run():
        strategy = ParameterServerStrategy(transport=transport)
        toy.estimator(tmp_path, startup_timeout_secs=2, train_distribute=strategy).train(
            toy.batches
        )

    tasks = cluster(worker=1, ps=2)
    with socket.create_server(("127.0.0.1", int(tasks.spec["ps"][1].split(":")[1]))):
        server = tasks.start("ps:1", run)
        assert server.wait() == 1
    assert f"ps:1 cannot listen on {tasks.spec['ps'][1]}: the port is in use" in server.stderr
    tasks.start("ps:0", run)
    worker = tasks.start("worker:0", run)
    assert worker.wait() >= 128
    assert f"but ps:1 at {tasks.spec['ps'][1]} did not appear" in worker.stderr


@each_transport
def test_under_torchrun_the_last_ranks_are_servers(tmp_path, cluster, transport):
    def run():
        estimator = toy.estimator(
            tmp_path / "run",
            train_distribute=ParameterServerStrategy(num_ps=2, transport=transport),
        )
        return te.train_and_evaluate(
            estimator, te.TrainSpec(toy.endless, 9), te.EvalSpec(toy.batches)
        )[0]

    ranks = cluster(store=1)
    host, port = ranks.spec["store"][0].split(":")
    shared = {"WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "4", "MASTER_ADDR": host, "MASTER_PORT": port}
    tasks = [
        ranks.spawn(f"rank{r}", run, {**shared, "RANK": str(r), "LOCAL_RANK": str(r)})
        for r in range(4)
    ]
    assert [task.result()["global_step"] for task in tasks] == [9] * 4


@pytest.mark.slow
def test_twenty_four_workers_start_train_and_exit(tmp_path):
    notes = toy.Notes(tmp_path / "notes")
    strategy = ParameterServerStrategy(24, 2)
    toy.estimator(tmp_path, None, noting(notes, 0.2), train_distribute=strategy).train(
        toy.endless, max_steps=480
    )
    assert sorted(note["step"] for note in notes.read()) == list(range(480))
    assert {note["worker"] for note in notes.read()} == set(range(24))
