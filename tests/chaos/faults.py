"""One job under seeded random faults, and the checks that it must pass."""

import contextlib
import dataclasses
import random
import signal
import time
from collections import Counter, defaultdict

import torch

import torchest as te
from tests.chaos.job import (
    CLUSTERS,
    EVAL_STEPS,
    EXACT,
    SPARE_STEPS,
    STEP_TIMEOUT_SECS,
    TIMEOUT_SECS,
    Job,
)
from tests.chaos.operator import Operator
from tests.summary import stores
from tests.support import toy
from tests.support.network import LossyNetwork, Network
from torchest.checkpoint import folder as checkpoints
from torchest.checkpoint import layout
from torchest.checkpoint.reading import Checkpoint
from torchest.training.eval_results import EvalResultStore

STEPS_PER_STRIKE = {"mirrored": 10, "min_replicas": 16, "sharded": 10, "rpc": 50, "zmq": 50}
MOMENTS = ["alone"] * 3 + ["step"] * 3 + ["recovery"] * 3 + ["save"] * 2 + ["export"]


@dataclasses.dataclass
class Report:
    counts: Counter = dataclasses.field(default_factory=Counter)
    seconds: dict = dataclasses.field(default_factory=lambda: defaultdict(list))


class Striker:
    def __init__(self, operator, chance, report, relay):
        self.operator, self.job, self.chance = operator, operator.job, chance
        self.report, self.relay = report, relay

    def count(self, fault, name):
        self.report.counts.update(["faults", fault, f"of {name.split(':')[0]}"])

    def kill(self, name):
        self.count("kill", name)
        (task := self.operator.tasks[name]).signal(signal.SIGKILL)
        task.wait()

    def strike(self):
        chance, operator = self.chance, self.operator
        moment = chance.choice(MOMENTS)
        names = chance.sample(operator.names, chance.choice([1, 2, 2, 3]))
        if moment == "alone":
            return self.timed_kill(chance.choice(operator.trainers))
        if moment == "recovery":  # each falls while the job is recovering from the last
            for name in [*names, chance.choice(names)]:
                self.kill(name)
                operator.wait(chance.uniform(0, 0.4))
            return self.report.counts.update({"during recovery": len(names)})
        operator.next(moment)
        time.sleep(chance.uniform(0, {"step": 0.06, "save": 0.015, "export": 0.1}[moment]))
        owner = {"save": "chief:0", "export": "evaluator:0"}.get(moment, names[0])
        kinds = ["kill"] * 6 + ["freeze"] * 2 + ["partition"] * 3 * bool(operator.network)
        faults = {name: chance.choice(kinds) for name in [owner, *names[1:]]}
        if chance.random() < 0.04:
            faults = {chance.choice(operator.trainers): "stall"}
        if self.relay is not None and chance.random() < 0.5:
            faults["storage"] = "outage"
        return self.hit(faults)

    def hit(self, faults):
        operator, chance, struck = self.operator, self.chance, dict(self.operator.tasks)
        for name, fault in faults.items():
            self.count(fault, name)
            if fault == "partition":
                operator.network.connect(name, False)
            elif fault == "outage":
                self.relay.cut()
            elif fault == "stall":
                self.job.mark(f"{name}.stall")
                end = time.time() + 2 * STEP_TIMEOUT_SECS
                operator.until(
                    lambda name=name, end=end: not struck[name].is_running() or time.time() > end,
                    "a stalled task to end",
                )
            else:
                struck[name].signal(signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
        if {*faults.values()} - {"kill", "stall"}:
            operator.wait(chance.choice([0.3, TIMEOUT_SECS + 1.5]))
        for name, fault in faults.items():
            if fault == "partition":
                operator.network.connect(name)
            elif fault == "outage":
                self.relay.mend()
            elif fault == "freeze" and chance.random() < 0.5:
                struck[name].signal(signal.SIGCONT)
            elif fault != "stall":
                struck[name].signal(signal.SIGKILL)
                struck[name].wait()

    def timed_kill(self, name):
        """Kills one trainer of a job that is in full swing, and times the next step."""
        operator, job, since = self.operator, self.job, time.time()

        def stepped(after, names):
            ends = [[at for _, at, *_ in job.notes(n).read() if at > after] for n in names]
            return all(ends) and max(own[0] for own in ends)

        operator.until(lambda: stepped(since, operator.trainers) or operator.is_ending(), "all")
        goes_on = name != "chief:0" and job.strategy == "min_replicas"
        operator.withheld = {name} if goes_on else set()
        self.kill(name)
        since = time.time()
        if goes_on:  # a step that all had begun may still complete

            def without_it():
                notes = job.notes("chief:0").read()
                return next((at for _, at, _, size in notes if at > since and size < 3), None)

            operator.until(lambda: without_it() or operator.is_ending(), "a step without it")
            self.time("from a kill to a step without the worker", without_it(), since)
            operator.withheld = set()
        operator.until(lambda: stepped(since, [name]) or operator.is_ending(), "its first step")
        arrival = job.marked_at(f"{name}.arrival")
        self.time("from a replacement's arrival to its first step", stepped(since, [name]), arrival)

    def time(self, what, end, start):
        if end and self.operator.network is None and self.relay is None:
            self.report.seconds[what].append(end - start)


def check_updates(operator, counts):
    """Counts the updates that were made twice. Only a loss of the whole state may cause any."""
    job = operator.job
    if "ps:0" in operator.names:  # a server loads its shard at the start and after each rollback
        loads = max(len(job.notes(f"ps:{n}").read()) for n in (0, 1))
        assert loads, f"The servers of {job.folder} noted no load."
        assert loads - 1 <= operator.state_losses, f"The servers of {job.folder} rolled back."
        return
    taken = [Counter(step for step, *_ in job.notes(name).read()) for name in operator.trainers]
    twice = {step for steps in taken for step, count in steps.items() if count > 1}
    if job.strategy == "sharded":  # each trainer holds state that no other has
        counts["updates repeated after the loss of a shard"] += len(twice)
        return
    assert twice <= operator.lost_steps, f"{job.folder} repeated {twice - operator.lost_steps}."
    counts["updates repeated after every replica had died"] += len(twice)


def check_checkpoints(model_dir):
    for step in checkpoints.steps_on_disk(model_dir):
        path = layout.checkpoint_path(model_dir, step)
        if not layout.is_complete(path):  # it may be committed at any moment
            continue
        for _ in range(3):  # it may be being pruned, or saved anew
            try:
                Checkpoint(path).verify()
                break
            except te.CheckpointError as error:
                fault = str(error)
        else:
            assert not layout.is_complete(path), fault


def run_job(folder, strategy, seed, rounds, report=None, lossy=False, s3=None):
    """Runs one job through `rounds` strikes, and checks its result."""
    report = report or Report()
    folder.mkdir(parents=True)
    model_dir = f"s3://bucket/{strategy}-{seed}" if s3 else str(folder / "run")
    steps = STEPS_PER_STRIKE[strategy] * rounds + SPARE_STEPS
    averages = strategy in EXACT and seed % 2 == 1
    job = Job(folder, model_dir, strategy, steps, 0.05, seed % 2 == 0, averages)
    hosts = [f"{role}:{n}" for role, count in CLUSTERS[strategy].items() for n in range(count)]
    with contextlib.ExitStack() as stack:
        if network := lossy and LossyNetwork.if_possible(hosts):
            stack.callback(network.close)
        operator = stack.enter_context(contextlib.closing(Operator(job, network or None)))
        striker, before = (
            Striker(operator, random.Random(seed), report, s3 and s3.relay),
            report.counts["faults"],
        )
        operator.next("step")
        for _ in range(rounds):
            striker.strike()
            check_checkpoints(model_dir)
            operator.next("step")
            if operator.is_ending():
                break
        result = operator.finish()
        check_updates(operator, report.counts)
        report.counts["deaths of a server or of every replica"] += operator.state_losses
        where = "on a lossy network" if network else "on S3" if s3 else "on loopback"
        report.counts[where] += report.counts["faults"] - before
        # Replicas in separate namespaces sum through gloo, which rounds in its own way.
        if plain := network and Network.if_possible(hosts):
            stack.callback(plain.close)
        check_result(job, result, plain or None)
    return report


def check_reports(job):
    """Each step that was due has a result, or waits for one. The tracker has had one run."""
    store = EvalResultStore(f"{job.model_dir}/eval_ranked")
    losses = {step: store.read(step).metrics["loss"] for step in store.steps()}
    due = {*range(EVAL_STEPS, job.steps, EVAL_STEPS), job.steps}
    assert due - {*checkpoints.steps_on_disk(job.model_dir)} <= losses.keys() <= due, job.folder
    best = int(te.load_variable(f"{job.model_dir}/best", "global_step"))
    assert losses[best] == min(losses.values()), job.folder
    lines = stores.lines(job.folder / "jsonl")
    assert len({line["id"] for line in lines if line["event"] == "begin"}) == 1, job.folder


def check_result(job, result, network):
    metrics, (export,) = result["newest"]
    check_reports(job)
    assert metrics["global_step"] == checkpoints.steps_on_disk(job.model_dir)[-1] == job.steps
    assert te.export.load(export)({"x": toy.X})["logits"].shape == (toy.ROWS, 3)
    weights = toy.weights(job.estimator())
    tally = torch.from_numpy(te.load_variable(job.model_dir, "tally.weight")).flatten()
    wrong = ((tally - 1).abs() > 1e-3).nonzero().flatten().tolist()
    assert not wrong, f"In {job.folder}, rows {wrong} were applied {tally[wrong]} times."
    counted = torch.ones(0 if job.averages else len(tally) // 2, 1)
    torch.testing.assert_close(weights["by_id.weight"], counted, rtol=0, atol=1e-3)
    if job.strategy in (*EXACT, "min_replicas"):
        (calm := job.folder / "undisturbed").mkdir()
        again = dataclasses.replace(job, folder=calm, model_dir=str(calm / "run"), pause=0)
        with contextlib.closing(Operator(again, network)) as operator:
            operator.finish()
        tolerance = 1e-3 * (job.strategy == "min_replicas")
        expected = toy.weights(again.estimator())
        torch.testing.assert_close(dict(weights), dict(expected), rtol=0, atol=tolerance)
