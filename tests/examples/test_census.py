import functools
import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import torchest as te
from torchest.examples import census

JOB = Path(__file__).parents[2] / "configs" / "census.yaml"
FOLDER = os.environ.get("TORCHEST_CENSUS_DIR")
SAMPLE = (
    b"|a first line that is no row\n"
    b"31, ?, 1, 9th, 5, Widowed, ?, Wife, Other, Female, 0, 0, 20, Peru, <=50K.\n"
    b"52, Private, 2, Masters, 14, Divorced, Sales, Unmarried, Other, Male, 9, 0, 45, ?, >50K.\n\n"
)


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A loopback server for a folder with SAMPLE as adult.test. Yields its URL and its requests."""
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def do_GET(self):
            requests.append(self.path)
            super().do_GET()

    (tmp_path / "adult.test").write_bytes(SAMPLE)
    monkeypatch.setitem(census.SHA256, "adult.test", hashlib.sha256(SAMPLE).hexdigest())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield {"data_url": f"http://127.0.0.1:{server.server_port}"}, requests
        server.shutdown()


def test_a_file_is_downloaded_once_with_a_progress_bar_and_read_as_it_is(mirror, capsys, caplog):
    params, requests = mirror
    for _ in range(2):
        ((features, labels),) = census.input_fn(te.ModeKeys.EVAL, params)
        assert (list(features["workclass"]), labels.tolist()) == (["?", "Private"], [0, 1])
    assert requests == ["/adult.test"]
    assert "adult.test: 100%" in capsys.readouterr().err
    assert not caplog.messages


def test_a_damaged_copy_in_the_cache_is_replaced(mirror):
    path = Path(census.locate("adult.test", mirror[0]))
    path.write_bytes(SAMPLE[:50])
    census.locate("adult.test", mirror[0])
    assert path.read_bytes() == SAMPLE


def test_a_wrong_checksum_or_a_missing_file_leaves_nothing_and_names_data_dir(mirror, tmp_path):
    (tmp_path / "adult.test").write_bytes(SAMPLE[:-9])
    for name, cause in ("adult.test", "SHA-256"), ("adult.data", "404"):
        with pytest.raises(te.InputError, match=f"{cause}.*estimator.params.data_dir="):
            census.locate(name, mirror[0])
        assert not list((tmp_path / "cache").rglob(name))


@pytest.mark.processes
@pytest.mark.skipif(not FOLDER, reason="TORCHEST_CENSUS_DIR does not name the census files")
@pytest.mark.parametrize(
    "strategy",
    ["auto", pytest.param("{type: mirrored, num_replicas: 2}", marks=pytest.mark.slow)],
    ids=["alone", "two-replicas"],
)
def test_the_job_is_as_accurate_as_tensorflows(tmp_path, strategy):
    overrides = f"estimator.params.data_dir={FOLDER}", f"run.model_dir={tmp_path}"
    command = [sys.executable, "-m", "torchest", "run", JOB, *overrides, f"strategy={strategy}"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=170, check=False)
    assert result.returncode == 0, result.stderr
    assert "Warning" not in result.stderr
    found = json.loads(result.stdout.splitlines()[-1])
    assert found["accuracy"] >= 0.853
    assert found["auc"] >= 0.905
    assert found["global_step"] == 5 * 815
    assert found["label/mean"] == pytest.approx(3846 / 16281)
