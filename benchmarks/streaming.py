"""Peak memory and time of a shuffled pass over a file, and over one ten times as large.

    python benchmarks/streaming.py [--rows 200000]

Each pass runs in a new process, so that its peak memory is its own.
"""

import argparse
import multiprocessing
import re
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import torch

from torchest.data import Dataset, FixedLenFeature, TFRecordWriter, serialize_example

BUFFER, BATCH, DISTINCT_ROWS = 10_000, 512, 20_000
SPEC = {
    **{f"count{n}": FixedLenFeature((), torch.int64) for n in range(4)},
    **{f"amount{n}": FixedLenFeature((), torch.float32) for n in range(3)},
    **{f"word{n}": FixedLenFeature((), str) for n in range(8)},
}
READERS = {
    "csv": Dataset.from_csv,
    "parquet": Dataset.from_parquet,
    "tfrecord": lambda path: Dataset.from_tfrecord(path, SPEC),
}


def sample_table() -> pa.Table:
    """Random rows with the columns of `SPEC`."""
    rng = np.random.default_rng(0)
    draw = {
        torch.int64: lambda: rng.integers(0, 10_000, DISTINCT_ROWS),
        torch.float32: lambda: rng.normal(size=DISTINCT_ROWS).round(4),
        str: lambda: rng.choice([f"category-{n}" for n in range(40)], DISTINCT_ROWS),
    }
    return pa.table({name: draw[feature.dtype]() for name, feature in SPEC.items()})


def write(kind: str, path: Path, table: pa.Table, copies: int) -> None:
    """Writes `copies` of `table` into one file."""
    if kind == "csv":
        pyarrow.csv.write_csv(pa.concat_tables([table] * copies), path)
    elif kind == "parquet":
        pyarrow.parquet.write_table(pa.concat_tables([table] * copies), path)
    else:
        with TFRecordWriter(path) as writer:
            for record in [serialize_example(row) for row in table.to_pylist()] * copies:
                writer.write(record)


def measure(kind: str, path: Path) -> tuple[int, float, float]:
    """The rows of one pass, its seconds, and this process's peak resident megabytes."""
    torch.set_num_threads(1)
    next(iter(READERS[kind](path)))  # so that imports are not timed
    start = time.perf_counter()
    rows = sum(len(batch["count0"]) for batch in READERS[kind](path).shuffle(BUFFER).batch(BATCH))
    seconds = time.perf_counter() - start
    # getrusage would report the parent's peak, which a child inherits.
    peak = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]
    return rows, seconds, int(peak) / 1000


def main() -> None:
    """Prints a table of the results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000, help="rows in the smaller file")
    copies = max(1, parser.parse_args().rows // DISTINCT_ROWS)
    table = sample_table()
    print("| Format | Rows | File, MB | Seconds | Rows a second | Peak memory, MB |")
    print("|---|--:|--:|--:|--:|--:|")
    for kind in READERS:
        for scale in (1, 10):
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, kind)
                write(kind, path, table, copies * scale)
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    rows, seconds, peak = pool.apply(measure, (kind, path))
                size = path.stat().st_size / 1e6
            assert rows == len(table) * copies * scale
            figures = f"{size:.0f} | {seconds:.2f} | {rows / seconds:,.0f} | {peak:.0f}"
            print(f"| {kind} | {rows:,} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
