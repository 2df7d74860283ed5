"""`RunConfig(deterministic=True)`. What it does to a GPU's results is in `tests/gpu`."""

import os
import threading

import pytest
import torch
import torch._inductor.config as compiler
from torch import nn

import torchest as te
from tests.support import toy
from torchest.core.determinism import deterministic_kernels
from torchest.distribute import ParameterServerStrategy

WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"
STRICT = [True, False, False, ":4096:8", True]


def settings():
    return [
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        torch.backends.cudnn.benchmark,
        os.environ.get(WORKSPACE),
        compiler.deterministic,
    ]


@pytest.fixture
def callers(monkeypatch):
    """Settings that differ from torch's defaults and from the job's."""
    monkeypatch.delenv(WORKSPACE, raising=False)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    torch.use_deterministic_algorithms(True, warn_only=True)
    compiler.deterministic = False
    yield settings()
    torch.use_deterministic_algorithms(False)


def noting(notes):
    def model_fn(features, labels, mode, model):
        notes.add([str(mode), os.getpid(), settings()])
        return toy.model_fn(features, labels, mode, model)

    return model_fn


@pytest.mark.parametrize("deterministic", [True, False])
def test_the_job_has_the_settings_and_the_caller_keeps_its_own(tmp_path, callers, deterministic):
    notes = toy.Notes(tmp_path / "notes")
    estimator = toy.estimator(tmp_path / "run", None, noting(notes), deterministic=deterministic)
    estimator.train(toy.batches).evaluate(toy.batches)
    assert [settings() for _ in estimator.predict(toy.batches)] == [callers] * toy.ROWS
    with pytest.raises(toy.Crash):
        estimator.train(toy.batches, [toy.At(6, toy.crash)])
    assert settings() == callers
    assert {mode for mode, _, _ in notes.read()} == {"train", "eval", "infer"}
    assert all(seen == (STRICT if deterministic else callers) for _, _, seen in notes.read())


def test_a_workspace_that_the_user_chose_stays(monkeypatch):
    monkeypatch.setenv(WORKSPACE, ":16:8")
    with deterministic_kernels(True):
        assert os.environ[WORKSPACE] == ":16:8"
    assert os.environ[WORKSPACE] == ":16:8"


def test_jobs_that_overlap_in_threads_keep_the_settings_until_the_last_ends(callers):
    entered, may_leave = threading.Event(), threading.Event()

    def job():
        with deterministic_kernels(True):
            entered.set()
            may_leave.wait()

    (first := threading.Thread(target=job)).start()
    entered.wait()
    with deterministic_kernels(True):
        may_leave.set()
        first.join()
        assert settings() == STRICT
    assert settings() == callers


class NotingSGD(torch.optim.SGD):
    """Notes the settings of whichever process makes the update."""

    def step(self):
        toy.Notes(self.param_groups[0]["notes"]).add(["update", os.getpid(), settings()])
        return super().step()


def noting_sgd(notes):
    return lambda model: NotingSGD([{"params": model.parameters(), "notes": str(notes.path)}], 0.1)


@pytest.mark.processes
@pytest.mark.parametrize(
    ("strategy", "tasks"),
    [
        (toy.mirrored(2), {"chief": 1, "worker": 1, "evaluator": 1}),
        (ParameterServerStrategy(), {"chief": 1, "ps": 1, "evaluator": 1}),
    ],
    ids=["mirrored", "parameter servers"],
)
def test_every_task_of_a_cluster_has_the_settings(tmp_path, cluster, strategy, tasks):
    notes = toy.Notes(tmp_path / "notes")

    def run():
        given = {"optimizer": noting_sgd(notes), "train_distribute": strategy}
        job = toy.estimator(tmp_path / "run", None, noting(notes), deterministic=True, **given)
        te.train_and_evaluate(job, te.TrainSpec(toy.batches), te.EvalSpec(toy.batches))
        return torch.are_deterministic_algorithms_enabled()

    assert not any(cluster(**tasks).run(run).values())
    assert len({pid for _, pid, _ in notes.read()}) == 3
    assert all(seen[:4] == STRICT[:4] for _, _, seen in notes.read())  # servers compile nothing


@pytest.mark.processes
def test_a_server_that_is_started_by_hand_takes_the_settings_from_its_config(tmp_path, cluster):
    notes, tasks = toy.Notes(tmp_path / "notes"), cluster(chief=1, ps=1)

    def run():
        job = toy.estimator(tmp_path / "run", optimizer=noting_sgd(notes), deterministic=True)
        if job.config.task_type == "ps":
            te.distribute.Server(job.config.cluster_spec, "ps", config=job.config).join()
        else:
            job.train(toy.batches)

    tasks.run(run)
    assert [seen[:4] for _, _, seen in notes.read()[-5:]] == [STRICT[:4]] * 5


def test_a_job_inside_launch_has_the_settings(tmp_path, callers):
    notes, strategy = toy.Notes(tmp_path / "notes"), te.distribute.OneDeviceStrategy("cpu")
    given = {"deterministic": True, "train_distribute": strategy}
    strategy.launch(
        lambda: toy.estimator(tmp_path, None, noting(notes), **given).train(toy.batches)
    )
    assert [seen for _, _, seen in notes.read()] == [STRICT] * 5


@pytest.mark.parametrize("replicas", [None, pytest.param(2, marks=pytest.mark.processes)])
def test_an_operation_without_a_deterministic_kernel_is_named(tmp_path, replicas):
    def model_fn(features, labels, mode, model):
        if toy.rank() == (replicas or 1) - 1:
            nn.MaxUnpool1d(2)(torch.ones(1, 1, 1), torch.zeros(1, 1, 1, dtype=torch.long))
        return toy.model_fn(features, labels, mode, model)

    expected = te.ClusterError if replicas else te.ModelFnError
    with pytest.raises(expected, match=r"deterministic=True, but .* max_unpool.*=False"):
        toy.estimator(tmp_path, replicas, model_fn, deterministic=True).train(toy.batches)
    assert not torch.are_deterministic_algorithms_enabled()
