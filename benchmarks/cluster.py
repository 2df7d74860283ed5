"""Parameter servers against tf.estimator's. `python -m benchmarks cluster` runs these."""

import contextlib
import json
import tempfile

from benchmarks.harness import Side, compare
from torchest.cluster.transport.addresses import LOOPBACK, Address, reserve_port


def _run(name):
    roles = "chief", "worker", "ps"
    with contextlib.ExitStack() as stack:
        ports = [stack.enter_context(reserve_port(Address(LOOPBACK, 0))) for _ in roles]
        spec = {r: [f"{LOOPBACK}:{p.getsockname()[1]}"] for r, p in zip(roles, ports, strict=True)}
        folder, tasks = stack.enter_context(tempfile.TemporaryDirectory()), []
        for role in roles:
            tf_config = json.dumps({"cluster": spec, "task": {"type": role, "index": 0}})
            side = Side(name, 1, {"TF_CONFIG": tf_config})
            tasks.append(stack.enter_context(contextlib.closing(side)))
            side.start(folder, 40, 4)
        return tasks[0].result()


def cluster(stack, rounds):
    sides = {
        "tf.estimator": lambda: _run("tf_estimator.census"),
        "torchest": lambda: _run("ours.census"),
    }
    compare("Census on a chief, a worker and a server", "steps/s", sides, (">=", 3), rounds)
