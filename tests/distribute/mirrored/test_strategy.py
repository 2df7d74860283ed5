"""Requests, errors and launchers under MirroredStrategy."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import torchest as te
from tests.support import toy

pytestmark = pytest.mark.processes


def test_a_chief_only_hook_logs_and_saves_without_hanging_the_others(tmp_path):
    class Chiefs(te.Hook):
        run_on_all_workers = False

        def before_step(self, run):
            notes.add(run.config.task_id)
            if run.global_step == 1:
                run.request_checkpoint()

        def after_step(self, run):
            te.summary.scalar("from_hook", run.loss)
            if run.global_step == 5:
                run.request_checkpoint()

    notes = toy.Notes(tmp_path / "notes")
    toy.estimator(tmp_path, 2, save_summary_steps=1).train(toy.endless, [Chiefs()], steps=8)
    assert notes.read() == [0] * 8
    assert toy.saved_steps(tmp_path) == [0, 2, 6, 8]
    assert toy.curves(tmp_path)["from_hook"] == toy.curves(tmp_path)["loss"]


@pytest.mark.parametrize("rank", [0, 1, None])
def test_a_stop_from_any_replica_ends_all_at_the_step_that_one_process_would(tmp_path, rank):
    def model():
        return torch.nn.Sequential(torch.nn.BatchNorm1d(4), toy.net())

    stopped = toy.estimator(tmp_path / "a", 2, model=model)
    stopped.train(toy.endless, [toy.At(3, toy.stop, rank)])
    limited = toy.estimator(tmp_path / "b", 2, model=model).train(toy.endless, steps=3)
    assert stopped.get_variable_value("global_step") == 3
    toy.assert_same_bits(toy.weights(stopped), toy.weights(limited))


def failing_input(config):
    for number, batch in enumerate(toy.plain_batches()):
        if number == 3 and config.global_id_in_cluster == 1:
            raise OSError("disk on fire")
        yield batch


def failing_model_fn(features, labels, mode, model, global_step):
    if global_step == 2 and toy.rank() == 1:
        raise KeyError("no such feature")
    return toy.model_fn(features, labels, mode, model)


def sampled():
    data = TensorDataset(toy.X, toy.Y)
    return DataLoader(data, 4, sampler=DistributedSampler(data))


def own_rows(config):
    return toy.rows().take(18).shard(3, config.global_id_in_cluster).batch(3)


@pytest.mark.parametrize(
    ("model_fn", "input_fn", "message"),
    [
        (toy.model_fn, failing_input, "OSError: disk on fire"),
        (failing_model_fn, toy.batches, "KeyError: 'no such feature'"),
    ],
)
def test_one_replicas_error_ends_every_task_and_names_it(
    tmp_path, cluster, model_fn, input_fn, message
):
    tasks = cluster(worker=3).start_all(
        lambda: toy.estimator(tmp_path, None, model_fn).train(input_fn)
    )
    assert [task.wait() for task in tasks.values()] == [1, 1, 1]
    assert all(message in task.stderr for task in tasks.values())
    for name in ("worker:0", "worker:2"):
        assert "worker:1 (rank 1) failed" in tasks[name].stderr


@pytest.mark.parametrize(
    ("input_fn", "message"),
    [
        (sampled, "DistributedSampler.*input_context"),
        ([({"x": toy.X}, toy.Y[:5])], "equal numbers of rows.*input_context"),
        (lambda config: toy.plain_batches()[config.task_id :][:2], "disagree.*input_context"),
        (own_rows, "disagree.*input_context"),
        (lambda config: iter(toy.plain_batches()[: 2 + config.task_id]), "sooner.*input_context"),
        (failing_input, r"worker:1 \(rank 1\) failed with OSError: disk on fire"),
    ],
)
def test_bad_input_ends_a_self_started_job(tmp_path, input_fn, message):
    with pytest.raises(te.TorchestError, match=message):
        toy.estimator(tmp_path, 3).train(input_fn)
    assert not torch.distributed.is_initialized()


def test_endless_evaluation_input_is_refused_before_any_training(tmp_path):
    specs = te.TrainSpec(toy.batches), te.EvalSpec(toy.endless)
    with pytest.raises(te.InputError, match="never ends"):
        te.train_and_evaluate(toy.estimator(tmp_path, 2), *specs)
    assert toy.saved_steps(tmp_path) == []


def test_a_nan_on_one_replica_stops_all_before_the_update(tmp_path):
    def model_fn(features, labels, mode, model, global_step):
        spec = toy.model_fn(features, labels, mode, model)
        spec.loss = spec.loss * (float("nan") if (global_step, toy.rank()) == (2, 1) else 1)
        return spec

    estimator = toy.estimator(tmp_path, 2, model_fn, save_checkpoints_steps=1)
    with pytest.raises(te.NanLossDuringTrainingError, match="step 3"):
        estimator.train(toy.batches)
    assert toy.saved_steps(tmp_path) == [0, 1, 2]
    assert all(value.isfinite().all() for value in toy.weights(estimator).values())


def test_a_child_that_is_killed_is_named(tmp_path):
    kill = toy.At(2, lambda run: os.kill(os.getpid(), signal.SIGKILL), rank=2)
    with pytest.raises(te.PeerLostError, match=r"worker:2 \(rank 2\) was killed by SIGKILL"):
        toy.estimator(tmp_path, 3).train(toy.endless, [kill])


def test_a_replica_that_waits_for_one_that_has_finished_is_told_so(cluster):
    def script():
        strategy = te.distribute.MirroredStrategy()
        for _ in range(1 + te.RunConfig().task_id):
            strategy.reduce("SUM", 1.0)

    task = cluster(worker=2).start_all(script)["worker:1"]
    assert task.wait() == 1
    assert "worker:0 (rank 0) has finished, but worker:1" in task.stderr


def test_a_custom_loop_on_a_cluster_waits_for_a_replica_that_finishes_later(cluster):
    def script():
        total = te.distribute.MirroredStrategy().reduce("SUM", 1.0)
        time.sleep(te.RunConfig().task_id)
        return total

    for task in cluster(worker=2).start_all(script).values():
        assert (task.result(), task.stderr) == (2, "")


def test_launch_gives_every_task_of_a_cluster_the_chiefs_random_state(cluster):
    def script():
        torch.manual_seed(te.RunConfig().task_id)
        return te.distribute.MirroredStrategy().launch(lambda: torch.rand(()).item())

    first = torch.rand((), generator=torch.Generator().manual_seed(0)).item()
    assert cluster(worker=2).run(script) == {"worker:0": [first] * 2, "worker:1": [first] * 2}


def test_a_script_that_loses_a_replica_in_launch_asks_for_a_restart(cluster):
    def script():
        die = te.RunConfig().task_id == 1
        try:
            te.distribute.MirroredStrategy().launch(lambda: die and os.kill(os.getpid(), 9))
        except te.PeerLostError:
            sys.excepthook(*sys.exc_info())  # as the interpreter does for a plain script

    assert cluster(worker=2).start_all(script)["worker:0"].wait() == 200


def test_a_hook_may_wait_some_seconds_for_what_another_replica_sends(tmp_path, cluster):
    def run():
        value = torch.tensor(7.0 * te.RunConfig().is_chief)
        send = toy.At(2, lambda run: (time.sleep(2), torch.distributed.send(value, 1)), rank=0)
        receive = toy.At(2, lambda run: torch.distributed.recv(value, 0), rank=1)
        toy.estimator(tmp_path).train(toy.endless, [send, receive], max_steps=3)
        return value.item()

    assert cluster(chief=1, worker=1).run(run) == {"chief:0": 7, "worker:0": 7}


def test_what_cannot_be_copied_to_the_children_is_explained(tmp_path):
    hook = te.Hook()
    hook.lock = threading.Lock()
    with pytest.raises(te.ConfigError, match="cannot be pickled"):
        toy.estimator(tmp_path, 2).train(toy.batches, [hook])


def test_replicas_with_different_models_are_refused(tmp_path):
    estimator = toy.estimator(
        tmp_path, 2, model=lambda config: torch.nn.Linear(4, 3 + config.task_id)
    )
    with pytest.raises(te.ModelFnError, match="different models"):
        estimator.train(toy.batches)


@pytest.mark.parametrize(
    "counts", [{"worker": 2}, {"chief": 1, "worker": 2}, {"master": 1, "worker": 1}]
)
def test_every_task_of_a_cluster_gets_the_result_of_one_process(tmp_path, cluster, counts):
    def job(folder):
        estimator = toy.estimator(folder, save_checkpoints_steps=4)
        specs = te.TrainSpec(toy.endless, 10), te.EvalSpec(toy.batches)
        first, _ = te.train_and_evaluate(estimator, *specs)
        return first, estimator.train(toy.endless, steps=2).evaluate(toy.batches)

    expected = job(tmp_path / "alone")
    for results in cluster(**counts).run(lambda: job(tmp_path / "together")).values():
        assert results == tuple(pytest.approx(one, rel=1e-5) for one in expected)


def test_a_task_with_several_local_ranks_is_one_node(tmp_path, cluster):
    def job():
        estimator = toy.estimator(tmp_path / "run")
        return estimator.train(toy.batches).evaluate(toy.batches)

    nodes = cluster(chief=1, worker=1)
    ranks = [{"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": "2"} for rank in (0, 1)]
    tasks = [nodes.start(name, job, environ=local) for name in nodes.names for local in ranks]
    expected = toy.estimator(tmp_path / "alone").train(toy.batches).evaluate(toy.batches)
    assert [task.result() for task in tasks] == [pytest.approx(expected, rel=1e-5)] * 4


@pytest.mark.parametrize("present", [["worker:0", "worker:1"], ["worker:1", "worker:2"]])
def test_a_task_that_never_appears_is_named(tmp_path, cluster, present):
    workers = cluster(worker=3)
    (missing,) = set(workers.names) - set(present)

    def job():
        toy.estimator(tmp_path, startup_timeout_secs=2).train(toy.batches)

    for task in [workers.start(name, job) for name in present]:
        assert task.wait() != 0
        assert f"but {missing} (rank {missing[-1]})" in task.stderr


def test_replicas_share_memory_in_a_python_without_memfd_create(tmp_path, cluster):
    def job():
        del os.memfd_create  # as in conda's builds
        hook = toy.At(1, lambda run: maps.append(Path("/proc/self/maps").read_text()))
        toy.estimator(tmp_path, replicas=2).train(toy.batches, [hook])
        return "memfd:torchest (deleted)" in maps[0]

    maps = []
    assert all(cluster(worker=2).run(job).values())


def test_a_plain_script_needs_no_main_guard_and_keeps_its_own_hooks(tmp_path):
    script = """
        import torch, torchest as te
        print("imported")
        class Steps(te.Hook):
            count = 0
            def after_step(self, run):
                self.count += 1
        hook, x = Steps(), torch.randn(10, 2)
        te.Estimator(
            te.supervised(torch.nn.functional.mse_loss), "run",
            te.RunConfig(train_distribute=te.distribute.MirroredStrategy(num_replicas=2)),
            model=lambda: torch.nn.Linear(2, 2),
            optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1),
        ).train(te.data.Dataset.from_tensor_slices((x, x)).batch(4), [hook])
        print(hook.count)
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "imported\n3\n", "")
