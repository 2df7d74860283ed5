"""launch/slurm.sbatch under a real SLURM. `make slurm` runs this, as root."""

import re
import tempfile
import time
from pathlib import Path

import pytest

import torchest as te
from tests.launch.slurm import IS_INSTALLED, ROOT, Slurm
from tests.support import toy
from tests.support.cluster import wait_for

pytestmark = [
    pytest.mark.slow,
    pytest.mark.processes,
    pytest.mark.timeout(400),
    pytest.mark.skipif(not IS_INSTALLED, reason="SLURM and munge are not installed"),
]

STEPS = 400
WARNS_OF_PREEMPTION = "SlurmctldParameters=preempt_send_user_signal"  # as SLURM 22.05 spells it


def dawdle_at_first():
    """Slows the first start, so that it is still running when signalled, and is slow to save."""

    class Dawdle(te.Hook):
        def begin(self, run):
            self.is_first = run.global_step == 0 and not Path("hurry").exists()

        def after_step(self, run):
            if self.is_first:
                Path("training").touch()
                time.sleep(8)

    return Dawdle()


class Job:
    def __init__(self, slurm, file, *options, overrides=()):
        self.slurm, self.file, self.folder = slurm, file, file.parent
        self.id = slurm.run(
            *("sbatch", "--parsable", "--nodes=1", f"--chdir={self.folder}", "--output=log"),
            *options,
            *(ROOT / "launch/slurm.sbatch", file, f"train.max_steps={STEPS}"),
            *(f"train.hooks=['{__name__}:dawdle_at_first']", *overrides),
        )

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def wait_until_training(self):
        wait_for((self.folder / "training").exists, "the first step", 120)
        (self.folder / "hurry").touch()

    def wait_until(self, state):
        def state_now():
            time.sleep(0.5)
            return self.slurm.show(self.id, "JobState")

        wait_for(lambda: state_now() in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT"), state, 240)
        assert state_now() == state, self.log

    def assert_finishes_undisturbed(self, restarts):
        self.wait_until("COMPLETED")
        assert self.slurm.show(self.id, "Restarts") == str(restarts)
        calm = toy.estimator(self.folder / "calm", replicas=2).train(toy.endless, max_steps=STEPS)
        toy.assert_same_bits(toy.weights(toy.estimator(self.folder / "run")), toy.weights(calm))

    def assert_lost_no_step(self):
        (ended,) = re.findall(r"Training ended at step (\d+): it was interrupted", self.log)
        assert re.findall(r"Training from run/model.ckpt-(\d+)", self.log) == [ended], self.log


@pytest.fixture
def slurm(network, request):
    with tempfile.TemporaryDirectory() as folder:  # a socket's path must be short
        Path(folder).chmod(0o755)
        slurm = Slurm(Path(folder), network.namespace("a"), *getattr(request, "param", ()))
        try:
            slurm.start()
            yield slurm
        finally:
            slurm.close()


def preempt(slurm):
    slurm.run("sbatch", "--partition=urgent", "--exclusive", "--output=/dev/null", "--wrap=true")


def test_a_job_saves_and_requeues_itself_before_its_time_limit(slurm, job, tmp_path):
    job = Job(slurm, tmp_path / job, "--time=3")
    job.wait_until_training()
    job.assert_finishes_undisturbed(restarts=1)
    job.assert_lost_no_step()


@pytest.mark.parametrize(
    ("slurm", "partition"),
    [((), "graceful"), ([WARNS_OF_PREEMPTION], "graceful"), ((), "abrupt")],
    ids=["grace", "grace-and-warning", "no-grace"],
    indirect=["slurm"],
)
def test_a_preempted_job_saves_and_is_requeued(slurm, partition, job, tmp_path):
    job = Job(slurm, tmp_path / job, f"--partition={partition}")
    job.wait_until_training()
    preempt(slurm)
    job.assert_finishes_undisturbed(restarts=1)
    job.assert_lost_no_step()


@pytest.mark.parametrize(
    ("options", "state"),
    [(["--batch", "--signal=TERM"], "FAILED"), ([], "CANCELLED")],
    ids=["signal", "plain"],
)
def test_a_cancelled_job_saves_and_stays_out_of_the_queue(slurm, options, state, job, tmp_path):
    first = Job(slurm, tmp_path / job)
    first.wait_until_training()
    slurm.run("scancel", *options, first.id)
    first.wait_until(state)
    assert slurm.show(first.id, "Restarts") == "0"
    assert toy.saved_steps(tmp_path / "run")[-1] > 0
    Job(slurm, tmp_path / job).assert_finishes_undisturbed(restarts=0)


def test_an_error_fails_the_job(slurm, job, tmp_path):
    job = Job(slurm, tmp_path / job, overrides=["run.no_such_setting=1"])
    job.wait_until("FAILED")
    assert (slurm.show(job.id, "ExitCode"), slurm.show(job.id, "Restarts")) == ("1:0", "0")
    assert "no_such_setting" in job.log
