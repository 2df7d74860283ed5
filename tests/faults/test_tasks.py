"""Signals, kills, freezes and restarts of the tasks of a job."""

import contextlib
import gc
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import torchest as te
from tests.chaos import job as chaos_job
from tests.chaos.faults import run_job
from tests.support import toy
from tests.support.cluster import is_running, wait_for
from tests.support.network import Network
from tests.support.transports import each_transport

pytestmark = pytest.mark.processes


def job(folder, replicas=None, **settings):
    return toy.estimator(folder, replicas, model=lambda: toy.net(dropout=0.3), **settings)


def on(transport):
    """The settings for parameter servers on `transport`, or for mirrored replicas with None."""
    strategy = transport and te.distribute.ParameterServerStrategy(transport=transport)
    return {"train_distribute": strategy}


def once(marker, action):
    """`action`, for the first process that gets there and for none that follows it."""

    def act(run):
        if not marker.exists():
            marker.touch()
            action()

    return act


def send(*numbers):
    return lambda: [os.kill(os.getpid(), number) for number in numbers]


@pytest.mark.parametrize("numbers", [[signal.SIGTERM], [signal.SIGTERM] * 2, [signal.SIGUSR1]])
def test_a_signal_to_one_replica_saves_all_at_one_step_and_the_resume_is_exact(
    tmp_path, cluster, numbers
):
    def run(folder):
        hook = toy.At(3, once(tmp_path / "sent", send(*numbers)), rank=1)
        return toy.weights(job(folder).train(toy.endless, [hook], max_steps=9))

    tasks = cluster(worker=3)
    assert [task.wait() for task in tasks.start_all(lambda: run(tmp_path / "a")).values()] == [
        143
    ] * 3
    assert toy.saved_steps(tmp_path / "a") == [0, 4]
    resumed, whole = (
        tasks.run(lambda name=name: run(tmp_path / name))["worker:0"] for name in "ab"
    )
    toy.assert_same_bits(resumed, whole)


class Forever(IterableDataset):
    def __iter__(self):
        return itertools.cycle(zip(toy.X, toy.Y, strict=True))


@pytest.mark.parametrize(
    "rows", [TensorDataset(toy.X, toy.Y), Forever()], ids=["indexed", "iterable"]
)
def test_a_signal_to_the_whole_process_group_does_not_take_the_loaders_workers(
    tmp_path, cluster, rows
):
    def signal_all(run):
        os.killpg(0, signal.SIGTERM)
        time.sleep(0.3)  # for a worker's death to be noticed, if there is one

    def run():
        os.setpgid(0, 0)
        estimator = job(tmp_path / "run", model_fn=te.supervised(torch.nn.CrossEntropyLoss()))
        estimator.train(DataLoader(rows, 2, num_workers=1), [toy.At(3, signal_all)])

    assert cluster().spawn("job", run).wait() == 143
    assert toy.saved_steps(tmp_path / "run") == [0, 3]


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize(
    "rows", [TensorDataset(toy.X, toy.Y), Forever()], ids=["indexed", "iterable"]
)
def test_persistent_loader_workers_end_with_the_call_and_need_no_collector(tmp_path, rows, fails):
    loader = DataLoader(rows, 2, num_workers=1, persistent_workers=True)
    estimator = job(tmp_path, model_fn=te.supervised(torch.nn.CrossEntropyLoss()))
    train = te.TrainSpec(loader, 4, [toy.At(3, lambda run: 1 / (not fails))])
    gc.disable()
    try:
        with pytest.raises(ZeroDivisionError) if fails else contextlib.nullcontext():
            te.train_and_evaluate(estimator, train, te.EvalSpec(loader, steps=2))
        assert not multiprocessing.active_children()
    finally:
        gc.enable()


def test_ctrl_c_saves_a_second_one_does_not_wait_and_handlers_are_put_back(tmp_path):
    numbers = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1
    before = [signal.getsignal(number) for number in numbers]
    for presses, saved in ((1, [0, 3]), (2, [0])):
        with pytest.raises(KeyboardInterrupt):
            press = toy.At(
                3, lambda run, n=presses: [signal.raise_signal(signal.SIGINT) for _ in range(n)]
            )
            job(tmp_path / str(presses)).train(toy.endless, [press])
        assert toy.saved_steps(tmp_path / str(presses)) == saved
    assert [signal.getsignal(number) for number in numbers] == before


