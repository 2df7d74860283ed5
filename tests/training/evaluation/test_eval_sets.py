"""Evaluation on a schedule, on several sets, and the best checkpoint among them."""

import json
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import torchest as te
from tests.support import toy
from tests.support.cluster import wait_for
from torchest.cli.main import main

STEPS = 17  # a pass has five


def holdout():
    return [({"x": -toy.X}, toy.Y)]  # its loss rises as training goes on


def by_hand(first_weights):
    """The losses of both sets after each step of a plain loop."""
    model = toy.net()
    model.load_state_dict(first_weights)
    optimizer, losses = toy.sgd(model), {"valid": {}, "holdout": {}}
    for step, (features, labels) in enumerate((toy.plain_batches() * 4)[:STEPS], 1):
        optimizer.zero_grad()
        F.cross_entropy(model(features["x"]), labels).backward()
        optimizer.step()
        for name, x in (("valid", toy.X), ("holdout", -toy.X)):
            losses[name][step] = F.cross_entropy(model(x), toy.Y).item()
    return losses


def seeded_net():
    torch.manual_seed(3)
    return toy.net()


class Seen(te.Hook):
    def __init__(self, path):
        self.notes = toy.Notes(path)

    def after_evaluate(self, run, metrics):
        if run.is_chief or run.config.task_type == "evaluator":
            self.notes.add([metrics["global_step"], metrics["loss"]])

    def steps(self):
        return [step for step, _ in self.notes.read()]


class Job:
    """`valid` is due every third step, and `holdout` after each pass. Step 15 is both."""

    def __init__(self, folder):
        self.folder = folder / "run"
        self.seen = {name: Seen(folder / name) for name in ("valid", "holdout", "training")}

    def estimator(self, **settings):
        settings = {"save_checkpoints_steps": 4, "keep_checkpoint_max": 1, **settings}
        return toy.estimator(self.folder, model=seeded_net, **settings)

    def run(self, *hooks, eval_hooks=(), exporters=(), **settings):
        own = {name: [seen, *eval_hooks] for name, seen in self.seen.items()}
        sets = [
            te.EvalSpec(holdout, None, "holdout", own["holdout"], every_n_epochs=1),
            te.EvalSpec(
                *(toy.batches, None, "valid", own["valid"], exporters),
                every_n_steps=3,
                best_metric="loss",
                best_mode="max",  # so that an early checkpoint is the best
            ),
        ]
        train = te.TrainSpec(toy.batches, STEPS, [self.seen["training"], *hooks], epochs=None)
        return te.train_and_evaluate(self.estimator(**settings), train, sets)

    def check(self, results, is_exact=True):
        due = {"valid": [3, 6, 9, 12, 15, 17], "holdout": [5, 10, 15, 17]}
        assert {name: sorted(self.seen[name].steps()) for name in due} == due
        found = {name: dict(self.seen[name].notes.read()) for name in due}
        assert {name: (m["global_step"], m["loss"]) for name, (m, _) in results.items()} == {
            name: (STEPS, found[name][STEPS]) for name in due
        }
        if is_exact:
            losses = by_hand(seeded_net().state_dict())
            for name, steps in due.items():
                assert found[name] == pytest.approx({s: losses[name][s] for s in steps}, abs=1e-5)
        best = self.estimator().evaluate(toy.batches, checkpoint_path="best")
        assert best["global_step"] == max(found["valid"], key=found["valid"].get)


@pytest.mark.parametrize(
    "strategy",
    [
        None,
        pytest.param(te.distribute.MirroredStrategy, marks=pytest.mark.processes),
        pytest.param(te.distribute.FullyShardedStrategy, marks=pytest.mark.processes),
    ],
)
def test_each_set_is_evaluated_when_it_is_due_and_hooks_follow_the_ranked_one(tmp_path, strategy):
    job = Job(tmp_path)
    results = job.run(train_distribute=strategy and strategy(2, num_gpus=0))
    job.check(results)
    assert job.seen["training"].notes.read() == job.seen["valid"].notes.read()
    assert toy.saved_steps(job.folder) == [3, STEPS]
    assert job.run() == results


@pytest.mark.parametrize("crash_at", [4, 6, 11, 16])
def test_a_crash_in_training_neither_skips_nor_repeats_an_evaluation(tmp_path, crash_at):
    job = Job(tmp_path)
    with pytest.raises(toy.Crash):
        job.run(toy.At(crash_at, toy.crash))
    job.check(job.run())
    assert job.seen["training"].steps() == [3, 6, 9, 12, 15, 17]


