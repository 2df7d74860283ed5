"""What a release left half-finished ends as it does under that release: see `scenarios.py`."""

import json
import shutil
import time
import zlib
from pathlib import Path

import pytest

from tests.compatibility import record, scenarios

HERE = Path(__file__).parent
IN_ONE_PROCESS = {"data_loader", "csv_files", "learn_actions"}
ASYNCHRONOUS = {"parameter_servers"}


def stored(pattern):
    """Parametrizes `folder` with each release's recording of the scenarios that match."""
    cases = [
        pytest.param(
            path,
            id=f"{path.parent.parent.name}-{path.name}",
            marks=() if path.name in IN_ONE_PROCESS else pytest.mark.processes,
        )
        for path in sorted(HERE.glob(f"v*/scenarios/{pattern}"))
    ]
    return pytest.mark.parametrize("folder", cases, indirect=True)


@pytest.fixture
def folder(request, tmp_path, monkeypatch):
    """A copy of a recording, as the working folder."""
    copy = shutil.copytree(request.param, tmp_path / request.param.name)
    monkeypatch.chdir(copy)
    return copy


def leaves(value, path=""):
    if not isinstance(value, dict | list | tuple):
        return {path: value}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, part in parts for k, v in leaves(part, f"{path}/{key}").items()}


def test_the_first_release_has_recorded_every_scenario():
    assert {path.name for path in HERE.glob("v0.1/scenarios/*")} == set(scenarios.SCENARIOS)


@stored("*")
def test_it_resumes_to_the_answers_of_the_release(folder):
    expected = json.loads((folder / "answers.json").read_text())
    exact = expected.pop("kernels") == record.kernels() and folder.name not in ASYNCHRONOUS
    found = leaves(scenarios.SCENARIOS[folder.name](first=False))
    assert found == pytest.approx(leaves(expected), abs=0 if exact else 1e-5)


def redate(path, cluster):
    """Makes a chief's notice recent, and about `cluster`: the recorded ports are not ours."""
    notice = json.loads(path.read_text())
    del notice["crc32"]
    notice["time"] = time.time()
    notice["job"]["cluster"] = [cluster.spec["chief"], cluster.spec["worker"]]
    checksum = zlib.crc32(json.dumps(notice, sort_keys=True).encode())
    path.write_text(json.dumps({**notice, "crc32": checksum}))
    return notice


@stored("finished_cluster")
def test_tasks_that_start_late_get_the_result_from_the_chiefs_notice(folder, cluster):
    def task():
        return scenarios.command("run", "job.yaml", "run.startup_timeout_secs=6")

    late = cluster(chief=1, worker=1, evaluator=1)
    late.spawn("warm-up", lambda: None).result()  # so that the notice is still recent
    metrics, _ = redate(folder / "run/state/chief.json", late)["outcome"]["is"]
    tasks = [late.start(name, task) for name in ("worker:0", "evaluator:0")]
    assert [started.result() for started in tasks] == [pytest.approx(metrics)] * 2
