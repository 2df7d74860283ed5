"""`verify` passes sound jobs, and each check fails, with the cause, on a job made to break it."""

import itertools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import torchest as te
from tests.support import toy
from torchest.verification.report import CHECKS

pytestmark = pytest.mark.processes

SPLITS = ("replicas", "micro_batches")


def eights():
    return toy.rows().shuffle().repeat().batch(8)


@pytest.fixture
def verify(tmp_path):
    """Runs only `checks`, on the toy job with the given changes."""

    def run(*checks, input_fn=eights, hooks=None, receiver=None, **job):
        skip = set(CHECKS) - set(checks or CHECKS)
        estimator = toy.estimator(tmp_path / "job", **job)
        return te.verify(
            estimator, input_fn, hooks=hooks, serving_input_receiver_fn=receiver, skip=skip
        )

    return run


def assert_found(report, status, checks, *words):
    for check in [checks] if isinstance(checks, str) else checks:
        finding = report.findings[check]
        assert finding.status == status, report
        assert all(word in finding.text for word in words), finding
    assert report.passed == bool(report) == (status != "FAIL"), report


def with_loss(loss_fn, **spec):
    def model_fn(features, labels, mode, model):
        return te.EstimatorSpec(mode, loss=loss_fn(model(features["x"]), labels), **spec)

    return model_fn


def predicting(predict):
    def model_fn(features, labels, mode, model):
        if mode == te.ModeKeys.PREDICT:
            return te.EstimatorSpec(mode, predictions={"score": predict(model(features["x"]))})
        return toy.model_fn(features, labels, mode, model)

    return model_fn


class Noisy(nn.Module):
    """Every kind of dropout, a layer that runs again in the backward pass, and Gaussian noise."""

    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(1, 8, num_layers=2, dropout=0.3, batch_first=True)
        self.attention = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.3, batch_first=True)
        self.out = nn.Sequential(nn.Dropout(0.5), nn.Linear(8, 3))

    def forward(self, x):
        states = self.rnn(x[..., None])[0]
        if not self.training:
            return self.out(states[:, -1])
        states = checkpoint(self.attention, states, use_reentrant=False)[:, -1]
        return self.out(states + 0.1 * torch.randn_like(states))


def test_a_sound_job_passes_and_its_folder_is_left_alone(tmp_path, capsys):
    estimator = toy.estimator(tmp_path / "job", 2, model=Noisy, save_checkpoints_steps=1)
    estimator.train(eights, steps=1)
    files = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    stopper = te.stop_if_no_decrease_hook(estimator, "loss", 1)

    report = te.verify(estimator, te.TrainSpec(eights, 1000, [stopper, te.StopAtStepHook(1)]))

    assert_found(report, "ok", CHECKS)
    assert capsys.readouterr().out == f"{report}\n"
    assert [line.split()[:2] for line in str(report).splitlines()] == [["ok", c] for c in CHECKS]
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == files


def test_input_from_an_unseeded_generator_is_named(verify):
    def input_fn():
        order = np.random.default_rng().permutation(toy.ROWS)
        return te.data.Dataset.from_tensor_slices(({"x": toy.X[order]}, toy.Y[order])).batch(8)

    report = verify("repeat", "resume", input_fn=input_fn)
    assert_found(report, "FAIL", "repeat", "step 1", "The input is unseeded")
    assert report.findings["resume"].status == "skip"


def test_ids_that_follow_the_order_of_a_set_are_found(verify):
    def input_fn():
        order = [int(word) for word in {str(row) for row in range(toy.ROWS)}]
        return te.data.Dataset.from_tensor_slices(({"x": toy.X[order]}, toy.Y[order])).batch(8)

    assert_found(verify("repeat", input_fn=input_fn), "FAIL", "repeat", "the order of a set")


