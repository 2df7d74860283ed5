"""The contract with torch's private RPC calls."""

import signal
import time

import pytest
import torch

import torchest as te
from tests.support.cluster import wait_for
from torchest.cluster.transport import rpc

pytestmark = pytest.mark.processes


class Service:
    def double(self, value):
        return value * 2

    def refuse(self, message):
        raise te.InputError(message)


def serve(path):
    rpc.answer_with(lambda call: call.run(Service()))
    path.with_suffix(".tmp").write_text(rpc.start("lo"))
    path.with_suffix(".tmp").rename(path)
    time.sleep(120)


def test_a_peer_answers_fails_when_frozen_or_dead_and_can_be_replaced(tmp_path, cluster):
    rpc.start("lo")
    for number, (fault, what) in enumerate(
        [(signal.SIGSTOP, "silent for 2 s"), (signal.SIGKILL, "gone")]
    ):
        path = tmp_path / f"url{number}"
        server = cluster().spawn("server", lambda path=path: serve(path))
        wait_for(path.exists, "the server")
        peer = rpc.Peer("ps:7", path.read_text(), 2)
        assert peer.call(Service.double, torch.arange(3)).tolist() == [0, 2, 4]
        with pytest.raises(te.InputError, match="as it was raised"):
            peer.call(Service.refuse, message="as it was raised")
        server.signal(fault)
        wait_for(lambda server=server: server.is_stopped() or server.process.wait(0), "the fault")
        with pytest.raises(te.PeerLostError, match=f"ps:7 .*{what}"):
            peer.call(Service.double, 1)
        peer.close()


def test_a_torch_without_the_private_calls_is_named(monkeypatch):
    monkeypatch.setattr(rpc, "_agent", None)
    monkeypatch.delattr(torch.distributed.rpc.api, "_init_rpc_states")
    with pytest.raises(te.ClusterError, match="_init_rpc_states, which torch"):
        rpc.start("lo")
