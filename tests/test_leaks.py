"""The fixture that fails a test which leaves a thread, a process or a descriptor behind."""

import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from tests.support import leaks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc")

LEAKING_TESTS = """
import subprocess, sys, threading
import pytest
from tests.conftest import _no_leaks
from tests.support import leaks

leaks.GRACE_SECS = 0.01
kept = []

def test_thread():
    threading.Thread(target=threading.Event().wait, name="forgotten", daemon=True).start()

def test_process():  # which ends with pytest, since that closes its input
    kept.append(subprocess.Popen(["cat"], stdin=subprocess.PIPE))

def test_descriptor():
    kept.append(open(__file__))

def test_tidy():
    with open(__file__):
        pass
"""


@pytest.mark.processes
def test_each_kind_of_leak_fails_its_own_test(tmp_path):
    (tmp_path / "test_leaking.py").write_text(LEAKING_TESTS)
    environ = {**os.environ, "PYTHONPATH": str(Path(__file__).parent.parent)}
    command = [sys.executable, "-m", "pytest", "test_leaking.py"]
    output = subprocess.run(
        command, cwd=tmp_path, env=environ, capture_output=True, text=True
    ).stdout
    assert "4 passed, 3 errors" in output
    thread, process, descriptor = output.split("ERROR at teardown of ")[1:]
    assert "thread forgotten" in thread
    assert ": cat\n" in process
    assert "test_leaking.py\n" in descriptor


def test_what_is_about_to_end_is_no_leak():
    baseline = leaks.Baseline()
    threading.Thread(target=time.sleep, args=(0.1,)).start()
    assert baseline.leaks() == []


@pytest.mark.processes
def test_a_task_is_a_leak_although_it_is_forked_from_the_zygote(cluster, monkeypatch):
    cluster().spawn("warm-up", lambda: None).result()
    monkeypatch.setattr(leaks, "GRACE_SECS", 0)
    baseline = leaks.Baseline()
    pid = cluster().spawn("sleeper", lambda: time.sleep(60)).process.pid
    assert any(leak.startswith(f"process {pid}:") for leak in baseline.leaks())


def test_a_process_wide_thread_excuses_sockets_but_no_file(monkeypatch):
    monkeypatch.setattr(leaks, "GRACE_SECS", 0)
    baseline, done = leaks.Baseline(), threading.Event()
    with socket.socket(), open(__file__):
        assert len(baseline.leaks()) == 2
        threading.Thread(target=done.wait, name="fsspecIO").start()
        found = baseline.leaks()
        done.set()
    assert [leak.endswith("test_leaks.py") for leak in found] == [True]
