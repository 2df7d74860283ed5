"""Whatever state a hand-written loop would carry is carried, saved and resumed."""

import functools
import math
import threading
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler

import torchest as te
from tests.support import toy

REPLICAS = [None, pytest.param(2, marks=pytest.mark.processes)]


class Rates(te.Hook):
    def __init__(self):
        self.seen = []

    def before_update(self, run):
        self.seen.append(run.optimizers["optimizer"].param_groups[0]["lr"])


def resumed_and_whole(tmp_path, hooks=list, steps=8, **job):
    """The weights of a job that crashes after step 5, and of one that does not."""
    broken = toy.estimator(tmp_path / "broken", save_checkpoints_steps=2, **job)
    with pytest.raises(toy.Crash):
        broken.train(toy.endless, [*hooks(), toy.At(5, toy.crash, 0)], max_steps=steps)
    whole = toy.estimator(tmp_path / "whole", **job)
    return [
        toy.weights(one.train(toy.endless, hooks(), max_steps=steps)) for one in (broken, whole)
    ]


SCHEDULES = {
    "cosine": lambda optimizer, total_steps: lr_scheduler.CosineAnnealingLR(optimizer, total_steps),
    "one_cycle": lambda optimizer, total_steps: lr_scheduler.OneCycleLR(optimizer, 1, total_steps),
    "linear": lambda optimizer, total_steps: lr_scheduler.LambdaLR(
        optimizer, lambda step: 1 - step / total_steps
    ),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_more_steps_go_on_where_the_longer_schedule_would_be(tmp_path, name):
    estimator, rates = toy.estimator(tmp_path, lr_scheduler=SCHEDULES[name]), Rates()
    estimator.train(toy.endless, max_steps=6).train(toy.endless, [rates], max_steps=12)

    optimizer, wanted = toy.sgd(toy.net()), []
    schedule = SCHEDULES[name](optimizer, 12)
    for _ in range(12):
        wanted.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        schedule.step()
    assert rates.seen == pytest.approx(wanted[6:])


def test_a_schedule_that_has_run_out_is_remarked_on(tmp_path, caplog):
    def spent(optimizer):
        return lr_scheduler.LambdaLR(optimizer, lambda step: max(0, 1 - step / 3))

    estimator = toy.estimator(tmp_path, lr_scheduler=spent).train(toy.endless, max_steps=3)
    assert caplog.text == ""
    estimator.train(toy.endless, max_steps=8)
    assert "learning rate was 0 at step 3 and is still 0 at step 8" in caplog.text


def with_backbone(frozen):
    norm = nn.BatchNorm1d(4).requires_grad_(not frozen).eval()
    return nn.Sequential(nn.Sequential(nn.Linear(4, 4), norm), toy.net())


def test_a_frozen_part_stays_in_eval_mode_through_evaluations(tmp_path, caplog):
    estimator = toy.estimator(tmp_path, model=lambda: with_backbone(True), save_checkpoints_steps=2)
    te.train_and_evaluate(estimator, te.TrainSpec(toy.endless, 6), te.EvalSpec(toy.batches))
    assert toy.weights(estimator)["0.1.num_batches_tracked"] == 0
    assert caplog.text == ""


def test_a_trainable_part_or_a_whole_model_in_eval_mode_trains(tmp_path, caplog):
    whole = toy.estimator(tmp_path / "a", model=lambda: with_backbone(False).eval())
    assert toy.weights(whole.train(toy.endless, steps=3))["0.1.num_batches_tracked"] == 3
    assert caplog.text == ""
    part = toy.estimator(tmp_path / "b", model=lambda: with_backbone(False))
    assert toy.weights(part.train(toy.endless, steps=3))["0.1.num_batches_tracked"] == 3
    assert "requires_grad_(False)" in caplog.text


def first_frozen():
    net = toy.net()
    net[0].requires_grad_(False)
    return net


@pytest.mark.parametrize("replicas", REPLICAS)
def test_a_layer_that_a_hook_thawed_and_added_is_resumed_exactly(tmp_path, replicas):
    def thaw(run):
        layer = run.model[0].requires_grad_(True)
        run.optimizers["optimizer"].add_param_group({"params": layer.parameters(), "lr": 0.01})

    resumed, whole = resumed_and_whole(
        tmp_path,
        lambda: [toy.At(3, thaw)],
        replicas=replicas,
        model=first_frozen,
        optimizer=lambda model: torch.optim.Adam(model[3].parameters()),
    )
    toy.assert_same_bits(resumed, whole)
    torch.manual_seed(0)
    assert not torch.equal(whole["0.weight"], toy.net()[0].weight)


def test_a_factory_that_was_edited_between_runs_has_its_way(tmp_path):
    before = toy.weights(toy.estimator(tmp_path).train(toy.endless, steps=2))
    after = toy.weights(toy.estimator(tmp_path, model=first_frozen).train(toy.endless, steps=2))
    assert torch.equal(before["0.weight"], after["0.weight"])
    assert not torch.equal(before["3.weight"], after["3.weight"])


def test_weights_that_a_hook_changes_after_an_evaluation_are_saved_and_evaluated(tmp_path):
    class Reset(te.Hook):
        def after_evaluate(self, run, metrics):
            run.model[3].weight.detach().zero_()

    estimator = toy.estimator(tmp_path)
    train_spec = te.TrainSpec(toy.endless, 4, [Reset()])
    result, _ = te.train_and_evaluate(estimator, train_spec, te.EvalSpec(toy.batches))
    assert not toy.weights(estimator)["3.weight"].any()
    assert result == estimator.evaluate(toy.batches)


def test_weights_that_a_hook_changes_too_late_are_remarked_on(tmp_path, caplog):
    class Late(te.Hook):
        def end(self, run):
            run.model[3].weight.detach().zero_()

    toy.estimator(tmp_path).train(toy.endless, [Late()], steps=1)
    assert "the change is not saved" in caplog.text


def test_a_plateau_follows_the_best_metric_and_is_refused_without_one(tmp_path):
    def model_fn(features, labels, mode, model, global_step):
        spec = toy.model_fn(features, labels, mode, model)
        spec.eval_metric_ops = {"score": te.metrics.mean(torch.tensor([min(global_step, 3)]))}
        return spec

    def plateau(optimizer):
        return lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=0)

    job = {"model_fn": model_fn, "lr_scheduler": plateau, "save_checkpoints_steps": 1}
    estimator, rates = toy.estimator(tmp_path, **job), Rates()
    train_spec = te.TrainSpec(toy.endless, 6, [rates])
    with pytest.raises(te.ConfigError, match="best_metric"):
        te.train_and_evaluate(estimator, train_spec, te.EvalSpec(toy.batches))
    with pytest.raises(te.ConfigError, match="best_metric"):
        estimator.train(toy.endless, steps=1)
    eval_spec = te.EvalSpec(toy.batches, best_metric="score", best_mode="max")
    te.train_and_evaluate(estimator, train_spec, eval_spec)
    assert rates.seen == pytest.approx([0.1, 0.1, 0.1, 0.1, 0.05, 0.025])


