"""`torchest verify`: its lines, its exit code, and the folder that it leaves alone."""

import pytest
from torch import nn

from torchest.cli.main import main
from torchest.verification.report import CHECKS

pytestmark = pytest.mark.processes

JOB = """\
estimator:
  model_fn: tests.support.toy:model_fn
  model: tests.support.toy:net
  optimizer: tests.support.toy:sgd
run: {model_dir: "${RUN}"}
train: {input_fn: "tests.support.toy:batches"}
"""


def normed():
    return nn.Sequential(nn.LazyBatchNorm1d(), nn.Linear(4, 3))


@pytest.fixture
def verify(cluster, tmp_path):
    def verify(*arguments):
        (job := tmp_path / "job.yaml").write_text(JOB.replace("${RUN}", str(tmp_path / "run")))
        running = cluster().spawn("verify", lambda: main(["verify", str(job), *arguments]))
        code = running.wait(150)
        lines = [line.split(maxsplit=2) for line in running.stdout.splitlines()]
        return code, {check: (status, text) for status, check, text in lines[: len(CHECKS)]}

    return verify


def test_a_sound_job_exits_with_0_and_makes_no_model_dir(verify, tmp_path):
    code, findings = verify()
    assert {check: status for check, (status, _) in findings.items()} == dict.fromkeys(CHECKS, "ok")
    assert code == 0
    assert not (tmp_path / "run").exists()


def test_a_failed_check_exits_with_1_and_names_the_cause(verify):
    skipped = "--skip", "resume", "--skip", "export", "--skip", "replicas"
    code, findings = verify("estimator.model=tests.cli.test_verify:normed", "--steps=2", *skipped)
    assert [status for status, _ in findings.values()] == ["ok", "skip", "FAIL", "skip", "skip"]
    assert "BatchNorm" in findings["micro_batches"][1]
    assert code == 1
