"""One script on every task of a cluster."""

import os
import signal
import time

import pytest
import torch

import torchest as te
from tests.support import toy, wide_deep
from tests.support.cluster import wait_for

pytestmark = pytest.mark.processes


@pytest.mark.parametrize("evaluating", wide_deep.EVALUATING)
@pytest.mark.parametrize("training", wide_deep.TRAINING)
def test_three_workers_two_servers_and_an_evaluator(tmp_path, cluster, training, evaluating):
    folder = tmp_path / "run"
    tasks = cluster(evaluator=1, ps=2, worker=3).start_all(
        lambda: wide_deep.run(folder, training, evaluating)
    )
    first = tasks["worker:0"].result()
    assert not any(task.is_running() for task in tasks.values()), "the chief must be the last"
    assert [(task.result(), task.stderr) for task in tasks.values()] == [(first, "")] * 6
    wide_deep.check(folder, first)


class Noting(te.Hook):
    """Notes which task evaluates which step, and takes its time."""

    def __init__(self, path, pause=0.0):
        self.notes, self.pause = toy.Notes(path), pause

    def begin(self, run):
        time.sleep(self.pause)

    def end(self, run):
        self.notes.add([run.config.task_type, run.global_step])


def job(folder, noting, train_spec=None, eval_arguments=None, **settings):
    def run():
        estimator = toy.estimator(folder, **{"save_checkpoints_steps": 5, **settings})
        exporter = te.FinalExporter(
            "final", te.export.build_raw_serving_input_receiver_fn({"x": toy.X})
        )
        evaluation = te.EvalSpec(
            toy.batches, None, None, [noting], exporter, **(eval_arguments or {})
        )
        return te.train_and_evaluate(
            estimator, train_spec or te.TrainSpec(toy.endless, 20), evaluation
        )

    return run


def test_the_chief_outlasts_a_slow_evaluator_also_when_training_ends_early(tmp_path, cluster):
    noting, folder = Noting(tmp_path / "notes", pause=1.5), tmp_path / "run"
    run = job(folder, noting, te.TrainSpec(toy.rows().batch(3), max_steps=1000))
    tasks = cluster(chief=1, worker=1, evaluator=1).start_all(run)
    metrics, (export,) = tasks["chief:0"].result()
    assert (metrics["global_step"], noting.notes.read()[-1]) == (8, ["evaluator", 8])
    assert te.export.load(export)({"x": toy.X})["logits"].shape == (toy.ROWS, 3)
    assert [task.wait() for task in tasks.values()] == [0, 0, 0]


@pytest.mark.parametrize("every", [False, True])
def test_pruning_spares_what_a_slow_evaluator_still_needs(tmp_path, cluster, every):
    noting, folder = Noting(tmp_path / "notes", pause=0.2), tmp_path / "run"

    class Pace(te.Hook):
        def after_step(self, run):
            wait_for((folder / "state" / "evaluator.json").exists, "the evaluator")
            time.sleep(0.08)

    train = te.TrainSpec(toy.endless, 12, [Pace()])
    run = job(
        folder,
        noting,
        train,
        {"every_checkpoint": every},
        save_checkpoints_steps=1,
        keep_checkpoint_max=1,
    )
    cluster(chief=1, evaluator=1).run(run)
    who, steps = zip(*noting.notes.read(), strict=True)
    assert set(who) == {"evaluator"}
    assert steps == tuple(range(1, 13)) if every else 1 < len(steps) < 12
    assert (steps[-1], toy.saved_steps(folder)) == (12, [12])


@pytest.mark.parametrize("setting", ["start_delay_secs", "throttle_secs"])
def test_the_evaluator_holds_back_but_never_from_the_final_checkpoint(tmp_path, cluster, setting):
    noting = Noting(tmp_path / "notes")
    first = toy.At(
        6, lambda run: setting == "start_delay_secs" or wait_for(noting.notes.read, "a result")
    )
    slow = [toy.At(step, lambda run: time.sleep(0.3)) for step in (11, 16)]
    train = te.TrainSpec(toy.endless, 20, [first, *slow])
    cluster(chief=1, evaluator=1).run(job(tmp_path / "run", noting, train, {setting: 600}))
    assert [step for _, step in noting.notes.read()] == {"throttle_secs": [5, 20]}.get(
        setting, [20]
    )


def test_an_evaluator_outside_the_cluster_is_found_and_a_restart_repeats_nothing(tmp_path, cluster):
    noting, folder, restarted = Noting(tmp_path / "notes"), tmp_path / "run", tmp_path / "restarted"
    present = (folder / "state" / "evaluator.json").exists
    hold = [
        toy.At(1, lambda run: wait_for(present, "it")),
        toy.At(12, lambda run: wait_for(restarted.exists, "it")),
    ]
    run = job(folder, noting, te.TrainSpec(toy.endless, 20, hold), {"every_checkpoint": True})
    tasks = cluster(chief=1, worker=1)
    evaluator, trainers = tasks.start("evaluator:0", run), tasks.start_all(run)
    wait_for((folder / "state" / "eval" / "10.json").exists, "the second evaluation")
    evaluator.signal(signal.SIGKILL)
    evaluator = tasks.start("evaluator:0", run)
    restarted.touch()
    assert evaluator.result() == trainers["chief:0"].result() == trainers["worker:0"].result()
    assert noting.notes.read() == [["evaluator", step] for step in (5, 10, 15, 20)]


