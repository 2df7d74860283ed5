"""Seeded random faults on every role of a real cluster. Run it with `make chaos`.

An operator, as in Kubernetes, starts a task again when it dies or exits with a retryable code. Each
job must end with all tasks at 0, at the exact step, with every checkpoint always readable, and,
if it is synchronous, with the very weights of an undisturbed run.
"""

import argparse
import contextlib
import random
import signal
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch

import torchest as te
from tests.support import toy
from tests.support.cluster import Cluster, wait_for
from tests.support.network import Network
from torchest.checkpoint.reading import Checkpoint

CLUSTERS = {
    "mirrored": {"chief": 1, "worker": 2, "evaluator": 1},
    "servers": {"chief": 1, "worker": 2, "ps": 2, "evaluator": 1},
}
TIMEOUT_SECS = 3
SAVE_STEPS = 10
SPARE_STEPS = 35


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.table = toy.net(dropout=0.3), te.distribute.Embedding(toy.ROWS, 3)

    def forward(self, x):
        return self.net(x) + self.table((x[:, 0].abs() * 5).long().clamp(max=toy.ROWS - 1))


def mark(folder, event):
    (folder / event).write_text("")


def marked_at(folder, event):
    with contextlib.suppress(FileNotFoundError):
        return (folder / event).stat().st_mtime
    return 0.0


def train(folder, steps, pause):
    """The job. It marks what it is doing, so that faults can be aimed and recovery be timed."""

    class Pace(te.Hook):
        def after_step(self, run):
            mark(folder, "step")
            if not (folder / "calm").exists():
                # The last steps crawl, so that the job outlasts a strike on a busy machine.
                time.sleep(pause * (20 if run.global_step > steps - SPARE_STEPS else 1))

    class Saving(te.CheckpointSaverListener):
        def before_save(self, run, step):
            mark(folder, "save")

    class Exporting(te.LatestExporter):
        def export(self, *arguments):
            mark(folder, "export")
            return super().export(*arguments)

    estimator = toy.estimator(
        folder / "run",
        model=Model,
        optimizer=lambda model: torch.optim.Adagrad(model.parameters(), 0.05),
        save_checkpoints_steps=SAVE_STEPS,
        keep_checkpoint_max=2,
        timeout_secs=TIMEOUT_SECS,
        startup_timeout_secs=60,
    )
    receiver = te.export.build_raw_serving_input_receiver_fn({"x": toy.X})
    return te.train_and_evaluate(
        estimator,
        te.TrainSpec(toy.rows().shuffle().batch(5), steps, [Pace()], [Saving()], epochs=None),
        te.EvalSpec(toy.batches, exporters=Exporting("latest", receiver, exports_to_keep=2)),
    )


class Job:
    """One job, and the operator that keeps its tasks running."""

    def __init__(self, folder, strategy, steps, pause, partitions):
        self.folder, self.steps, self.pause = folder, steps, pause
        self.cluster = Cluster(folder / "logs", CLUSTERS[strategy])
        self.network = Network.if_possible(self.cluster.names) if partitions else None
        self.tasks, self.last_start = {}, 0.0
        for name in self.cluster.names:
            self.start(name)

    def start(self, name):
        folder, steps, pause, network = self.folder, self.steps, self.pause, self.network

        def run():
            return train(folder, steps, pause)

        placed = (network.on(name, run), network.cluster_spec()) if network else (run,)
        self.tasks[name], self.last_start = self.cluster.start(name, *placed), time.time()

    def operate(self):
        """Restarts what may be restarted, and says whether all tasks have succeeded."""
        codes = {name: task.process.wait(0) for name, task in self.tasks.items()}
        for name, code in codes.items():
            if code:
                assert not 0 < code < 128, f"{name} exited with {code}:\n{self.tasks[name].stderr}"
                self.start(name)
        return set(codes.values()) == {0}

    def until(self, condition, what):
        """A job hangs if it takes no step for as long as `wait_for` waits."""
        while not (self.operate() or condition()):
            last = marked_at(self.folder, "step")
            wait_for(
                lambda last=last: (
                    self.operate() or condition() or marked_at(self.folder, "step") > last
                ),
                f"{what} in {self.folder}",
            )

    def wait(self, seconds):
        end = time.time() + seconds
        self.until(lambda: time.time() > end, "a pause")

    def next(self, event):
        now = time.time()
        self.until(
            lambda: marked_at(self.folder, event) > now or self.is_ending(), f"the next {event}"
        )

    def is_ending(self):
        return max(toy.saved_steps(self.folder / "run"), default=0) >= self.steps

    def check_checkpoints(self):
        for step in toy.saved_steps(self.folder / "run"):
            path = self.folder / "run" / f"model.ckpt-{step}"
            try:
                Checkpoint(str(path)).verify()
            except te.CheckpointError:
                with contextlib.suppress(te.CheckpointError):  # it may have been saved anew
                    Checkpoint(str(path)).verify()
                    continue
                assert not (path / "manifest.json").exists(), f"{path} is unreadable"

    def close(self):
        self.cluster.close()
        if self.network:
            self.network.close()