@pytest.mark.parametrize(
    ("signalled", "transport"),
    [(["chief:0"], "rpc"), (["ps:1"], "rpc")]
    + [(["chief:0", "worker:0", "ps:0", "ps:1"], transport) for transport in ("rpc", "zmq")],
)
def test_preempting_the_chief_or_a_server_saves_and_ends_all_with_143(
    tmp_path, cluster, signalled, transport
):
    class Started(te.Hook):
        def after_step(self, run):
            (tmp_path / f"{run.config.task_type}.started").touch()

    tasks = cluster(chief=1, worker=1, ps=2).start_all(
        lambda: job(tmp_path / "run", **on(transport)).train(toy.endless, [Started()])
    )
    # Outside training there is nothing to save, and the signal itself ends a task.
    wait_for(lambda: len(list(tmp_path.glob("*.started"))) == 2, "a step on each trainer")
    for number in (signal.SIGSTOP, signal.SIGTERM, signal.SIGCONT):  # so that all get it at once
        for name in signalled:
            tasks[name].signal(number)
    assert [task.wait(25) for task in tasks.values()] == [143] * 4
    assert toy.saved_steps(tmp_path / "run")[-1] > 0


class Victim(te.Hook):
    """On `name`, signals itself after its second step. The others keep a pace until then."""

    def __init__(self, name, number, marker):
        self.name, self.number, self.marker, self.steps = name, number, marker, 0

    def after_step(self, run):
        self.steps += 1
        if f"{run.config.task_type}:{run.config.task_id}" == self.name and self.steps == 2:
            once(self.marker, send(self.number))(run)
        time.sleep(0.001 if self.marker.exists() else 0.1)


@pytest.mark.parametrize(
    ("number", "code", "transport"),
    [(signal.SIGKILL, -9, "rpc"), (signal.SIGTERM, 143, "rpc"), (signal.SIGKILL, -9, "zmq")],
)
def test_the_job_reaches_max_steps_without_a_worker_that_never_returns(
    tmp_path, cluster, number, code, transport
):
    victim = Victim("worker:1", number, tmp_path / "gone")
    tasks = cluster(chief=1, worker=2, ps=1).start_all(
        lambda: (
            job(tmp_path / "run", **on(transport)).train(toy.endless, [victim], max_steps=200)
            and None
        )
    )
    assert [task.wait() for task in tasks.values()] == [0, 0, code, 0]
    saved = toy.saved_steps(tmp_path / "run")
    assert (saved[-1], len(saved)) == (200, 2 if code < 0 else 3)


@each_transport
def test_a_restarted_server_takes_all_back_to_the_last_checkpoint(tmp_path, cluster, transport):
    notes, killed = toy.Notes(tmp_path / "steps"), tmp_path / "killed"

    class Steps(te.Hook):
        def after_step(self, run):
            notes.add(run.global_step)
            if run.global_step == 7:
                wait_for(killed.exists, "the kill")

    def run(folder):
        estimator = job(
            folder, save_checkpoints_steps=5, **on(transport if "TF_CONFIG" in os.environ else None)
        )
        return toy.weights(estimator.train(toy.endless, [Steps()], max_steps=12))

    cluster = cluster(chief=1, ps=2)
    tasks = cluster.start_all(lambda: run(tmp_path / "a"))
    wait_for(lambda: 7 in notes.read(), "step 7")
    tasks["ps:1"].signal(signal.SIGKILL)
    tasks["ps:1"].wait()
    killed.touch()
    tasks["ps:1"] = cluster.start("ps:1", lambda: run(tmp_path / "a"))
    weights, *_ = (task.result() for task in tasks.values())
    assert notes.read() == [*range(1, 8), *range(6, 13)]
    toy.assert_close(weights, run(tmp_path / "b"))


