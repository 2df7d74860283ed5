"""Running sides in turns, each in a process of its own, and reporting their medians."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

TENSORFLOW = ".venv-tensorflow/bin/python"
PEERS = ".venv-peers/bin/python"
ENVIRONMENTS = {
    "peers": PEERS,
    "gpu_lightning": PEERS,
    "tf_estimator": TENSORFLOW,
    "tf_data": TENSORFLOW,
}


class Side:
    """A function of `benchmarks.sides`, given as `module.function`, in a process that stays up."""

    def __init__(self, name, threads, environ=None):
        module, function = name.split(".")
        self._name, self._log = name, tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(
            [ENVIRONMENTS.get(module, sys.executable), "-m", "benchmarks.sides", module, function],
            env={**os.environ, "OMP_NUM_THREADS": str(threads), **(environ or {})},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )

    def start(self, *arguments):
        print(json.dumps(arguments), file=self._process.stdin, flush=True)

    def result(self):
        if not (line := self._process.stdout.readline()):
            self._log.seek(0)
            raise SystemExit(f"{self._name} failed:\n{self._log.read()[-3000:]}")
        return json.loads(line)

    def close(self):
        self._process.kill()
        self._process.wait()
        self._log.close()


def warm(stack, name, *arguments, threads=1):
    """A run in a process that has done one already. A callable argument is made anew each time."""
    side = stack.enter_context(contextlib.closing(Side(name, threads)))

    def run():
        side.start(*(argument() if callable(argument) else argument for argument in arguments))
        return side.result()

    run()
    return run


def cold(name, *arguments, threads=1):
    """A run in a new process, with the seconds from that process's start."""

    def run():
        began = time.time()
        with contextlib.closing(Side(name, threads)) as side:
            side.start(*(argument() if callable(argument) else argument for argument in arguments))
            figures = side.result()
        return {**figures, "seconds": figures.get("at", time.time()) - began}

    return run


def compare(title, figure, sides, target, rounds, tolerance=0.02):
    """Runs `sides` in turns. `target` has a sign, and bounds for the ratios to the first side."""
    report(title, figure, take_turns(sides, rounds), target, tolerance)


def take_turns(sides, rounds):
    """The figures of each run, by side."""
    runs = {label: [] for label in sides}
    for _ in range(rounds):
        for label, run in sides.items():
            runs[label].append(run())
    return runs


def report(title, figure, runs, target, tolerance):
    """Prints one figure of the `runs` that `take_turns` has returned."""
    rounds = max(map(len, runs.values()))
    print(f"\n{title}: {figure}, median (least to most) of {rounds}")
    baseline, *_ = medians = [statistics.median(r[figure] for r in own) for own in runs.values()]
    learned = [statistics.median(r.get("learned", 0) for r in own) for own in runs.values()]
    for number, (label, own) in enumerate(runs.items()):
        values, ratio = [run[figure] for run in own], medians[number] / baseline
        verdict, (sign, *bounds) = "", target
        if 0 < number <= len(bounds):
            met = ratio <= bounds[number - 1] if sign == "<=" else ratio >= bounds[number - 1]
            verdict = f"target {sign} {bounds[number - 1]}: {'met' if met else 'MISSED'}"
        spread = f"{medians[number]:.6g} ({min(values):.6g} to {max(values):.6g})"
        accuracy = f"learned {learned[number]:<7.3f}" * ("learned" in own[0])
        print(f"  {label:22}{spread:34}x {ratio:<6.2f}{accuracy}{verdict}", flush=True)
    if max(learned) - min(learned) > tolerance:
        raise SystemExit(
            "The sides did not learn the same thing, so their times cannot be compared."
        )
