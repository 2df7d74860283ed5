"""Whom a ZeroMQ server answers, and what can be seen on the way."""

import contextlib
import os
import select
import signal
import socket
import sys
import threading
import time
from contextlib import closing

import pytest
import torch
import zmq

import torchest as te
from tests.support.transports import TOKEN, Service, connect, start_server
from torchest.cluster.transport.addresses import LOOPBACK, Address
from torchest.cluster.transport.choice import transport_named
from torchest.cluster.transport.rpc import RefusedError, call_of
from torchest.cluster.transport.zeromq import frames, zmq_sockets
from torchest.cluster.transport.zeromq.keys import HELLO, REFUSED, Keys

pytestmark = pytest.mark.processes
either_way = pytest.mark.parametrize("encrypt", [True, False])


@pytest.fixture(autouse=True)
def _token(monkeypatch):
    monkeypatch.setenv("TORCHEST_TOKEN", TOKEN)


@contextlib.contextmanager
def relay(url):
    """Yields a URL that leads to `url`, and the bytes that went each way on each connection."""
    listener, others, seen, done = socket.create_server((LOOPBACK, 0)), {}, {}, threading.Event()

    def forward():
        while not done.is_set():
            for end in select.select([listener, *others], [], [], 0.02)[0]:
                if end is listener:
                    near = listener.accept()[0]
                    far = socket.create_connection(Address.parse(url, "the server"))
                    others.update({near: far, far: near})
                    seen.update({near: bytearray(), far: bytearray()})
                    continue
                with contextlib.suppress(OSError):
                    if data := end.recv(2**16):
                        seen[end] += data
                        others[end].sendall(data)
                        continue
                del others[end]

    thread = threading.Thread(target=forward)
    thread.start()
    try:
        yield f"{LOOPBACK}:{listener.getsockname()[1]}", seen.values()
    finally:
        done.set()
        thread.join()
        for end in (listener, *seen):
            end.close()


@either_way
def test_the_token_never_travels_and_the_cipher_hides_the_calls(tmp_path, cluster, encrypt):
    _, url = start_server(cluster(), tmp_path, "zmq", encrypt)
    values, keys = torch.arange(100_000), Keys.of(TOKEN.encode(), encrypt)
    with relay(url) as (near, seen), closing(connect("zmq", near, encrypt)) as peer:
        assert torch.equal(peer.call(Service.echo, ("plain words", values))[1], values)
    traffic = b"".join(seen)
    assert len(traffic) > 2 * values.nbytes
    for secret in (TOKEN.encode(), keys.root, keys.derive(b"server"), keys.derive(b"caller")):
        assert secret not in traffic
    for content in (b"plain words", values[500:600].numpy().tobytes()):
        assert (content in traffic) != encrypt


@pytest.mark.parametrize(
    ("encrypt", "strangers"),
    [
        (True, [("wrong", True, "another TORCHEST_TOKEN"), ("", True, "this task has no TORCH")]),
        (False, [("wrong", False, "another TORCHEST_TOKEN"), ("", False, "another TORCHEST")]),
        (False, [(TOKEN, True, "This task encrypts its calls, but ps:7 at")]),
    ],
)
def test_a_stranger_is_told_why_at_once_and_the_others_go_on(
    tmp_path, cluster, monkeypatch, encrypt, strangers
):
    server, url = start_server(cluster(), tmp_path, "zmq", encrypt)
    with closing(connect("zmq", url, encrypt)) as peer:
        with pytest.raises(RefusedError, match="should be ps:0, but it is ps:7"):
            connect("zmq", url, encrypt, name="ps:0")
        for token, encrypts, reason in strangers:
            monkeypatch.setenv("TORCHEST_TOKEN", token)
            began = time.monotonic()
            with pytest.raises(RefusedError, match=reason):
                connect("zmq", url, encrypts)
            assert time.monotonic() - began < 2
        assert peer.call(Service.add_one) == 1
    assert server.stderr == ""


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_an_unsigned_message_is_not_decoded(tmp_path, cluster):
    _, url = start_server(cluster(), tmp_path, "zmq", encrypt=False)
    (pickled,) = frames.encode(MakesFolder(tmp_path / "decoded"), "It")
    with zmq.Context() as context, context.socket(zmq.DEALER) as caller:
        caller.linger, caller.rcvtimeo = 0, 30_000
        caller.connect(f"tcp://{url}")
        for message in ([pickled], [bytes(32) + pickled], [b""], [HELLO], [HELLO, pickled]):
            caller.send_multipart(message)
            assert caller.recv() == REFUSED
    assert not (tmp_path / "decoded").exists()


def test_the_servers_public_key_alone_opens_no_connection(tmp_path, cluster):
    _, url = start_server(cluster(), tmp_path, "zmq")
    with zmq.Context() as context, context.socket(zmq.DEALER) as caller:
        caller.linger = 0
        caller.curve_publickey, caller.curve_secretkey = zmq.curve_keypair()
        caller.curve_serverkey = zmq_sockets.key_pair(Keys.of(TOKEN.encode(), True), b"server")[0]
        with caller.get_monitor_socket(zmq.EVENT_HANDSHAKE_FAILED_AUTH) as refusals:
            caller.connect(f"tcp://{url}")
            assert refusals.poll(30_000)


