"""The transports that tests run on, and a small service to call over them."""

import os
import time

import pytest

import torchest as te
from tests.support.cluster import wait_for
from torchest.cluster.transport.addresses import LOOPBACK, Address
from torchest.cluster.transport.choice import transport_named

TOKEN = "a secret for the tests of transports"
each_transport = pytest.mark.parametrize("transport", ["rpc", "zmq"], indirect=True)
on_zmq = pytest.mark.parametrize("transport", ["zmq"], indirect=True)


class Service:
    def __init__(self):
        self.count = 0

    def echo(self, value, after=0.0):
        time.sleep(after)
        return value

    def add_one(self):
        self.count += 1
        return self.count

    def run(self, fn, *arguments):
        return fn(*arguments)

    def refuse(self, message):
        raise te.InputError(message)


def start_server(tasks, folder, transport, encrypt=True, port=0, environ=None):
    """Starts a process that serves a `Service` as ps:7, and returns it with its URL."""
    path = folder / f"url{time.monotonic_ns()}"

    def serve():
        chosen, service = transport_named(transport, encrypt), Service()
        chosen.start([])
        url = chosen.serve(lambda call: call.run(service), "ps:7", Address(LOOPBACK, port))
        path.with_suffix(".tmp").write_text(url)
        os.rename(path.with_suffix(".tmp"), path)
        time.sleep(120)

    server = tasks.spawn("server", serve, environ)
    wait_for(path.exists, "the server")
    return server, path.read_text()


def connect(transport, url, encrypt=True, timeout=30, name="ps:7"):
    chosen = transport_named(transport, encrypt)
    chosen.start([])
    return chosen.connect(name, url, timeout)