def test_unseeded_weights_and_an_unseeded_model_fn_are_told_apart(verify):
    def model():
        net = toy.net()
        nn.init.constant_(net[0].bias, random.SystemRandom().random())
        return net

    assert_found(verify("repeat", model=model), "FAIL", "repeat", "'0.bias'", "model factory")
    shaken = with_loss(lambda z, y: F.cross_entropy(z * np.random.default_rng().random(), y))
    assert_found(verify("repeat", model_fn=shaken), "FAIL", "repeat", "the loss", "model_fn has")


def test_synchronized_batch_norm_passes_without_a_warning(verify):
    report = verify(
        *SPLITS, model=lambda: nn.Sequential(nn.BatchNorm1d(4), toy.net()), sync_batch_norm=True
    )
    assert report.findings["replicas"].status == "ok"
    assert report.warnings == ()


def test_averaged_weights_on_a_frozen_base_pass_every_check(verify):
    def model():
        base = nn.Sequential(nn.Linear(4, 300), nn.Linear(300, 300)).requires_grad_(False)
        return nn.Sequential(base, nn.Linear(300, 3))  # the base is large enough to be shared

    receiver = te.export.build_raw_serving_input_receiver_fn({"x": toy.X})
    report = verify(model=model, ema_decay=0.7, receiver=receiver)
    assert_found(report, "ok", CHECKS)


def test_batch_norm_is_named(verify):
    report = verify(*SPLITS, model=lambda: nn.Sequential(nn.BatchNorm1d(4), toy.net()))
    assert_found(report, "FAIL", SPLITS, "BatchNorm ('0')", "LayerNorm")
    assert report.warnings == ()


def test_a_loss_that_couples_rows_is_named_and_all_gather_mends_it(verify):
    def spread(gather):
        def loss(logits, labels):
            everyone = gather(logits)
            return F.cross_entropy(logits, labels) + torch.logsumexp(logits @ everyone.T, 1).mean()

        return with_loss(loss)

    report = verify(*SPLITS, model_fn=spread(lambda logits: logits))
    assert_found(report, "FAIL", SPLITS, "couples the rows", "all_gather")
    gathering = spread(lambda logits: te.distribute.get_replica_context().all_gather(logits, 0))
    assert_found(verify("replicas", model_fn=gathering), "ok", "replicas")


def test_gathered_rows_fail_in_micro_batches_only_if_the_job_has_them(verify):
    def loss(logits, labels):
        everyone = te.distribute.get_replica_context().all_gather(logits, 0)
        return F.cross_entropy(logits, labels) + torch.logsumexp(logits @ everyone.T, 1).mean()

    report = verify(*SPLITS, model_fn=with_loss(loss))
    assert_found(report, "ok", "replicas")
    assert_found(report, "skip", "micro_batches", "all_gather", "micro_batch_size unset")
    assert report.warnings == ()
    report = verify("micro_batches", model_fn=with_loss(loss), micro_batch_size=4)
    assert_found(report, "FAIL", "micro_batches", "all_gather", "micro_batch_size unset")


def test_a_missing_loss_weight_is_named_and_giving_it_mends_it(verify):
    def masked(weighted):
        def model_fn(features, labels, mode, model):
            weights = features["id"] + 1.0
            losses = F.cross_entropy(model(features["x"]), labels, reduction="none")
            loss = (losses * weights).sum() / weights.sum()
            return te.EstimatorSpec(
                mode, loss=loss, loss_weight=weights.sum() if weighted else None
            )

        return model_fn

    assert_found(verify(*SPLITS, model_fn=masked(False)), "FAIL", SPLITS, "loss_weight=")
    assert_found(verify(*SPLITS, model_fn=masked(True)), "ok", SPLITS)


def test_a_summed_loss_is_named(verify):
    summed = with_loss(lambda z, y: 0.5 * F.cross_entropy(z, y, reduction="sum"))
    report = verify("micro_batches", model_fn=summed)
    assert_found(report, "FAIL", "micro_batches", 'loss_reduction="sum"')


