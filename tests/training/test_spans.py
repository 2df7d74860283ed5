"""Daily training: each span is trained once, whatever is run again."""

import json
import logging
import shutil
from pathlib import Path

import numpy as np
import pytest

import torchest as te
from tests.support import toy
from torchest.cli.main import main

DAYS = {"mon": slice(0, 9), "tue": slice(9, 16), "wed": slice(16, 23)}
STEPS = {"mon": 5, "tue": 9, "wed": 13}


def day(name):
    rows = te.data.Dataset.from_tensor_slices(({"x": toy.X[DAYS[name]]}, toy.Y[DAYS[name]]))
    return rows.shuffle().batch(2)


def run(folder, name, hooks=(), data=None, **more):
    spec = te.TrainSpec(data or day(name), hooks=hooks, span=name, **more)
    estimator = toy.estimator(folder, save_checkpoints_steps=2)
    return te.train_and_evaluate(estimator, spec, te.EvalSpec(toy.batches))[0]


def weights(folder):
    return toy.weights(toy.estimator(folder))


@pytest.fixture(scope="module")
def week(tmp_path_factory):
    """The weights and the results of three plain calls."""
    estimator, results = toy.estimator(tmp_path_factory.mktemp("week")), []
    for name in DAYS:
        results.append(estimator.train(day(name)).evaluate(toy.batches))
    return toy.weights(estimator), results


@pytest.mark.parametrize("step", [1, 5, 6, 8, 9, 12])
def test_a_loop_over_all_days_can_be_run_again_after_a_kill_or_after_its_end(tmp_path, week, step):
    with pytest.raises(toy.Crash):
        for name in DAYS:
            run(tmp_path, name, [toy.At(step, toy.crash)])
    for _ in range(2):
        assert [run(tmp_path, name) for name in DAYS] == week[1]
        toy.assert_same_bits(weights(tmp_path), week[0])


def test_a_day_cannot_begin_while_another_is_unfinished_unless_that_is_given_up(tmp_path):
    with pytest.raises(toy.Crash):
        run(tmp_path, "mon", [toy.At(3, toy.crash)])
    with pytest.raises(te.ConfigError, match="'mon' was interrupted at step 2, so 'tue' cannot"):
        run(tmp_path, "tue")
    assert run(tmp_path, "tue", resume_input=False)["global_step"] == 6
    run(tmp_path, "mon")
    assert toy.saved_steps(tmp_path)[-1] == 6


def test_a_call_without_a_span_finishes_one_and_forgets_none(tmp_path):
    with pytest.raises(toy.Crash):
        run(tmp_path, "mon", [toy.At(3, toy.crash)])
    estimator = toy.estimator(tmp_path).train(day("mon")).train(day("tue"))
    assert estimator.train(day("mon"), span="mon").get_variable_value("global_step") == 9


def test_changed_and_repeated_data_draw_a_warning(tmp_path, caplog):
    def gone():
        raise FileNotFoundError

    caplog.set_level(logging.WARNING)
    for name, data in (("mon", None), ("mon", None), ("tue", None), ("mon", None), ("mon", gone)):
        run(tmp_path, name, data=data)
    assert not caplog.records
    run(tmp_path, "mon", data=day("wed"))
    assert "'mon' has changed since it was trained on" in caplog.text
    run(tmp_path, "wed", data=day("tue"))
    assert "'wed' seems to have the same data as 'tue'" in caplog.text


def test_a_day_whose_files_were_still_empty_is_trained_when_they_have_rows(tmp_path):
    run(tmp_path, "mon")
    assert run(tmp_path, "tue", data=lambda: [])["global_step"] == 5
    assert run(tmp_path, "tue")["global_step"] == 9


def test_a_day_that_was_rolled_back_is_trained_again(tmp_path, week):
    for name in DAYS:
        run(tmp_path, name)
    (tmp_path / "checkpoint").write_text('model_checkpoint_path: "model.ckpt-9"\n')
    assert run(tmp_path, "wed") == week[1][2]
    toy.assert_same_bits(weights(tmp_path), week[0])


def test_a_folder_for_each_day_knows_the_days_before_it(tmp_path, week):
    start = None
    for name in DAYS:
        for _ in range(2):
            toy.estimator(tmp_path / name, warm_start_from=start).train(day(name), span=name)
        start = te.WarmStartSettings(tmp_path / name, training_state=True)
    toy.assert_same_bits(weights(tmp_path / "wed"), week[0])
    with pytest.raises(te.ConfigError, match="trained on the span 'tue' already, by step 9"):
        toy.estimator(tmp_path / "thu", warm_start_from=start).train(day("tue"), span="tue")


@pytest.mark.parametrize("span", ["", " ", 20300131])
def test_a_span_is_a_name(span):
    with pytest.raises(te.ConfigError, match="span must be a name"):
        te.TrainSpec(toy.batches, span=span)


@pytest.mark.processes
@pytest.mark.parametrize("role", ["worker", "ps"])
def test_every_task_of_a_cluster_returns_a_finished_days_result(tmp_path, cluster, week, role):
    cluster = cluster(chief=1, evaluator=1, **{role: 1})
    for name in ("mon", "tue", "tue", "mon", "wed"):
        results = cluster.run(lambda name=name: run(tmp_path / "run", name))
        assert {own["global_step"] for own in results.values()} == {STEPS[name]}
    toy.assert_close(weights(tmp_path / "run"), week[0])


def write_day(folder, number):
    """Odd items are clicked more. Each day has some new ones."""
    generator = np.random.default_rng(number)
    folder.mkdir(parents=True)
    for name, rows in (("train-0", 4000), ("train-1", 4000), ("eval-0", 1000)):
        users, items = (
            generator.integers(0, 300, rows),
            generator.integers(0, 40, rows) + 10 * number,
        )
        clicks = generator.random(rows) < 0.1 + 0.7 * (items % 2)
        lines = [
            f"{c:d},u{u},{2**60 + i},{u % 24}" for c, u, i in zip(clicks, users, items, strict=True)
        ]
        (folder / f"{name}.csv").write_text("\n".join(["clicked,user,item,hour", *lines]))


@pytest.mark.processes
def test_the_daily_job_file_on_parameter_servers(tmp_path, cluster):
    def run_day(name):
        job = str(Path(__file__).parents[2] / "configs/daily.yaml")
        servers = "strategy={type: parameter_server, num_workers: 2, num_ps: 2}"
        arguments = ["run", job, f"run.model_dir={tmp_path}/run", servers]
        environ = {"DAY": name, "CLICKS": str(tmp_path)}
        running = cluster().spawn("day", lambda: main(arguments), environ)
        assert running.wait() == 0, running.stderr
        return json.loads(running.stdout.splitlines()[-1])

    for number, name in enumerate(["20300131", "2030-02-01"]):
        write_day(tmp_path / name, number)
    first, second = run_day("20300131"), run_day("2030-02-01")
    assert (first["global_step"], second["global_step"]) == (16, 32)
    assert second["auc"] > 0.8
    shutil.rmtree(tmp_path / "20300131")
    assert run_day("20300131") == first
    assert run_day("2030-02-01") == pytest.approx(second)
    assert len(list((tmp_path / "run/export/daily").iterdir())) == 2
    assert len(te.load_variable(tmp_path / "run", "linear.tables.item.ids")) == 50
