"""The job that chaos is let loose on. It keeps an account of every update that it makes."""

import contextlib
import os
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F

import torchest as te
from tests.support import toy

_MIRRORED = {"chief": 1, "worker": 2, "evaluator": 1}
_SERVERS = {**_MIRRORED, "ps": 2}
CLUSTERS = {
    "mirrored": _MIRRORED,
    "min_replicas": _MIRRORED,
    "sharded": _MIRRORED,
    "rpc": _SERVERS,
    "zmq": _SERVERS,
}
EXACT = ("mirrored", "sharded")
TIMEOUT_SECS, STEP_TIMEOUT_SECS = 2, 12
BATCH, SAVE_STEPS, EVAL_STEPS, SPARE_STEPS = 4, 10, 25, 35


class Model(torch.nn.Module):
    """`tally` has two rows for each row of the input, and two servers hold one of them each.

    `by_id` is a dynamic table that counts in the same way. It is frozen if the weights are
    averaged, which such a table's cannot be.
    """

    def __init__(self, rows, is_exact, averages):
        super().__init__()
        self.net, self.rows = toy.net(dropout=0.3 * is_exact), rows
        self.tally = te.distribute.Embedding(2 * rows, 1, initializer=torch.nn.init.zeros_)
        self.by_id = te.distribute.DynamicEmbedding(1, initializer=torch.nn.init.zeros_)
        self.by_id.requires_grad_(not averages)
        self.base = torch.nn.Parameter(torch.randn(2**16), requires_grad=False)  # a shared file
        self.register_buffer("mean", torch.zeros(4) if is_exact else None)

    def forward(self, x):
        if self.mean is None:
            return self.net(x)
        if self.training:
            self.mean.lerp_(x.mean(0), 0.1)
        return self.net(x - self.mean)


def model_fn(features, labels, mode, model):
    logits = model(features["x"])
    if mode == te.ModeKeys.PREDICT:
        return te.EstimatorSpec(mode, predictions={"logits": logits})
    loss = F.cross_entropy(logits, labels)
    if mode == te.ModeKeys.TRAIN:  # each update adds 1 to the tally of each of its rows
        loss = loss - model.tally(torch.cat([features["id"], features["id"] + model.rows])).mean()
        loss = loss - model.by_id(features["id"]).mean() / 2
    return te.EstimatorSpec(mode, loss=loss)


class CountedSGD(torch.optim.SGD):
    """Notes each time that a parameter server loads its shard, which undoes the later updates."""

    def __init__(self, params, lr, **settings):
        super().__init__(params, lr, **settings)
        # The copies with which a dynamic table tries its optimizer have one parameter.
        if (name := os.environ.get("CHAOS_SERVER")) and len(self.param_groups[0]["params"]) > 1:
            toy.Notes(name).add(time.time())


@dataclass(frozen=True)
class Job:
    """It marks what it is doing in `folder`, so that faults can be aimed and recovery be timed."""

    folder: Path
    model_dir: str
    strategy: str
    steps: int
    pause: float
    runs_ahead: bool = False
    averages: bool = False

    def mark(self, event):
        (self.folder / event).write_text("")

    def marked_at(self, event):
        with contextlib.suppress(FileNotFoundError):
            return (self.folder / event).stat().st_mtime
        return 0.0

    def notes(self, name):
        """For a trainer, each step that it has completed. For a server, each load."""
        return toy.Notes(self.folder / f"{name}.notes")

    def estimator(self):
        strategy = {
            "min_replicas": te.distribute.MirroredStrategy(min_replicas=2),
            "sharded": te.distribute.FullyShardedStrategy(),
            "zmq": te.distribute.ParameterServerStrategy(transport="zmq"),
        }.get(self.strategy)
        return toy.estimator(
            self.model_dir,
            model_fn=model_fn,
            model=lambda: Model(self.steps * BATCH, self.strategy in EXACT, self.averages),
            optimizer=lambda model: {
                "net": torch.optim.Adagrad(model.net.parameters(), 0.05),
                "tally": CountedSGD([model.tally.weight, model.by_id.weight], 2 * BATCH),
            },
            train_distribute=strategy if "TF_CONFIG" in os.environ else None,
            save_checkpoints_steps=SAVE_STEPS,
            keep_checkpoint_max=2,
            ema_decay=0.9 if self.averages else None,
            trackers=te.summary.JsonLinesTracker(self.folder / "jsonl"),
            timeout_secs=TIMEOUT_SECS,
            startup_timeout_secs=60,
            step_timeout_secs=STEP_TIMEOUT_SECS,
        )

    def rows(self):
        ids = torch.arange(self.steps * BATCH)
        rows = {"x": toy.X[ids % toy.ROWS], "id": ids}, toy.Y[ids % toy.ROWS]
        return te.data.Dataset.from_tensor_slices(rows).shuffle().batch(BATCH)

    def run(self, name):
        """What the task `name` runs."""
        job, stall = self, self.folder / f"{name}.stall"
        if name.startswith("ps"):
            os.environ["CHAOS_SERVER"] = str(self.notes(name).path)

        class Pace(te.Hook):
            _only_counts_steps = job.runs_ahead

            def after_step(self, run):
                size = te.distribute.get_strategy().num_replicas_in_sync
                job.notes(name).add([run.global_step, time.time(), os.getpid(), size])
                job.mark("step")
                if run.global_step >= job.steps - 3:
                    job.mark("last step")
                if stall.exists():
                    stall.unlink()
                    time.sleep(10**4)
                if not job.marked_at("calm"):
                    # The last steps crawl, so that the job outlasts a strike on a busy machine.
                    is_late = run.global_step > job.steps - SPARE_STEPS
                    time.sleep(job.pause * (20 if is_late else 1))

        class Saving(te.CheckpointSaverListener):
            def before_save(self, run, step):
                job.mark("save")

        class Exporting(te.LatestExporter):
            def export(self, *arguments):
                job.mark("export")
                return super().export(*arguments)

        receiver = te.export.build_raw_serving_input_receiver_fn({"x": toy.X})
        exporter = Exporting("latest", receiver, exports_to_keep=2)
        self.mark(f"{name}.arrival")
        return te.train_and_evaluate(
            self.estimator(),
            te.TrainSpec(self.rows, self.steps, [Pace()], [Saving()]),
            [
                te.EvalSpec(toy.batches, name="newest", exporters=exporter, throttle_secs=2),
                te.EvalSpec(
                    toy.batches, name="ranked", every_n_steps=EVAL_STEPS, best_metric="loss"
                ),
            ],
        )
