"""`torchest run`, in processes of its own."""

import fcntl
import json
import os
import pty
import re
import struct
import subprocess
import sys
import termios
from pathlib import Path

import pytest

import torchest as te
from tests.support import toy
from torchest.cli import main as cli

pytestmark = pytest.mark.processes

DIGITS = str(Path(__file__).parents[2] / "configs" / "digits.yaml")
SCRIPTS = Path(sys.executable).parent
SHORT = "train.max_steps=40", "run.save_checkpoints_steps=20", "strategy=auto"


def command(*arguments):
    return lambda: cli.main(["run", *map(str, arguments)], prog_name="torchest")


def ended(started, code=0):
    assert started.wait() == code, started.stderr
    return started


def last_line(stdout):
    return json.loads(stdout.splitlines()[-1])


def contents(folder):
    return {path: path.read_bytes() for path in folder.glob("model.ckpt-*/*")}


@pytest.fixture
def run(cluster):
    return lambda *arguments, code=0, **environ: ended(
        cluster().spawn("run", command(*arguments), environ), code
    )


def test_the_digits_job_learns_and_running_it_again_changes_nothing(tmp_path, run):
    first = run(DIGITS, f"run.model_dir={tmp_path}/a")
    result, saved = json.loads(first.stdout), contents(tmp_path / "a")
    assert result["accuracy"] >= 0.95
    assert result["global_step"] == 600
    assert "on 2 trainers" in first.stderr

    losses, scores = toy.curves(tmp_path / "a")["loss"], toy.curves(tmp_path / "a/eval")["accuracy"]
    assert [step for step, _ in losses] == list(range(1, 600, 20))
    assert losses[-1][1] < losses[0][1] / 10
    assert [step for step, _ in scores] == [150, 300, 450, 600]
    assert scores[-1][1] == pytest.approx(result["accuracy"])

    again = run(tmp_path / "a/job.resolved.yaml")
    assert again.stdout == first.stdout
    assert "Nothing to train" in again.stderr
    assert contents(tmp_path / "a") == saved


