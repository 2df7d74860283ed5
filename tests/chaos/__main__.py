"""Seeded random faults on every role of a real cluster. Run it with `make chaos`.

Each job must end with all tasks at 0, with every checkpoint always readable, and with each row of
its input applied exactly once on every replica and server. No update may be made twice unless a
server or every replica has died. A mirrored job must end with the weights of an undisturbed one.
Each step that was due must have been evaluated or kept, and the best checkpoint must be there.
Of every five jobs, one runs on a network with delay and loss, and one on S3. In every other
job, the workers of parameter servers run ahead, and synchronous replicas train a dynamic table
instead of averaging their weights.
"""

import argparse
import os
import shutil
import signal
import statistics
import tempfile
from pathlib import Path

import torch

from tests.chaos.faults import Report, run_job
from tests.chaos.job import CLUSTERS
from tests.support.s3 import S3Server


def main():
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000, help="at least this many per strategy")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--strategy", choices=CLUSTERS, action="append")
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    root = Path(tempfile.mkdtemp(prefix="chaos-"))
    with S3Server(root / "s3") as s3:
        os.environ.update(s3.environ)
        for strategy in arguments.strategy or CLUSTERS:
            report, seed = Report(), arguments.seed
            while report.counts["faults"] < arguments.faults:
                folder, on_s3 = root / f"{strategy}-{seed}", seed % 5 == 3
                run_job(folder, strategy, seed, 40, report, seed % 5 == 1, s3 if on_s3 else None)
                shutil.rmtree(folder)
                print(f"{strategy}: job {seed} ended right. {dict(sorted(report.counts.items()))}")
                for what, seconds in report.seconds.items():
                    median, worst = statistics.median(seconds), max(seconds)
                    print(f"  {what}: median {median:.2f} s, worst {worst:.2f} s of {len(seconds)}")
                print(end="", flush=True)
                seed += 1
    shutil.rmtree(root)


main()
