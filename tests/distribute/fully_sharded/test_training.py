"""Sharded replicas against one process."""

import copy
import functools
import os
import signal
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchest as te
from tests.support import leaks, toy
from torchest.checkpoint.reading import Checkpoint
from torchest.distribute import FullyShardedStrategy
from torchest.distribute.fully_sharded.units import choose_units


def sharded(replicas, **options):
    return FullyShardedStrategy(replicas, num_gpus=0, **options)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.rare = nn.Linear(7, 7), nn.LayerNorm(7), nn.Linear(7, 7)
        self.never = nn.Linear(2, 2)

    def forward(self, x, is_rare):
        x = x + self.norm(self.linear(x.view(len(x), -1)).tanh())  # which fails on no rows
        return x + self.rare(x) * is_rare[:, None] if is_rare.any() else x


class Net(nn.Module):
    """Tied, frozen, unused, rarely used, scalar, thin and sparse weights."""

    def __init__(self):
        super().__init__()
        self.first, self.blocks = nn.Linear(4, 7), nn.ModuleList(Block() for _ in range(3))
        self.words, self.last = nn.Embedding(3, 7), nn.Linear(7, 3)
        self.last.weight = self.words.weight
        self.table, self.scale = (
            nn.Embedding(toy.ROWS, 7, sparse=True),
            nn.Parameter(torch.ones(())),
        )
        self.thin = nn.Linear(7, 1)
        self.blocks[1].linear.requires_grad_(False)

    def reset_parameters(self):
        nn.init.ones_(self.scale)

    def forward(self, features):
        ids = features["id"]
        x = self.first(features["x"]) + self.words(ids % 3) + self.table(ids)
        for block in self.blocks:
            x = block(x, ids == 3)
        return self.last(x * self.thin(x).sigmoid()) * self.scale


def model_fn(features, labels, mode, model):
    logits, counts = model(features), features["id"] % 11 < 7  # some slices weigh nothing
    if mode == te.ModeKeys.PREDICT:
        return te.EstimatorSpec(mode, predictions=logits)
    loss = (F.cross_entropy(logits, labels, reduction="none") * counts).sum() / counts.sum()
    metrics = {"accuracy": te.metrics.accuracy(labels, logits.argmax(-1))}
    return te.EstimatorSpec(mode, loss=loss, loss_weight=counts.sum(), eval_metric_ops=metrics)


def optimizers(model):
    dense = [parameter for parameter in model.parameters() if parameter is not model.table.weight]
    adam = torch.optim.AdamW(dense, 0.01, eps=1e-4, weight_decay=0.1)
    return {"dense": adam, "table": te.optim.Ftrl([model.table.weight], 0.1)}


def batches():
    return toy.rows().batch(11)  # 11, 11 and 1


def job(folder, strategy=None, model=Net, **settings):
    own = {"optimizer": optimizers, "train_distribute": strategy, **settings}
    return toy.estimator(folder, None, own.pop("model_fn", model_fn), model, **own)


def everything(estimator):
    checkpoint = Checkpoint(estimator.latest_checkpoint())
    sections = checkpoint.index.tensors.items()
    return {(s, name): checkpoint.tensor(s, name) for s, names in sections for name in names}


class Unfreeze(te.Hook):
    def before_step(self, run):
        run.model.blocks[1].linear.requires_grad_(run.global_step >= 2)
        run.model.blocks[2].requires_grad_(run.global_step != 4)


SETTINGS = {
    "plain": ({}, 2e-5),
    "micro-batches, clipping and averages": (
        {"micro_batch_size": 3, "clip_grad_norm": 0.3, "ema_decay": 0.8},
        2e-5,
    ),
    "bf16": ({"precision": "bf16"}, 0.05),
    "fp16": ({"precision": "fp16"}, 0.02),
}


