"""The contract of every transport, and the one with torch's private RPC calls."""

import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch

import torchest as te
from tests.support.cluster import wait_for
from tests.support.transports import Service, connect, each_transport, start_server
from torchest.cluster.transport import torch_rpc
from torchest.cluster.transport.rpc import call_of

pytestmark = pytest.mark.processes


@each_transport
def test_a_peer_answers_fails_when_frozen_or_dead_and_can_be_replaced(tmp_path, cluster, transport):
    for fault, what, least, most in [
        (signal.SIGSTOP, "silent for 2 s", 1.9, 10),
        (signal.SIGKILL, "gone", 0, 0.5),
    ]:
        server, url = start_server(cluster(), tmp_path, transport)
        peer = connect(transport, url, timeout=2)
        assert peer.call(Service.echo, torch.arange(3)).tolist() == [0, 1, 2]
        with pytest.raises(te.InputError, match="as it was raised"):
            peer.call(Service.refuse, message="as it was raised")
        server.signal(fault)
        wait_for(lambda server=server: server.is_stopped() or server.process.wait(0), "the fault")
        began = time.monotonic()
        with pytest.raises(te.PeerLostError, match=f"ps:7 .*{what}"):
            peer.call(Service.echo, 1)
        assert least <= time.monotonic() - began < most
        peer.close()


@each_transport
def test_calls_overlap_and_each_gets_its_own_reply_once(tmp_path, cluster, transport):
    server, url = start_server(cluster(), tmp_path, transport)
    with closing(connect(transport, url)) as peer, ThreadPoolExecutor(8) as pool:
        slow = peer.send(call_of(Service.echo, "never", after=100))
        assert list(pool.map(lambda n: peer.call(Service.echo, n), range(3000))) == [*range(3000)]
        assert [peer.call(Service.add_one) for _ in range(3)] == [1, 2, 3]
        server.signal(signal.SIGKILL)
        with pytest.raises(te.PeerLostError, match="ps:7 is gone"):
            slow()


@pytest.mark.parametrize("missing", ["_init_rpc_states", "torch.distributed.rpc"])
def test_a_torch_without_rpc_is_named_with_the_way_out(monkeypatch, missing):
    monkeypatch.setattr(torch_rpc, "_agent", None)
    if missing.startswith("_"):
        monkeypatch.delattr(torch.distributed.rpc.api, missing)
    else:
        monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(te.ClusterError, match=f'{missing}, which torch.*transport="zmq"'):
        torch_rpc.TorchRpc().start([])
