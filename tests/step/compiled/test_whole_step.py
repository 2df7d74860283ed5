"""`compile=True` on the CPU, against the same job without it."""

import gc
import logging
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import torchest as te
from tests.canned.test_manual_backward import generated_job
from tests.support import toy
from torchest import feature_column as fc
from torchest.optim.adagrad import Adagrad


def loss_fn(features, labels, mode, model):
    return te.EstimatorSpec(mode, loss=F.cross_entropy(model(features["x"]), labels))


def even():
    return toy.rows().shuffle().repeat().batch(5)


class Seen(te.Hook):
    def __init__(self):
        self.steps = []

    def after_step(self, run):
        gradients = [
            p.grad.to_dense().clone() for p in run.model.parameters() if p.grad is not None
        ]
        self.steps.append((run.loss, gradients))


def compare(folder, model_fn=loss_fn, batches=even, hooks=lambda: [], steps=5, **arguments):
    """Trains with `compile` and on the plain path, and compares all that a job leaves."""

    def trained(name, **settings):
        estimator = toy.estimator(folder / name, None, model_fn, **arguments, **settings)
        estimator.train(batches, [*hooks(), seen := Seen()], steps)
        return dict(toy.weights(estimator)), seen.steps

    compiled, plain = trained("a", compile=True), trained("b", fast_paths=False)
    torch.testing.assert_close(compiled, plain, rtol=1e-4, atol=1e-5)


def grouped(model):
    first, *rest = model.parameters()
    return optim.AdamW([{"params": [first], "lr": 0.1, "weight_decay": 0}, {"params": rest[1:]}])


OPTIMIZERS = {
    "SGD": lambda model: optim.SGD(model.parameters(), 0.1, weight_decay=0.1, maximize=True),
    "momentum": toy.sgd,
    "nesterov": lambda model: optim.SGD(model.parameters(), 0.1, 0.8, nesterov=True),
    "Adam": lambda model: optim.Adam(model.parameters(), 0.01, weight_decay=0.1, maximize=True),
    "groups": grouped,
    "Adagrad": lambda model: Adagrad(model.parameters(), 0.1),
    "Ftrl": lambda model: te.optim.Ftrl(model.parameters(), 0.5, -0.5, 0.1, 0.01, 0.1, 0.1, 0.1),
}
UNKNOWN = {
    "RMSprop": lambda model: optim.RMSprop(model.parameters()),
    "amsgrad": lambda model: optim.Adam(model.parameters(), amsgrad=True),
    "dampening": lambda model: optim.SGD(model.parameters(), 0.1, 0.8, 0.5),
    "shared": lambda model: {"a": toy.sgd(model), "b": toy.sgd(model)},
}


@pytest.mark.parametrize("name", {**OPTIMIZERS, **UNKNOWN})
def test_each_optimizer_makes_its_own_updates_under_a_schedule(tmp_path, interpreted, ways, name):
    def schedule(optimizer):
        return optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))

    optimizer = {**OPTIMIZERS, **UNKNOWN}[name]
    compare(tmp_path, optimizer=optimizer, lr_scheduler=schedule, clip_grad_norm=0.5)
    assert ways[:5] == ["whole" if name in OPTIMIZERS else "joint"] * 5


class Tables(nn.Module):
    def __init__(self, rows=30):
        super().__init__()
        self.words = nn.Embedding(rows, 3, padding_idx=2, sparse=True)
        self.bags = nn.EmbeddingBag(30, 3, sparse=True, padding_idx=4, include_last_offset=True)
        self.norm, self.unused = nn.BatchNorm1d(3), nn.Linear(1, 1)
        self.first, self.second = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(3))
        with torch.no_grad():
            self.words.weight[2] = 1

    def forward(self, ids):
        found = self.words(ids % 7)
        found += self.words(torch.stack([ids, ids % 3], 1)).sum(1)
        found = found + self.bags(ids.repeat(2) % 6, torch.tensor([0, 0, 3, 4, 8, 10]))
        return self.norm(found) * (self.first + self.second)


def of_ids(features, labels, mode, model):
    return te.EstimatorSpec(mode, loss=F.cross_entropy(model(features["id"]), labels))


@pytest.mark.parametrize(
    ("optimizer", "rows", "way"),
    [("Adagrad", 30, "whole"), ("Ftrl", 30, "whole"), ("Ftrl", 100_000, "joint")],
)
def test_sparse_tables_buffers_and_unused_layers(tmp_path, interpreted, ways, optimizer, rows, way):
    settings = {"optimizer": OPTIMIZERS[optimizer], "clip_grad_norm": 0.5}
    compare(tmp_path, of_ids, model=lambda: Tables(rows), **settings)
    assert ways[:5] == [way] * 5


