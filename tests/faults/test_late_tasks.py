"""Tasks that start before the chief, in a folder whose last run has finished."""

import time

import pytest

import torchest as te
from tests.support import toy
from tests.support.cluster import wait_for
from torchest.estimator.job import chief_monitor

pytestmark = pytest.mark.processes


def daily(folder, patience):
    chief_monitor._NEW_CHIEF_SECS = 0.1 if patience > 10 else 60  # only `patience` may decide
    job = toy.estimator(folder / "run", startup_timeout_secs=patience)
    (folder / f"{job.config.task_type} is up").touch()
    spec = te.TrainSpec(toy.batches, epochs=1)
    return te.train_and_evaluate(job, spec, te.EvalSpec(toy.batches))[0]["global_step"]


@pytest.mark.parametrize("other", ["ps", "worker", "evaluator"])
def test_an_early_task_joins_the_next_run_and_a_late_one_exits(tmp_path, cluster, other):
    tasks, name = cluster(chief=1, **{other: 1}), f"{other}:0"
    assert set(tasks.run(lambda: daily(tmp_path, 60)).values()) == {5}

    (mark := tmp_path / f"{other} is up").unlink()
    early = tasks.start(name, lambda: daily(tmp_path, 60))
    wait_for(mark.exists, "the early task")
    time.sleep(1)
    assert tasks.start("chief:0", lambda: daily(tmp_path, 60)).result() == 10
    assert early.result() == 10

    assert tasks.start(name, lambda: daily(tmp_path, 1)).result() == 10
