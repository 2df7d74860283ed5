import json
import threading
import time

import pytest
import torch

import torchest as te
from tests.support import toy
from tests.support.cluster import wait_for
from torchest.learn import Experiment, experiment, learn_runner

CLUSTER = {"ps": ["a.invalid:1", "b.invalid:1"], "worker": [f"{host}.invalid:1" for host in "cde"]}


class Clock:
    def __init__(self):
        self.now = 0.0

    def time(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(experiment, "time", clock := Clock())
    return clock


@pytest.fixture
def servers(monkeypatch, clock):
    """The servers that were started. Each takes 0.4 s, and none listens at these made-up hosts."""
    started = []

    class Server:
        def __init__(self, cluster, **arguments):
            self.arguments = {"cluster": cluster, **arguments}

        def start(self):
            clock.sleep(0.4)
            started.append(self.arguments)

    monkeypatch.setattr(experiment, "Server", Server)
    return started


class Recorder:
    """Stands in for an estimator, where only the call matters."""

    def __init__(self, **settings):
        self.config, self.calls = te.RunConfig(**settings), []

    def train(self, **arguments):
        self.calls.append(arguments)
        return self


def set_tf_config(monkeypatch, **tf_config):
    monkeypatch.setenv("TF_CONFIG", json.dumps(tf_config))


def test_train_trains_once_to_train_steps_and_evaluates_nothing(clock):
    estimator = Recorder()
    assert Experiment(estimator, "train", "eval", train_steps=7).train(delay_secs=0) is estimator
    assert [(call["input_fn"], call["max_steps"]) for call in estimator.calls] == [("train", 7)]


@pytest.mark.parametrize(
    ("index", "given", "waited"),
    [(0, None, 0), (1, None, 5), (3, None, 15), (40, None, 60), (3, 1, 1), (3, 0, 0)],
)
def test_train_waits_by_task_index_unless_told_how_long(monkeypatch, clock, index, given, waited):
    set_tf_config(monkeypatch, task={"index": index})
    Experiment(Recorder(), "train", "eval").train(delay_secs=given)
    assert clock.now == waited


def test_the_server_starts_with_the_config_and_within_the_delay(monkeypatch, clock, servers):
    set_tf_config(
        monkeypatch, cluster=CLUSTER, environment="cloud", task={"type": "worker", "index": 1}
    )
    estimator = Recorder(master="d.invalid:1", num_cores=15, gpu_memory_fraction=0.314)
    Experiment(estimator, "train", "eval").train(delay_secs=1)
    assert clock.now == pytest.approx(1)
    assert servers == [
        {
            "cluster": CLUSTER,
            "job_name": "worker",
            "task_index": 1,
            "config": estimator.config,
            "start": False,
        }
    ]


@pytest.mark.parametrize(
    ("tf_config", "master"),
    [
        ({"environment": "cloud"}, "d.invalid:1"),
        ({"cluster": CLUSTER, "environment": "cloud"}, ""),
        ({"cluster": CLUSTER, "task": {"type": "worker", "index": 0}}, "d.invalid:1"),
    ],
)
def test_no_server_starts_without_a_cluster_a_master_and_a_cloud(
    monkeypatch, servers, tf_config, master
):
    set_tf_config(monkeypatch, **tf_config)
    assert Experiment(Recorder(master=master), "train", "eval").train().calls
    assert servers == []


@pytest.mark.parametrize("task", [{}, {"index": 1}])
def test_a_cluster_without_a_task_type_is_refused(monkeypatch, servers, task):
    set_tf_config(monkeypatch, cluster=CLUSTER, environment="cloud", task=task)
    with pytest.raises(ValueError, match="type"):
        Experiment(Recorder(master="c.invalid:1"), "train", "eval").train()


def real(folder, **arguments):
    receiver = te.export.build_raw_serving_input_receiver_fn({"x": toy.X})
    estimator = toy.estimator(folder, save_checkpoints_steps=4)
    arguments = {
        "train_steps": 8,
        "export_strategies": te.LatestExporter("e", receiver),
        **arguments,
    }
    return Experiment(estimator, toy.endless, toy.batches, **arguments)


def evaluated(folder):
    return [step for step, _ in toy.curves(folder)["loss"]]


def test_train_and_evaluate_then_evaluate_and_test(tmp_path, clock):
    metrics, (export,) = real(tmp_path).train_and_evaluate()
    assert evaluated(tmp_path / "eval") == [4, 8]
    assert te.export.load(export)({"x": toy.X})["class"].shape == (toy.ROWS,)
    assert real(tmp_path, eval_delay_secs=3).evaluate(name="again") == pytest.approx(metrics)
    assert clock.now == 3
    assert real(tmp_path).test()["global_step"] == 9
    assert len(list((tmp_path / "export" / "e").iterdir())) == 3


def test_continuous_train_and_eval_takes_turns_until_the_predicate_or_the_limit(tmp_path):
    def before_six(metrics):
        return metrics is None or metrics["global_step"] < 6

    assert (
        real(tmp_path, train_steps_per_iteration=3).continuous_train_and_eval(before_six)[0][
            "global_step"
        ]
        == 6
    )
    metrics, exports = real(tmp_path, train_steps_per_iteration=3).continuous_train_and_eval()
    assert (metrics["global_step"], len(exports), evaluated(tmp_path / "eval")) == (8, 1, [3, 6, 8])


def test_continuous_train_and_eval_reads_on_from_turn_to_turn(tmp_path):
    seen = []

    def model_fn(features, labels, mode, model):
        if mode == te.ModeKeys.TRAIN:
            seen.extend(features["id"].tolist())
        return toy.model_fn(features, labels, mode, model)

    estimator = toy.estimator(tmp_path, model_fn=model_fn)
    Experiment(
        estimator, toy.batches, toy.batches, train_steps=5, train_steps_per_iteration=2
    ).continuous_train_and_eval()
    assert seen == toy.IDS.tolist()


def test_continuous_eval_follows_training_until_its_last_step(tmp_path):
    seen = []
    follower = threading.Thread(
        target=real(tmp_path, export_strategies=None).continuous_eval,
        kwargs={"continuous_eval_predicate_fn": lambda metrics: seen.append(metrics) or True},
        daemon=True,
    )
    real(tmp_path, train_steps=4).train()
    follower.start()
    wait_for(lambda: len(seen) == 2, "the first evaluation")
    real(tmp_path).train()
    follower.join(60)
    assert not follower.is_alive()
    assert [metrics and metrics["global_step"] for metrics in seen] == [None, 4, 8]


def test_a_predicate_ends_continuous_eval_on_the_training_data(tmp_path):
    real(tmp_path, train_steps=4).train()
    following = real(tmp_path, eval_steps=2)
    metrics = following.continuous_eval_on_train_data(
        continuous_eval_predicate_fn=lambda last: last is None
    )
    assert (metrics["global_step"], evaluated(tmp_path / "eval_train_data")) == (4, [4])
    assert not (tmp_path / "export").exists()


def test_every_n_runs_on_the_first_each_nth_and_the_last_step(tmp_path):
    class Weights(te.learn.EveryN):
        def every_n_step_begin(self, step):
            return ["0.bias"]

        def every_n_step_end(self, step, output):
            seen[step] = output

    seen = {}
    estimator = real(tmp_path, train_steps=10, train_monitors=[Weights(3, 2)]).train()
    assert list(seen) == [1, 2, 5, 8, 10]
    assert seen[10]["0.bias"].tolist() == estimator.get_variable_value("0.bias").tolist()
    assert seen[1]["loss"] == pytest.approx(toy.curves(tmp_path)["loss"][0][1])


@pytest.mark.parametrize("replicas", [None, pytest.param(2, marks=pytest.mark.processes)])
def test_the_validation_monitor_stops_early(tmp_path, replicas):
    monitor = te.learn.ValidationMonitor(
        toy.batches, every_n_steps=3, early_stopping_rounds=6, name="v"
    )
    worsening = toy.estimator(
        tmp_path,
        replicas,
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.05, maximize=True),
    )
    Experiment(
        worsening, toy.endless, toy.batches, train_steps=99, train_monitors=[monitor]
    ).train()
    assert (monitor.early_stopped, monitor.best_step) == (True, 3)
    assert evaluated(tmp_path / "eval_v") == [3, 6, 9]
    assert toy.curves(tmp_path / "eval_v")["loss"][-1] == (
        9,
        pytest.approx(worsening.evaluate(toy.batches)["loss"]),
    )