@pytest.mark.parametrize("number", range(6, 10))  # both sets at step 15, and both at the end
def test_a_crash_between_two_sets_leaves_the_second_to_the_restart(tmp_path, number):
    class Crashing(te.Hook):
        begun = 0

        def begin(self, run):
            self.begun += 1
            if self.begun == number + 1:
                raise toy.Crash

    job = Job(tmp_path)
    with pytest.raises(toy.Crash):
        job.run(eval_hooks=[Crashing()])
    job.check(job.run())
    is_trained = number >= 8  # then the restart only evaluates, and runs no training hook
    assert job.seen["training"].steps() == [3, 6, 9, 12, 15, *[17] * (not is_trained)]


@pytest.mark.processes
@pytest.mark.parametrize(
    "roles",
    [{"worker": 1, "evaluator": 1}, {"worker": 1, "ps": 1}, {"ps": 1, "evaluator": 1}],
    ids="-".join,
)
def test_a_cluster_evaluates_every_step_that_is_due(tmp_path, cluster, roles):
    class Late(te.Hook):
        """An evaluator that starts only when training is over."""

        def begin(self, run):
            if run.config.task_type == "evaluator":
                wait_for(lambda: STEPS in toy.saved_steps(job.folder), "the last checkpoint")

    job = Job(tmp_path)
    tasks = cluster(chief=1, **roles).start_all(lambda: job.run(eval_hooks=[Late()]))
    results = [task.result() for task in tasks.values()]
    assert results == results[:1] * len(tasks)
    job.check(results[0], is_exact="ps" not in roles)
    assert job.seen["training"].notes.read() == job.seen["valid"].notes.read()


@pytest.mark.processes
@pytest.mark.parametrize("returns", [True, False])
def test_steps_that_a_killed_evaluator_has_missed_wait_for_it(tmp_path, cluster, returns):
    job, (held, killed, back) = Job(tmp_path), (tmp_path / n for n in ("held", "killed", "back"))
    heartbeat, records = job.folder / "state/evaluator.json", job.folder / "state/eval_valid"

    class Held(te.Hook):
        def begin(self, run):
            if run.config.task_type == "evaluator" and not held.exists():
                held.touch()
                signal.pause()

    def catch_up(run):
        back.touch()
        wait_for(lambda: not returns or (records / "3.json").exists(), "step 3")

    def task():
        receiver = te.export.build_raw_serving_input_receiver_fn({"x": toy.X})
        return job.run(
            toy.At(1, lambda run: wait_for(heartbeat.exists, "the evaluator")),
            toy.At(4, lambda run: wait_for(killed.exists, "the kill")),
            toy.At(7, lambda run: time.sleep(2.5)),  # the silence after which the trainers evaluate
            toy.At(16, catch_up),
            eval_hooks=[Held()],
            exporters=te.LatestExporter("latest", receiver, exports_to_keep=None),
            timeout_secs=2,
        )

    machines = cluster(chief=1, evaluator=1)
    tasks = machines.start_all(task)
    wait_for(held.exists, "the evaluator")
    tasks["evaluator:0"].signal(signal.SIGKILL)
    killed.touch()
    wait_for(back.exists, "step 16")
    if returns:
        machines.start("evaluator:0", task).wait()
        job.check(tasks["chief:0"].result())
    else:
        tasks["chief:0"].result()
        assert "did not return to evaluate these steps" in tasks["chief:0"].stderr
        assert 3 in toy.saved_steps(job.folder)
    exports = sorted((job.folder / "export/latest").glob("*/signature.json"))
    steps = [json.loads(path.read_text())["global_step"] for path in exports]
    assert steps == sorted(steps)


def test_best_is_understood_wherever_a_checkpoint_is_named(tmp_path):
    job = Job(tmp_path)
    job.run()
    estimator, alias = job.estimator(), job.folder / "best"
    wanted = estimator.load_model(job.folder / "model.ckpt-3")
    toy.assert_same_bits(estimator.load_model(Path("best")).state_dict(), wanted.state_dict())
    assert te.load_variable(alias, "global_step") == 3
    assert te.list_variables(alias) == te.list_variables(job.folder)
    receiver = te.export.build_raw_serving_input_receiver_fn({"x": toy.X})
    export = estimator.export_saved_model(tmp_path / "out", receiver, checkpoint_path="best")
    warm = toy.estimator(tmp_path / "warm", warm_start_from=alias)
    for logits in (
        te.export.load(export)({"x": toy.X})["logits"],
        [row["logits"].tolist() for row in estimator.predict(toy.batches, checkpoint_path="best")],
        [row["logits"].tolist() for row in warm.predict(toy.batches)],
    ):
        torch.testing.assert_close(torch.as_tensor(logits), wanted(toy.X).detach())