@pytest.mark.parametrize("victim", ["chief:0", "worker:1"])
def test_survivors_wait_in_place_and_finish_with_the_same_bits(tmp_path, cluster, victim):
    def run(folder):
        hook = toy.At(
            8,
            once(tmp_path / "died", send(signal.SIGKILL)),
            rank={"chief:0": 0, "worker:1": 2}[victim],
        )
        return toy.weights(
            job(folder, save_checkpoints_steps=3).train(
                toy.rows().shuffle().batch(5), [hook], epochs=3
            )
        )

    cluster = cluster(chief=1, worker=2)
    tasks = cluster.start_all(lambda: run(tmp_path / "a"))
    assert tasks[victim].wait() == -signal.SIGKILL
    wait_for(lambda: victim in tasks["worker:0"].stderr, "a survivor to name it")
    tasks[victim] = cluster.start(victim, lambda: run(tmp_path / "a"))
    results = [task.result() for task in tasks.values()]
    toy.assert_same_bits(results[0], cluster.run(lambda: run(tmp_path / "b"))["chief:0"])


@pytest.mark.parametrize(
    ("counts", "frozen", "transport"),
    [({"worker": 3}, "worker:2", None), ({"worker": 2}, "worker:0", None)]
    + [({"worker": 1, "ps": 2}, "ps:1", transport) for transport in ("rpc", "zmq")],
)
def test_a_frozen_task_is_named_and_giving_up_on_it_is_retryable(
    tmp_path, cluster, counts, frozen, transport
):
    def run():
        started = toy.At(1, lambda run: (tmp_path / "started").touch())
        job(tmp_path / "run", timeout_secs=1, startup_timeout_secs=3, **on(transport)).train(
            toy.endless, [started]
        )

    tasks = cluster(**counts).start_all(run)
    wait_for((tmp_path / "started").exists, "the first step")
    tasks.pop(frozen).signal(signal.SIGSTOP)
    for name, task in tasks.items():
        assert task.wait(30) >= 128
        assert name.startswith("ps") or f"{frozen} " in task.stderr.splitlines()[0]
        assert name.startswith("ps") or "silent for 1 s" in task.stderr


def test_a_long_step_on_one_replica_is_not_silence(tmp_path):
    slow = toy.At(2, lambda run: time.sleep(2.5), rank=1)
    assert (
        job(tmp_path, 2, timeout_secs=1)
        .train(toy.batches, [slow])
        .get_variable_value("global_step")
        == 5
    )


def test_an_uncaught_lost_peer_exits_with_a_retryable_code(tmp_path, cluster):
    script = (
        "import torchest as te\n"
        "config = te.RunConfig(startup_timeout_secs=0.1)\n"
        "te.Estimator(lambda features: None, 'run', config).train(list)"
    )
    environ = {**os.environ, "TF_CONFIG": cluster(worker=2).tf_config("worker:1")}
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environ, capture_output=True, timeout=90
    )
    assert (done.returncode, b"worker:0" in done.stderr) == (200, True)


@pytest.mark.parametrize("strategy", [toy.mirrored(3), te.distribute.ParameterServerStrategy(3, 1)])
def test_no_child_outlives_a_killed_parent(tmp_path, cluster, strategy):
    pids = toy.Notes(tmp_path / "pids")

    class Pid(te.Hook):
        def begin(self, run):
            pids.add(os.getpid())

    parent = cluster().spawn(
        "parent",
        lambda: job(tmp_path / "run", train_distribute=strategy).train(toy.endless, [Pid()]),
    )
    wait_for(lambda: len(pids.read()) == 3, "the children")
    os.kill(max(set(pids.read()) - {parent.process.pid}), signal.SIGSTOP)  # even one that is frozen
    parent.signal(signal.SIGKILL)
    wait_for(lambda: not any(map(is_running, pids.read())), "the children to end", 10)


@pytest.mark.parametrize("strategy", chaos_job.CLUSTERS)
def test_seeded_kills_change_nothing(tmp_path, strategy):
    assert run_job(tmp_path / "job", strategy, seed=1, rounds=2).counts["faults"] >= 2


@pytest.fixture
def network():
    made = []

    def make(*hosts):
        made.append(Network.if_possible(hosts))
        return made[-1] or pytest.skip("Network namespaces cannot be made here.")

    yield make
    for one in filter(None, made):
        one.close()


