import json
import os
import signal
import textwrap

import pytest

from tests.support import toy
from tests.support.cluster import is_running, wait_for
from torchest.cli.local_cluster import parse_cluster
from torchest.cli.main import main
from torchest.core.errors import ConfigError

CLUSTER = "chief=1,worker=2,ps=2,evaluator=1"


def note_pid(path):
    toy.Notes(path).add(os.getpid())
    return toy.At(0, None)


def rehearse(tmp_path, cluster, *overrides):
    job = f"""
        estimator:
          model_fn: tests.support.toy:model_fn
          model: tests.support.toy:net
          optimizer: tests.support.toy:sgd
        run: {{model_dir: {tmp_path / "run"}}}
        train:
          input_fn: tests.support.toy:endless
          hooks: [{{call: "{__name__}:note_pid", path: {tmp_path / "pids"}}}]
        eval: {{input_fn: "tests.support.toy:batches"}}
    """
    (tmp_path / "job.yaml").write_text(textwrap.dedent(job))
    arguments = ["run", str(tmp_path / "job.yaml"), *overrides, "--cluster", CLUSTER]
    return cluster().spawn("rehearsal", lambda: main(arguments))


@pytest.mark.processes
def test_a_rehearsal_names_the_task_on_each_line_and_ends_with_the_result(tmp_path, cluster):
    done = rehearse(tmp_path, cluster, "train.max_steps=30")
    assert done.wait() == 0
    assert json.loads(done.stdout)["global_step"] == 30
    assert all(line.startswith("[") for line in done.stderr.splitlines())
    assert "[evaluator:0] Evaluated step 30" in done.stderr


@pytest.mark.processes
def test_a_job_file_chooses_the_transport(tmp_path, cluster, monkeypatch):
    monkeypatch.setenv("TORCHEST_TOKEN", "a secret")
    strategy = "strategy={type: parameter_server, transport: zmq, encrypt: false}"
    done = rehearse(tmp_path, cluster, "train.max_steps=30", strategy)
    assert done.wait() == 0, done.stderr
    assert json.loads(done.stdout)["global_step"] == 30
    assert "transport: zmq" in (tmp_path / "run" / "job.resolved.yaml").read_text()


@pytest.mark.processes
def test_ctrl_c_saves_and_leaves_no_process_behind(tmp_path, cluster):
    running = rehearse(tmp_path, cluster)
    wait_for(lambda: "[chief:0] Step 1" in running.stderr, "the first step")
    wait_for(lambda: len(toy.Notes(tmp_path / "pids").read()) == 7, "all tasks")
    running.signal(signal.SIGINT)
    assert running.wait(20) == 130
    assert not any(map(is_running, toy.Notes(tmp_path / "pids").read()))
    assert toy.saved_steps(tmp_path / "run")[-1] > 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("wroker=2", "Did you mean 'worker'"),
        ("worker=two", "each role once"),
        ("ps=1", "needs a chief"),
    ],
)
def test_a_bad_cluster_is_refused(text, message):
    with pytest.raises(ConfigError, match=message):
        parse_cluster(text)