def test_the_validation_monitor_does_not_take_a_first_nan_for_the_best(tmp_path):
    def model_fn(features, labels, mode, model, global_step):
        spec = toy.model_fn(features, labels, mode, model)
        error = te.metrics.mean([float("nan") if global_step == 1 else 10.0 - global_step])
        return te.EstimatorSpec(mode, loss=spec.loss, eval_metric_ops={"error": error})

    monitor = te.learn.ValidationMonitor(
        toy.batches, every_n_steps=1, early_stopping_rounds=2, early_stopping_metric="error"
    )
    estimator = toy.estimator(tmp_path, model_fn=model_fn)
    Experiment(estimator, toy.endless, toy.batches, train_steps=4, train_monitors=[monitor]).train()
    assert (monitor.early_stopped, monitor.best_step, monitor.best_value) == (False, 4, 6.0)


def test_the_runner_takes_a_schedule_and_refuses_an_unknown_one(tmp_path):
    def experiment_fn(output_dir, hparams):
        return real(output_dir, train_steps=hparams)

    assert learn_runner.run(experiment_fn, tmp_path, hparams=4)[0]["global_step"] == 4
    assert learn_runner.run(experiment_fn, tmp_path, "evaluate", hparams=4)["global_step"] == 4
    with pytest.raises(ValueError, match="Did you mean 'train'"):
        learn_runner.run(experiment_fn, tmp_path, "trian")
    with pytest.raises(ValueError, match="output_dir"):
        learn_runner.run(experiment_fn)