def test_moving_the_best_metric_to_another_set_ranks_again(tmp_path, caplog):
    def run(ranked, steps):
        sets = [
            te.EvalSpec(rows, name=name, best_metric="loss" if name == ranked else None)
            for name, rows in (("valid", lambda: iter(toy.plain_batches())), ("holdout", holdout))
        ]
        estimator = toy.estimator(tmp_path, save_checkpoints_steps=4)
        te.train_and_evaluate(estimator, te.TrainSpec(toy.endless, steps), sets)
        return te.load_variable(tmp_path / "best", "global_step")

    assert (run("valid", 12), run("holdout", 16)) == (12, 4)
    assert "was measured on other data" in caplog.text


def spec(name=None, **arguments):
    return te.EvalSpec(toy.batches, name=name, **arguments)


@pytest.mark.parametrize(
    ("sets", "words"),
    [
        (lambda: spec(every_n_steps=0), "every_n_steps must be a whole number"),
        (lambda: spec(every_n_epochs=1, throttle_secs=5), "alone says when"),
        (lambda: spec(every_n_epochs=1), "never evaluate, since the training input has no end"),
        (lambda: [], "is empty"),
        (lambda: [spec("a"), spec()], "a name of their own"),
        (lambda: [spec("a"), spec("a")], "a name of their own"),
        (lambda: [spec(name, best_metric="loss") for name in "ab"], "one best checkpoint"),
        (lambda: [spec(name, exporters=te.FinalExporter("x")) for name in "ab"], "Exporters each"),
        (lambda: [spec("a"), spec("watched")], "would mix the two"),
        (
            lambda: [spec("a"), spec("b", best_metric="acuracy", best_mode="max")],
            "Did you mean 'accuracy'. Choose from: accuracy, loss, global_step",
        ),
    ],
)
def test_mistakes_are_refused(tmp_path, sets, words):
    estimator = toy.estimator(tmp_path)
    stop = te.stop_if_lower_hook(estimator, "loss", 0, estimator.eval_dir("watched"))
    with pytest.raises(te.ConfigError, match=words):
        te.train_and_evaluate(estimator, te.TrainSpec(toy.endless, 2, [stop]), sets())


def test_a_schedule_needs_checkpoints(tmp_path):
    estimator = toy.estimator(tmp_path, save_checkpoints_secs=None)
    with pytest.raises(te.ConfigError, match="every_n_steps needs checkpoints"):
        te.train_and_evaluate(estimator, te.TrainSpec(toy.batches), spec(every_n_steps=2))


JOB = """\
estimator:
  model_fn: tests.support.toy:model_fn
  model: tests.training.evaluation.test_eval_sets:seeded_net
  optimizer: tests.support.toy:sgd
train: {input_fn: "tests.support.toy:batches", epochs: 3}
eval:
  - {name: valid, input_fn: "tests.support.toy:batches", every_n_epochs: 2}
  - name: holdout
    input_fn: tests.training.evaluation.test_eval_sets:holdout
    every_n_steps: 4
    best_metric: loss
"""


def test_from_a_job_file(tmp_path, capsys):
    def command(name, *more):
        with pytest.raises(SystemExit) as ended:
            main([name, str(path), f"run.model_dir={tmp_path / 'run'}", *more])
        printed = capsys.readouterr()
        return printed.err if ended.value.code else json.loads(printed.out.splitlines()[-1])

    (path := tmp_path / "job.yaml").write_text(JOB)
    losses = by_hand(seeded_net().state_dict())
    for step, arguments in ((15, ["run"]), (4, ["evaluate", "--checkpoint=best"])):
        found = {name: metrics["loss"] for name, metrics in command(*arguments).items()}
        assert found == pytest.approx({name: losses[name][step] for name in losses}, abs=1e-5)
    assert sorted(p.stem for p in (tmp_path / "run/state/eval_valid").iterdir()) == ["10", "15"]
    assert "eval.1.every_n_step: unknown key. Did you mean" in command(
        "run", "eval.1.every_n_step=2"
    )
    assert "a name of their own" in command("check", "eval.1.name=valid")
