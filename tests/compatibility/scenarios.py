"""Jobs that a release began and every later version must finish. None of them may change.

Each scenario runs in its own working folder, and uses only the public API of the first release.
With `first=True` it leaves files there, most often by being killed. Otherwise it resumes from
those files, and returns plain values to compare. `record.py` stores both.
"""

import contextlib
import io
import json
import os
import signal
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchest as te
from torchest.cli.main import main

ROWS = torch.arange(28)
FEATURES = {"id": ROWS % 7, "x": torch.stack([ROWS / 28, (ROWS % 3) / 2], 1)}
LABELS = (ROWS % 5) / 4
SAVED_AT, MAX_STEPS = 8, 19  # a pass has 5 batches, so the kill comes inside the second


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = te.distribute.Embedding(7, 2)
        self.hidden, self.output = nn.Linear(2, 2), nn.Linear(2, 1)
        self.rows = te.distribute.variable(0, synchronization="ON_READ", aggregation="SUM")

    def forward(self, features):
        hidden = self.hidden(features["x"]) + self.table(features["id"])
        if self.training:
            self.rows.assign_add(len(hidden))
            # Dropout. The masks of nn.Dropout depend on whether torch was built with MKL.
            hidden = hidden * (torch.rand(hidden.shape) > 0.25) / 0.75
        return self.output(hidden)[:, 0]


def model_fn(features, labels, mode, model, global_step):
    loss = (model(features) - labels).square().mean()
    age = te.metrics.mean(torch.full_like(labels, global_step))  # never falls: for early stopping
    return te.EstimatorSpec(mode, loss=loss, eval_metric_ops={"age": age})


class Tally(te.Hook):
    """Counts the steps of the whole job, which it can only do if its state is restored."""

    def __init__(self):
        self.steps = 0
        self.began_at = None  # a job that started over would also end with the right weights

    def begin(self, run):
        self.began_at = run.global_step

    def after_step(self, run):
        self.steps += 1

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


class Kill(te.Hook):
    """Kills the chief one step after a checkpoint."""

    def after_step(self, run):
        if run.is_chief and run.global_step > SAVED_AT:
            while not te.latest_checkpoint("run").endswith(f"-{SAVED_AT}"):
                time.sleep(0.05)
            os.kill(os.getpid(), signal.SIGKILL)


def rows():
    return te.data.Dataset.from_tensor_slices((FEATURES, LABELS))


def shuffled():
    return rows().shuffle().batch(6)


def two_replicas():
    return te.distribute.MirroredStrategy(2, num_gpus=0)


def estimator(strategy=None):
    config = te.RunConfig(
        random_seed=7,
        save_checkpoints_steps=4,
        keep_checkpoint_max=1,
        save_summary_steps=0,
        train_distribute=strategy or te.distribute.OneDeviceStrategy("cpu"),
    )
    return te.Estimator(
        model_fn,
        "run",
        config,
        model=Model,
        optimizer=lambda model: torch.optim.Adagrad(model.parameters(), lr=0.1),
        lr_scheduler=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.8),
    )


def variables(trained):
    names = trained.get_variable_names()
    return {name: torch.as_tensor(trained.get_variable_value(name)).tolist() for name in names}


def train(first, input_fn, strategy=None):
    tally = Tally()
    hooks = [tally, Kill()] if first else [tally]
    trained = estimator(strategy).train(input_fn, hooks, max_steps=MAX_STEPS, epochs=None)
    return {"variables": variables(trained), "tally": vars(tally)}


def mirrored(first):
    """Evaluated at each checkpoint, and stopped early by what was measured before the kill."""
    job, tally = estimator(two_replicas()), Tally()
    hooks = [tally, te.stop_if_no_decrease_hook(job, "age", 12), *([Kill()] if first else [])]
    metrics, _ = te.train_and_evaluate(
        job, te.TrainSpec(shuffled, 40, hooks, epochs=None), te.EvalSpec(lambda: rows().batch(8))
    )
    return {"variables": variables(job), "tally": vars(tally), "metrics": metrics}


def shards(first):
    def input_fn(input_context):
        own = rows().shard(input_context.num_input_pipelines, input_context.input_pipeline_id)
        return own.shuffle().batch(3)

    return train(first, input_fn, two_replicas())


def parameter_servers(first):
    return train(first, shuffled, te.distribute.ParameterServerStrategy(num_workers=1, num_ps=2))


def data_loader(first):
    def collate(rows):
        ids, x, labels = torch.utils.data.default_collate(rows)
        return {"id": ids, "x": x}, labels

    dataset = TensorDataset(*FEATURES.values(), LABELS)
    return train(first, DataLoader(dataset, batch_size=6, shuffle=True, collate_fn=collate))