def test_generated_code_learns_the_same_and_resumes_exactly(tmp_path, ways):
    def optimizers(model):
        tables = [model.words.weight, model.bags.weight]
        dense = [model.first, model.second, *model.norm.parameters()]
        return {"tables": te.optim.Ftrl(tables, 0.5), "dense": optim.Adam(dense, 0.01)}

    arguments = {"model": Tables, "optimizer": optimizers}
    compare(tmp_path, of_ids, **arguments)
    job = toy.estimator(
        tmp_path / "c", None, of_ids, compile=True, save_checkpoints_steps=2, **arguments
    )
    with pytest.raises(toy.Crash):
        job.train(even, [toy.At(3, toy.crash)], max_steps=5)
    expected = toy.estimator(tmp_path / "a", None, of_ids, **arguments)
    toy.assert_same_bits(toy.weights(job.train(even, max_steps=5)), toy.weights(expected))
    assert ways == ["whole"] * 5 + ["usual"] * 5 + ["whole"] * 6
    with pytest.raises(IndexError, match="out of range"):
        job.train([({"id": toy.IDS[:5] - 7}, toy.Y[:5])])


class Negate(te.Hook):
    def before_update(self, run):
        run.model[0].weight.grad.neg_()


def at_2(action):
    return lambda: [toy.At(2, action)]


def watch_optimizer(run):
    run.optimizers["optimizer"].register_step_pre_hook(lambda *_: Negate().before_update(run))


HOOKS = {
    "before_update": (lambda: [Negate()], "joint", "joint"),
    "optimizer hook": (at_2(watch_optimizer), "whole", "joint"),
    "gradient hook": (
        at_2(lambda run: run.model[0].bias.register_hook(torch.neg)),
        "whole",
        "usual",
    ),
    "freezing": (at_2(lambda run: run.model[0].requires_grad_(False)), "whole", "whole"),
    "reset": (at_2(lambda run: run.optimizers["optimizer"].state.clear()), "whole", "whole"),
    "no momentum": (
        at_2(lambda run: run.optimizers["optimizer"].param_groups[0].update(momentum=0)),
        "whole",
        "whole",
    ),
}


@pytest.mark.parametrize(("hooks", "before", "after"), HOOKS.values(), ids=HOOKS)
def test_what_a_hook_does_takes_effect(tmp_path, interpreted, ways, hooks, before, after):
    compare(tmp_path, hooks=hooks)
    assert ways[:5] == [before] * 2 + [after] * 3


def test_python_in_model_fn_keeps_its_meaning(tmp_path, interpreted, ways):
    def model_fn(features, labels, mode, model):
        model.losses.append(loss_fn(features, labels, mode, model).loss * model.factor)
        return te.EstimatorSpec(mode, loss=model.losses[0])

    class Anneal(te.Hook):
        def before_step(self, run):
            run.model.losses, run.model.factor = [], 1 + (run.global_step > 2)

        def after_step(self, run):
            assert [loss.item() for loss in run.model.losses] == [pytest.approx(run.loss)]

    compare(tmp_path, model_fn, hooks=lambda: [Anneal()])
    assert ways[:5] == ["whole"] * 5


def test_a_loss_of_weight_0_teaches_nothing(tmp_path, interpreted, ways):
    def model_fn(features, labels, mode, model):
        losses, kept = F.cross_entropy(model(features["x"]), labels, reduction="none"), labels == 9
        return te.EstimatorSpec(
            mode, loss=(losses * kept).sum() / kept.sum(), loss_weight=kept.sum()
        )

    compare(tmp_path, model_fn)
    assert ways[:5] == ["joint"] * 5


def test_summaries_and_metrics_come_from_the_one_graph(tmp_path, interpreted, ways):
    def model_fn(features, labels, mode, model):
        logits = model(features["x"])
        scores = logits.softmax(-1)[:, 0].detach()
        te.summary.scalar("auc", te.metrics.auc(labels == 0, scores))
        if te.summary.is_recording():
            te.summary.scalar("bias", model[0].bias[0])
        scores.zero_()
        return toy.model_fn(features, labels, mode, model)

    compare(tmp_path, model_fn, save_summary_steps=2)
    compiled, plain = toy.curves(tmp_path / "a"), toy.curves(tmp_path / "b")
    for tag in ("auc", "bias"):
        assert [step for step, _ in compiled[tag]] == [1, 3, 5]
        torch.testing.assert_close(compiled[tag], plain[tag], equal_nan=True, rtol=1e-4, atol=1e-5)
    assert ways[:5] == ["whole"] * 5


def reads_a_value(features, labels, mode, model):
    spec = loss_fn(features, labels, mode, model)
    return spec if spec.loss > 0 else None


