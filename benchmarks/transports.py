"""Times one call and its reply on each transport: `python -m benchmarks.transports`."""

import contextlib
import os
import secrets
import statistics
import time

import torch

from torchest.cluster.launch.processes import Process, pack
from torchest.cluster.transport.addresses import LOOPBACK, Address
from torchest.cluster.transport.choice import transport_named
from torchest.cluster.transport.store import StoreClient, serve
from torchest.core.polling import poll

KINDS = {"rpc": ("rpc",), "zmq": ("zmq", True), "zmq, encrypt=False": ("zmq", False)}
CALLS = {1_000: 300, 72_000: 200, 4_000_000: 10}  # by the bytes that go each way
ROUNDS = 7


class Service:
    def add_one(self, values):
        return values + 1


def answer(kind, directory):
    torch.set_num_threads(1)
    transport = transport_named(*KINDS[kind])
    transport.start([])
    url = transport.serve(lambda call: call.run(Service()), "ps:0", Address(LOOPBACK, 0))
    StoreClient(directory, "the benchmark", 30).set(kind, url)
    time.sleep(600)


def microseconds(peer, values, count):
    began = time.perf_counter()
    for _ in range(count):
        peer.call(Service.add_one, values)
    return (time.perf_counter() - began) / count * 1e6


def main():
    os.environ["TORCHEST_TOKEN"] = secrets.token_hex()
    torch.set_num_threads(1)
    directory = serve(Address(LOOPBACK, 0), "the benchmark")
    urls, peers = StoreClient(directory, "the benchmark", 30), {}
    with contextlib.ExitStack() as stack:
        for kind, arguments in KINDS.items():
            stack.callback(Process(kind, pack(answer), (kind, directory)).close)
            poll(lambda kind=kind: urls.get(kind), 60)
            transport = transport_named(*arguments)
            transport.start([])
            peers[kind] = transport.connect("ps:0", urls.get(kind), 30)
        for size, count in CALLS.items():
            values = torch.ones(size // 4)
            rounds = [
                [microseconds(p, values, count) for p in peers.values()] for _ in range(ROUNDS)
            ]
            medians = (round(statistics.median(times)) for times in zip(*rounds, strict=True))
            print(f"{size:,} bytes, in microseconds:", dict(zip(peers, medians, strict=True)))


if __name__ == "__main__":
    main()
