"""The ready-made hooks, alone and under each strategy."""

import itertools
import json
import logging
import time

import pytest
import torch

import torchest as te
from tests.support import toy
from torchest.cli.job import Job

STRATEGIES = [
    pytest.param(lambda: None, id="alone"),
    pytest.param(lambda: toy.mirrored(2), id="mirrored", marks=pytest.mark.processes),
    pytest.param(
        lambda: te.distribute.ParameterServerStrategy(num_workers=2, num_ps=1),
        id="servers",
        marks=pytest.mark.processes,
    ),
]


def step_of(estimator):
    return estimator.get_variable_value("global_step")


@pytest.fixture
def logged(caplog):
    caplog.set_level(logging.INFO, "torchest.estimator.stock_hooks")
    return lambda: [r.getMessage() for r in caplog.records if r.name.endswith("stock_hooks")]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_stop_at_step_is_exact_and_trains_nothing_once_it_is_reached(tmp_path, strategy):
    estimator = toy.estimator(tmp_path, train_distribute=strategy())
    assert step_of(estimator.train(toy.endless, [te.StopAtStepHook(num_steps=37)])) == 37
    assert step_of(estimator.train(toy.endless, [te.StopAtStepHook(last_step=30)])) == 37


def test_the_first_limit_wins_and_the_schedule_keeps_its_length(tmp_path):
    lengths = []
    estimator = toy.estimator(
        tmp_path, lr_scheduler=lambda total_steps: lengths.append(total_steps)
    )
    assert step_of(estimator.train(toy.endless, [te.StopAtStepHook(9)], max_steps=4)) == 4
    assert step_of(estimator.train(toy.endless, [te.StopAtStepHook(3)], max_steps=50)) == 7
    assert step_of(estimator.train(toy.endless, [te.StopAtStepHook(None, 9)], steps=50)) == 9
    assert lengths == [4, 50, 57]


def test_num_steps_counts_from_the_start_of_an_interrupted_call(tmp_path):
    estimator = toy.estimator(tmp_path, save_checkpoints_steps=2)
    with pytest.raises(toy.Crash):
        estimator.train(toy.endless, [te.StopAtStepHook(7), toy.At(5, toy.crash)])
    assert step_of(estimator.train(toy.endless, [te.StopAtStepHook(7)])) == 7


def test_logging_shows_the_values_of_the_first_step_of_each_interval_and_of_the_last(
    tmp_path, logged
):
    seen = []
    names = ["global_step", "loss", "accuracy", "learning_rate", "3.bias"]
    hooks = [
        te.LoggingTensorHook(names, 3, at_end=True, formatter=lambda v: str(seen.append(v))),
        te.LoggingTensorHook({"twice": lambda run: 2 * run.global_step, "e": "epoch"}, at_end=True),
    ]
    estimator = toy.estimator(tmp_path).train(toy.batches, hooks)

    torch.manual_seed(0)
    logits, labels = toy.net()(toy.X[:5]), toy.Y[:5]
    assert [values["global_step"] for values in seen] == [1, 4, 5]
    assert seen[0]["loss"] == pytest.approx(
        torch.nn.functional.cross_entropy(logits, labels).item()
    )
    assert seen[0]["accuracy"] == (logits.argmax(1) == labels).sum().item() / 5
    assert seen[0]["learning_rate"] == 0.1
    assert seen[0]["3.bias"].tolist() != seen[-1]["3.bias"].tolist()
    assert seen[-1]["3.bias"].tolist() == toy.weights(estimator)["3.bias"].tolist()
    assert logged()[-1] == "twice = 10, e = 1"


def test_logging_works_in_evaluation_and_prediction(tmp_path, logged):
    estimator = toy.estimator(tmp_path).train(toy.batches)
    result = estimator.evaluate(toy.batches, 1, [te.LoggingTensorHook("loss", every_n_secs=99)])
    hooks = [te.LoggingTensorHook(["class"], at_end=True)]
    *_, last = estimator.predict(toy.batches, hooks=hooks, yield_single_examples=False)
    assert logged() == [f"loss = {result['loss']:.6g}", f"class = {last['class']}"]