def strike(job, chance, tally):
    """Waits for a moment, hits one to three tasks, and undoes whatever would last."""
    moment = chance.choice(["start-up", "step", "step", "save", "export"])
    names = chance.sample(job.cluster.names, chance.choice([1, 1, 2, 3]))
    if moment == "start-up":
        job.tasks[names[0]].signal(signal.SIGKILL)
        job.tasks[names[0]].wait()
        tally["kill"] += 1
        job.wait(chance.uniform(0, 0.5))
    else:
        job.next(moment)
        time.sleep(chance.uniform(0, {"step": 0.1, "save": 0.015, "export": 0.1}[moment]))
        owner = {"save": "chief:0", "export": "evaluator:0"}.get(moment)
        names = list(dict.fromkeys([owner or names[0], *names[1:]]))
    kinds = ["kill"] * 3 + ["freeze"] + ["partition"] * bool(job.network)
    faults = {name: chance.choice(kinds) for name in names}
    struck = {name: job.tasks[name] for name in names}
    for name, fault in faults.items():
        tally.update([fault, f"at {moment}", f"of {name.split(':')[0]}"])
        if fault == "partition":
            job.network.connect(name, False)
        else:
            struck[name].signal(signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
    if set(faults.values()) != {"kill"}:
        job.wait(chance.choice([0.5, TIMEOUT_SECS + 1]))
    for name, fault in faults.items():
        if fault == "partition":
            job.network.connect(name)
        elif fault == "freeze" and chance.random() < 0.5:
            struck[name].signal(signal.SIGCONT)
        else:
            struck[name].signal(signal.SIGKILL)
            struck[name].wait()
    job.operate()
    return "partition" not in faults.values()


def run_job(folder, strategy, seed, rounds, partitions=False, tally=None):
    """Runs one job through `rounds` strikes. Returns the seconds that each recovery took."""
    chance, tally, recoveries = random.Random(seed), Counter() if tally is None else tally, []
    steps = 30 * rounds + SPARE_STEPS
    folder.mkdir(parents=True)
    with contextlib.closing(Job(folder, strategy, steps, 0.05, partitions)) as job:
        for _ in range(rounds):
            is_timed, struck_at = strike(job, chance, tally), time.time()
            job.check_checkpoints()
            job.next("step")
            if job.is_ending():
                break
            if is_timed:
                recoveries.append(time.time() - max(job.last_start, struck_at))
        mark(folder, "calm")
        job.until(lambda: False, "the end")
        results = [task.result() for task in job.tasks.values()]
    assert all(result == results[0] for result in results)
    metrics, (export,) = results[0]
    assert metrics["global_step"] == toy.saved_steps(folder / "run")[-1] == steps
    for path in (folder / "run" / "export" / "latest").glob("[0-9]*/signature.json"):
        te.export.load(path.parent)
    assert te.export.load(export)({"x": toy.X})["logits"].shape == (toy.ROWS, 3)
    if strategy == "mirrored":
        (calm := folder / "undisturbed").mkdir()
        with contextlib.closing(Job(calm, strategy, steps, 0, partitions)) as job:
            job.until(lambda: False, "the undisturbed run")
        toy.assert_same_bits(
            *(toy.weights(toy.estimator(f / "run", model=Model)) for f in (folder, calm))
        )
    return recoveries


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200, help="at least this many per strategy")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--strategy", choices=CLUSTERS, action="append")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for strategy in arguments.strategy or CLUSTERS:
        root, tally, recoveries, jobs = Path(tempfile.mkdtemp(prefix="chaos-")), Counter(), [], 0
        while tally["kill"] + tally["freeze"] + tally["partition"] < arguments.faults:
            seed = arguments.seed + jobs
            recoveries += run_job(root / str(seed), strategy, seed, 12, jobs % 2, tally)
            jobs += 1
            print(
                f"{strategy}: job {jobs} ended right, after {dict(sorted(tally.items()))}",
                flush=True,
            )
        median, worst = statistics.median(recoveries), max(recoveries)
        print(f"{strategy}: training went on after {median:.2f} s (median), {worst:.2f} s (worst)")


if __name__ == "__main__":
    main()
