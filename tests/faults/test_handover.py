"""Mirrored replicas that keep their state through a fault, against an undisturbed run."""

import gc
import os
import random
import signal
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchest as te
from tests.support import toy
from tests.support.cluster import wait_for
from torchest.cluster.collectives import connection, default_group

pytestmark = pytest.mark.processes

STEPS = 13


class Net(nn.Module):
    """It has all that a forward pass can change: buffers, extra state and random draws."""

    def __init__(self):
        super().__init__()
        self.net, self.calls = toy.net(dropout=0.3), 0
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x):
        if self.training:
            self.calls += 1
            self.mean.lerp_(x.mean(0), 0.3)
        return self.net(x - self.mean) * (1 + 0.01 * self.calls)

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, state):
        self.calls = state


class Decay(te.Hook):
    """Changes the state before each step, draws random numbers, and notes every call."""

    def __init__(self, folder, kill):
        self.folder, self.kill, self.count = folder, kill, 0

    def begin(self, run):
        self.notes = toy.Notes(self.folder / f"calls{run.config.global_id_in_cluster}")
        self.notes.add(["begin", run.global_step])

    def before_step(self, run):
        self.notes.add(["before", run.global_step])
        self.count += 1
        torch.rand(3), np.random.rand(), random.random()
        run.optimizers["optimizer"].param_groups[0]["weight_decay"] += 0.001 * self.count
        self.kill("before_step", run.global_step)

    def before_update(self, run):
        self.kill("before_update", run.global_step)

    def after_step(self, run):
        self.notes.add(["after", run.global_step])
        self.kill("after_step", run.global_step)

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def killer(folder, victims, place, step, number=signal.SIGKILL):
    def kill(here, now):
        config = te.RunConfig()
        name = f"{config.task_type}:{config.task_id}"
        if (here, now) == (place, step) and name in victims and not (folder / name).exists():
            (folder / name).touch()
            os.kill(os.getpid(), number)

    return kill


def shuffled():
    return toy.rows().shuffle().batch(8)


def train(folder, kill=lambda *_: None, input_fn=shuffled, hooks=(), evaluates=False, **settings):
    folder.mkdir(exist_ok=True)

    def model_fn(features, labels, mode, model, global_step):
        features = features if isinstance(features, dict) else {"x": features}
        spec = toy.model_fn(features, labels, mode, model)
        kill("model_fn" if mode == te.ModeKeys.TRAIN else "evaluation", global_step)
        return spec

    settings = {
        "model": Net,
        "lr_scheduler": lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8),
        "lr_scheduler_interval": "epoch",
        "save_checkpoints_steps": 5,
        **settings,
    }
    estimator = toy.estimator(folder / "run", model_fn=model_fn, **settings)
    hooks = [Decay(folder, kill), *hooks]
    if evaluates:
        spec = te.TrainSpec(input_fn, STEPS, hooks, epochs=None)
        te.train_and_evaluate(estimator, spec, te.EvalSpec(toy.batches, throttle_secs=0))
    else:
        estimator.train(input_fn, hooks, max_steps=STEPS, epochs=None)
    weights = toy.weights(estimator)
    return {**weights, "_extra_state": torch.tensor(weights.get("_extra_state", 0))}


def disturbed(cluster, folder, victims, place, step, **arguments):
    """Kills and restarts `victims`. Returns the weights, and the log of all tasks."""
    kill = killer(folder, victims, place, step)
    tasks = cluster.start_all(lambda: train(folder, kill, **arguments))
    for victim in victims:
        assert tasks[victim].wait() == -signal.SIGKILL, tasks[victim].stderr
    for victim in victims:
        tasks[victim] = cluster.start(victim, lambda: train(folder, kill, **arguments))
    weights, *_ = (task.result() for task in tasks.values())
    return weights, "".join(task.stderr for task in tasks.values())


def undisturbed(cluster, folder, **arguments):
    return cluster.run(lambda: train(folder, **arguments))[cluster.names[0]]


def awaiting_checkpoint(folder, step):
    """A hook that keeps a later kill from catching the checkpoint on its way to disk."""

    def wait(run):
        wait_for(lambda: step in toy.saved_steps(folder / "run"), "the checkpoint")

    return toy.At(step + 1, wait, rank=0)


def calls(folder, rank):
    return toy.Notes(folder / f"calls{rank}").read()


def each_step_once():
    steps = ([["before", step], ["after", step + 1]] for step in range(STEPS))
    return [["begin", 0], *(call for pair in steps for call in pair)]


