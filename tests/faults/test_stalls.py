"""Stalls, loops of restarts, and errors that look like a lost connection."""

import os
import resource
import signal
import socket
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import torchest as te
from tests.support import toy
from tests.support.cluster import wait_for

pytestmark = pytest.mark.processes


def is_task(name):
    config = te.RunConfig()
    return f"{config.task_type}:{config.task_id}" == name


def stuck_job(folder, victim, place, **settings):
    """Trains and evaluates. The first `victim` that comes to `place` after step 3 stays there."""

    def hang(here, step=4):
        if here == place and step > 3 and is_task(victim) and not (folder / "stuck").exists():
            (folder / "stuck").touch()
            if place == "frozen":
                os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(1000)

    def model_fn(features, labels, mode, model, global_step):
        hang("model_fn" if mode == te.ModeKeys.TRAIN else "evaluation", global_step)
        hang("frozen", global_step)
        time.sleep(0 if (folder / "stuck").exists() else 0.02)
        return toy.model_fn(features, labels, mode, model)

    def input_fn():
        for number, batch in enumerate(toy.plain_batches() * 100):
            hang("input_fn", number)
            yield batch

    class Listener(te.CheckpointSaverListener):
        def before_save(self, run, step):
            hang("before_save", step)

    settings = {"step_timeout_secs": 1.5, "save_checkpoints_steps": 10, **settings}
    estimator = toy.estimator(folder / "run", model_fn=model_fn, **settings)
    hook = toy.At(6, lambda run: hang("hook"))
    spec = te.TrainSpec(input_fn, 60, [hook], [Listener()])
    return te.train_and_evaluate(estimator, spec, te.EvalSpec(toy.batches))[0]["global_step"]


@pytest.mark.parametrize(
    ("victim", "place", "frame"),
    [
        ("worker:1", "model_fn", "in model_fn"),
        ("chief:0", "input_fn", "in input_fn"),
        ("worker:0", "hook", "in after_step"),
        ("worker:0", "evaluation", "in model_fn"),
        ("chief:0", "before_save", "in before_save"),
    ],
)
def test_a_stalled_replica_is_named_with_its_stack_and_all_ask_for_a_restart(
    tmp_path, cluster, victim, place, frame
):
    tasks = cluster(chief=1, worker=2).start_all(lambda: stuck_job(tmp_path, victim, place))
    assert [task.wait() for task in tasks.values()] == [200] * 3
    for task in tasks.values():
        assert f"{victim} (rank" in task.stderr
        assert "has made no progress for 1.5 s, in hang" in task.stderr
    assert frame in tasks[victim].stderr


def test_a_frozen_replica_ends_the_collective_and_the_chief_saves_its_steps(tmp_path, cluster):
    tasks = cluster(chief=1, worker=1).start_all(lambda: stuck_job(tmp_path, "worker:0", "frozen"))
    assert tasks["chief:0"].wait() == 200
    assert "in a collective, and worker:0 (rank 1) does not answer" in tasks["chief:0"].stderr
    assert toy.saved_steps(tmp_path / "run") == [0, 4]


def test_replicas_that_wait_for_each_other_in_different_collectives_end(tmp_path, cluster):
    def run():
        hook = toy.At(3, lambda run: dist.recv(torch.zeros(1), 0), rank=1)
        toy.estimator(tmp_path, step_timeout_secs=1).train(toy.endless, [hook])

    for task in cluster(chief=1, worker=1).start_all(run).values():
        assert task.wait() == 200
        assert "in a collective, and no replica moves" in task.stderr


@pytest.mark.parametrize(
    ("counts", "victim", "place", "strategy"),
    [
        ({"worker": 1, "ps": 1}, "worker:0", "model_fn", None),
        ({"worker": 1, "ps": 1}, "worker:0", "input_fn", None),
        ({"worker": 2}, "worker:0", "hook", te.distribute.MirroredStrategy(min_replicas=2)),
    ],
)
def test_a_job_that_can_do_without_a_stalled_worker_finishes(
    tmp_path, cluster, counts, victim, place, strategy
):
    tasks = cluster(chief=1, **counts).start_all(
        lambda: stuck_job(tmp_path, victim, place, train_distribute=strategy)
    )
    assert tasks.pop(victim).wait() == 200
    assert {task.result() for task in tasks.values()} == {60}


def test_a_stalled_evaluator_exits_and_its_replacement_gives_the_result(tmp_path, cluster):
    def run():
        return stuck_job(tmp_path, "evaluator:0", "evaluation")

    cluster = cluster(chief=1, worker=1, evaluator=1)
    tasks = cluster.start_all(run)
    assert tasks["evaluator:0"].wait() == 200
    tasks["evaluator:0"] = cluster.start("evaluator:0", run)
    assert {task.result() for task in tasks.values()} == {60}


def test_one_process_that_stalls_exits_with_200(tmp_path, cluster):
    task = cluster().spawn("job", lambda: stuck_job(tmp_path, "worker:0", "model_fn"))
    assert task.wait() == 200