def test_unmasked_padding_is_named_when_each_replica_pads_for_itself(verify):
    def input_fn():
        rows = [(toy.X[: 1 + i], toy.Y[i]) for i in range(toy.ROWS)]

        def pad(rows):
            sequences, labels = zip(*rows, strict=True)
            padded = nn.utils.rnn.pad_sequence(sequences, batch_first=True)
            return {"x": padded.mean(1)}, torch.stack(labels)

        return DataLoader(rows, 8, collate_fn=pad)

    report = verify(*SPLITS, input_fn=input_fn)
    assert_found(report, "FAIL", "replicas", "padded", "Mask")
    assert report.findings["micro_batches"].status == "ok"


def test_a_model_fn_that_fixes_the_batch_size_fails_with_its_line(verify):
    fixed = with_loss(lambda logits, labels: F.cross_entropy(logits.view(8, 3), labels))
    report = verify("micro_batches", model_fn=fixed)
    assert_found(report, "FAIL", "micro_batches", "RuntimeError", "logits.view(8, 3)")


def test_what_the_promises_leave_out_is_skipped_with_the_reason(verify):
    def sharded(input_context):
        return toy.rows().shard(input_context.num_input_pipelines, 0).batch(4)

    mixed = with_loss(lambda z, y: F.cross_entropy(z * np.random.beta(1, 1), y))
    report = verify(*SPLITS, "export", input_fn=sharded, model_fn=mixed)
    assert_found(report, "skip", "replicas", "input_context")
    assert_found(report, "skip", "micro_batches", "draws random numbers")
    assert_found(report, "skip", "export", "cannot predict")