@pytest.mark.parametrize("fast_paths", [True, False], ids=["shared memory", "gloo"])
def test_no_step_is_lost_or_repeated_wherever_a_task_dies(tmp_path, cluster, fast_paths):
    cluster = cluster(chief=1, worker=2)
    whole = undisturbed(cluster, tmp_path / "whole", fast_paths=fast_paths)
    faults = [
        (["chief:0"], "model_fn", 7),
        (["worker:1"], "before_step", 0),
        (["chief:0", "worker:0"], "before_update", 8),
        (["worker:0"], "after_step", 6),  # the end of a pass
        (["chief:0"], "after_step", 10),  # a checkpoint is due
    ]
    for number, (victims, place, step) in enumerate(faults):
        folder = tmp_path / str(number)
        job = {"fast_paths": fast_paths, "hooks": [awaiting_checkpoint(folder, 5)]}
        weights, log = disturbed(cluster, folder, victims, place, step, **job)
        toy.assert_same_bits(weights, whole)
        assert any(victim in log for victim in victims)
        assert toy.saved_steps(folder / "run") == [0, 5, 10, 13]
        for rank in (rank for rank, name in enumerate(cluster.names) if name not in victims):
            assert calls(folder, rank) == each_step_once(), (victims, place)


class Stream:
    """It reads on across passes, and only its `state_dict` knows where it is."""

    def __init__(self, start=0):
        self.at = start

    def __iter__(self):
        while True:
            self.at += 1
            rows = (torch.arange(6) + 5 * self.at) % toy.ROWS
            yield toy.X[rows], toy.Y[rows]

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class OwnGenerator:
    def __init__(self):
        self.chance = np.random.default_rng(0)

    def __iter__(self):
        return ((toy.X[rows], toy.Y[rows]) for rows in self.chance.integers(toy.ROWS, size=(3, 6)))


def uneven_shards(input_context):
    for rows in torch.randperm(toy.ROWS).split(4)[: 3 - input_context.input_pipeline_id]:
        yield toy.X[rows] + input_context.input_pipeline_id, toy.Y[rows]


INPUTS = {
    "loader": lambda: DataLoader(TensorDataset(toy.X, toy.Y), 8, shuffle=True, num_workers=1),
    "stateful": Stream(),
    "own generator": OwnGenerator(),
    "uneven shards": uneven_shards,
    "stateful shards": lambda input_context: Stream(100 * input_context.input_pipeline_id + 1),
    "indexed shards": lambda input_context: (
        toy.rows().shard(2, input_context.input_pipeline_id).shuffle().batch(4)
    ),
}


@pytest.mark.parametrize("kind", INPUTS)
def test_a_returning_task_finds_its_place_in_any_input(tmp_path, cluster, kind):
    cluster, job = cluster(chief=1, worker=1), {"input_fn": INPUTS[kind], "model": toy.net}
    whole = undisturbed(cluster, tmp_path / "whole", **job)
    for victim, step, survivor in (("chief:0", 7, 1), ("worker:0", 9, 0)):
        folder = tmp_path / victim
        weights, _ = disturbed(cluster, folder, [victim], "after_step", step, **job)
        toy.assert_same_bits(weights, whole)
        assert calls(folder, survivor) == each_step_once()


def test_a_loaders_worker_does_not_collect_the_group_that_was_lost(tmp_path, cluster):
    def loader():
        gc.disable()  # so the lost group is still there when the next pass forks its worker
        rows = TensorDataset(toy.X, toy.Y)
        return DataLoader(rows, 8, num_workers=1, worker_init_fn=lambda _: gc.collect())

    cluster, job = cluster(chief=1, worker=1), {"input_fn": loader, "model": toy.net}
    weights, _ = disturbed(cluster, tmp_path / "killed", ["chief:0"], "after_step", 7, **job)
    toy.assert_same_bits(weights, undisturbed(cluster, tmp_path / "whole", **job))


@pytest.mark.parametrize("victim", ["chief:0", "worker:0"])
def test_an_interrupted_evaluation_is_made_again_and_reaches_the_scheduler_once(
    tmp_path, cluster, victim
):
    def plateau(optimizer):
        return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)

    cluster = cluster(chief=1, worker=1)
    job = {"evaluates": True, "lr_scheduler": plateau, "save_checkpoints_steps": 3}
    weights, _ = disturbed(cluster, tmp_path / "a", [victim], "evaluation", 6, **job)
    toy.assert_same_bits(weights, undisturbed(cluster, tmp_path / "b", **job))
    assert calls(tmp_path / "a", int(victim == "chief:0")) == each_step_once()


