import socket
import time

import pytest
import torch.distributed as dist

import torchest as te
from torchest.cluster.transport.addresses import LOOPBACK, Address
from torchest.cluster.transport.store import StoreClient


@pytest.mark.timeout(30, method="thread")
def test_a_silent_store_is_given_up_even_if_it_is_dialled_after_the_deadline(monkeypatch):
    real = dist.TCPStore

    def late(*arguments, **options):
        time.sleep(0.4)
        return real(*arguments, **options)

    monkeypatch.setattr(dist, "TCPStore", late)
    with socket.create_server((LOOPBACK, 0)) as frozen:
        address = Address(LOOPBACK, frozen.getsockname()[1])
        with pytest.raises(te.PeerLostError, match=r"ps:1, at .* has been silent for 0\.2 s"):
            StoreClient(address, "ps:1", 0.2)