def test_a_channels_last_model_with_a_fused_optimizer_is_resumed_exactly(tmp_path):
    def model():
        layers = nn.Linear(4, 18), nn.Unflatten(1, (2, 3, 3)), nn.Conv2d(2, 3, 3), nn.Flatten()
        return nn.Sequential(*layers).to(memory_format=torch.channels_last)

    def adam(model):
        return torch.optim.Adam(model.parameters(), 0.05, fused=True)

    toy.assert_same_bits(*resumed_and_whole(tmp_path, model=model, optimizer=adam))


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.arange(100, 106, dtype=torch.uint8).view(torch.float8_e8m0fnu),
        lambda: torch.arange(6, dtype=torch.uint8).view(torch.float4_e2m1fn_x2),
        lambda: torch.eye(3).to_sparse(),
        lambda: torch.eye(3).to_sparse_csr(),
    ],
)
def test_an_unusual_buffer_comes_back_as_it_was(tmp_path, make):
    def model():
        net = toy.net()
        net.register_buffer("odd", make())
        return net

    estimator = toy.estimator(tmp_path, model=model).train(toy.endless, steps=1)
    found, wanted = estimator.train(toy.endless, steps=1).load_model().odd, make()
    assert (found.dtype, found.layout) == (wanted.dtype, wanted.layout)
    assert torch.equal(found.to_dense().view(torch.uint8), wanted.to_dense().view(torch.uint8))


