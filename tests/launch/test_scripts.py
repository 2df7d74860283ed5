"""The scripts in launch/, run as a user would."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import torchest as te
from tests.support import toy
from tests.support.cluster import wait_for

pytestmark = pytest.mark.processes

ROOT = Path(__file__).parents[2]
LAUNCH = ROOT / "launch"
SCRIPTS = sorted([*LAUNCH.glob("*.sh"), *LAUNCH.glob("*.sbatch")])

# Stand-ins for SLURM. This srun starts one task per node, and scancel signals those tasks.
SLURM = {
    "srun": """
        while [[ $1 == -* ]]; do shift; done
        for _ in $(seq "$SLURM_JOB_NUM_NODES"); do "$@" & tasks+=($!); done
        echo "${tasks[@]}" > tasks
        for task in "${tasks[@]}"; do wait "$task" || code=$?; done
        exit "${code:-0}"
    """,
    "scancel": '[[ $2 == "$SLURM_JOB_ID" ]] && kill -s "${1#--signal=}" $(cat tasks)',
    "scontrol": """
        case $2 in
          hostnames) tr , "\\n" <<< "$3" ;;
          job) echo "${RECORD:-JobState=RUNNING PreemptTime=None}" ;;
          *) echo "$@" >> scontrol.log ;;
        esac
    """,
}
SLURM_JOB = {"SLURM_JOB_ID": 7, "SLURM_JOB_NODELIST": "localhost,other", "SLURM_JOB_NUM_NODES": 2}


def install(folder, **programs):
    (folder / "bin").mkdir(exist_ok=True)
    for name, text in programs.items():
        (folder / "bin" / name).write_text(f"#!/usr/bin/env bash\n{text}\n")
        (folder / "bin" / name).chmod(0o755)


def result(started):
    assert started.wait() == 0, started.stderr
    return json.loads(started.stdout.splitlines()[-1])


def assert_like_one_process(folder, steps):
    alone = toy.estimator(folder / "alone").train(toy.endless, max_steps=steps)
    toy.assert_close(toy.weights(toy.estimator(folder / "run")), toy.weights(alone), atol=1e-4)


def stop_when_told():
    class Stop(te.Hook):
        def after_step(self, run):
            if Path("stop").exists():
                run.request_stop()

    return Stop()


def test_shellcheck_has_no_complaint():
    shellcheck = Path(sys.executable).parent / "shellcheck"
    subprocess.run([shellcheck, *SCRIPTS, ROOT / ".ci/run", ROOT / ".ci/wheel"], check=True)


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.name)
def test_a_script_asks_for_the_job_file(script):
    done = subprocess.run([script], capture_output=True, text=True)
    assert done.returncode == 1
    assert "Name a job file" in done.stderr


def test_one_node(start, job, network, tmp_path):
    script = LAUNCH / "one_node.sh"
    node = start(script, job, "train.max_steps=20", on=(network, "a"), NPROC_PER_NODE=2)
    assert result(node)["global_step"] == 20
    assert "on 2 trainers" in node.stderr
    assert_like_one_process(tmp_path, 20)


@pytest.mark.slow
def test_two_nodes(start, job, network, tmp_path):
    command = LAUNCH / "multi_node.sh", job, "train.max_steps=20"
    shared = {"NNODES": 2, "MASTER_ADDR": network.address("a"), "NPROC_PER_NODE": 1}
    first, second = (
        start(*command, on=(network, host), NODE_RANK=rank, **shared)
        for rank, host in enumerate("ab")
    )
    assert result(first)["global_step"] == 20
    assert second.wait() == 0
    assert "on 2 trainers" in first.stderr
    assert_like_one_process(tmp_path, 20)


@pytest.mark.slow
def test_an_elastic_job_grows_and_shrinks(start, job, network, tmp_path):
    def node(host):
        return start(
            *(LAUNCH / "elastic.sh", job, f"train.hooks=['{__name__}:stop_when_told']"),
            on=(network, host),
            NNODES="1:2",
            NPROC_PER_NODE=1,
            RDZV_ENDPOINT=f"{network.address('a')}:29400",
            PET_LOCAL_ADDR=network.address(host),  # these hosts have no names
            PET_RDZV_CONF=f"is_host={int(host == 'a')},last_call_timeout=1",
        )

    def sizes():
        return re.findall(r"on (one process|2 trainers)", stays.stderr)

    stays = node("a")
    wait_for(lambda: "Step 1" in stays.stderr, "the first step")
    leaves = node("b")
    wait_for(lambda: "Step" in stays.stderr.partition("2 trainers")[2], "a step on two nodes")
    leaves.signal(signal.SIGTERM)
    wait_for(lambda: len(sizes()) == 3, "the job to shrink")
    (tmp_path / "stop").touch()
    steps = result(stays)["global_step"]
    assert sizes() == ["one process", "2 trainers", "one process"]
    assert toy.saved_steps(tmp_path / "run")[-1] == steps > 100


@pytest.mark.slow
def test_a_local_cluster(start, job):
    running = start(LAUNCH / "local_cluster.sh", job, "train.max_steps=20")
    assert result(running)["global_step"] == 20
    assert "[evaluator:0] Evaluated step 20" in running.stderr


@pytest.mark.slow
def test_a_slurm_job_saves_when_warned_and_goes_on_once_requeued(start, job, network, tmp_path):
    def submit(*overrides):
        settings = {**SLURM_JOB, "NPROC_PER_NODE": 1, "PET_LOCAL_ADDR": "127.0.0.1"}
        return start(LAUNCH / "slurm.sbatch", job, *overrides, on=(network, "a"), **settings)

    install(tmp_path, **SLURM)
    first = submit()
    wait_for(lambda: "Step 1" in first.stderr, "the first step")
    first.signal(signal.SIGUSR1)
    assert first.wait() != 0
    saved = toy.saved_steps(tmp_path / "run")[-1]
    assert saved > 0
    assert "on 2 trainers" in first.stderr

    assert result(submit(f"train.max_steps={saved + 5}"))["global_step"] == saved + 5
    assert (tmp_path / "scontrol.log").read_text() == "requeue 7\n"
    assert_like_one_process(tmp_path, saved + 5)


@pytest.mark.parametrize(
    ("number", "code", "record", "requeued"),
    [
        (signal.SIGUSR1, 1, "", True),
        (signal.SIGUSR1, 0, "", False),
        (signal.SIGUSR1, 1, "JobState=COMPLETING", False),
        (signal.SIGTERM, 1, "JobState=RUNNING PreemptTime=2030-01-31T12:00:00", True),
        (signal.SIGTERM, 1, "", False),
        (None, 3, "", False),
    ],
    ids=[
        "warned",
        "warned-but-finished",
        "warned-but-cancelled",
        "preempted",
        "cancelled",
        "failed",
    ],
)
def test_slurm_waits_for_the_save_and_requeues_only_after_a_warning_or_a_preemption(
    start, tmp_path, number, code, record, requeued
):
    slow_to_save = f"""
        trap 'sleep 0.1; touch saved; exit {code}' TERM
        touch running
        for _ in $(seq {1000 if number else 1}); do sleep 0.02; done
        exit {code}
    """
    install(tmp_path, **SLURM, torchrun=slow_to_save)
    settings = {**SLURM_JOB, "SLURM_JOB_NUM_NODES": 1, "RECORD": record}
    batch = start(LAUNCH / "slurm.sbatch", "job.yaml", **settings)
    running, tasks = tmp_path / "running", tmp_path / "tasks"
    wait_for(lambda: running.exists() and tasks.exists() and tasks.read_text(), "the task")
    if number:
        batch.signal(number)
    assert batch.wait() == code
    assert (tmp_path / "saved").exists() == bool(number)
    assert (tmp_path / "scontrol.log").exists() == requeued
