"""`status` and `compare`, on real jobs."""

import json
import os
import signal
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from click.testing import CliRunner

import torchest as te
from tests.support import toy
from tests.support.cluster import wait_for
from torchest.cli.main import main
from torchest.cluster.health import task_reports
from torchest.cluster.health.task_reports import StepCounts, TaskReporter, read_reports
from torchest.cluster.topology.task import Task
from torchest.core import files, progress
from torchest.operations import job_status


def command(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    return result.stdout


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_job_that_has_finished_failed_or_been_signalled_says_so(tmp_path, is_remote):
    folder = f"memory://{uuid.uuid4().hex}" if is_remote else tmp_path
    estimator = toy.estimator(folder, save_checkpoints_steps=2).train(toy.batches, span="mon")
    job = te.status(folder)
    assert (job.state, job.step, job.last_step, job.spans) == ("finished", 5, 5, {"mon": 5})
    assert (job.checkpoints, job.unfinished_span) == ([0, 2, 4, 5], None)
    with pytest.raises(toy.Crash):
        estimator.train(toy.endless, [toy.At(8, toy.crash)], max_steps=20, span="tue")
    job = te.status(folder)
    assert (job.state, job.step, job.last_step, job.unfinished_span) == ("failed", 7, 20, "tue")
    assert job.message.startswith("worker:0 failed with Crash")
    with pytest.raises(SystemExit):
        hook = toy.At(10, lambda run: os.kill(os.getpid(), signal.SIGTERM))
        estimator.train(toy.endless, [hook], max_steps=20)
    assert (te.status(folder).state, te.status(folder).step) == ("interrupted", 10)


def test_it_writes_nothing_and_reads_a_folder_without_reports(tmp_path):
    toy.estimator(tmp_path).train(toy.batches)
    before = contents(tmp_path)
    assert json.loads(command("status", tmp_path, "--json"))["tasks"][0]["name"] == "worker:0"
    assert "finished" in command("status", tmp_path, "--watch")
    assert contents(tmp_path) == before
    for path in [*tmp_path.glob("state/tasks/*"), *tmp_path.glob("state/calls/*")]:
        path.unlink()
    assert (te.status(tmp_path).state, te.status(tmp_path).parameters) == ("finished", {})


@pytest.mark.processes
@pytest.mark.parametrize("servers", [0, 1])
def test_it_follows_a_cluster_and_names_the_task_that_is_slow_stopped_or_dead(
    tmp_path, cluster, servers
):
    class Pace(te.Hook):
        def before_step(self, run):
            time.sleep(0.002 if run.is_chief else 0.03)

    def run():
        task_reports.BEAT_SECS, task_reports.STALL_SECS = 0.1, 2
        spec = te.TrainSpec(toy.endless, 10**6, [Pace()])
        te.train_and_evaluate(toy.estimator(folder), spec, te.EvalSpec(toy.batches))

    def until(condition, what):
        def look():
            job = te.status(folder) if list(folder.glob("state/tasks/*.json")) else None
            return job and condition(job) and job

        return wait_for(look, what)

    folder, cluster = tmp_path / "run", cluster(chief=1, worker=1, ps=servers, evaluator=1)
    tasks = cluster.start_all(run)
    job = until(lambda job: job.slowest == "worker:0" and job.steps_per_sec, "the slow worker")
    job = until(lambda job: {task.state for task in job.tasks} == {"running"}, "all to run")
    assert [task.name for task in job.tasks] == cluster.names
    assert job.secs_left == pytest.approx((10**6 - job.step) / job.steps_per_sec)
    assert job.tasks[1].own_step_secs >= 0.03
    with pytest.raises(te.ConfigError, match=r"is running \(chief:0"):
        te.rollback(folder, 0)
    tasks["worker:0"].signal(signal.SIGSTOP)
    assert "worker:0" in until(lambda job: job.state == "stalled", "the stall").message
    tasks["worker:0"].signal(signal.SIGCONT)
    until(lambda job: job.state == "running", "the job to go on")
    tasks[victim := "ps:0" if servers else "worker:0"].signal(signal.SIGKILL)
    until(lambda job: job.state == "stalled" and victim in job.message, "the loss")
    until(lambda job: job.tasks[0].state == "waiting", "the chief to wait")
    del tasks[victim]
    for task in tasks.values():
        task.signal(signal.SIGKILL)
    assert "killed" in until(lambda job: job.state == "interrupted", "the end").message


def test_rates_are_those_of_the_last_half_minute_and_a_stall_names_its_place(tmp_path):
    now, counts = [0.0], [StepCounts(0, 100, 0, 0, 0, 0)]
    with TaskReporter(str(tmp_path), Task(), lambda: now[0]) as reporter:
        reporter.follow("call", lambda: counts[0])
        for second in range(1, 101):
            steps = min(second, 50) + 4 * max(0, second - 50)
            now[0], counts[0] = (
                second,
                StepCounts(steps, 999, steps, second, second / 4, second / 2),
            )
            progress.tick()
            reporter.beat()
        (report,) = read_reports(str(tmp_path))
        assert (report.steps_per_sec, report.input_wait, report.own_step_secs) == (4, 0.25, 0.125)
        now[0] += 31
        with ThreadPoolExecutor(1) as other:
            gate = threading.Lock()
            gate.acquire()
            other.submit(lambda: (time.sleep(0.2), reporter.beat(), gate.release()))
            gate.acquire()
        (report,) = read_reports(str(tmp_path))
        assert report.state == "stalled"
        assert "No progress for 31 s" in report.message
        assert "test_status.py" in report.message


def test_a_task_on_another_machine_is_lost_after_half_a_minute_of_silence(tmp_path, monkeypatch):
    with TaskReporter(str(tmp_path), Task()):
        monkeypatch.setattr(task_reports, "pid_namespace", lambda: "elsewhere")
        assert te.status(tmp_path).state == "starting"
        monkeypatch.setattr(job_status, "_SILENT_SECS", -1)
        assert te.status(tmp_path).tasks[0].state == "lost"


def test_what_is_no_model_dir_gets_a_list_of_what_there_is(tmp_path):
    toy.estimator(tmp_path / "runs/a").train(toy.batches)
    files.publish(f"{tmp_path}/runs/tf/model.ckpt-5.index", b"")
    for path, message in {
        "runs": "These in it are: .*runs/a",
        "runs/a/model.ckpt-5": "one checkpoint. Give its model_dir",
        "": "It holds runs",
        "none": "does not exist",
        "runs/tf": "TensorFlow's",
    }.items():
        for function in (te.status, te.compare, te.undo_rollback):
            with pytest.raises(te.ConfigError, match=message):
                function(tmp_path / path)
    assert not (tmp_path / "none").exists()


def test_compare_gives_what_differs_and_the_best_and_the_last_results(tmp_path):
    results = {}
    for name, lr, data in (
        ("a", 0.1, toy.batches),
        ("b", 3.0, lambda: toy.rows().skip(1).batch(5)),
    ):
        params = {
            "note": f"\x1b[2J{name}\n",
            "same": 1,
            "db_password": name,
            "url": f"s3://{name}:x@h",
        }
        estimator = toy.estimator(
            tmp_path / name,
            optimizer=lambda model, lr=lr: torch.optim.SGD(model.parameters(), lr=lr),
            params=params,
        )
        results[name] = [estimator.train(data).evaluate(toy.batches) for _ in range(4)]
    found = te.compare(tmp_path / "a", tmp_path / "b", metric="accuracy", mode="max")
    assert {"params.note", "optimizer.optimizer.lr of group 0", "data.identity"} <= {
        *found.differing
    }
    assert not [
        name for name in found.differing if name.startswith(("version", "model", "params.s"))
    ]
    for run, own in zip(found.runs, results.values(), strict=True):
        assert run.last == {"eval": pytest.approx(own[-1])}
        assert run.best == {"eval": pytest.approx(max(own, key=lambda one: one["accuracy"]))}
    recorded = te.status(tmp_path / "a").parameters
    assert (recorded["params.db_password"], recorded["params.url"]) == (
        "(hidden)",
        "s3://(hidden)@h",
    )
    assert recorded["version.torch"] == torch.__version__
    assert "\\x1b[2Ja\\n" in command("compare", tmp_path / "a", tmp_path / "b")
    with pytest.raises(te.ConfigError, match="Choose from: global_step, accuracy, loss"):
        te.compare(tmp_path / "a", metric="auc", mode="max")