@pytest.mark.processes
@pytest.mark.parametrize("replicas", [None, 2, "parameter servers"])
@pytest.mark.parametrize("saves", [1, None])
def test_weights_that_turn_nan_under_a_finite_loss_are_never_saved(tmp_path, replicas, saves):
    def model_fn(features, labels, mode, model, global_step):
        loss = F.cross_entropy(model(features["x"]), labels)
        kink = (model[3].bias * 0).sum().sqrt() if global_step == 2 else 0
        return te.EstimatorSpec(mode, loss=loss + kink)

    job = {"replicas": replicas}
    if replicas == "parameter servers":
        job = {"train_distribute": te.distribute.ParameterServerStrategy(1, 1)}
    estimator = toy.estimator(
        tmp_path, model_fn=model_fn, save_checkpoints_steps=saves, keep_checkpoint_max=1, **job
    )
    with pytest.raises(te.TorchestError, match=r"3\.bias"):
        estimator.train(toy.endless, max_steps=3)
    if saves:
        assert max(toy.saved_steps(tmp_path)) < 3
        assert all(weight.isfinite().all() for weight in toy.weights(estimator).values())


def test_a_changed_path_in_params_is_named(tmp_path, caplog):
    for name in ("a.csv", "a.csv", "b.csv"):
        assert caplog.text == ""
        toy.estimator(tmp_path, params={"data": Path(name)}).train(toy.endless, steps=1)
    assert caplog.messages[0].endswith(": data.")