@pytest.mark.parametrize("dies", [False, True])
def test_the_chief_does_the_work_of_an_evaluator_that_is_gone(tmp_path, cluster, dies):
    class Dying(Noting):
        def begin(self, run):
            if run.config.task_type == "evaluator":
                os.kill(os.getpid(), signal.SIGKILL)

    noting = Dying(tmp_path / "notes")
    tasks = cluster(chief=1, evaluator=1)
    run = job(tmp_path / "run", noting, timeout_secs=2)
    if dies:
        tasks.start("evaluator:0", run)
    chief = tasks.start("chief:0", run)
    metrics, (export,) = chief.result()
    assert (metrics["global_step"], noting.notes.read()[-1]) == (20, ["chief", 20])
    assert os.path.isdir(export)
    assert "evaluator:0 is not there" in chief.stderr


def test_an_error_in_the_evaluator_ends_the_job(tmp_path, cluster):
    class Failing(te.Hook):
        def begin(self, run):
            raise ZeroDivisionError("in my metric")

    run = job(tmp_path / "run", Failing(), te.TrainSpec(toy.endless))
    for task in cluster(chief=1, worker=1, ps=1, evaluator=1).start_all(run).values():
        assert task.wait() == 1
        assert "ZeroDivisionError: in my metric" in task.stderr


@pytest.mark.parametrize("servers", [0, 1])
def test_the_evaluators_results_stop_training_early(tmp_path, cluster, servers):
    def run():
        estimator = toy.estimator(
            tmp_path / "run",
            optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.0),
            save_checkpoints_steps=20,
        )
        hook = te.stop_if_no_decrease_hook(estimator, "loss", 40)
        return te.train_and_evaluate(
            estimator, te.TrainSpec(toy.endless, None, [hook]), te.EvalSpec(toy.batches)
        )

    first, *others = cluster(chief=1, worker=1, ps=servers, evaluator=1).run(run).values()
    assert others == [first] * len(others)
    assert first[0]["global_step"] == toy.saved_steps(tmp_path / "run")[-1] >= 60


def test_a_legacy_master_evaluates_by_itself(tmp_path, cluster):
    noting = Noting(tmp_path / "notes")
    cluster(master=1, worker=1, ps=1).run(job(tmp_path / "run", noting))
    assert noting.notes.read() == [["master", step] for step in (5, 10, 15, 20)]


@pytest.mark.parametrize("servers", [0, 1])
@pytest.mark.parametrize("max_steps", [5, None])
def test_a_task_that_is_restarted_after_the_end_exits_with_the_result(
    tmp_path, cluster, servers, max_steps
):
    noting = Noting(tmp_path / "notes")
    run = job(
        tmp_path / "run", noting, te.TrainSpec(toy.batches, max_steps), startup_timeout_secs=6
    )
    tasks = cluster(chief=1, worker=1, ps=servers, evaluator=1)
    result, evaluations = tasks.run(run)["chief:0"], noting.notes.read()
    again = [tasks.start(name, run) for name in tasks.names[1:]]
    assert [task.result() for task in again] == [result] * len(again)
    assert noting.notes.read() == evaluations


def test_kubeflows_sparse_clusters_train(tmp_path, cluster):
    tasks = cluster(worker=2, ps=2)
    run = job(tmp_path / "run", Noting(tmp_path / "notes"))
    started = [
        *(
            tasks.start(f"ps:{i}", run, {"worker": {}, "ps": [own]})
            for i, own in enumerate(tasks.spec["ps"])
        ),
        *(
            tasks.start(f"worker:{i}", run, {"worker": {i: own}, "ps": tasks.spec["ps"]})
            for i, own in enumerate(tasks.spec["worker"])
        ),
    ]
    assert [task.result()[0]["global_step"] for task in started] == [20] * 4


@pytest.mark.parametrize("strategy", wide_deep.TRAINING)
def test_every_task_may_be_several_processes_under_torchrun(tmp_path, cluster, strategy):
    noting = Noting(tmp_path / "notes")
    run = job(tmp_path / "run", noting, train_distribute=wide_deep.TRAINING[strategy]())
    nodes, started = cluster(chief=1, ps=1, evaluator=1), []
    for name, store in zip(nodes.names, cluster(store=3).spec["store"], strict=True):
        host, port = store.split(":")
        for rank in "01":
            local = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
            started.append(
                nodes.start(name, run, environ={**local, "MASTER_ADDR": host, "MASTER_PORT": port})
            )
    first, *others = (task.result() for task in started)
    assert others == [first] * 5
    assert noting.notes.read()[-2:] == [["evaluator", 20]] * 2
