"""A 20M × 32 table (2.6 GB) on two servers: each process's peak memory, and the step time.

Run it with `python -m benchmarks.table`. It needs about 7 GB of memory and 11 GB of disk.
"""

import contextlib
import json
import statistics
import tempfile

from benchmarks.harness import Side
from benchmarks.sides.table import WIDTH
from torchest.cluster.transport.addresses import LOOPBACK, Address, reserve_port

TASKS = [("worker", 0), ("worker", 1), ("ps", 0), ("ps", 1)]


def run(name, *arguments, tasks=TASKS):
    """The results of the side `name` on each task of a cluster."""
    with contextlib.ExitStack() as stack:
        cluster, sides = {}, []
        for role, _ in tasks:
            port = stack.enter_context(reserve_port(Address(LOOPBACK, 0))).getsockname()[1]
            cluster.setdefault(role, []).append(f"{LOOPBACK}:{port}")
        for role, index in tasks:
            tf_config = json.dumps({"cluster": cluster, "task": {"type": role, "index": index}})
            sides.append(
                stack.enter_context(contextlib.closing(Side(name, 1, {"TF_CONFIG": tf_config})))
            )
            sides[-1].start(*arguments)
        return [side.result() for side in sides]


if __name__ == "__main__":
    step_times = []
    for rows in (2_000_000, 20_000_000):
        with tempfile.TemporaryDirectory() as folder:
            results = run("table.task", folder, rows)
        share = rows * WIDTH * 4 / 2**20  # half the weights, and as much state
        step_times.append(statistics.mean(result["ms"] for result in results[:2]))
        print(f"{rows:,} rows: {step_times[-1]:.2f} ms per step on each worker")
        for (role, index), result in zip(TASKS, results, strict=True):
            ratio = (result["peak"] - result["interpreter"]) / share
            limit = f"{ratio:.2f} of its share of {share:.0f} MB, over the interpreter" * (
                role == "ps"
            )
            print(f"  {role}:{index} peak {result['peak']:.0f} MB  {limit}")
    print(f"The large table's step takes {step_times[1] / step_times[0]:.2f} of the small one's")
