"""Jobs that a client sends to standing servers."""

import os
import pickle
import signal
import socket
import threading

import pytest

import torchest as te
from tests.support import toy, wide_deep
from tests.support.cluster import Cluster, is_running, wait_for
from torchest.cli.main import main
from torchest.cluster.transport import channel
from torchest.training.remote import job_client

pytestmark = pytest.mark.processes

TOKEN = "a secret for the tests"


@pytest.fixture(scope="module")
def standing(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("servers"), {"worker": 3, "ps": 2, "evaluator": 1})
    environ = {"TORCHEST_TOKEN": TOKEN}
    cluster.servers = [
        cluster.start(n, lambda: main(["server"]), environ=environ) for n in cluster.names
    ]
    # They must exist before the first test starts, or they would count as its leaks.
    assert all(server.process.pid for server in cluster.servers)
    yield cluster
    cluster.close()


@pytest.fixture(autouse=True)
def _token(monkeypatch):
    monkeypatch.setenv("TORCHEST_TOKEN", TOKEN)


def all_idle(standing):
    return all(s.stderr.count("Running a job") <= s.stderr.count("Idle.") for s in standing.servers)


def send(folder, spec, hooks=(), steps=5, **settings):
    estimator = toy.estimator(
        folder, experimental_distribute=te.DistributeConfig(remote_cluster=spec), **settings
    )
    return te.train_and_evaluate(
        estimator, te.TrainSpec(toy.endless, steps, hooks), te.EvalSpec(toy.batches)
    )


@pytest.mark.parametrize("evaluating", wide_deep.EVALUATING)
@pytest.mark.parametrize("training", wide_deep.TRAINING)
def test_three_workers_two_servers_and_an_evaluator(
    tmp_path, standing, capsys, training, evaluating
):
    wide_deep.check(tmp_path, wide_deep.run(tmp_path, training, evaluating, standing.spec))
    assert "[evaluator:0] Evaluated step 10" in capsys.readouterr().err
    assert all_idle(standing)


def test_each_job_on_zmq_has_a_secret_of_its_own(tmp_path, standing):
    notes = toy.Notes(tmp_path / "notes")
    note = toy.At(1, lambda run: notes.add(os.environ["TORCHEST_JOB_TOKEN"]))
    spec = {"worker": standing.spec["worker"][:1], "ps": standing.spec["ps"]}
    strategy = te.distribute.ParameterServerStrategy(transport="zmq")
    for name in "ab":
        metrics, _ = send(tmp_path / name, spec, [note], train_distribute=strategy)
        assert metrics["global_step"] == 5
    assert len({TOKEN, *notes.read()}) == 3


def test_each_job_has_fresh_processes_that_do_not_know_the_token(tmp_path, standing):
    notes = toy.Notes(tmp_path / "notes")
    note = toy.At(1, lambda run: notes.add([os.getpid(), os.environ.get("TORCHEST_TOKEN")]))
    for name in "ab":
        send(tmp_path / name, {"worker": standing.spec["worker"][:1]}, [note])
    (first, token), (second, _) = notes.read()
    assert len({first, second, standing.servers[0].process.pid}) == 3
    assert token is None


def test_a_remote_error_comes_back_with_its_traceback(tmp_path, standing):
    def fail(run):
        raise LookupError("only on the cluster")

    with pytest.raises(te.ReplicaError, match=r"(?s)worker:1.*in fail\n.*LookupError: only on"):
        send(tmp_path, {"worker": standing.spec["worker"]}, [toy.At(2, fail, rank=1)])
    wait_for(lambda: all_idle(standing), "the servers to be idle")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_busy_server_says_so_until_its_client_is_gone(tmp_path, standing, cluster, number):
    notes, spec = toy.Notes(tmp_path / "pids"), {"worker": standing.spec["worker"][:2]}
    note = toy.At(1, lambda run: notes.add(os.getpid()))
    first = cluster().spawn("client", lambda: send(tmp_path / "a", spec, [note], None))
    wait_for(lambda: len(notes.read()) == 2, "the job to start")
    with pytest.raises(te.ClusterError, match=r"worker:0 at .* is busy"):
        send(tmp_path / "b", spec)
    first.signal(number)
    wait_for(lambda: not any(map(is_running, notes.read())), "the job to be cancelled")
    assert send(tmp_path / "b", spec)[0]["global_step"] == 5


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_without_the_token_nothing_is_unpickled(tmp_path, standing, monkeypatch):
    spec = {"worker": standing.spec["worker"][:1]}
    hook = te.Hook()
    hook.payload = Touch(tmp_path / "unpickled")
    monkeypatch.setenv("TORCHEST_TOKEN", "a guess")
    with pytest.raises(te.ClusterError, match="has another TORCHEST_TOKEN"):
        send(tmp_path, spec, [hook])
    monkeypatch.delenv("TORCHEST_TOKEN")
    with pytest.raises(te.ConfigError, match="Set TORCHEST_TOKEN"):
        send(tmp_path, spec, [hook])
    host, port = spec["worker"][0].split(":")
    with socket.create_connection((host, int(port))) as stranger:
        stranger.sendall(pickle.dumps(hook.payload))
    wait_for(lambda: "does not speak" in standing.servers[0].stderr, "the server to refuse")
    assert not (tmp_path / "unpickled").exists()


def test_the_token_never_travels_and_a_changed_message_is_refused():
    class Tapped(socket.socket):
        def sendall(self, data):
            sent.append(data)
            super().sendall(data.replace(b"pay 1", b"pay 9"))

    sent, ends = [], {}
    ours, theirs = (Tapped(fileno=end.detach()) for end in socket.socketpair())
    server = threading.Thread(
        target=lambda: ends.update(server=channel.Channel(theirs, TOKEN.encode(), "c", False))
    )
    server.start()
    with ours, theirs:
        sender = channel.Channel(ours, TOKEN.encode(), "s", True)
        server.join()
        sender.send({"a": 1}, b"body")
        assert ends["server"].receive() == ({"a": 1}, b"body")
        sender.send({}, b"pay 1")
        with pytest.raises(ConnectionError, match="changed on the way"):
            ends["server"].receive()
    assert TOKEN.encode() not in b"".join(sent)


@pytest.mark.parametrize("what", ["Python", "torch"])
def test_a_version_mismatch_is_named(tmp_path, standing, monkeypatch, what):
    monkeypatch.setattr(job_client, "versions", lambda: {**channel.versions(), what: "1.0"})
    with pytest.raises(te.ClusterError, match=f"has {what} .* but this client has 1.0"):
        send(tmp_path, standing.spec)


def test_a_server_that_is_missing_is_named(tmp_path, cluster):
    with pytest.raises(te.PeerLostError, match=r"worker:0 at 127\.0\.0\.1"):
        send(tmp_path, cluster(worker=1).spec, startup_timeout_secs=0.2)