def test_a_recorded_call_cannot_be_made_again(tmp_path, cluster):
    _, url = start_server(cluster(), tmp_path, "zmq", encrypt=False)
    with relay(url) as (near, seen), closing(connect("zmq", near, False)) as peer:
        assert peer.call(Service.add_one) == 1
        (recorded,) = [bytes(data) for data in seen if b"add_one" in data]
        with socket.create_connection(Address.parse(url, "the server"), 30) as again:
            start, replies = recorded.index(HELLO) - 2, b""  # ZeroMQ's own handshake comes first
            for part, reply, count in (
                (recorded[:start], b"READY", 1),
                (recorded[start:], REFUSED, 2),
            ):
                again.sendall(part)
                while replies.count(reply) < count:
                    data = again.recv(4096)
                    assert data
                    replies += data
        assert peer.call(Service.add_one) == 2


@either_way
def test_no_call_reaches_a_restarted_server(tmp_path, cluster, encrypt):
    tasks = cluster(ps=1)
    port = Address.parse(tasks.spec["ps"][0], "ps").port
    first, url = start_server(tasks, tmp_path, "zmq", encrypt, port)
    idle, busy = connect("zmq", url, encrypt), connect("zmq", url, encrypt)
    pending = busy.send(call_of(Service.echo, 1, after=100))
    first.signal(signal.SIGKILL)
    first.wait()
    start_server(tasks, tmp_path, "zmq", encrypt, port)
    for call in (lambda: idle.call(Service.add_one), lambda: busy.call(Service.add_one), pending):
        with pytest.raises(te.PeerLostError, match="ps:7 is gone"):
            call()
    with closing(connect("zmq", url, encrypt)) as peer:
        assert peer.call(Service.add_one) == 1


def test_a_reply_that_came_before_the_end_is_kept(tmp_path, cluster):
    server, url = start_server(cluster(), tmp_path, "zmq")
    with closing(connect("zmq", url)) as peer:
        reply = peer.send(call_of(Service.add_one))
        peer.call(Service.echo, None, after=0.2)
        server.signal(signal.SIGKILL)
        server.wait()
        time.sleep(0.1)
        assert reply() == 1


def test_too_large_a_call_or_reply_is_refused_and_the_link_stays(tmp_path, cluster):
    _, url = start_server(cluster(), tmp_path, "zmq")
    with closing(connect("zmq", url)) as peer:
        with pytest.raises(te.ConfigError, match="The call of echo to ps:7 has 1,073,74"):
            peer.call(Service.echo, torch.empty(2**28))
        with pytest.raises(te.ConfigError, match="The reply of ps:7 to run has 1,073,74"):
            peer.call(Service.run, torch.empty, 2**28)
        with pytest.raises(te.ClusterError, match="ps:7 could not answer a call: ValueError"):
            peer.call(Service.run, int, "x")
        assert peer.call(Service.add_one) == 1


def fork_a_sleeper():
    begun, begin = os.pipe()
    if not (pid := os.fork()):
        os.write(begin, b"!")
        time.sleep(60)
        os._exit(0)
    os.read(begun, 1)  # until the child has run at all, it has its copies of the sockets
    return pid


def test_a_forked_process_keeps_neither_the_port_nor_a_connection(tmp_path, cluster):
    server, url = start_server(cluster(), tmp_path, "zmq")
    with closing(connect("zmq", url)) as peer:
        child = peer.call(Service.run, fork_a_sleeper)
        try:
            assert peer.call(Service.add_one) == 1
            server.signal(signal.SIGKILL)
            server.wait()
            with pytest.raises(te.PeerLostError, match="ps:7 is gone"):
                peer.call(Service.add_one)
            socket.create_server(Address.parse(url, "the server")).close()
        finally:
            os.kill(child, signal.SIGKILL)


def test_off_loopback_a_token_is_required(monkeypatch):
    monkeypatch.delenv("TORCHEST_TOKEN")
    transport_named("zmq").start([LOOPBACK, "localhost", "::1"])
    with pytest.raises(
        te.ConfigError, match=r"ps0\.invalid is not on loopback\. Set TORCHEST_TOKEN"
    ):
        transport_named("zmq").start([LOOPBACK, "ps0.invalid"])  # which looks no name up


def test_a_missing_extra_and_bad_arguments_are_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "zmq", None)
    with pytest.raises(te.TorchestError, match=r'pip install "\.\[zmq\]"'):
        transport_named("zmq").start([])
    with pytest.raises(te.ConfigError, match='"rpc" or "zmq", but is \'grpc\''):
        te.distribute.ParameterServerStrategy(transport="grpc")
    with pytest.raises(TypeError, match="encrypt must be True or False"):
        te.distribute.ParameterServerStrategy(transport="zmq", encrypt="no")