@pytest.mark.processes
@pytest.mark.parametrize(("settings", "tolerance"), SETTINGS.values(), ids=SETTINGS)
def test_three_shards_train_and_evaluate_as_one_process_does(tmp_path, settings, tolerance):
    def trained(name, strategy):
        estimator = job(tmp_path / name, strategy, save_checkpoints_steps=4, **settings)
        specs = te.TrainSpec(batches, hooks=[Unfreeze()], epochs=2), te.EvalSpec(batches)
        metrics, _ = te.train_and_evaluate(estimator, *specs)
        return metrics["loss"], everything(estimator)

    # Which steps overflow, and are skipped, depends on how the rows are split.
    other = toy.mirrored(3) if settings.get("precision") == "fp16" else None
    torch.testing.assert_close(
        trained("a", sharded(3)), trained("b", other), rtol=tolerance, atol=tolerance
    )


@pytest.mark.processes
def test_a_checkpoint_moves_between_strategies_and_a_resume_is_exact(tmp_path):
    settings = {"ema_decay": 0.5, "save_checkpoints_steps": 2}
    for step, strategy in enumerate([None, sharded(3), toy.mirrored(2), sharded(2), None], 1):
        moved = job(tmp_path / "a", strategy, **settings)
        moved.train(toy.endless, max_steps=2 * step)
        alone = job(tmp_path / "b", **settings).train(toy.endless, max_steps=2 * step)
    toy.assert_close(everything(moved), everything(alone), 2e-5)

    killed = job(tmp_path / "c", sharded(3), **settings)
    with pytest.raises(toy.Crash):
        killed.train(batches, [toy.At(3, toy.crash, rank=0)], epochs=2)
    whole = job(tmp_path / "d", sharded(3), **settings).train(batches, epochs=2)
    toy.assert_same_bits(everything(killed.train(batches, epochs=2)), everything(whole))
    assert (
        Checkpoint(whole.latest_checkpoint()).entries("model")["first.weight"]["slices"][2]["start"]
        == 6
    )


@pytest.mark.processes
@pytest.mark.parametrize("fast_paths", [True, False], ids=["shared memory", "gloo"])
def test_a_unit_of_several_megabytes_travels_whole(tmp_path, fast_paths):
    def trained(name, strategy):
        def wide():
            return nn.Sequential(nn.Linear(4, 1001), nn.Linear(1001, 1003), nn.Linear(1003, 3))

        settings = {"train_distribute": strategy, "fast_paths": fast_paths}
        estimator = toy.estimator(tmp_path / name, model=wide, **settings)
        return everything(estimator.train(toy.batches, steps=2))

    toy.assert_close(trained("a", sharded(3)), trained("b", None), 1e-5)


def on_meta():
    with torch.device("meta"):
        return Net()


@pytest.mark.processes
def test_a_model_on_the_meta_device_and_a_warm_start_begin_as_in_one_process(tmp_path):
    source = job(tmp_path / "source").train(batches)
    warm = te.WarmStartSettings(source.model_dir, "blocks.[01]|thin")

    def trained(name, strategy):
        estimator = job(tmp_path / name, strategy, on_meta, warm_start_from=warm).train(batches)
        return everything(estimator), torch.tensor([*map(list, estimator.predict(batches))])

    torch.testing.assert_close(trained("a", sharded(3)), trained("b", None), rtol=0, atol=1e-4)
    stored = te.load_variable(f"{tmp_path}/a/model.ckpt-0", "thin.weight")
    assert (stored == source.get_variable_value("thin.weight")).all()


@pytest.mark.processes
def test_a_ready_made_estimator_with_batch_norm_is_sharded_and_exported(tmp_path):
    def trained(name, strategy):
        ids = te.feature_column.categorical_column_with_identity("id", toy.ROWS)
        deep = [
            te.feature_column.numeric_column("x", 4),
            te.feature_column.embedding_column(ids, 2),
        ]
        config = te.RunConfig(random_seed=0, train_distribute=strategy, sync_batch_norm=True)
        estimator = te.DNNLinearCombinedClassifier(
            tmp_path / name,
            [ids],
            "Ftrl",
            deep,
            "Adagrad",
            [5, 4],
            n_classes=3,
            config=config,
            batch_norm=True,
        )
        export = estimator.train(batches, epochs=2).export_saved_model(tmp_path / f"{name}-export")
        return everything(estimator), te.export.load(export)({"x": toy.X, "id": toy.IDS})["logits"]

    torch.testing.assert_close(trained("a", sharded(2)), trained("b", None), rtol=0, atol=1e-5)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(4, 3) for _ in range(2))

    def forward(self, features):
        return self.experts[toy.rank() % 2](features["x"])