def test_one_process_torchrun_and_tf_config_give_one_answer(tmp_path, cluster, run):
    def job(name):
        return DIGITS, f"run.model_dir={tmp_path}/{name}", *SHORT

    # torchrun's own store would listen on every interface, so its agent meets through a file.
    meeting = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"]
    launcher = [SCRIPTS / "torchrun", "--nproc-per-node=2", *meeting]
    ranks = subprocess.run(
        [*launcher, f"--rdzv-endpoint={tmp_path}/meeting", "-m", "torchest", "run", *job("ranks")],
        env={**os.environ, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"},
        capture_output=True,
        text=True,
        timeout=150,
    )
    assert ranks.returncode == 0, ranks.stderr
    assert ranks.stderr.count("on 2 trainers") == ranks.stderr.count("Step 40/40") == 1
    chief, worker = map(
        ended, cluster(chief=1, worker=1).start_all(command(*job("tasks"))).values()
    )
    assert "on 2 trainers" in chief.stderr
    assert worker.stderr == ""

    alone = json.loads(run(*job("alone")).stdout)
    for stdout in ranks.stdout, chief.stdout, worker.stdout:
        assert json.loads(stdout) == pytest.approx(alone, abs=1e-5)


JOB = """\
estimator: {model_fn: "mine:model_fn", model: "mine:net", optimizer: "mine:sgd", params: {}}
run:
  model_dir: ${OUT}
train: {input_fn: "mine:endless", max_steps: 3}
"""
MINE = """\
from tests.support import toy
from tests.support.toy import endless, net, sgd

def model_fn(features, labels, mode, model, params):
    spec = toy.model_fn(features, labels, mode, model)
    if params.get("fault") == "nan":
        spec.loss = spec.loss / 0
    if params.get("fault") == "key":
        return features["absent"]
    print("a line of the user's")
    return spec.loss if params.get("fault") == "tensor" else spec

def wider():
    return toy.nn.Linear(4, 3)
"""


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setenv("OUT", str(tmp_path / "out"))
    (tmp_path / "mine.py").write_text(MINE)
    (tmp_path / "broken.py").write_text("import os\nimport absent_package\n")
    (tmp_path / "job.yaml").write_text(JOB)
    return tmp_path / "job.yaml"


def test_off_a_terminal_progress_is_plain_lines_and_the_result_comes_last(tmp_path, job, run):
    done = run(job, "train.max_steps=5")
    assert last_line(done.stdout) == {"global_step": 5}
    assert re.search(r"^Step 1/5: loss \d\.\d+, [\d.]+ steps/s, [\d:]+ left$", done.stderr, re.M)
    assert not {"\r", "\x1b"} & set(done.stderr)
    assert run(job, "train.max_steps=5").stdout == '{"global_step": 5}\n'
    resolved = tmp_path / "out/job.resolved.yaml"
    assert "${" not in resolved.read_text()
    assert "max_steps: 5" in resolved.read_text()


def test_on_a_terminal_progress_is_a_bar(job, cluster):
    def on_a_terminal():
        screen, terminal = pty.openpty()
        fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
        os.dup2(terminal, 2)
        cli.main(["run", str(job)], standalone_mode=False)
        print("THE END", file=sys.stderr, flush=True)
        shown = b""
        while b"THE END" not in shown:
            shown += os.read(screen, 4096)
        return shown.decode()

    started = cluster().spawn("run", on_a_terminal)
    bar = r"\r100%\|\S+\| step 3/3, loss \d\.\d+, +[\d.]+ ?(steps/s|s/ steps), 00:00 left"
    assert re.search(bar, started.result())
    assert "Step 1/3" not in started.result()
    assert last_line(started.stdout) == {"global_step": 3}


@pytest.mark.parametrize(
    ("override", "environ", "message"),
    [
        ("version=1", {"TF_CONFIG": "{'cluster': 1}"}, "TF_CONFIG is not"),
        ("run.keep_checkpoints_max=1", {}, "Did you mean 'keep_checkpoint_max'"),
        ("estimator.model=absent:net", {}, "there is no module 'absent'"),
        ("estimator.params.fault=tensor", {}, "model_fn must return an EstimatorSpec"),
        ("estimator.params.fault=nan", {}, "The loss is inf in step 4"),
        ("estimator.model=mine:wider", {}, "does not fit the model"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_the_checkpoints(
    tmp_path, job, run, override, environ, message
):
    toy.estimator(tmp_path / "out").train(toy.endless, steps=3)
    saved = contents(tmp_path / "out")
    failed = run(job, "train.max_steps=9", override, code=1, **environ)
    assert re.fullmatch(f"Error: .*{message}.*", failed.stderr.splitlines()[-1]), failed.stderr
    assert failed.stderr.count("Error") == 1
    assert "Traceback" not in failed.stderr
    assert "{" not in failed.stdout
    assert contents(tmp_path / "out") == saved


@pytest.mark.parametrize(
    ("overrides", "place", "error"),
    [
        (["estimator.params.fault=key"], 'mine.py", line 9', "KeyError: 'absent'"),
        (
            ["estimator.params.fault=key", "strategy={type: mirrored, num_replicas: 2}"],
            'mine.py", line 9',
            "KeyError: 'absent'",
        ),
        (["estimator.model=broken:net"], 'broken.py", line 2', "No module named 'absent_package'"),
    ],
)
def test_a_traceback_shows_the_users_code_and_only_that(job, run, overrides, place, error):
    stderr = run(job, *overrides, code=1).stderr
    (frame,) = re.findall(r'^\s*File ".*', stderr, re.M)
    assert place in frame
    assert stderr.rstrip().endswith(error)


def test_the_installed_command_runs_a_job(job):
    done = subprocess.run(
        [SCRIPTS / "torchest", "run", job],
        env={**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])},
        capture_output=True,
        text=True,
        timeout=150,
    )
    assert done.returncode == 0, done.stderr
    assert last_line(done.stdout) == {"global_step": 3}
    assert te.load_variable(job.parent / "out", "global_step") == 3


def test_a_profile_names_each_part_and_leaves_the_job_as_it_is(tmp_path, run):
    profiled = run(DIGITS, f"run.model_dir={tmp_path}/a", "train.max_steps=40", "--profile")
    assert (
        profiled.stdout == run(DIGITS, f"run.model_dir={tmp_path}/b", "train.max_steps=40").stdout
    )
    assert toy.saved_steps(tmp_path / "a") == toy.saved_steps(tmp_path / "b")
    events = json.loads((tmp_path / "a/profile/trace.json").read_text())["traceEvents"]
    names = [event["name"] for event in events if event.get("cat") == "user_annotation"]
    steps = ["input", "forward", "backward", "reduction", "update"]
    assert [names.count(name) for name in (*steps, "saving")] == [10] * 5 + [1]
    assert "hooks" in names
    shares = dict(re.findall(r"^  (\w+) .* ms +([\d.]+)%$", profiled.stderr, re.MULTILINE))
    assert list(shares) == [*steps, "hooks", "saving", "other"]
    assert sum(map(float, shares.values())) == pytest.approx(100, abs=0.5)


def test_a_job_of_few_steps_is_profiled_with_its_last_checkpoint(tmp_path, run):
    ran = run(
        DIGITS, f"run.model_dir={tmp_path}/a", "train.max_steps=3", "strategy=auto", "--profile"
    )
    assert "The mean of 2 steps" in ran.stderr
    assert '"saving"' in (tmp_path / "a/profile/trace.json").read_text()