class LocalLoss(te.Hook):
    """Sums this replica's own losses, and writes the sum out at the end."""

    def __init__(self, run_on_all_workers):
        self.run_on_all_workers, self.total = run_on_all_workers, 0.0

    def after_step(self, run):
        self.total += run.spec.loss.item()

    def end(self, run):
        name = f"{run.config.model_dir}/total{run.config.global_id_in_cluster}"
        toy.Notes(name).add(self.total)

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


@pytest.mark.parametrize(
    ("everywhere", "victim", "remark"),
    [
        (True, "worker:0", "each replica holds its own version of the state of the hook LocalLoss"),
        (False, "chief:0", "only the chief holds the state of the hook LocalLoss"),
        (False, "worker:0", None),
    ],
)
def test_state_that_died_with_a_task_sends_all_back_to_the_checkpoint_and_says_so(
    tmp_path, cluster, everywhere, victim, remark
):
    cluster, job = cluster(chief=1, worker=1), {"hooks": [LocalLoss(everywhere)]}
    weights, log = disturbed(cluster, tmp_path / "a", [victim], "model_fn", 7, **job)
    toy.assert_same_bits(weights, undisturbed(cluster, tmp_path / "b", **job))
    assert f"Since {remark}, all replicas go back" in log if remark else "go back" not in log
    for rank in range(1 + everywhere):
        first, second = (toy.Notes(tmp_path / f"{run}/run/total{rank}").read() for run in "ab")
        assert first == second != []


def test_an_input_fn_with_a_barrier_is_called_by_all_replicas_together(tmp_path, cluster):
    def input_fn():
        dist.barrier()
        return shuffled()

    cluster = cluster(chief=1, worker=1)
    weights, log = disturbed(
        cluster, tmp_path / "a", ["worker:0"], "model_fn", 7, input_fn=input_fn
    )
    toy.assert_same_bits(weights, undisturbed(cluster, tmp_path / "b", input_fn=input_fn))
    assert "calls torch.distributed" in log


@pytest.mark.parametrize("sees_the_port_close", [True, False])
@pytest.mark.parametrize("call", ["set", "get"])
def test_a_task_that_dies_while_the_group_forms_leaves_the_others_able_to_form_it_again(
    tmp_path, cluster, call, sees_the_port_close
):
    def dying():
        setattr(
            default_group.CancellableStore, call, lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        )
        train(tmp_path / "a")

    cluster = cluster(chief=1, worker=2)
    kill = killer(tmp_path, ["worker:1"], "model_fn", 7)

    def surviving():
        if not sees_the_port_close:  # as when the replacement is there at once
            connection.has_exited = lambda *_: False
        train(tmp_path / "a", kill)

    tasks = cluster.start_all(surviving)
    assert tasks["worker:1"].wait() == cluster.start("worker:1", dying).wait() == -signal.SIGKILL
    cluster.start("worker:1", lambda: train(tmp_path / "a"))
    assert tasks["chief:0"].wait(40) == 0
    assert calls(tmp_path / "a", 0) == each_step_once()


def test_a_chief_that_is_signalled_while_it_waits_saves_its_steps(tmp_path, cluster):
    cluster, folder = cluster(chief=1, worker=1), tmp_path / "a"

    def run(folder):
        kill = killer(tmp_path, ["worker:0"], "after_step", 8)
        hook = toy.At(8, lambda run: kill("after_step", 8))
        estimator = toy.estimator(folder, model=Net, save_checkpoints_steps=5)
        return estimator.train(toy.endless, [hook], max_steps=STEPS).load_model().net.state_dict()

    chief = cluster.start_all(lambda: run(folder))["chief:0"]
    wait_for(lambda: "worker:0" in chief.stderr, "the chief to miss the worker")
    chief.signal(signal.SIGTERM)
    assert (chief.wait(), toy.saved_steps(folder)) == (143, [0, 5, 8])
    resumed, whole = (cluster.run(lambda f=f: run(tmp_path / f))["chief:0"] for f in "ab")
    toy.assert_same_bits(resumed, whole)


