"""The stock trackers against real local stores, and trackers that misbehave."""

import base64
import io
import json
import os
import random
import signal
import sys
import threading

import PIL.Image
import pytest
import torch

import torchest as te
from tests.summary import stores
from tests.support import toy
from tests.support.cluster import is_running, wait_for
from torchest.cli.main import main
from torchest.estimator.tracking import delivery, reports

pytestmark = pytest.mark.processes


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name, value in stores.OFFLINE.items():
        monkeypatch.setenv(name, value)
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))


def model_fn(features, labels, mode, model):
    te.summary.scalar("recall@10", 0.5)
    te.summary.scalar("../a+b", float("nan"))
    te.summary.histogram("spread", torch.tensor([1.0, 2.0, 6.0]))
    te.summary.histogram("nothing", torch.tensor([]))
    te.summary.image("picture", torch.ones(2, 3))
    te.summary.text("remark", "héllo")
    return toy.model_fn(features, labels, mode, model)


def stock(folder):
    return [
        te.summary.JsonLinesTracker(),
        te.summary.TensorBoardTracker(folder / "board"),
        te.summary.MLflowTracker("toys", f"sqlite:///{folder}/mlflow.db"),
        te.summary.WandbTracker("toys"),
    ]


def assert_same_curve(found, wanted):
    assert [step for step, _ in found] == [step for step, _ in wanted]
    assert [value for _, value in found] == pytest.approx([value for _, value in wanted], rel=1e-6)


def test_a_cluster_that_is_stopped_and_resumed_reports_to_one_run(tmp_path, cluster):
    folder = tmp_path / "run"

    def job(params, *hooks):
        settings = {"save_summary_steps": 1, "params": params, "trackers": stock(tmp_path)}
        return lambda: te.train_and_evaluate(
            toy.estimator(folder, model_fn=model_fn, **settings),
            te.TrainSpec(toy.endless, 8, hooks),
            te.EvalSpec(toy.batches, name="valid", every_n_steps=4),
        )

    def fail(run):
        wait_for((folder / "state/eval_valid/4.json").exists, "the first evaluation")
        raise toy.Crash

    first = cluster(chief=1, evaluator=1).start_all(job({"net": {"width": 1}}, toy.At(7, fail)))
    assert [task.wait(150) for task in first.values()] == [1, 1]
    assert [run[0] for run in stores.mlflow_runs(tmp_path / "mlflow.db")] == ["FAILED"]
    second = cluster(chief=1, evaluator=1).start_all(job({"net": {"width": 2}}))
    assert [task.wait(150) for task in second.values()] == [0, 0]
    assert all("The tracker" not in t.stderr for t in [*first.values(), *second.values()])

    losses, evaluated = toy.curves(folder)["loss"], toy.curves(folder / "eval_valid")["accuracy"]
    assert [step for step, _ in losses + evaluated] == [*range(1, 9), 4, 8]
    with_repeats = losses[:6] + losses[4:]  # steps 5 and 6 were taken twice

    chief, evaluator = (stores.lines(folder / "jsonl", name) for name in ("chief", "evaluator"))
    assert_same_curve(stores.curve_in_lines(chief, "train", "loss"), losses)
    assert_same_curve(stores.curve_in_lines(evaluator, "eval_valid", "accuracy"), evaluated)
    (run_id,) = {line["id"] for line in chief + evaluator if line["event"] == "begin"}
    values = chief[2]["values"]
    assert (values["remark"], values["../a+b"], values["spread"]["sum"]) == ("héllo", None, 9)
    assert PIL.Image.open(io.BytesIO(base64.b64decode(values["picture"]["png"]))).size == (3, 2)

    assert toy.curves(tmp_path / "board")["loss"] == losses
    assert toy.curves(tmp_path / "board/eval_valid")["accuracy"] == evaluated

    ((status, params, curves),) = stores.mlflow_runs(tmp_path / "mlflow.db")
    assert (status, params["net.width"], params["net.width v2"]) == ("FINISHED", "1", "2")
    assert "run.precision v2" not in params
    assert_same_curve(curves["train/loss"], with_repeats)
    assert_same_curve(curves["eval_valid/accuracy"], evaluated)
    assert (curves["train/recall_at_10"][0], curves["train/spread/mean"][0]) == ((1, 0.5), (1, 3))
    (remark,) = tmp_path.glob("**/artifacts/train/remark/8.txt")
    assert (remark.read_text(), (remark.parent.parent / "picture/8.png").exists()) == (
        "héllo",
        True,
    )

    runs = stores.wandb_runs(tmp_path)
    assert runs.keys() == {run_id, f"{run_id}-eval"}
    (config, rows), (_, results) = runs[run_id], runs[f"{run_id}-eval"]
    assert config["net.width"] == 2
    assert_same_curve([(row["global_step"], row["train/loss"]) for row in rows], with_repeats)
    assert_same_curve([(r["global_step"], r["eval_valid/accuracy"]) for r in results], evaluated)
    assert (rows[0]["train/remark"], rows[0]["train/picture.width"]) == ("héllo", 3)
    assert sum(rows[0]["train/spread.values"]) == 3