def penalized(features, labels, mode, model):
    penalty = sum(parameter.square().sum() for parameter in model.parameters())
    return te.EstimatorSpec(mode, loss=model_fn(features, labels, mode, model).loss + penalty)


def adafactor(model):
    return torch.optim.Adafactor(model.first.parameters())


class SummingSquares(torch.optim.SGD):
    def step(self):
        total = torch.zeros(1)
        for weight in self.param_groups[0]["params"]:
            total.add_(weight.grad.square().sum())


class KeepingAList(torch.optim.SGD):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            self.state[weight]["history"] = [weight.grad.clone()]


MISTAKES = {
    "KeepingAList cannot work": {"optimizer": lambda model: KeepingAList(model.first.parameters())},
    "SummingSquares cannot work": {
        "optimizer": lambda model: SummingSquares(model.first.parameters())
    },
    "Rank 0 has come to 'experts.0', but rank 1 to 'experts.1'": {
        "model": Branching,
        "optimizer": toy.sgd,
    },
    "outside that unit's forward": {"model_fn": penalized},
    "Adafactor cannot work on a part": {"optimizer": adafactor},
}


@pytest.mark.processes
@pytest.mark.parametrize("message", MISTAKES)
def test_what_cannot_be_sharded_is_refused(tmp_path, message):
    with pytest.raises(te.TorchestError, match=message):
        job(tmp_path, sharded(2), **MISTAKES[message]).train(batches)


@pytest.mark.processes
def test_an_error_with_a_sharded_tensor_on_one_replica_is_not_a_lost_connection(tmp_path, cluster):
    def run():
        mistake = toy.At(2, lambda run: run.model.first.weight + torch.ones(7, 4), rank=1)
        job(tmp_path / "run", FullyShardedStrategy(num_gpus=0)).train(toy.endless, [mistake])

    tasks = cluster(chief=1, worker=2).start_all(run)
    assert [task.wait() for task in tasks.values()] == [1, 1, 1]
    for task in tasks.values():
        assert "mixed torch.Tensor and DTensor" in task.stderr
        assert "lost a connection" not in task.stderr


@pytest.mark.processes
def test_a_replica_that_dies_while_a_hook_gathers_a_weight_is_named(tmp_path):
    def gather(run):
        if run.config.global_id_in_cluster == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        run.model.first.weight.full_tensor().sum().item()

    with pytest.raises(te.TorchestError, match="worker:1"):
        job(tmp_path, sharded(2)).train(toy.endless, [toy.At(2, gather)])


class Editing(te.Hook):
    def __init__(self, edit):
        self._edit = edit

    def before_update(self, run):
        self._edit(run.model.first)


LOST_EDITS = {
    "assigns to first.bias.data": lambda layer: setattr(layer.bias, "data", layer.bias.data / 2),
    "assigns to first.bias.grad.data": lambda layer: setattr(
        layer.bias.grad, "data", layer.bias.grad / 2
    ),
    "replaced or removed first.bias": lambda layer: setattr(
        layer, "bias", nn.Parameter(torch.ones(7))
    ),
}


@pytest.mark.processes
@pytest.mark.parametrize("message", LOST_EDITS)
def test_an_edit_that_torch_would_lose_is_refused(tmp_path, message):
    with pytest.raises(te.ModelFnError, match=message):
        job(tmp_path, sharded(2)).train(batches, [Editing(LOST_EDITS[message])])
    assert toy.saved_steps(tmp_path) in ([], [0])