@pytest.mark.parametrize("victim", ["chief:0", "worker:0"])
def test_a_task_that_always_dies_at_one_step_ends_the_job_for_good(tmp_path, cluster, victim):
    def model_fn(features, labels, mode, model, global_step):
        if global_step == 7 and is_task(victim):
            os.kill(os.getpid(), signal.SIGKILL)
        return toy.model_fn(features, labels, mode, model)

    def run():
        settings = {"save_checkpoints_steps": 5, "max_restarts_without_progress": 2}
        toy.estimator(tmp_path, model_fn=model_fn, **settings).train(toy.endless)

    cluster, deaths = cluster(chief=1, worker=1), 0
    tasks = cluster.start_all(run)
    while tasks[victim].wait() == -signal.SIGKILL and (deaths := deaths + 1) < 9:
        tasks[victim] = cluster.start(victim, run)
    assert deaths == 4  # the first two had got further than any before them
    for task in tasks.values():
        assert task.wait() == 1
        assert "max_restarts_without_progress" in task.stderr


@pytest.mark.parametrize("counts", [{}, {"ps": 1}], ids=["mirrored", "servers"])
@pytest.mark.parametrize("kind", [RuntimeError, dist.DistNetworkError, ConnectionResetError])
def test_a_users_error_is_not_taken_for_a_lost_peer_whatever_it_says(
    tmp_path, cluster, counts, kind
):
    def model_fn(features, labels, mode, model, global_step):
        if global_step > 2 and is_task("worker:0"):
            raise kind("feature store: gloo/NCCL timeout, Connection reset by peer")
        return toy.model_fn(features, labels, mode, model)

    tasks = cluster(chief=1, worker=1, **counts).start_all(
        lambda: toy.estimator(tmp_path, model_fn=model_fn).train(toy.endless)
    )
    for task in tasks.values():
        assert task.wait() == 1
        assert "feature store" in task.stderr


def test_a_lost_peer_is_recognised_inside_the_users_own_collective(tmp_path, cluster):
    def model_fn(features, labels, mode, model, global_step):
        if global_step == 3 and is_task("worker:0") and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        dist.all_reduce(torch.ones(1))
        return toy.model_fn(features, labels, mode, model)

    def run():
        toy.estimator(tmp_path / "run", model_fn=model_fn).train(toy.endless, max_steps=6)

    cluster = cluster(chief=1, worker=1)
    tasks = cluster.start_all(run)
    assert tasks["worker:0"].wait() == -signal.SIGKILL
    assert (cluster.start("worker:0", run).wait(), tasks["chief:0"].wait()) == (0, 0)


def test_the_final_result_covers_all_rows_when_a_worker_dies_in_it(tmp_path, cluster):
    def model_fn(features, labels, mode, model):
        if mode == te.ModeKeys.EVAL and is_task("worker:0"):
            os.kill(os.getpid(), signal.SIGKILL)
        return toy.model_fn(features, labels, mode, model)

    def shard(input_context):
        return (
            toy.rows()
            .shard(input_context.num_input_pipelines, input_context.input_pipeline_id)
            .batch(4)
        )

    def run():
        estimator = toy.estimator(tmp_path, model_fn=model_fn)
        return te.train_and_evaluate(estimator, te.TrainSpec(toy.endless, 4), te.EvalSpec(shard))

    metrics, _ = cluster(chief=1, worker=1).start_all(run)["chief:0"].result()
    logits = toy.estimator(tmp_path).load_model()(toy.X)
    assert metrics["loss"] == pytest.approx(nn.functional.cross_entropy(logits, toy.Y).item())


def test_a_killed_chiefs_forked_children_keep_neither_its_port_nor_its_connections(
    tmp_path, cluster
):
    children = toy.Notes(tmp_path / "children")

    def fork_and_die(run):
        if not children.read():
            if not (child := os.fork()):
                time.sleep(60)
                os._exit(0)
            children.add(child)
            os.kill(os.getpid(), signal.SIGKILL)

    def run():
        toy.estimator(tmp_path / "run").train(
            toy.endless, [toy.At(3, fork_and_die, 0)], max_steps=6
        )

    cluster = cluster(chief=1, worker=1)
    tasks = cluster.start_all(run)
    try:
        assert tasks["chief:0"].wait() == -signal.SIGKILL
        assert (cluster.start("chief:0", run).wait(30), tasks["worker:0"].wait()) == (0, 0)
    finally:
        os.kill(*children.read(), signal.SIGKILL)


def test_an_abort_leaves_alone_the_connections_that_another_thread_has_made(tmp_path, cluster):
    def run():
        server, pairs, trains = socket.create_server(("127.0.0.1", 0)), [], threading.Event()

        def connect():
            while not trains.wait(0.002 if len(pairs) < 400 else None):
                pairs.append((socket.create_connection(server.getsockname()), server.accept()[0]))

        def fail(run):
            trains.set()
            raise toy.Crash

        def model():
            trains.set()
            return toy.net()

        if is_task("worker:0"):
            wait_for((tmp_path / "ready").exists, "the chief")
            return toy.estimator(tmp_path / "run").train(toy.endless, [toy.At(2, fail)])
        (tmp_path / "ready").touch()
        (thread := threading.Thread(target=connect)).start()
        with pytest.raises(te.ReplicaError):
            toy.estimator(tmp_path / "run", model=model).train(toy.endless)
        thread.join()
        return [(ours.send(b"!"), theirs.recv(1)) for ours, theirs in pairs]

    assert set(cluster(chief=1, worker=1).start_all(run)["chief:0"].result()) == {(1, b"!")}


def test_replicas_train_under_a_file_size_limit_that_shared_memory_exceeds(tmp_path, cluster):
    def run():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))
        return toy.weights(toy.estimator(tmp_path / "a").train(toy.batches))

    weights = cluster(chief=1, worker=1).run(run)["chief:0"]
    toy.assert_close(weights, toy.weights(toy.estimator(tmp_path / "b").train(toy.batches)))