@pytest.mark.processes
@pytest.mark.parametrize("counts", [{"ps": 1}, {"ps": 1, "evaluator": 1}, {}])
def test_an_experiment_trains_on_a_real_cluster(tmp_path, cluster, counts):
    class Busy(te.learn.BaseMonitor):
        run_on_all_workers = True

        def step_end(self, step, output):
            threads.add([te.RunConfig().task_type, torch.get_num_threads()])
            time.sleep(0.05)

    def run():
        def experiment_fn(run_config):
            estimator = te.Estimator(
                toy.model_fn, config=run_config, model=toy.net, optimizer=toy.sgd
            )
            return Experiment(
                estimator, toy.endless, toy.batches, train_steps=20, train_monitors=[Busy()]
            )

        result = learn_runner.run(
            experiment_fn, tmp_path / "run", run_config=te.RunConfig(num_cores=3)
        )
        return type(result).__name__, torch.get_num_threads()

    threads, tasks = toy.Notes(tmp_path / "threads"), cluster(chief=1, worker=1, **counts)
    started = {}
    for name in tasks.names:
        tf_config = json.dumps({**json.loads(tasks.tf_config(name)), "environment": "cloud"})
        started[name] = tasks.spawn(name, run, {"TF_CONFIG": tf_config})
    results = {name: task.result() for name, task in started.items()}
    assert results["chief:0"] == ("tuple", 3)
    assert results["worker:0"] == ("Estimator" if counts else "tuple", 3)
    assert set(map(tuple, threads.read())) == {("chief", 3), ("worker", 3)}
    assert evaluated(tmp_path / "run" / "eval") == [20]
