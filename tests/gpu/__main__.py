"""Runs the GPU tests and the GPU benchmark within eight minutes, and writes one report."""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

TOTAL_SECS, TESTS_SECS = 460, 210
# Otherwise the compiler keeps a pool of workers, which would count as a test's leak.
TEST_ENVIRONMENT = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}


def run(arguments, seconds, environ=None):
    """Runs Python for at most `seconds`. Returns whether it passed, and a part of the report."""
    began = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            [sys.executable, "-u", *arguments],
            env={**os.environ, **(environ or {})},
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            code = process.wait(seconds)
            verdict = f"FAILED with exit code {code}" if code else "Finished"
        except subprocess.TimeoutExpired:
            code, verdict = 1, "STOPPED at its time limit"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(0)
        summary = (
            f"`python {' '.join(arguments)}`: {verdict} after {time.monotonic() - began:.0f} s."
        )
        return not code, f"{summary}\n\n```text\n{output.read().strip()}\n```\n"


def tests_on(device):
    """pytest's arguments. Only files with GPU tests are collected, since others need extras."""
    files = sorted(Path("tests").rglob("test_*.py"))
    found = [p for p in files if p.parent.name == "gpu" or "ON_GPU" in p.read_text()]
    chosen = ["-m", "gpu", *map(str, found)] if device == "cuda" else ["tests/gpu"]
    parallel = ["--numprocesses=auto", "--maxprocesses=6"]
    return ["-m", "pytest", "-v", "--tb=short", "--timeout=90", *parallel, *chosen]


def machine(device):
    if device == "cpu":
        return (
            f"A rehearsal on the CPU, with torch {torch.__version__}. It says nothing about GPUs."
        )
    gpus = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    libraries = f"CUDA {torch.version.cuda} and cuDNN {torch.backends.cudnn.version()}"
    return f"{gpus}, {os.cpu_count()} cores, torch {torch.__version__}, {libraries}."


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses")
    parser.add_argument("--report", type=Path, default=Path("build/gpu-report.md"))
    device, path = (arguments := parser.parse_args()).device, arguments.report
    if device == "cuda" and not torch.cuda.is_available():
        raise SystemExit(f"torch {torch.__version__} finds no GPU here, so nothing was run.")
    deadline = time.monotonic() + TOTAL_SECS
    benchmark = ["-m", "benchmarks.gpu", "--device", device, "--rounds", "3"]
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as report:

        def write(text):
            for file in (report, sys.stdout):
                print(text, file=file, flush=True)

        write(f"# GPU report\n\n{machine(device)}\n\n## Tests\n")
        tests_passed, text = run(tests_on(device), TESTS_SECS, TEST_ENVIRONMENT)
        write(f"{text}\n## Benchmark\n")
        benchmark_passed, text = run(benchmark, deadline - time.monotonic())
        write(text)
    print(f"The report is in {path}.")
    raise SystemExit(0 if tests_passed and benchmark_passed else 1)


if __name__ == "__main__":
    main()