def csv_files(first):
    if first:
        for part in (0, 1):
            lines = [f"{row % 7},{row / 32},{row % 5 / 4}\n" for row in range(part, 28, 2)]
            Path(f"part{part}.csv").write_text("".join(["id,x,y\n", *lines]))

    def widened(features, labels):
        return {"id": features["id"], "x": features["x"][:, None].repeat(1, 2)}, labels

    files = te.data.Dataset.from_csv("part*.csv", label="y")
    return train(first, files.shuffle(10).batch(6).map(widened))


def iterator(first):
    """The state of a custom loop's iterator, taken inside its second pass."""
    strategy = two_replicas()

    def loop():
        dataset = strategy.distribute_dataset(te.data.Dataset.range(28).shuffle().batch(6))
        if first:
            list(dataset)
            batches = iter(dataset)
            next(batches), next(batches)
            return batches.state_dict()
        batches = iter(dataset)
        batches.load_state_dict(json.loads(Path("iterator.json").read_text()))
        return [[batch.tolist() for batch in one_pass] for one_pass in (batches, dataset)]

    results = strategy.launch(loop)
    if first:
        Path("iterator.json").write_text(json.dumps(results[0], indent=1))
    return {"batches": results}


def learn_actions(first):
    torch.manual_seed(0 if first else 1)
    module = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.9)

    def step_fn(model):
        optimizer.zero_grad()
        loss = (model(FEATURES["x"])[:, 0] - LABELS).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    te.learn.train(module, "run", step_fn, lambda result: result, steps=3, optimizer=optimizer)
    return {"weight": module.weight.tolist(), "step": int(te.load_variable("run", "global_step"))}


PEOPLE = {
    "age": [25.0, 61.0, 38.0, 47.0],
    "job": ["nurse", "pilot", "cook", "nurse"],
    "city": ["Köln", "Lyon", "Lyon", "Oslo"],
}
JOB_FILE = """\
version: 1
estimator:
  type: DNNLinearCombinedClassifier
  label_vocabulary: [low, high]
  linear_feature_columns:
    - &job {type: categorical_column_with_vocabulary_list, key: job, vocabulary_list: [nurse, cook]}
    - {type: crossed_column, keys: [*job, city], hash_bucket_size: 7}
    - type: bucketized_column
      source_column: &age
        {type: numeric_column, key: age, normalizer_fn: {type: Standardize, mean: 39, stddev: 14}}
      boundaries: [-0.5, 0.5]
  dnn_feature_columns:
    - *age
    - {type: indicator_column, categorical_column: *job}
    - type: embedding_column
      dimension: 2
      categorical_column:
        {type: categorical_column_with_hash_bucket, key: city, hash_bucket_size: 5}
  dnn_hidden_units: [3]
run:
  model_dir: ${STORED_MODEL_DIR:-run}
  random_seed: 7
  keep_checkpoint_max: 1
  save_summary_steps: 0
strategy: {type: mirrored, num_gpus: 0}
train:
  input_fn: tests.compatibility.scenarios:people
  epochs: 2
eval:
  input_fn: tests.compatibility.scenarios:people
  exporters:  # training lowers the loss, so the first export stays the best
    - {type: BestExporter, name: best, metric: loss, mode: max}
"""


def people():
    return te.data.Dataset.from_tensor_slices((PEOPLE, ["low", "high", "low", "high"])).batch(2)


def command(*arguments):
    """Runs `torchest`, and returns the JSON in the last line of its output."""
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        main(arguments)
    return json.loads(output.getvalue().splitlines()[-1])


def finished_cluster(first):
    """A job file that a TF_CONFIG cluster has finished. It trains on from `job.resolved.yaml`."""
    if first:
        Path("job.yaml").write_text(JOB_FILE, encoding="utf-8")
        return command("run", "job.yaml", "--cluster", "chief=1,worker=1,evaluator=1")
    metrics = command("run", "run/job.resolved.yaml", "--cluster", "chief=1,worker=1,evaluator=1")
    exports = sorted(Path("run/export/best").glob("*/signature.json"))
    predictions = te.export.load("run/export/best")(PEOPLE)
    encoded = te.feature_column.FeatureEncoder.load(exports[0].parent / "encoder")(PEOPLE)
    return {
        "metrics": metrics,
        "exported steps": [json.loads(path.read_text())["global_step"] for path in exports],
        "predictions": {key: predictions[key].tolist() for key in ("classes", "logits")},
        "encoded": {
            key: value.tolist() for key, value in encoded.items() if torch.is_tensor(value)
        },
    }


SCENARIOS = {
    scenario.__name__: scenario
    for scenario in (
        mirrored,
        shards,
        parameter_servers,
        data_loader,
        csv_files,
        iterator,
        learn_actions,
        finished_cluster,
    )
}