@pytest.mark.parametrize("transport", [None, "rpc", "zmq"], indirect=True)
def test_tasks_on_separate_addresses_train_and_outlast_a_partition(
    tmp_path, cluster, network, transport
):
    servers = ["ps:0"] if transport else []
    hosts, healed = ["chief:0", "worker:0", *servers, "evaluator:0"], tmp_path / "healed"
    net, cut_off = network(*hosts), [*servers, "worker:0"][0]

    class Pace(te.Hook):
        def after_step(self, run):
            (tmp_path / "started").touch()
            time.sleep(0 if healed.exists() else 0.1)

    def run():
        estimator = job(
            tmp_path / "run", timeout_secs=2, save_checkpoints_steps=50, **on(transport)
        )
        return te.train_and_evaluate(
            estimator, te.TrainSpec(toy.endless, 100, [Pace()]), te.EvalSpec(toy.batches)
        )

    tasks = [cluster().start(host, net.on(host, run), net.cluster_spec()) for host in hosts]
    wait_for((tmp_path / "started").exists, "the first step")
    net.connect(cut_off, False)
    wait_for(lambda: f"{cut_off} " in tasks[0].stderr, "the chief to name it")
    net.connect(cut_off)
    healed.touch()
    assert [task.result()[0]["global_step"] for task in tasks] == [100] * len(hosts)


def torchrun_job():
    """What `torchrun -m` runs: it crashes once, or waits for a second node."""
    folder, elastic = Path(sys.argv[1]), sys.argv[2] == "elastic"
    sizes = toy.Notes(folder / "sizes")

    class Pace(te.Hook):
        def begin(self, run):
            sizes.add(run.config.num_worker_replicas)

        def after_step(self, run):
            time.sleep(0.2 if elastic and run.config.num_worker_replicas == 1 else 0)

    crash = toy.At(8, once(folder / "died", send() if elastic else send(signal.SIGKILL)), rank=1)
    toy.estimator(folder / "run", save_checkpoints_steps=3).train(
        toy.endless, [Pace(), crash], max_steps=400 if elastic else 12
    )


def start_torchrun(cluster, net, folder, mode, *options):
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        *options,
        "-m",
        __name__,
        str(folder),
        mode,
    ]
    return cluster().spawn("torchrun", net.on("node", lambda: os.execv(command[0], command)))


def test_torchrun_restarts_a_crashed_job(tmp_path, cluster, network):
    options = "--nproc-per-node=2", "--max-restarts=1", "--master-addr=127.0.0.1"
    agent = start_torchrun(cluster, network("node"), tmp_path, "crash", *options)
    assert agent.wait(150) == 0, agent.stderr
    assert toy.Notes(tmp_path / "sizes").read() == [2] * 4
    whole = toy.estimator(tmp_path / "whole", 2).train(toy.endless, max_steps=12)
    toy.assert_same_bits(toy.weights(toy.estimator(tmp_path / "run")), toy.weights(whole))


@pytest.mark.slow
def test_torchrun_adds_a_node_to_a_running_job(tmp_path, cluster, network, monkeypatch):
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")  # as launch/elastic.sh does
    net, sizes = network("node"), toy.Notes(tmp_path / "sizes")
    options = [
        "--nnodes=1:2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:29400",
        "--rdzv-id=job",
    ]
    options += ["--rdzv-conf=last_call_timeout=1", "--local-addr=127.0.0.1", "--max-restarts=2"]
    first = start_torchrun(cluster, net, tmp_path, "elastic", *options)
    wait_for(lambda: len(toy.saved_steps(tmp_path / "run")) > 1, "one node to train")
    second = start_torchrun(cluster, net, tmp_path, "elastic", *options)
    assert (first.wait(150), second.wait(150)) == (0, 0), first.stderr
    assert sizes.read() == [1, 2, 2]
    whole = toy.estimator(tmp_path / "whole").train(toy.endless, max_steps=400)
    toy.assert_close(toy.weights(toy.estimator(tmp_path / "run")), toy.weights(whole), atol=1e-3)


if __name__ == "__main__":
    torchrun_job()