@pytest.mark.parametrize(
    "strategy",
    [lambda: toy.mirrored(2), lambda: te.distribute.ParameterServerStrategy(1, 1)],
    ids=["mirrored", "servers"],
)
def test_a_killed_job_goes_on_in_the_same_run(tmp_path, cluster, strategy):
    folder = tmp_path / "run"

    def die(run):
        def has_arrived():
            path = folder / "jsonl/chief.jsonl"
            return path.exists() and '"step": 5' in path.read_text()

        wait_for(has_arrived, "step 5")
        wait_for(lambda: te.latest_checkpoint(folder).endswith("-4"), "the checkpoint")
        os.kill(os.getpid(), signal.SIGKILL)

    def job(*hooks):
        estimator = toy.estimator(
            folder,
            train_distribute=strategy(),
            save_summary_steps=1,
            save_checkpoints_steps=4,
            trackers=te.summary.JsonLinesTracker(),
        )
        estimator.train(toy.endless, hooks, max_steps=8)
        return estimator.evaluate(toy.batches)

    assert cluster().spawn("first", lambda: job(toy.At(6, die, rank=0))).wait() == -signal.SIGKILL
    with (folder / "jsonl/chief.jsonl").open("a") as file:
        file.write('{"event": "val')
    result = cluster().spawn("second", job).result()
    chief, evaluator = (stores.lines(folder / "jsonl", name) for name in ("chief", "evaluator"))
    assert len({line["id"] for line in chief + evaluator if line["event"] == "begin"}) == 1
    assert [line["step"] for line in chief if line["event"] == "start"] == [0, 4]
    assert_same_curve(stores.curve_in_lines(chief, "train", "loss"), toy.curves(folder)["loss"])
    assert stores.curve_in_lines(evaluator, "eval", "loss") == [(8, result["loss"])]


class Faulty(te.summary.Tracker):
    def __init__(self, method, fault, timeout_secs=60):
        self.method, self.fault, self.timeout_secs = method, fault, timeout_secs

    def _call(self, method):
        if method == self.method:
            self.fault()

    def begin(self, run):
        self._call("begin")

    def write(self, entries):
        self._call("write")

    def end(self, ending):
        self._call("end")


def refuse():
    raise OSError("no route")


def draw_for_ever():
    with open("stalled", "w") as file:
        file.write(str(os.getpid()))
    while True:
        random.random(), torch.rand(1)


def noisy(features, labels, mode, model):
    te.summary.text("ballast", "x" * 10_000)
    return toy.model_fn({"x": features["x"] + random.random()}, labels, mode, model)


def train(folder, *trackers, hooks=()):
    estimator = toy.estimator(folder, model_fn=noisy, save_summary_steps=1, trackers=trackers)
    return toy.weights(estimator.train(toy.endless, hooks, steps=20))


@pytest.mark.parametrize(
    ("method", "fault", "words"),
    [
        ("begin", refuse, ["is not running, and is started again later (OSError: no", "21 of 21"]),
        ("write", refuse, ["could not write (OSError: no route)", "lacks 21 of 21"]),
        ("write", lambda: os.kill(os.getpid(), signal.SIGKILL), ["killed by SIGKILL", "lacks"]),
        ("end", refuse, ["could not end its run"]),
    ],
)
def test_a_tracker_that_fails_harms_neither_the_job_nor_another(
    tmp_path, caplog, method, fault, words
):
    found = train(tmp_path / "run", Faulty(method, fault), te.summary.JsonLinesTracker())
    toy.assert_same_bits(found, train(tmp_path / "plain"))
    assert len(stores.curve_in_lines(stores.lines(tmp_path / "run/jsonl"), "train", "loss")) == 20
    said = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert len(said) == len(words)
    assert all(part in line for part, line in zip(words, said, strict=True))


