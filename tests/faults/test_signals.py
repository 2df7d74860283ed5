"""A signal that reaches the loader's workers too still ends in a checkpoint."""

import contextlib
import os
import signal
import time

import psutil
import pytest
from torch.utils.data import DataLoader

from tests.support import toy
from tests.support.cluster import is_running, wait_for

pytestmark = pytest.mark.processes


def loader():
    rows = [({"x": x}, y) for x, y in zip(toy.X, toy.Y, strict=True)]
    return DataLoader(rows * 100, 5, num_workers=2)


INPUTS = {
    "loader": loader,
    "generator": lambda: (batch for batch in loader()),
    "prefetch": lambda: toy.endless().map(lambda *batch: batch).prefetch(),
}


@pytest.mark.parametrize(
    ("kind", "number"),
    [*((kind, signal.SIGTERM) for kind in INPUTS), ("generator", signal.SIGUSR1)],
)
def test_a_signal_to_every_process_gives_a_save_and_143(tmp_path, cluster, kind, number):
    def pause(run):
        (tmp_path / "paused").touch()
        wait_for((tmp_path / "go").exists, "the signals")

    folder = tmp_path / "run"
    task = cluster().spawn(
        "job", lambda: toy.estimator(folder).train(INPUTS[kind], [toy.At(5, pause)])
    )
    wait_for((tmp_path / "paused").exists, "the fifth step")
    workers = [child.pid for child in psutil.Process(task.process.pid).children(recursive=True)]
    assert workers
    for pid in [*workers, task.process.pid]:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
    time.sleep(0.3)  # for a worker to die of it
    (tmp_path / "go").touch()
    assert task.wait() == 143, task.stderr
    assert toy.saved_steps(folder)[-1] in (5, 6)
    wait_for(lambda: not any(map(is_running, workers)), "the workers to end", 20)


def test_workers_that_are_left_running_do_not_keep_the_process_from_exiting(tmp_path, cluster):
    def run():
        import multiprocessing

        batches = INPUTS["generator"]()
        toy.estimator(tmp_path / "run").train(lambda: (b for b in batches), steps=4)
        workers = multiprocessing.active_children()
        for worker in workers:  # as the interpreter does when it exits
            worker.terminate()
            worker.join(10)
        return [worker.exitcode for worker in workers]

    assert cluster().spawn("job", run).result() == [0, 0]