class Annealed(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.temperature = 2.0

    def forward(self, x):
        self.temperature *= 0.9
        return super().forward(x) / self.temperature


class Decay(te.Hook):
    scale = 1.0

    def after_step(self, run):
        self.scale *= 0.5
        run.optimizers["optimizer"].param_groups[0]["lr"] = 0.1 * self.scale


def test_state_outside_the_model_is_named(verify):
    assert_found(verify("resume", model=Annealed), "FAIL", "resume", "'model.temperature'")
    assert_found(verify("resume", hooks=[Decay()]), "FAIL", "resume", "'Decay.scale'", "state_dict")
    calls = itertools.count(1)
    warming = with_loss(lambda z, y: F.cross_entropy(z, y) * next(calls))
    assert_found(verify("resume", model_fn=warming), "FAIL", "resume", "state outside the model")


def test_input_with_a_generator_of_its_own_fails_to_resume(verify):
    def input_fn():
        generator = torch.Generator().manual_seed(0)

        def jitter(features, labels):
            return {"x": features["x"] + torch.rand(1, generator=generator)}, labels

        return eights().map(jitter)

    report = verify("repeat", "resume", input_fn=input_fn)
    assert_found(report, "FAIL", "resume", "The input keeps state")
    assert report.findings["repeat"].status == "ok"


@pytest.mark.parametrize(
    ("predict", "words"),
    [
        (lambda logits: F.dropout(logits), "training=model.training"),
        (lambda logits: logits if logits.sum() > 0 else -logits, "torch.where"),
        (lambda logits: logits - logits.mean(0), "by itself than in a batch"),
    ],
)
def test_an_export_that_would_differ_from_predict_is_found(verify, predict, words):
    assert_found(verify("export", model_fn=predicting(predict)), "FAIL", "export", words)


def test_a_receiver_that_refuses_the_jobs_own_batches_is_found(verify):
    def input_fn():
        return [({"x": toy.X[: 4 * n].view(4, n, 4)}, toy.Y[:4]) for n in (2, 3, 4)]

    def model_fn(features, labels, mode, model):
        return toy.model_fn({"x": features["x"].mean(1)}, labels, mode, model)

    fixed = te.export.build_raw_serving_input_receiver_fn(input_fn()[0][0])
    job = {"input_fn": input_fn, "model_fn": model_fn}
    assert_found(verify("export", receiver=fixed, **job), "FAIL", "export", "shape [2, 4]")
    assert_found(verify("export", **job), "ok", "export")


def test_a_job_that_does_not_run_fails_once_with_its_error(verify):
    report = verify(model_fn=with_loss(lambda logits, labels: logits.missing))
    assert_found(report, "FAIL", "repeat", "AttributeError", "logits.missing")
    assert [finding.status for finding in report.findings.values()][1:] == ["skip"] * 4


def test_a_plateau_on_the_best_metric_is_verified_with_the_eval_spec(tmp_path):
    def plateau(optimizer):
        return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max")

    estimator = toy.estimator(tmp_path, lr_scheduler=plateau)
    spec = te.EvalSpec(toy.batches, best_metric="accuracy", best_mode="max")
    report = te.verify(estimator, eights, spec, steps=2, skip=[*SPLITS, "export"])
    assert_found(report, "ok", ["repeat", "resume"])


@pytest.mark.parametrize("arguments", [{"steps": 1}, {"skip": ["replica"]}, {"eval_spec": eights}])
def test_a_bad_argument_is_refused_by_name(tmp_path, arguments):
    with pytest.raises(te.TorchestError, match=next(iter(arguments))):
        te.verify(toy.estimator(tmp_path), eights, **arguments)


def test_tensors_that_a_hook_loses_are_found_though_the_model_is_identical(verify):
    class Average(te.Hook):
        def begin(self, run):
            self.shadow = {"weight": run.model[0].weight.detach().clone()}

        def after_step(self, run):
            self.shadow["weight"].lerp_(run.model[0].weight.detach(), 0.1)

    assert_found(verify("resume", hooks=[Average()]), "FAIL", "resume", "Average.shadow.weight")


def test_weights_that_start_at_zero_do_not_hide_a_loss_that_couples_rows(verify):
    def model():
        layer = nn.Linear(4, 3, bias=False)
        nn.init.zeros_(layer.weight)
        return layer

    coupled = with_loss(lambda out, y: F.cross_entropy(out, y) + out.mean(0).square().sum())
    report = verify("micro_batches", model=model, model_fn=coupled)
    assert_found(report, "FAIL", "micro_batches", "couples the rows")


def test_random_draws_in_a_map_of_batches_are_blamed_on_the_input(verify):
    def noisy():
        return eights().map(lambda x, y: ({"x": x["x"] + torch.rand(x["x"].shape)}, y))

    assert_found(verify("replicas", input_fn=noisy), "FAIL", "replicas", "draws random numbers")


def test_a_wrong_loss_weight_and_a_penalty_in_a_sum_are_named(verify):
    def weighted(features, labels, mode, model):
        loss = F.cross_entropy(model(features["x"]), labels)
        return te.EstimatorSpec(mode, loss=loss, loss_weight=features["id"].sum() + 1)

    def penalized(features, labels, mode, model):
        loss = F.cross_entropy(model(features["x"]), labels, reduction="sum")
        penalty = model[0].weight.square().sum()
        return te.EstimatorSpec(mode, loss=loss + penalty, loss_reduction="sum")

    for model_fn, words in ((weighted, "Correct it"), (penalized, "weight_decay")):
        assert_found(verify("micro_batches", model_fn=model_fn), "FAIL", "micro_batches", words)


def test_a_squeeze_that_drops_the_axis_of_one_row_is_found(verify):
    report = verify("export", model_fn=predicting(lambda logits: logits.squeeze()))
    assert report.findings["export"].status == "FAIL", report


def unseeded_rows():
    return [({"x": toy.X * np.random.default_rng().random()}, toy.Y)]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"input_fn": toy.batches, "best_metric": "auc", "best_mode": "max"}, "accuracy, loss"),
        ({"input_fn": unseeded_rows}, "another result each time"),
    ],
)
def test_a_set_that_cannot_rank_checkpoints_is_named(tmp_path, arguments, words):
    sets = [te.EvalSpec(toy.batches, name="sound"), te.EvalSpec(name="faulty", **arguments)]
    report = te.verify(toy.estimator(tmp_path), eights, sets, steps=2, skip=CHECKS)
    assert_found(report, "FAIL", "evaluation", "'faulty'", words)