def test_the_step_counter_writes_the_rate_between_its_reports(tmp_path):
    class Slow(te.Hook):
        def after_step(self, run):
            before[run.global_step] = time.monotonic()
            time.sleep(0.005)

    before = {}
    hooks = [Slow(), te.StepCounterHook(4, output_dir=tmp_path / "rates")]
    toy.estimator(tmp_path).train(toy.endless, hooks, steps=10)
    rates = dict(toy.curves(tmp_path / "rates")["global_step/sec"])
    assert list(rates) == [5, 9]
    assert 4 / (before[10] - before[5]) < rates[9] < 1 / 0.005


def test_the_profiler_traces_whole_steps(tmp_path):
    toy.estimator(tmp_path).train(toy.endless, [te.ProfilerHook(save_steps=3)], steps=7)
    traces = sorted((tmp_path / "profile").iterdir())
    assert [trace.name for trace in traces] == ["timeline-3.json", "timeline-6.json"]
    names = [event["name"] for event in json.loads(traces[1].read_text())["traceEvents"]]
    assert [names.count(own) for own in ("aten::tanh", "forward", "backward", "update")] == [1] * 4


def test_an_error_in_a_traced_step_leaves_the_profiler_off(tmp_path):
    with pytest.raises(toy.Crash):
        toy.estimator(tmp_path).train(toy.endless, [toy.At(1, toy.crash), te.ProfilerHook(1)])
    assert not torch.autograd._profiler_enabled()


@pytest.mark.parametrize("strategy", STRATEGIES[1:])
def test_the_reporting_hooks_work_on_a_cluster(tmp_path, strategy, logged):
    hooks = [
        te.LoggingTensorHook(["loss"], every_n_iter=1000),
        te.StepCounterHook(10, output_dir=tmp_path / "rates"),
        te.ProfilerHook(save_steps=100),
    ]
    toy.estimator(tmp_path, train_distribute=strategy()).train(toy.endless, hooks, steps=150)
    steps = [step for step, _ in toy.curves(tmp_path / "rates")["global_step/sec"]]
    assert min(later - step for step, later in itertools.pairwise(steps)) >= 10
    assert len(list((tmp_path / "profile").iterdir())) == 1
    assert sum(line.startswith("loss = ") for line in logged()) == 1


SCORES = {2: 5.0, 4: 3.0, 6: float("nan"), 8: 3.0, 10: 4.0, 12: 2.0, 14: 6.0}


def scripted(features, labels, mode, model, global_step):
    spec = toy.model_fn(features, labels, mode, model)
    score = SCORES.get(global_step, 3.5)
    spec.eval_metric_ops.update(low=te.metrics.mean([score]), high=te.metrics.mean([-score]))
    return spec


def scored(folder, **settings):
    return toy.estimator(folder, model_fn=scripted, save_checkpoints_steps=2, **settings)


def last_step(estimator, *hooks):
    specs = te.TrainSpec(toy.endless, 20, hooks), te.EvalSpec(toy.batches)
    result, _ = te.train_and_evaluate(estimator, *specs)
    assert result["global_step"] == step_of(estimator)
    return result["global_step"]


@pytest.mark.parametrize(
    ("make", "arguments", "expected"),
    [
        (te.stop_if_no_decrease_hook, ("low", 4), 8),  # neither a NaN nor a tie is a new low
        (te.stop_if_no_decrease_hook, ("low", 7), 20),
        (te.stop_if_no_decrease_hook, ("low", 2, None, 9), 14),
        (te.stop_if_no_increase_hook, ("high", 5), 10),
        (te.stop_if_lower_hook, ("low", 3), 12),
        (te.stop_if_higher_hook, ("low", 4.5), 2),
        (te.stop_if_higher_hook, ("low", 4.5, None, 3), 14),
    ],
)
def test_early_stopping_ends_at_the_evaluation_that_meets_its_rule(
    tmp_path, make, arguments, expected
):
    estimator = scored(tmp_path)
    assert last_step(estimator, make(estimator, *arguments)) == expected


@pytest.mark.parametrize("strategy", STRATEGIES[1:])
def test_a_stop_from_an_evaluation_ends_and_saves_on_a_cluster(tmp_path, strategy):
    class Ends(te.Hook):
        def end(self, run):
            notes.add([run.config.global_id_in_cluster, run.global_step])

    notes, estimator = toy.Notes(tmp_path / "notes"), scored(tmp_path, train_distribute=strategy())
    assert last_step(estimator, te.stop_if_no_decrease_hook(estimator, "low", 4), Ends()) == 8
    assert sorted(notes.read()) == [[0, 8], [1, 8]]


