"""A dynamic table of 20M ids on two servers: memory, the step time, saves, and an endless stream.

Run it with `python -m benchmarks.dynamic_table`. It needs about 5 GB of memory and 15 GB of disk.
"""

import argparse
import contextlib
import functools
import tempfile

from benchmarks.harness import cold, report, take_turns
from benchmarks.sides.dynamic_table import WIDTH
from benchmarks.table import run

TASKS = [("worker", 0), ("ps", 0), ("ps", 1)]
TABLES = {"fixed, 20M": (20_000_000, False), "dynamic, 20M": (20_000_000, True)}
TABLES["dynamic, 2M"] = 2_000_000, True


def measure(folder, ids, is_dynamic, fills):
    worker, *servers = run("dynamic_table.task", folder, ids, is_dynamic, fills, tasks=TASKS)
    if is_dynamic:
        share, server = ids * WIDTH * 4 / 2**20, max(servers, key=lambda own: own["peak"])
        own = server["peak"] - server["interpreter"]
        print(
            f"{ids:,} ids, {'growing' if fills else 'restored'}: the worker peaks at "
            f"{worker['peak']:.0f} MB, and a server at {server['peak']:.0f} MB. That is "
            f"{server['peak'] / share:.2f} of its rows and state, or {own / share:.2f} without "
            "the interpreter.",
            flush=True,
        )
    return {"ms per step": worker["ms"]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with contextlib.ExitStack() as stack:
        folders = {name: stack.enter_context(tempfile.TemporaryDirectory()) for name in TABLES}
        sides = {k: functools.partial(measure, folders[k], *own) for k, own in TABLES.items()}
        for side in sides.values():
            side(fills=True)
        runs = take_turns({k: functools.partial(v, fills=False) for k, v in sides.items()}, rounds)
    for baseline, bound in (("fixed, 20M", 1.25), ("dynamic, 2M", 1.2)):
        pair = {name: runs[name] for name in (baseline, "dynamic, 20M")}
        report("One worker and two servers", "ms per step", pair, ("<=", bound), 0)
    with tempfile.TemporaryDirectory() as folder:
        sizes = cold("dynamic_table.endless", folder, 4000)()["MB"]
    print(f"\nWith only new ids and steps_to_live: {', '.join(f'{n:.0f}' for n in sizes)} MB")
