"""What whole jobs gain from `transport="zmq"`."""

import contextlib
import os
import time
from pathlib import Path

import psutil
import pytest
import torch

import torchest as te
from tests.support import toy
from tests.support.cluster import wait_for
from tests.support.network import Network
from tests.support.transports import on_zmq
from torchest.cluster.transport.zeromq import frames
from torchest.distribute import ClusterCoordinator, ParameterServerStrategy
from torchest.distribute.parameter_server import executor, service_host

pytestmark = pytest.mark.processes


def job(folder, encrypt=True, **settings):
    strategy = ParameterServerStrategy(transport="zmq", encrypt=encrypt)
    return toy.estimator(folder, train_distribute=strategy, **settings)


def listening_ports(pid):
    """psutil reads them from /proc."""
    sockets = psutil.Process(pid).net_connections("inet")
    return {own.laddr.port for own in sockets if own.status in ("LISTEN", "NONE")}


@on_zmq
@pytest.mark.parametrize("encrypt", [True, False])
def test_each_task_opens_only_its_port_and_a_wrong_token_disturbs_no_one(
    tmp_path, cluster, transport, encrypt
):
    arrived, go_on = tmp_path / "arrived", tmp_path / "go on"

    class Hold(te.Hook):
        def after_step(self, run):
            (arrived / run.config.task_type).touch()
            wait_for(go_on.exists, "the checks")

    def run():
        train = te.TrainSpec(toy.endless, 9, [Hold()])
        return te.train_and_evaluate(
            job(tmp_path / "run", encrypt), train, te.EvalSpec(toy.batches)
        )

    arrived.mkdir()
    cluster = cluster(chief=1, worker=2, ps=2, evaluator=1)
    tasks = {name: cluster.start(name, run) for name in cluster.names if name != "worker:1"}
    wait_for(lambda: len(os.listdir(arrived)) == 2, "a step on each trainer")
    stranger = cluster.start("worker:1", run, environ={"TORCHEST_TOKEN": "wrong"})
    assert stranger.wait(30) == 1
    assert f"ps:0 at {cluster.spec['ps'][0]} has another TORCHEST_TOKEN" in stranger.stderr
    for name, task in tasks.items():
        role, index = name.split(":")
        listed = int(cluster.spec[role][int(index)].split(":")[1])
        assert wait_for(lambda task=task: listening_ports(task.process.pid), name) == {listed}
        threads = Path(f"/proc/{task.process.pid}/task").glob("*/comm")
        assert not any("tcpstore" in path.read_text() for path in threads), name
    go_on.touch()
    assert [(t.result()[0]["global_step"], t.stderr) for t in tasks.values()] == [(9, "")] * 5


@on_zmq
def test_a_coordinator_goes_on_without_a_worker_that_has_the_wrong_token(cluster, transport):
    def script():
        with ClusterCoordinator(ParameterServerStrategy(transport=transport)) as coordinator:
            return coordinator.schedule(lambda: time.sleep(1) or 7).fetch()

    cluster = cluster(chief=1, worker=2, ps=1)
    stranger = cluster.start("worker:1", script, environ={"TORCHEST_TOKEN": "wrong"})
    wait_for(lambda: listening_ports(stranger.process.pid), "the stranger")
    chief, *others = (cluster.start(name, script) for name in ("chief:0", "worker:0", "ps:0"))
    assert (chief.result(), [task.wait() for task in others]) == (7, [0, 0])
    assert "has another TORCHEST_TOKEN" in chief.stderr


def test_a_model_larger_than_a_message_loads_and_comes_back(cluster):
    def build():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Embedding(40_000, 16, sparse=True))  # 2.6 MB

    def script():
        frames.MAX_MESSAGE_BYTES = 2**19
        service_host.PIECE_BYTES = executor.PIECE_BYTES = 2**18
        with ClusterCoordinator(ParameterServerStrategy(transport="zmq")) as coordinator:
            model = build()
            return coordinator.share(model, torch.optim.SGD(model.parameters(), 0.1)).state_dict()

    tasks = cluster(chief=1, worker=1, ps=2).start_all(script)
    torch.testing.assert_close(tasks["chief:0"].result(), dict(build().state_dict()))


@on_zmq
def test_the_port_serves_a_mirrored_job_afterwards(tmp_path, cluster, transport):
    def run():
        job(tmp_path / "run").train(toy.endless, max_steps=3)
        mirrored = toy.estimator(
            tmp_path / "run", train_distribute=te.distribute.MirroredStrategy()
        )
        mirrored.train(toy.endless, max_steps=6)

    cluster(chief=1, worker=1, ps=1).run(run)
    assert toy.saved_steps(tmp_path / "run")[-1] == 6


@on_zmq
def test_a_server_takes_its_transport_from_its_config_and_outlasts_a_caller_on_rpc(
    tmp_path, cluster, transport
):
    tasks = cluster(worker=1, ps=1)
    spec, config = tasks.spec, job(tmp_path / "run", encrypt=False).config
    server = tasks.spawn("server", lambda: te.distribute.Server(spec, "ps", 0, config).join())
    wait_for(lambda: listening_ports(server.process.pid), "the server")

    def on_rpc():
        toy.estimator(tmp_path / "other", startup_timeout_secs=1, timeout_secs=1).train(toy.batches)

    mistaken = tasks.start("worker:0", on_rpc)
    assert mistaken.wait() == 200
    assert f"ps:0 at {spec['ps'][0]} did not appear" in mistaken.stderr
    worker = tasks.start("worker:0", lambda: job(tmp_path / "run", False).train(toy.batches) and 0)
    assert (worker.wait(), server.wait()) == (0, 0)


@on_zmq
def test_under_torchrun_servers_on_other_machines_are_found(tmp_path, cluster, transport):
    hosts = ["worker:0", "worker:1", "ps:0"]
    net = Network.if_possible(hosts) or pytest.skip("Network namespaces cannot be made here.")

    def run():
        job(tmp_path / "run").train(toy.endless, max_steps=9)

    with contextlib.closing(net):
        host, port = net.cluster_spec()["worker"][0].split(":")
        shared = {"WORLD_SIZE": "3", "LOCAL_RANK": "0", "MASTER_ADDR": host, "MASTER_PORT": port}
        ranks = [
            cluster().spawn(name, net.on(name, run), {**shared, "RANK": str(rank)})
            for rank, name in enumerate(hosts)
        ]
        assert [rank.result() for rank in ranks] == [None] * 3
    assert toy.saved_steps(tmp_path / "run")[-1] == 9
