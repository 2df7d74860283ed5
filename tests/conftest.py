import logging
import os
import sys

import pytest
import torch
from hypothesis import settings

from tests.support import leaks, transports
from tests.support.cluster import Cluster
from tests.support.pretend_gpu import PretendGpu
from torchest.core.side_streams import side_stream
from torchest.summary.writer import clear_writers

settings.register_profile("torchest", derandomize=True, deadline=None, database=None)
settings.load_profile("torchest")

# Test models are tiny, and two test processes share the machine.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _no_leaks(request):
    """The other autouse fixtures ask for this one first, so that it is torn down last."""
    if sys.platform != "linux":  # it reads /proc
        yield
        return
    baseline, failures = leaks.Baseline(), request.session.testsfailed
    yield
    # The traceback of a test that has failed keeps its objects open.
    if request.session.testsfailed == failures and (found := baseline.leaks()):
        pytest.fail("The test left behind:\n" + "\n".join(found), pytrace=False)


@pytest.fixture(autouse=True)
def _no_launcher(_no_leaks, monkeypatch):
    for name in ("TF_CONFIG", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)
    yield
    clear_writers()


@pytest.fixture(autouse=True)
def _default_logging(_no_leaks):
    """Commands set logging up for their process, which here goes on to other tests."""
    yield
    for name in ("torchest", "torchest.estimator.reporting"):
        logger = logging.getLogger(name)
        logger.setLevel(logging.NOTSET)
        logger.handlers, logger.propagate = [], True


@pytest.fixture
def transport(request, monkeypatch):
    """The name of a transport, from `each_transport`. Every process gets the same token."""
    monkeypatch.setenv("TORCHEST_TOKEN", transports.TOKEN)
    return request.param


@pytest.fixture
def cluster(tmp_path):
    """Makes TF_CONFIG clusters on loopback, and kills whatever is left of them."""
    made = []

    def make(**counts):
        made.append(Cluster(tmp_path / f"cluster{len(made)}", counts))
        return made[-1]

    yield make
    for one in made:
        one.close()


@pytest.fixture
def pretend_gpu(monkeypatch):
    """A `PretendGpu`. The test fails if anything breaks the rules of its streams."""
    gpu = PretendGpu()
    gpu.install(monkeypatch)
    side_stream.cache_clear()
    with gpu:
        yield gpu
    side_stream.cache_clear()
    assert (gpu.races, gpu.unrecorded()) == ([], [])
