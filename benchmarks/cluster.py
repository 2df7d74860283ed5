"""Parameter servers against tf.estimator's, and the work of one server as workers are added.

`python -m benchmarks cluster clicks server` runs these.
"""

import contextlib
import functools
import json
import tempfile

from benchmarks.harness import Side, compare
from torchest.cluster.transport.addresses import LOOPBACK, Address, reserve_port

TRANSPORTS = "rpc", "zmq"
WORKERS = 1, 2, 4, 8


def _run(name, *arguments, workers=1):
    """The chief's figures, in a cluster of new processes with `workers` others and a server."""
    tasks = [("chief", 0), *(("worker", index) for index in range(workers)), ("ps", 0)]
    with contextlib.ExitStack() as stack:
        folder, spec, sides = stack.enter_context(tempfile.TemporaryDirectory()), {}, []
        for role, _ in tasks:
            port = stack.enter_context(reserve_port(Address(LOOPBACK, 0))).getsockname()[1]
            spec.setdefault(role, []).append(f"{LOOPBACK}:{port}")
        for role, index in tasks:
            tf_config = json.dumps({"cluster": spec, "task": {"type": role, "index": index}})
            side = Side(name, 1, {"TF_CONFIG": tf_config})
            sides.append(stack.enter_context(contextlib.closing(side)))
            side.start(folder, *arguments)
        return sides[0].result()


def _sides(model, *arguments):
    sides = {"tf.estimator": functools.partial(_run, f"tf_estimator.{model}", *arguments)}
    for name in TRANSPORTS:
        sides[f"torchest, {name}"] = functools.partial(_run, f"servers.{model}", *arguments, name)
    return sides


def cluster(stack, rounds):
    sides = _sides("census", 40, 4)
    sides["rpc with a step hook"] = functools.partial(sides["torchest, rpc"], True)
    compare("Census on a chief, a worker and a server", "steps/s", sides, (">=", 3, 5), rounds)


def clicks(stack, rounds):
    title = "A click log on a chief, a worker and a server"
    compare(title, "steps/s", _sides("clicks"), (">=", 1, 1), min(rounds, 3))


def server(stack, rounds):
    for name in TRANSPORTS:
        sides = {
            f"{count} worker{'s' * (count > 1)}": functools.partial(
                _run, "servers.server_time", name, workers=count - 1
            )
            for count in WORKERS
        }
        target = "<=", *[1.1] * (len(WORKERS) - 1)
        compare(f"A server's CPU on {name}", "µs per step", sides, target, min(rounds, 3))