@pytest.mark.parametrize(
    ("victim", "change", "reason"),
    [
        ("worker:0", {"model": toy.net}, "does not fit the model"),
        ("chief:0", {"model": toy.net}, "does not fit the model"),
        ("worker:0", {"input_fn": lambda: toy.rows().batch(7)}, "cannot join the running job"),
        ("worker:0", {"folder": "other"}, "the id of model_dir differs"),
        ("chief:0", {"folder": "other"}, "is not the chief's"),
    ],
)
def test_a_task_of_another_job_is_refused_and_the_survivor_waits_on(
    tmp_path, cluster, victim, change, reason
):
    cluster, folder = cluster(chief=1, worker=1), tmp_path / "a"
    kill = killer(folder, [victim], "model_fn", 7)
    tasks = cluster.start_all(lambda: train(folder, kill))
    assert tasks[victim].wait() == -signal.SIGKILL
    change = {**change, "folder": tmp_path / change.get("folder", "a")}
    stranger = cluster.start(victim, lambda: train(**change))
    assert stranger.wait() == 1
    assert reason in stranger.stderr
    tasks[victim] = cluster.start(victim, lambda: train(folder))
    weights, _ = (task.result() for task in tasks.values())
    toy.assert_same_bits(weights, undisturbed(cluster, tmp_path / "b"))
    assert calls(folder, int(victim == "chief:0")) == each_step_once()


class Sizes(te.Hook):
    """Notes how many replicas take each step, and crawls until `folder / "go"` exists."""

    def __init__(self, folder):
        self.folder, self.notes = folder, toy.Notes(folder / "sizes")

    def after_step(self, run):
        if run.is_chief:
            self.notes.add([run.global_step, te.distribute.get_strategy().num_replicas_in_sync])
        time.sleep(0 if (self.folder / "go").exists() else 0.03)

    def wait_for(self, size):
        seen = len(self.notes.read())
        wait_for(lambda: size in dict(self.notes.read()[seen:]).values(), f"{size} replicas")


def elastic(folder, strategy, hooks=(), **settings):
    estimator = toy.estimator(
        folder / "run",
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.002, momentum=0.5),
        train_distribute=strategy,
        **settings,
    )
    return toy.weights(estimator.train(shuffled, hooks, max_steps=1000, epochs=None))


def test_with_min_replicas_the_others_go_on_and_take_a_worker_back(tmp_path, cluster):
    cluster, sizes = cluster(chief=1, worker=2), Sizes(tmp_path)

    def run():
        strategy = te.distribute.MirroredStrategy(min_replicas=2)
        return elastic(tmp_path, strategy, [sizes], timeout_secs=2)

    tasks = cluster.start_all(run)
    for name, number, code in [
        ("worker:0", signal.SIGKILL, -9),
        ("worker:1", signal.SIGTERM, 143),
        ("worker:0", signal.SIGSTOP, None),
    ]:
        sizes.wait_for(3)
        tasks[name].signal(number)
        sizes.wait_for(2)
        if code is None:
            tasks[name].signal(signal.SIGCONT)
        else:
            assert tasks[name].wait() == code
            tasks[name] = cluster.start(name, run)
    sizes.wait_for(3)
    (tmp_path / "go").touch()
    weights, *_ = (task.result() for task in tasks.values())
    assert [step for step, _ in sizes.notes.read()] == list(range(1, 1001))
    toy.assert_close(weights, elastic(tmp_path / "alone", None), atol=1e-5)


def test_replicas_that_a_script_has_started_go_on_down_to_the_chief_alone(tmp_path):
    (tmp_path / "go").touch()
    sizes, strategy = Sizes(tmp_path), te.distribute.MirroredStrategy(3, num_gpus=0, min_replicas=1)
    deaths = [toy.At(4 * n, lambda _: os.kill(os.getpid(), signal.SIGKILL), rank=n) for n in (1, 2)]
    weights = elastic(tmp_path, strategy, [sizes, *deaths])
    assert [size for _, size in sizes.notes.read()] == [3] * 4 + [2] * 4 + [1] * 992
    toy.assert_close(weights, elastic(tmp_path / "alone", None), atol=1e-5)


def test_min_replicas_is_refused_where_it_cannot_keep_the_answer(tmp_path):
    def train(replicas, input_fn):
        strategy = te.distribute.MirroredStrategy(2, num_gpus=0, min_replicas=replicas)
        toy.estimator(tmp_path, train_distribute=strategy).train(input_fn)

    with pytest.raises(te.ConfigError, match="min_replicas is 3, but the job has 2"):
        train(3, toy.batches)
    with pytest.raises(te.TorchestError, match="would take its shard of the input with it"):
        train(1, INPUTS["indexed shards"])
    assert toy.saved_steps(tmp_path) == []
