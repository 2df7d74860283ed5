import contextlib
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.support.network import Network

ROOT = Path(__file__).parents[2]


@pytest.fixture
def network():
    """Two hosts of their own, because torchrun's store listens on every interface."""
    network = Network.if_possible(["a", "b"])
    if network is None:
        pytest.skip("network namespaces cannot be made here")
    yield network
    for host in "ab":  # torchrun's workers outlive it if a test fails
        listed = subprocess.check_output(["ip", "netns", "pids", network.namespace(host)])
        for pid in listed.split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
    network.close()


@pytest.fixture
def start(cluster, tmp_path):
    """Starts a command in `tmp_path`. `on` is a network and one of its hosts."""

    def start(*command, on=None, **environ):
        def become():
            os.chdir(tmp_path)
            os.execvp(command[0], command)

        folders = tmp_path / "bin", Path(sys.executable).parent, os.environ["PATH"]
        paths = {"PATH": os.pathsep.join(map(str, folders)), "PYTHONPATH": str(ROOT)}
        environ = {**paths, **{name: str(value) for name, value in environ.items()}}
        return cluster().spawn("launch", on[0].on(on[1], become) if on else become, environ)

    return start


@pytest.fixture
def job(tmp_path):
    """A job that trains until it is stopped. Its name has a space, which scripts must keep."""
    text = """
        estimator:
          model_fn: tests.support.toy:model_fn
          model: tests.support.toy:net
          optimizer: tests.support.toy:sgd
        run: {model_dir: run, random_seed: 0}
        train: {input_fn: "tests.support.toy:endless"}
        eval: {input_fn: "tests.support.toy:batches"}
    """
    (tmp_path / "my job.yaml").write_text(textwrap.dedent(text))
    return "my job.yaml"
