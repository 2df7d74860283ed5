"""torchest, with its default checkpoints, summaries and logging unless a side says otherwise."""

import os
import statistics
import tempfile
import time

import torch
import torch.nn.functional as F

import torchest as te
from benchmarks.sides import mlp


class Clock(te.Hook):
    """Times a call from the moment that its processes are up until its last checkpoint is down."""

    def begin(self, run):
        self.began = time.perf_counter()

    def end(self, run):
        self.seconds, self.model = time.perf_counter() - self.began, run.model


class Rate(te.Hook):
    """Global steps per second, from the end of the first step to that of the last, as in TF."""

    first = None

    def __init__(self, first_step=1):
        self.first_step = first_step

    def after_step(self, run):
        self.last = run.global_step, time.perf_counter()
        if self.first is None and run.global_step >= self.first_step:
            self.first = self.last

    def end(self, run):
        self.steps_per_second = (self.last[0] - self.first[0]) / (self.last[1] - self.first[1])


def _train(size, batches, hooks=(), **settings):
    x, y, build = mlp.problem(**size)
    with tempfile.TemporaryDirectory() as folder:
        estimator = te.Estimator(
            te.supervised(F.cross_entropy),
            folder,
            te.RunConfig(random_seed=0, **settings),
            model=build,
            optimizer=lambda model: torch.optim.Adam(model.parameters()),
        )
        estimator.train(batches(x, y), [clock := Clock(), *hooks], epochs=size["epochs"])
    return mlp.figures(clock.seconds, clock.model, x, y, size["epochs"])


def _dataset(x, y):
    return te.data.Dataset.from_tensor_slices((x, y)).shuffle().batch(mlp.BATCH)


def on_loader(size=mlp.SMALL):
    return _train(size, mlp.loader, train_distribute=te.distribute.OneDeviceStrategy("cpu"))


def on_dataset():
    return _train(mlp.SMALL, _dataset, train_distribute=te.distribute.OneDeviceStrategy("cpu"))


def compiled():
    figures = _train(mlp.SMALL, _dataset, [rate := Rate()], compile=True)
    return {**figures, "ms per step": 1000 / rate.steps_per_second}


def without_checkpoints():
    return _train(mlp.SMALL, mlp.loader, save_checkpoints_secs=None)


def mirrored(size):
    strategy = te.distribute.MirroredStrategy(2, num_gpus=0)
    return _train(size, lambda x, y: mlp.loader(x, y, shuffle=False), train_distribute=strategy)


def hand_written_ddp(size):
    """`launch` only starts the two processes and their gloo group."""
    return te.distribute.MirroredStrategy(2, num_gpus=0).launch(mlp.ddp_replica, (size,))[0]


def first_step_of_six():
    class First(te.Hook):
        def after_step(self, run):
            self.at = time.time()

    strategy = te.distribute.ParameterServerStrategy(num_workers=4, num_ps=2)
    size = {"width": 128, "rows": mlp.BATCH, "epochs": 1}
    _train(size, _dataset, [first := First()], train_distribute=strategy)
    return {"at": first.at}


def _large_model():
    return torch.nn.ParameterList([torch.ones(8), *(torch.ones(10**7) for _ in range(10))])


def stall_of_a_checkpoint():
    """What steps lose to one checkpoint of 400 MB, its writing in the background included.

    Stretches of steps with a checkpoint and without take turns. The first pair only warms up.
    """
    stretch, pairs = 500, 7

    class Steps(te.Hook):
        def __init__(self):
            self.times = []

        def before_step(self, run):
            self.times.append(time.perf_counter())
            time.sleep(0.002)  # as a step that waits for its GPU does
            if run.global_step % (2 * stretch) == 0:
                run.request_checkpoint()

    with tempfile.TemporaryDirectory() as folder:
        te.Estimator(
            lambda features, mode, model: te.EstimatorSpec(mode, loss=model[0].sum()),
            folder,
            model=_large_model,
            optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1),  # none is frozen
        ).train(te.data.Dataset.range(2 * stretch * pairs + 1).batch(1), [steps := Steps()])
        learned = float(te.load_variable(folder, "1").mean())
    seconds = torch.tensor(steps.times[::stretch], dtype=torch.float64).diff().view(pairs, 2)
    with_it, without = seconds[1:].mean(0).tolist()
    return {"ms": 1000 * (with_it - without), "learned": learned}


def save_of_an_adapter(frozen_layers):
    """From the start of a save to its commit, for 4 MB that train and 4 MB in each frozen layer."""

    class Saves(te.CheckpointSaverListener):
        def __init__(self):
            self.seconds = []

        def before_save(self, run, global_step):
            self.began = time.perf_counter()

        def after_save(self, run, global_step):
            self.seconds.append(time.perf_counter() - self.began)

    def model():
        base = [torch.nn.Linear(1024, 1024).requires_grad_(False) for _ in range(frozen_layers)]
        return torch.nn.Sequential(*base, torch.nn.Linear(1024, 1024))

    with tempfile.TemporaryDirectory() as folder:
        te.Estimator(
            lambda features, mode, model: te.EstimatorSpec(mode, loss=model(features).mean()),
            folder,
            te.RunConfig(save_checkpoints_steps=1),
            model=model,
            optimizer=lambda model: torch.optim.AdamW(model[-1].parameters()),
        ).train([torch.randn(8, 1024)] * 10, saving_listeners=[saves := Saves()])
    return {"ms": 1000 * statistics.median(saves.seconds[1:])}


def stall_of_torch_save():
    state = _large_model().state_dict()
    with tempfile.NamedTemporaryFile() as file:
        began = time.perf_counter()
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
        return {"ms": 1000 * (time.perf_counter() - began), "learned": float(state["1"].mean())}


def compiled_census(folder, batch_size, epochs):
    """The first pass is not timed, since its last batch is shorter and is compiled too."""
    return census(folder, batch_size, epochs, ["run.compile=true"], -(-32561 // batch_size))


def census(folder, batch_size, epochs, settings=(), first_step=1):
    """Under a TF_CONFIG too. Its seconds include reading and encoding the CSV file."""
    from torchest.cli.job import Job

    data = f"estimator.params.data_dir={os.environ['TORCHEST_CENSUS_DIR']}"
    overrides = [data, f"estimator.params.batch_size={batch_size}", f"run.model_dir={folder}"]
    job = Job("configs/census.yaml", [*overrides, *settings])
    began = time.perf_counter()
    job.estimator.train(job.train_spec.input_fn, [rate := Rate(first_step)], epochs=epochs)
    seconds = time.perf_counter() - began
    if not job.config.is_chief:
        return {}
    accuracy = job.estimator.evaluate(job.eval_spec.input_fn)["accuracy"]
    return {
        "examples/s": 32561 * epochs / seconds,
        "steps/s": rate.steps_per_second,
        "learned": accuracy,
    }
