"""Reading a click log: CPU time beside tf.data, CPU time on several replicas, and peak memory.

Run it with `python -m benchmarks.input`. It needs 1.5 GB of disk.
"""

import argparse
import contextlib
import itertools
import tempfile
from pathlib import Path

from benchmarks.click_files import KINDS, ClickFiles
from benchmarks.harness import Side, cold, compare, warm

ROWS = 50_000
CPU = "µs of CPU per row"
WORK = "parsing", "all input"


def speed(files, rounds):
    for kind in ("tfrecord", "tsv"):
        pattern = files.write(kind, files=4, repeats=1)
        sums = [
            cold(f"{side}.sums", kind, pattern, 512)()["sums"] for side in ("tf_data", "our_input")
        ]
        if sums[0] != sums[1]:
            raise SystemExit(f"The sides made other ids or numbers of the {kind} files: {sums}.")
        for batch in (512, 4096):
            with contextlib.ExitStack() as stack:
                names = {"tf.data": "tf_data.one_pass", "torchest": "our_input.one_pass"}
                sides = {k: warm(stack, name, kind, pattern, batch) for k, name in names.items()}
                compare(f"Click log as {kind}, at batch {batch}", CPU, sides, ("<=", 0.5), rounds)


def replicas(files, rounds):
    seeds = itertools.count()

    def run(processes, kind, pattern, batch):
        seed = next(seeds)
        for number, process in enumerate(processes):
            process.start(kind, pattern, batch, number, len(processes), seed)
        results = [process.result() for process in processes]
        rows = sum(result["rows"] for result in results)
        return {f"{CPU} for {work}": 1e6 * sum(r[work] for r in results) / rows for work in WORK}

    with contextlib.ExitStack() as stack:
        made = (contextlib.closing(Side("our_input.replica", 1)) for _ in range(4))
        processes = list(map(stack.enter_context, made))
        for kind in ("tfrecord", "parquet"):
            pattern = files.write(kind, files=4, repeats=1)
            run(processes, kind, pattern, 512)  # to warm them up
            for count, batch in itertools.product((2, 4), (512, 4096)):
                job = kind, pattern, batch
                sides = {
                    "one process": lambda job=job: run(processes[:1], *job),
                    f"{count} replicas": lambda job=job, n=count: run(processes[:n], *job),
                }
                for work in WORK:
                    title, figure = f"Click log as {kind}, at batch {batch}", f"{CPU} for {work}"
                    compare(title, figure, sides, ("<=", 1.3), rounds)


def memory(files, rounds):
    for kind in KINDS:

        def run(count, repeats, kind=kind):
            return cold("our_input.one_pass", kind, files.write(kind, count, repeats), 512)()

        sides = {
            f"2 files of {ROWS:,}": lambda: run(2, 1),
            "10 times the rows": lambda: run(2, 10),
            "10 times the files": lambda: run(20, 1),
        }
        compare(f"Click log as {kind}", "peak MB", sides, ("<=", 1.1), 1)


if __name__ == "__main__":
    by_name = {part.__name__: part for part in (speed, replicas, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=by_name)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        click_files = ClickFiles(Path(folder), ROWS)
        for name in [arguments.only] if arguments.only else by_name:
            by_name[name](click_files, arguments.rounds)