def counts_steps(features, labels, mode, model, global_step):
    return te.EstimatorSpec(mode, loss=loss_fn(features, labels, mode, model).loss * global_step)


@pytest.mark.parametrize(
    ("model_fn", "reason"), [(reads_a_value, "not one graph"), (counts_steps, "global_step")]
)
def test_a_step_that_is_no_graph_runs_as_usual_and_says_why_once(
    tmp_path, interpreted, ways, caplog, model_fn, reason
):
    caplog.set_level(logging.INFO, "torchest")
    compare(tmp_path, model_fn)
    (line,) = [text for text in caplog.messages if "one function" in text]
    assert reason in line
    assert set(ways) == {"usual"}


def test_shapes_that_keep_changing_get_a_warning_about_resumes(tmp_path, interpreted, ways, caplog):
    batches = [({"x": toy.X[:rows]}, toy.Y[:rows]) for rows in range(2, 9)]
    compare(tmp_path, batches=batches, steps=7)
    assert ways[:7] == ["whole"] * 4 + ["usual"] * 3
    assert caplog.text.count("a resumed run may differ") == 1


def test_a_nan_loss_is_not_applied(tmp_path, interpreted):
    batches, kept = toy.plain_batches()[:2], {}
    batches[1][0]["x"] = batches[1][0]["x"] * torch.nan

    def keep(run):
        kept.update(model=run.model, copy={k: v.clone() for k, v in run.model.state_dict().items()})

    with pytest.raises(te.NanLossDuringTrainingError, match="nan in step 2"):
        toy.estimator(tmp_path, None, loss_fn, compile=True).train(batches, [toy.At(1, keep)])
    toy.assert_same_bits(kept["model"].state_dict(), kept["copy"])


def test_a_layer_outside_the_model_is_still_refused(tmp_path, interpreted):
    stray = nn.Linear(3, 3)

    def model_fn(features, labels, mode, model):
        return te.EstimatorSpec(mode, loss=stray(model(features["x"])).mean())

    with pytest.raises(te.ModelFnError, match="does not own"):
        toy.estimator(tmp_path, None, model_fn, compile=True).train(even, steps=1)


def test_many_jobs_in_one_process_are_each_compiled_and_then_freed(tmp_path, interpreted, ways):
    weights = []
    for number in range(10):
        estimator = toy.estimator(
            tmp_path / str(number), None, te.supervised(F.mse_loss), compile=True
        )
        look = toy.At(1, lambda run: weights.append(weakref.ref(run.model[0].weight)))
        estimator.train([(toy.X, toy.X[:, :3])], [look])
    gc.collect()
    assert ways == ["whole"] * 10
    assert not any(weight() is not None for weight in weights[:-1])


def wide_and_deep(folder, seed, **settings):
    rng, word = random.Random(seed), fc.categorical_column_with_identity("id", toy.ROWS)
    other = fc.bucketized_column(fc.numeric_column("id"), [3, 11])
    deep = [fc.numeric_column("x", 4), fc.embedding_column(word, 2), fc.indicator_column(other)]
    return te.DNNLinearCombinedClassifier(
        folder,
        [word, fc.crossed_column(["id", word], 7)],
        dnn_feature_columns=deep + [fc.embedding_column(other, 2)] * (seed % 2),
        dnn_optimizer={"type": "Adagrad", "lr": 0.1},
        dnn_hidden_units=[5],
        dnn_activation_fn=rng.choice(["relu", "tanh", lambda values: values.sin()]),
        n_classes=3,
        batch_norm=seed == 1,
        config=te.RunConfig(random_seed=0, **settings),
    )


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_a_ready_made_estimator_is_one_function(tmp_path, interpreted, ways, seed):
    def trained(name, **settings):
        return toy.weights(wide_and_deep(tmp_path / name, seed, **settings).train(toy.batches))

    toy.assert_close(trained("a", compile=True), trained("b", fast_paths=False), 1e-5)
    assert ways[:5] == ["whole"] * 5


def test_ragged_features_take_the_hand_written_way(tmp_path, interpreted, caplog):
    def trained(name, **settings):
        estimator, batches = generated_job(1, tmp_path / name, **settings)
        return toy.weights(estimator.train(batches))

    toy.assert_close(trained("a", compile=True), trained("b", fast_paths=False), 1e-5)
    assert "may differ" not in caplog.text


def test_a_ready_made_estimator_still_names_a_bad_label(tmp_path, interpreted):
    with pytest.raises(te.InputError, match="labels must be from 0 to 2, but one is 3"):
        wide_and_deep(tmp_path, 0, compile=True).train([({"x": toy.X, "id": toy.IDS}, toy.Y + 1)])