def test_jobs_in_two_threads_are_warned_once_that_they_share_their_seed(tmp_path, caplog):
    both = threading.Barrier(2, timeout=60)

    def train(name):
        toy.estimator(tmp_path / name).train(toy.endless, [toy.At(1, lambda _: both.wait())], 2)

    threads = [threading.Thread(target=train, args=[name]) for name in "ab"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert ["a process of its own" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize(
    ("environ", "words"),
    [
        ({"WORLD_SIZE": "2"}, "RANK is unset"),
        ({"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "2"}, "machine"),
        ({"PET_NNODES": "2:2"}, "torchrun"),
    ],
)
def test_half_a_launchers_variables_are_refused_at_once(tmp_path, monkeypatch, environ, words):
    for name, value in environ.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(te.ConfigError, match=words):
        toy.estimator(tmp_path).train(toy.endless, steps=1)


def test_summaries_take_a_metric_and_near_constant_values(tmp_path):
    def model_fn(features, labels, mode, model):
        te.summary.scalar("accuracy", te.metrics.accuracy([0, 1, 1, 1], [0, 1, 0, 1]))
        te.summary.histogram("flat", torch.tensor([1, 1 + 1e-15], dtype=torch.float64))
        return toy.model_fn(features, labels, mode, model)

    toy.estimator(tmp_path, model_fn=model_fn).train(toy.endless, steps=1)
    assert toy.curves(tmp_path)["accuracy"] == [(1, 0.75)]
    assert toy.events(tmp_path).Histograms("flat")[0].histogram_value.num == 2


def test_a_compiled_model_fn_records_histograms(tmp_path, monkeypatch):
    def model_fn(features, labels, mode, model):
        te.summary.histogram("x", features["x"])
        return toy.model_fn(features, labels, mode, model)

    # Dynamo traces model_fn under any backend, and this one needs no C++ compiler.
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    toy.estimator(tmp_path, model_fn=model_fn, compile=True).train(toy.batches, steps=2)
    [recorded] = toy.events(tmp_path).Histograms("x")
    assert recorded.histogram_value.sum == pytest.approx(toy.X[:5].sum().item())


class Average(te.Hook):
    """Builds its state in `begin`, which runs again after the state is restored."""

    def __init__(self, declared):
        if declared:
            self.weight = None

    def begin(self, run):
        self.weight = run.model[0].weight.detach().clone()

    def after_step(self, run):
        self.weight.lerp_(run.model[0].weight.detach(), 0.1)

    def state_dict(self):
        return {"weight": self.weight}

    def load_state_dict(self, state):
        if self.weight is None:
            self.weight = state["weight"]
        self.weight.copy_(state["weight"])


@pytest.mark.parametrize("declared", [True, False])
def test_tensors_that_a_hook_builds_in_begin_are_resumed(tmp_path, caplog, declared):
    toy.estimator(tmp_path / "whole").train(toy.endless, [whole := Average(declared)], steps=8)
    estimator = toy.estimator(tmp_path / "cut", save_checkpoints_steps=4)
    with pytest.raises(toy.Crash):
        estimator.train(toy.endless, [Average(declared), toy.At(6, toy.crash)], steps=8)
    estimator.train(toy.endless, [resumed := Average(declared)], steps=8)
    assert torch.equal(resumed.weight, whole.weight)
    assert not caplog.text


def test_a_begin_that_resets_a_restored_number_is_named_only_in_an_interrupted_call(
    tmp_path, caplog
):
    class Count(te.Hook):
        def begin(self, run):
            self.steps = 0

        def after_step(self, run):
            self.steps += 1

        def state_dict(self):
            return {"steps": self.steps}

        def load_state_dict(self, state):
            self.steps = state["steps"]

    estimator = toy.estimator(tmp_path, save_checkpoints_steps=2)
    estimator.train(toy.endless, [Count()], steps=2)
    with pytest.raises(toy.Crash):
        estimator.train(toy.endless, [Count(), toy.At(5, toy.crash)], steps=4)
    assert not caplog.text
    estimator.train(toy.endless, [Count()], steps=4)
    assert "Count.begin has changed state['steps']" in caplog.text


@pytest.mark.parametrize("before", [None, lambda optimizer: lr_scheduler.StepLR(optimizer, 2)])
def test_a_new_scheduler_that_takes_total_steps_counts_from_step_0(tmp_path, caplog, before):
    def cosine(optimizer, total_steps):
        return lr_scheduler.CosineAnnealingLR(optimizer, total_steps)

    toy.estimator(tmp_path, lr_scheduler=before).train(toy.endless, max_steps=8)
    toy.estimator(tmp_path, lr_scheduler=cosine).train(
        toy.endless, [rates := Rates()], max_steps=12
    )
    wanted = [0.05 * (1 + math.cos(math.pi * step / 12)) for step in range(8, 12)]
    assert rates.seen == pytest.approx(wanted)
    assert not caplog.text


def test_any_other_new_scheduler_starts_now_and_says_so(tmp_path, caplog):
    def halving(optimizer):
        return lr_scheduler.ExponentialLR(optimizer, 0.5)

    toy.estimator(tmp_path).train(toy.endless, max_steps=7)
    toy.estimator(tmp_path, lr_scheduler=halving).train(toy.endless, [rates := Rates()], steps=2)
    assert rates.seen == pytest.approx([0.1, 0.05])
    assert "without this ExponentialLR, so its schedule starts at step 7" in caplog.text


def test_predictions_that_do_not_line_up_with_the_rows_are_named(tmp_path, caplog):
    def model_fn(features, labels, mode, model):
        logits = model(features["x"]).squeeze()
        return te.EstimatorSpec(mode, predictions=logits, loss=logits.sum())

    estimator = toy.estimator(tmp_path, model_fn=model_fn).train(toy.batches, steps=1)
    list(estimator.predict([{"x": toy.X[:2]}]))
    assert not caplog.text
    list(estimator.predict([{"x": toy.X[:2]}, {"x": toy.X[:1]}, {"x": toy.X[:1]}]))
    assert caplog.text.count("3 predictions for a batch of 1 row") == 1