@pytest.mark.processes
def test_a_stop_from_the_second_worker_ends_all_tasks_and_is_saved(tmp_path, cluster):
    class SecondStops(te.Hook):
        def after_step(self, run):
            notes.add(run.global_step)
            if run.config.global_id_in_cluster == 1:
                run.request_stop()

    def task():
        return step_of(toy.estimator(tmp_path).train(toy.endless, [SecondStops()]))

    notes = toy.Notes(tmp_path / "notes")
    saved = cluster(chief=1, worker=1, ps=1).run(task)
    assert set(map(int, saved.values())) == {len(notes.read())}


def test_early_stopping_remembers_across_restarts_and_yields_to_a_laxer_rule(tmp_path):
    def go(patience, *others):
        estimator = scored(tmp_path)
        hook = te.stop_if_no_decrease_hook(estimator, "low", patience, tmp_path / "no events")
        return last_step(estimator, hook, *others)

    with pytest.raises(toy.Crash):
        go(4, toy.At(7, toy.crash))
    assert [go(4), go(4), go(6), go(7)] == [8, 8, 10, 20]


def test_early_stopping_reads_the_evaluations_of_other_calls(tmp_path):
    estimator = scored(tmp_path)
    for _ in range(6):
        estimator.train(toy.endless, [te.stop_if_no_decrease_hook(estimator, "low", 4)], steps=2)
        estimator.evaluate(toy.batches)
    assert step_of(estimator) == 8


def test_early_stopping_finds_what_an_outside_evaluator_writes_during_training(tmp_path):
    estimator = scored(tmp_path)
    outside = toy.At(5, lambda run: estimator.evaluate(toy.batches, name="held_out"))
    hook = te.stop_if_lower_hook(estimator, "low", 9, estimator.eval_dir("held_out"), 0, None, 3)
    assert step_of(estimator.train(toy.endless, [outside, hook], steps=20)) == 6


def test_hooks_come_from_a_job_file(tmp_path):
    (tmp_path / "job.yaml").write_text(f"""
estimator:
  model_fn: {__name__}:scripted
  model: tests.support.toy:net
  optimizer: tests.support.toy:sgd
run: {{model_dir: {tmp_path}, save_checkpoints_steps: 2}}
train:
  input_fn: tests.support.toy:endless
  hooks:
    - {{call: "torchest:stop_if_no_decrease_hook", metric_name: low, max_steps_without_decrease: 4}}
    - {{call: "torchest:StopAtStepHook", num_steps: 5}}
""")
    jobs = (Job(str(tmp_path / "job.yaml")) for _ in range(2))
    assert [last_step(job.estimator, *job.train_spec.hooks) for job in jobs] == [5, 9]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda e: te.StopAtStepHook(), "exactly one of num_steps and last_step"),
        (lambda e: te.StopAtStepHook(0), "num_steps must be a whole number of 1 or more"),
        (lambda e: te.ProfilerHook(1, 1), "exactly one of save_steps and save_secs"),
        (lambda e: te.LoggingTensorHook(["loss"]), "exactly one of every_n_iter and every_n_secs"),
        (lambda e: te.LoggingTensorHook({"w": toy.X}, 1), "names or to functions"),
        (lambda e: te.LoggingTensorHook(["los"], 1), "no 'los'. Did you mean 'loss'"),
        (lambda e: te.stop_if_lower_hook("loss", 1, 1), "estimator must be a te.Estimator"),
        (lambda e: te.stop_if_lower_hook(e, "loss", "1"), "threshold must be a number"),
        (lambda e: te.stop_if_lower_hook(e, "acuracy", 1), "Did you mean 'accuracy'"),
    ],
)
def test_mistakes_are_named(tmp_path, make, message):
    estimator = scored(tmp_path)
    with pytest.raises(te.TorchestError, match=message):
        last_step(estimator, make(estimator))


def test_a_training_hook_is_refused_in_an_evaluation(tmp_path):
    estimator = toy.estimator(tmp_path).train(toy.batches)
    with pytest.raises(te.ConfigError, match="StopAtStepHook is for training"):
        estimator.evaluate(toy.batches, hooks=[te.StopAtStepHook(1)])
