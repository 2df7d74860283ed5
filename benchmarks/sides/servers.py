"""torchest's tasks in a cluster with a parameter server."""

import os
import pathlib
import time

import torchest as te
from benchmarks.sides import click_model, ours
from torchest.cli.job import Job

WARM_STEPS, MEASURED_STEPS = 300, 2000


class Rate(ours.Rate):
    """Like the progress bar of `torchest run`, it leaves the job as it would be without hooks."""

    _only_counts_steps = True


def _census_job(folder, batch_size, transport):
    overrides = [
        f"estimator.params.data_dir={os.environ['TORCHEST_CENSUS_DIR']}",
        f"estimator.params.batch_size={batch_size}",
        f"run.model_dir={folder}",
        "strategy.type=parameter_server",
        f"strategy.transport={transport}",
    ]
    return Job("configs/census.yaml", overrides)


def census(folder, batch_size, epochs, transport, has_hook=False):
    job, rate = _census_job(folder, batch_size, transport), ours.Rate() if has_hook else Rate()
    job.estimator.train(job.train_spec.input_fn, [rate], epochs=epochs)
    if not job.config.is_chief:
        return {}
    accuracy = job.estimator.evaluate(job.eval_spec.input_fn)["accuracy"]
    return {"steps/s": rate.steps_per_second, "learned": accuracy}


def clicks(folder, transport):
    def batches(count, seed):
        rows = click_model.rows(count, seed)
        return te.data.Dataset.from_tensor_slices(rows).batch(click_model.BATCH)

    strategy = te.distribute.ParameterServerStrategy(transport=transport)
    estimator = te.DNNClassifier(
        click_model.HIDDEN_UNITS,
        click_model.columns_of(te.feature_column),
        folder,
        optimizer={"type": "Adagrad", "lr": click_model.RATE},
        config=te.RunConfig(train_distribute=strategy),
    )
    estimator.train(lambda: batches(click_model.STEPS * click_model.BATCH, 0), [rate := Rate()])
    if not estimator.config.is_chief:
        return {}
    accuracy = estimator.evaluate(lambda: batches(click_model.TEST_ROWS, 1))["accuracy"]
    return {"steps/s": rate.steps_per_second, "learned": accuracy}


def server_time(folder, transport):
    """The CPU time of all threads of the server, over census steps that all workers share."""
    job = _census_job(folder, 40, transport)
    config, marks, samples = job.config, pathlib.Path(folder), []
    if config.task_type == "ps":
        (marks / "server").write_text(str(os.getpid()))

    def server_seconds():
        threads = pathlib.Path("/proc", (marks / "server").read_text(), "task").iterdir()
        return sum(int((own / "schedstat").read_text().split()[0]) for own in threads) / 1e9

    class Meter(te.Hook):
        _only_counts_steps, has_waited = True, False

        def after_step(self, run):
            if not self.has_waited:  # for every worker to have taken a step
                (marks / f"ready-{os.getpid()}").touch()
                while len(list(marks.glob("ready-*"))) < config.num_worker_replicas:
                    time.sleep(0.1)
                self.has_waited = True
            if config.is_chief and run.global_step >= WARM_STEPS + MEASURED_STEPS * len(samples):
                samples.append((run.global_step, server_seconds()))

    steps = 2 * WARM_STEPS + MEASURED_STEPS
    job.estimator.train(job.train_spec.input_fn, [Meter()], steps, epochs=None)
    if not config.is_chief:
        return {}
    (first, before), (last, after) = samples
    return {"µs per step": 1e6 * (after - before) / (last - first)}