def test_a_tracker_that_stalls_holds_nothing_up_and_little_memory(tmp_path, caplog, monkeypatch):
    def check_memory(run):
        (queue,) = reports._deliveries[str(tmp_path / "run")]
        assert 0 < sum(map(len, queue._queue)) <= 50_000

    monkeypatch.setattr(delivery, "HELD_BYTES", 50_000)
    stalled = tmp_path / "stalled"
    hooks = [
        toy.At(2, lambda run: wait_for(lambda: stalled.exists() and stalled.read_text(), "it")),
        toy.At(20, check_memory),
    ]
    found = train(tmp_path / "run", Faulty("write", draw_for_ever, 0.5), hooks=hooks)
    toy.assert_same_bits(found, train(tmp_path / "plain"))
    for words in ("entries are dropped", "did not finish within 0.5 s", "lacks 21 of 21"):
        assert caplog.text.count(words) == 1
    assert not is_running(int(stalled.read_text()))


def test_a_tracker_that_could_not_begin_gets_what_it_has_missed(tmp_path, caplog):
    class Late(te.summary.JsonLinesTracker):
        def begin(self, run):
            (tmp_path / "up").read_text()
            super().begin(run)

    def mend(run):
        wait_for(lambda: "is not running" in caplog.text, "the warning")
        (tmp_path / "up").touch()

    train(tmp_path / "run", Late(), hooks=[toy.At(10, mend)])
    assert len(stores.curve_in_lines(stores.lines(tmp_path / "run/jsonl"), "train", "loss")) == 20
    assert "lacks" not in caplog.text


def test_mistakes_are_refused_before_training(tmp_path, monkeypatch):
    with pytest.raises(TypeError, match=r"instances of te.summary.Tracker"):
        te.RunConfig(trackers=[te.summary.JsonLinesTracker])
    with pytest.raises(te.ConfigError, match="Faulty cannot be copied"):
        train(tmp_path, Faulty("begin", threading.Lock()))
    for name, kind in (("mlflow", te.summary.MLflowTracker), ("wandb", te.summary.WandbTracker)):
        monkeypatch.setitem(sys.modules, name, None)
        with pytest.raises(ImportError, match=rf'pip install "\.\[{name}\]"'):
            kind()


JOB = """\
estimator:
  model_fn: tests.support.toy:model_fn
  model: tests.support.toy:net
  optimizer: tests.support.toy:sgd
run:
  model_dir: run
  trackers:
    - JsonLinesTracker
    - {type: TensorBoardTracker, logdir: board}
    - {call: "torchest.summary:JsonLinesTracker", folder: other}
train: {input_fn: "tests.support.toy:batches"}
eval: {input_fn: "tests.support.toy:batches", best_metric: loss}
"""


def test_from_a_job_file_whose_verification_reports_nothing(tmp_path, cluster):
    def command(*arguments):
        task = cluster().spawn("command", lambda: main([arguments[0], "job.yaml", *arguments[1:]]))
        return task.wait(150), task.stdout + task.stderr

    (tmp_path / "job.yaml").write_text(JOB)
    skipped = [f"--skip={name}" for name in ("replicas", "micro_batches", "resume", "export")]
    code, printed = command("verify", "--steps=2", *skipped)
    assert (code, printed.splitlines()[5].split()[:2]) == (0, ["ok", "evaluation"])
    assert not any((tmp_path / name).exists() for name in ("run", "board", "other"))
    code, printed = command("run")
    loss = next(json.loads(line) for line in printed.splitlines() if line.startswith("{"))["loss"]
    for folder in ("run/jsonl", "other"):
        assert stores.curve_in_lines(stores.lines(tmp_path / folder), "eval", "loss") == [(5, loss)]
    assert_same_curve(toy.curves(tmp_path / "board/eval")["loss"], [(5, loss)])
    code, printed = command("check", "run.trackers.1.log_dir=x")
    assert "run.trackers.1.log_dir: unknown argument. Did you mean 'logdir'" in printed
