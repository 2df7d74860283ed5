"""The command behind `make gpu`."""

import os
import subprocess
import sys

import pytest

from tests.gpu.__main__ import run
from tests.support.cluster import is_running, wait_for

pytestmark = pytest.mark.processes


def test_without_a_gpu_it_says_so_and_fails(tmp_path):
    command = [sys.executable, "-m", "tests.gpu", "--report", tmp_path / "report.md"]
    environ = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    ended = subprocess.run(command, env=environ, capture_output=True, text=True, check=False)
    assert ended.returncode == 1
    assert "finds no GPU" in ended.stderr
    assert not list(tmp_path.iterdir())


def test_a_part_that_fails_is_reported_with_its_output_and_leaves_no_process():
    script = "import subprocess; print(subprocess.Popen(['sleep', '600']).pid); exit(3)"
    passed, text = run(["-c", script], 60)
    assert not passed
    assert "FAILED with exit code 3" in text
    wait_for(lambda: not is_running(int(text.split()[-2])), "the end of its child")


def test_a_part_that_takes_too_long_is_stopped():
    passed, text = run(["-c", "import time; time.sleep(600)"], 0.1)
    assert not passed
    assert "STOPPED" in text
