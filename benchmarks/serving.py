"""Throughput, latency and memory of `torchest serve` under concurrent clients on loopback.

    python benchmarks/serving.py [--clients 32] [--requests 4000] [--rounds 5] [--rows 1]
    python benchmarks/serving.py --against COMMIT

The model is that of configs/census.yaml, trained for a few steps on made-up rows. Each client has
one connection and one request in flight. It exits with 1 if any answer is wrong or missing.
`--against` also exports and serves with that commit's code, in turns, and prints the ratio.
"""

import argparse
import contextlib
import http.client
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import SplitResult, urlsplit

import numpy as np

from torchest.cli.job import Job

ROOT = Path(__file__).parents[1]
JOB = ROOT / "configs" / "census.yaml"
Served = tuple[SplitResult, int, float]  # a URL, its process, and the right answer
PERSON = {
    "age": 39,
    "education": "Masters",
    "education_num": 14,
    "marital_status": "Divorced",
    "relationship": "Unmarried",
    "workclass": "Private",
    "occupation": "Sales",
    "capital_gain": 0,
    "capital_loss": 0,
    "hours_per_week": 45,
}


def export(folder: str) -> tuple[str, float]:
    """An export, and the probability that `Estimator.predict` gives `PERSON`."""
    estimator = Job(str(JOB), [f"run.model_dir={folder}"]).estimator
    features = {name: [value] for name, value in PERSON.items()}
    estimator.train(lambda: [(features, [1])] * 3)
    (prediction,) = estimator.predict(lambda: [features])
    return str(estimator.export_saved_model(f"{folder}/census")), float(prediction["logistic"][0])


def client(
    url: SplitResult, rows: int, expected: float, count: int, deadline: float
) -> list[float]:
    """The seconds that each of up to `count` requests took, or NaN for one that failed."""
    connection = http.client.HTTPConnection(url.netloc, timeout=30)
    body, seconds = json.dumps({"instances": [PERSON] * rows}).encode(), []
    while len(seconds) < count and (start := time.perf_counter()) < deadline:
        try:
            connection.request("POST", f"{url.path}:predict", body)
            found = json.loads(connection.getresponse().read())["predictions"]
            right = len(found) == rows and abs(found[-1]["logistic"][0] - expected) < 1e-5
        except (OSError, http.client.HTTPException, ValueError, KeyError):
            connection.close()
            right = False
        seconds.append(time.perf_counter() - start if right else np.nan)
    connection.close()
    return seconds


def resident_mb(pid: int) -> float:
    """The memory that a process holds now."""
    return int(re.findall(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


@contextlib.contextmanager
def serving(code: Path, folder: Path) -> Iterator[Served]:
    """A server, and its export, by the checkout `code`. An old one cannot read a new export."""
    place = {"cwd": code, "env": os.environ | {"PYTHONPATH": str(code)}}
    script = "import sys, benchmarks.serving as own; print(*own.export(sys.argv[1]))"
    printed = subprocess.check_output([sys.executable, "-c", script, folder], text=True, **place)
    path, expected = printed.rsplit(maxsplit=1)
    command = [sys.executable, "-m", "torchest", "serve", path, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **place) as server:
        try:
            url = server.stdout.readline().strip() or sys.exit("The server failed.")
            yield urlsplit(url), server.pid, float(expected)
        finally:
            server.terminate()


def checkout(commit: str, folder: Path) -> Path:
    """The project as it was at `commit`, with the C extension that has been built here."""
    folder.mkdir()
    archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    for built in (ROOT / "torchest").rglob("*.so"):
        if (target := folder / built.relative_to(ROOT)).parent.exists():
            shutil.copy(built, target)
    return folder


def measure(servers: dict[str, Served], options: argparse.Namespace) -> int:
    """Prints a line for each round of each server, and returns the number of failed requests."""
    print("| Server | Round | Requests | Errors | A second | Median, ms | 99%, ms | Memory, MB |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    failed, rates = 0, {name: [] for name in servers}
    for number in range(1, options.rounds + 1):
        for name, (url, pid, expected) in servers.items():
            start, count = time.perf_counter(), options.requests // options.clients
            work = url, options.rows, expected, count, start + options.round_secs
            with ThreadPoolExecutor(options.clients) as pool:
                clients = [pool.submit(client, *work) for _ in range(options.clients)]
            seconds = np.concatenate([one.result() for one in clients])
            rates[name].append(len(seconds) / (time.perf_counter() - start))
            median, tail = np.nanpercentile(seconds, [50, 99]) * 1000
            errors = int(np.isnan(seconds).sum())
            print(
                f"| {name} | {number} | {len(seconds):,} | {errors} | {rates[name][-1]:,.0f} "
                f"| {median:.0f} | {tail:.0f} | {resident_mb(pid):.1f} |"
            )
            failed += errors
    if options.against:
        now, then = map(np.median, rates.values())
        print(f"\nMedians: {now:,.0f} and {then:,.0f} a second, which is {now / then:.1f} times.")
    return failed


def main() -> None:
    """Exports, serves and measures."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--requests", type=int, default=4000, help="in a round")
    parser.add_argument("--round-secs", type=float, default=20, help="ends a slow round early")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--rows", type=int, default=1, help="in a request")
    parser.add_argument("--against", metavar="COMMIT", help="a commit to compare with")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        codes = {"this checkout": ROOT.resolve()}
        if options.against:
            codes[options.against] = checkout(options.against, Path(folder, "against"))
        servers = {
            name: stack.enter_context(serving(code, Path(folder, str(number))))
            for number, (name, code) in enumerate(codes.items())
        }
        failed = measure(servers, options)
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