@pytest.mark.processes
def test_without_units_all_weights_can_be_used_anywhere_and_compiled(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    together = job(tmp_path / "a", sharded(2, shard_modules=[]), model_fn=penalized, compile=True)
    alone = job(tmp_path / "b", model_fn=penalized)
    toy.assert_close(
        *(toy.weights(each.train(toy.batches, steps=1)) for each in (together, alone)), 1e-5
    )


class Leaking(nn.Module):
    """A unit that a gradient enters by another way than a plain output."""

    def __init__(self, way):
        super().__init__()
        self.linear, self.gain, self.way = nn.Linear(2, 2), nn.Parameter(torch.randn(2)), way

    def forward(self, x):
        y = self.linear(x)  # a view, for an input of three axes
        self.kept = (y * self.gain).square().mean()
        if self.way == "nothing is returned":
            return None
        return types.SimpleNamespace(y=y) if self.way == "in an object" else y


def leaky_model_fn(features, labels, mode, model):
    x, loss = model[0](features["x"].view(-1, 2, 2)), 0
    model[1](x)  # which the loss does not depend on
    for unit in model[1:]:
        y = unit(x)
        if unit.way == "changed in place":
            y += x
        elif unit.way == "in an object":
            y = y.y
        else:
            loss = loss + unit.kept
        x = x if y is None or unit.way == "the output is dropped" else y
    return te.EstimatorSpec(mode, loss=loss + F.cross_entropy(x.flatten(1), labels))


@pytest.mark.processes
@pytest.mark.parametrize(
    "way",
    [
        "changed in place",
        "in an object",
        "beside the output",
        "the output is dropped",
    ],
)
def test_a_gradient_may_enter_a_unit_by_any_way(tmp_path, way):
    def model():
        return nn.ModuleList([nn.Linear(2, 2), Leaking(way), Leaking(way)])

    def trained(name, strategy):
        own = job(tmp_path / name, strategy, model, model_fn=leaky_model_fn, optimizer=toy.sgd)
        return toy.weights(own.train(batches))

    toy.assert_close(trained("a", sharded(2)), trained("b", None), 1e-5)


@pytest.mark.processes
def test_a_unit_that_returns_nothing_for_a_loss_that_needs_it_is_refused(tmp_path):
    def model():
        return nn.ModuleList([nn.Linear(2, 2), *(Leaking("nothing is returned") for _ in "ab")])

    own = job(tmp_path, sharded(2), model, model_fn=leaky_model_fn, optimizer=toy.sgd)
    with pytest.raises(te.ModelFnError, match="unit '1', which returns None"):
        own.train(batches)


def names_of_units(model, selectors=None):
    names = {module: name for name, module in model.named_modules()}
    return [names[unit] for unit in choose_units(model, selectors)]


def test_units_are_repeated_blocks_that_share_no_weight():
    model = Net()
    assert names_of_units(model) == ["blocks.2", "blocks.1", "blocks.0"]
    for same in (Block, "Block", "blocks.*"):
        assert names_of_units(model, [same]) == names_of_units(model)
    assert names_of_units(model, ["blocks.0", "blocks.0.norm", "last"]) == [
        "blocks.0.norm",
        "blocks.0",
    ]
    model.blocks[0].norm = model.blocks[1].norm
    assert names_of_units(model) == ["blocks.2"]


@pytest.mark.parametrize(("name", "fix"), [("Blok", "Block"), ("blocks", r'write "blocks.\*"')])
def test_a_name_that_matches_no_unit_is_refused(tmp_path, name, fix):
    with pytest.raises(te.ConfigError, match=fix):
        job(tmp_path, sharded(1, shard_modules=name)).train(batches)


@pytest.mark.processes
@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_a_deep_copy_of_a_sharded_weight_does_not_keep_the_sockets_open(tmp_path):
    kept = []
    hook = toy.At(1, lambda run: kept.append(copy.deepcopy(run.model[0].weight)))
    job = toy.estimator(tmp_path / "first", train_distribute=sharded(2))
    job.train(toy.batches, steps=1)  # which starts what lasts as long as the process
    baseline = leaks.Baseline()
    toy.estimator(tmp_path / "job", train_distribute=sharded(2)).train(toy.batches, [hook], steps=1)
    assert len(kept) == 1
    assert [leak for leak in baseline.leaks() if "socket" in leak] == []
