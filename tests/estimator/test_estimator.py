import functools
import logging

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import torchest as te
from tests.support import toy


def by_hand(epochs, optimizer=toy.sgd, scheduler=None, per_epoch=False):
    torch.manual_seed(0)
    model = toy.net()
    optimizer = optimizer(model)
    scheduler = scheduler and scheduler(optimizer)
    for _ in range(epochs):
        for features, labels in toy.plain_batches():
            optimizer.zero_grad()
            F.cross_entropy(model(features["x"]), labels).backward()
            optimizer.step()
            if scheduler and not per_epoch:
                scheduler.step()
        if scheduler and per_epoch:
            scheduler.step()
    return model


@pytest.mark.parametrize("batches", [toy.batches, toy.plain_batches(), lambda: iter(toy.batches())])
def test_one_process_has_the_very_weights_of_a_hand_written_loop(tmp_path, batches):
    estimator = toy.estimator(tmp_path).train(batches, epochs=3)
    toy.assert_same_bits(toy.weights(estimator), by_hand(3).state_dict())
    assert type(estimator.load_model()) is nn.Sequential


@pytest.mark.parametrize("interval", ["step", "epoch"])
def test_schedulers_step_at_their_interval(tmp_path, interval):
    def scheduler(optimizer):
        return lr_scheduler.MultiStepLR(optimizer, [1, 2, 7], 0.5)

    estimator = toy.estimator(tmp_path, lr_scheduler=scheduler, lr_scheduler_interval=interval)
    expected = by_hand(3, scheduler=scheduler, per_epoch=interval == "epoch")
    toy.assert_same_bits(toy.weights(estimator.train(toy.batches, epochs=3)), expected.state_dict())


@pytest.mark.parametrize(("limits", "total"), [({"epochs": 3}, 15), ({"max_steps": 4}, 4)])
def test_a_scheduler_is_told_how_long_training_will_be(tmp_path, limits, total):
    told = []
    estimator = toy.estimator(tmp_path, lr_scheduler=lambda total_steps: told.append(total_steps))
    estimator.train(toy.batches, **limits)
    assert told == [total]


def test_supervised_trains_evaluates_and_predicts_from_a_data_loader(tmp_path):
    model_fn = te.supervised(F.cross_entropy, metrics={"accuracy": te.metrics.accuracy})
    loader = DataLoader(TensorDataset(toy.X, toy.Y), batch_size=5)
    estimator = toy.estimator(tmp_path, model_fn=model_fn).train(loader, epochs=2)
    logits = by_hand(2)(toy.X).detach()
    assert estimator.evaluate(loader) == pytest.approx(
        {
            "accuracy": (logits.argmax(1) == toy.Y).double().mean().item(),
            "loss": F.cross_entropy(logits, toy.Y).item(),
            "global_step": 10,
        }
    )
    features_alone = DataLoader(TensorDataset(toy.X), batch_size=7)
    np.testing.assert_allclose(list(estimator.predict(features_alone)), logits, atol=1e-6)


def test_predictions_may_be_strings_and_do_not_leak_no_grad(tmp_path):
    def model_fn(features, labels, mode, model):
        if mode != te.ModeKeys.PREDICT:
            return toy.model_fn(features, labels, mode, model)
        return te.EstimatorSpec(mode, {"name": [f"row {i}" for i in features["id"]]})

    estimator = toy.estimator(tmp_path, model_fn=model_fn).train(toy.batches)
    for number, prediction in enumerate(estimator.predict(toy.batches)):
        assert prediction == {"name": f"row {number}"}
        assert torch.is_grad_enabled()
    assert number == toy.ROWS - 1


def test_predict_loads_the_model_once_per_checkpoint(tmp_path):
    builds = []
    estimator = toy.estimator(tmp_path, model=lambda: builds.append(1) or toy.net())
    estimator.train(toy.batches)
    builds.clear()
    first = [next(estimator.predict(toy.batches))["logits"] for _ in range(100)][-1]
    assert len(builds) == 1
    estimator.train(toy.batches)
    builds.clear()
    second = [next(estimator.predict(toy.batches))["logits"] for _ in range(3)][-1]
    assert len(builds) == 1
    assert not np.allclose(first, second)


def test_the_library_sets_the_mode_and_autocast_and_leaves_the_callers_generator_alone(tmp_path):
    seen = set()

    def model_fn(features, labels, mode, model):
        seen.add((mode.name, model.training, torch.is_grad_enabled(), model(features["x"]).dtype))
        return toy.model_fn(features, labels, mode, model)

    estimator = toy.estimator(
        tmp_path, model_fn=model_fn, precision="bf16", save_checkpoints_steps=2
    )
    before = torch.get_rng_state()
    te.train_and_evaluate(estimator, te.TrainSpec(toy.batches), te.EvalSpec(toy.batches))
    list(estimator.predict(toy.batches))
    assert torch.equal(torch.get_rng_state(), before)
    bf16 = torch.bfloat16
    assert seen == {
        ("TRAIN", True, True, bf16),
        ("EVAL", False, False, bf16),
        ("PREDICT", False, False, bf16),
    }


def test_fp16_scales_the_loss_and_hooks_see_true_gradients(tmp_path):
    class Norms(te.Hook):
        def __init__(self):
            self.seen = []

        def before_update(self, run):
            self.seen.append(run.model[0].weight.grad.norm().item())

    full, half = Norms(), Norms()
    toy.estimator(tmp_path / "a").train(toy.batches, [full])
    toy.estimator(tmp_path / "b", precision="fp16").train(toy.batches, [half])
    assert half.seen == pytest.approx(full.seen, rel=0.02)
    assert half.seen != full.seen


def test_summaries_of_every_kind_reach_tensorboard_on_their_steps(tmp_path):
    def model_fn(features, labels, mode, model):
        te.summary.scalar("rows", len(labels))
        te.summary.histogram("x", features["x"])
        te.summary.image("picture", torch.rand(2, 3, 4, 5))
        te.summary.text("note", "héllo")
        return toy.model_fn(features, labels, mode, model)

    toy.estimator(tmp_path, model_fn=model_fn, save_summary_steps=4).train(toy.batches)
    reader = EventAccumulator(str(tmp_path), {"histograms": 0}).Reload()
    assert [(e.step, e.value) for e in reader.Scalars("rows")] == [(1, 5), (5, 3)]
    assert reader.Scalars("learning_rate")[0].value == pytest.approx(0.1)
    assert reader.Histograms("x")[0].histogram_value.sum == pytest.approx(toy.X[:5].sum().item())
    picture = reader.Images("picture/1")[0]
    assert (picture.height, picture.width, picture.encoded_image_string[1:4]) == (4, 5, b"PNG")
    assert reader.Tensors("note")[0].tensor_proto.string_val == ["héllo".encode()]
    assert len(list(tmp_path.glob("events.*"))) == 1


def test_a_changed_setting_is_named_and_takes_effect_down_its_schedule(tmp_path, caplog):
    rates = []

    def train(lr):
        toy.estimator(
            tmp_path,
            params={"lr": lr, "same": [1, 2]},
            optimizer=lambda model, params: torch.optim.SGD(model.parameters(), params["lr"]),
            lr_scheduler=lambda optimizer: lr_scheduler.StepLR(optimizer, 2, 0.5),
        ).train(toy.endless, [Rates()], steps=3)

    class Rates(te.Hook):
        def before_step(self, run):
            rates.append(run.optimizers["optimizer"].param_groups[0]["lr"])

    train(0.8)
    assert "params differ" not in caplog.text
    train(0.08)
    assert caplog.text.rstrip().endswith("model.ckpt-3: lr.")
    assert rates == pytest.approx([0.8, 0.8, 0.4, 0.04, 0.02, 0.02])


def test_ending_below_max_steps_warns_and_being_there_already_is_logged(tmp_path, caplog):
    caplog.set_level(logging.INFO, "torchest")
    estimator = toy.estimator(tmp_path).train(toy.batches, max_steps=8)
    assert "ended at step 5, below max_steps=8" in caplog.text
    estimator.train(toy.batches, max_steps=12, epochs=None).train(toy.batches, max_steps=12)
    assert "Nothing to train" in caplog.text
    assert estimator.get_variable_value("global_step") == 12
    estimator.train(toy.batches, steps=9).train([])
    assert "ended at step 17, below step 21" in caplog.text
    assert "The input has no batch" in caplog.text


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"save_checkpoints_epochs": 2}, [0, 10, 20, 25]),
        ({"save_checkpoints_secs": 1e-9}, list(range(26))),
    ],
)
def test_checkpoints_by_epoch_and_by_time(tmp_path, settings, expected):
    toy.estimator(tmp_path, keep_checkpoint_max=0, **settings).train(toy.batches, epochs=5)
    assert toy.saved_steps(tmp_path) == expected


def test_a_call_after_one_that_ended_normally_starts_a_new_pass(tmp_path):
    seen = []

    def model_fn(features, labels, mode, model):
        seen.extend(features["id"].tolist())
        return toy.model_fn(features, labels, mode, model)

    # The input ends on a step that was saved already, which must not look like an interruption.
    estimator = toy.estimator(tmp_path, model_fn=model_fn, save_checkpoints_steps=5)
    shuffled = toy.rows().shuffle().batch(5)
    estimator.train(shuffled).train(shuffled, steps=2).train(shuffled, resume_input=True)
    first, second = seen[: toy.ROWS], seen[toy.ROWS :]
    assert sorted(first) == sorted(second) == list(range(toy.ROWS))
    assert first != second


def returning(make):
    def model_fn(features, labels, mode, model):
        return make(mode, model(features["x"]).mean())

    return {"model_fn": model_fn}


def with_backward(mode, loss):
    loss.backward(retain_graph=True)
    return te.EstimatorSpec(mode, loss=loss)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (returning(lambda mode, loss: loss), "must return an EstimatorSpec"),
        (returning(lambda mode, loss: te.EstimatorSpec(mode)), r"loss=\.\.\."),
        (returning(lambda mode, loss: te.EstimatorSpec("eval", loss=loss)), "a spec for EVAL"),
        (returning(lambda mode, loss: te.EstimatorSpec(mode, loss=loss.item())), "a tensor"),
        (returning(lambda mode, loss: te.EstimatorSpec(mode, loss=loss.repeat(2))), "one number"),
        (returning(lambda mode, loss: te.EstimatorSpec(mode, loss=loss.detach())), "trainable"),
        (returning(lambda m, loss: te.EstimatorSpec(m, loss=loss, train_op=1)), "optimizer="),
        (returning(lambda m, loss: te.EstimatorSpec(m, loss=loss, optimize="d")), "no optimizer"),
        (returning(lambda m, loss: te.EstimatorSpec(m, loss=loss, loss_weight=-1)), "0 or more"),
        (returning(lambda m, loss: te.EstimatorSpec(m, loss=nn.Linear(1, 1)(loss[None]))), "own"),
        (returning(with_backward), "called backward"),
        ({"model": toy.net()}, "must be a function that builds one"),
        ({"model": lambda: "net"}, "must return a torch.nn.Module"),
        ({"model": None}, "has no model"),
        ({"model": lambda width: None}, "'width', which torchest cannot supply"),
        ({"optimizer": toy.sgd(toy.net())}, "must be a function that builds one"),
        ({"optimizer": torch.optim.Adam}, "lambda model: torch.optim.Adam"),
        ({"optimizer": lambda: toy.sgd(toy.net())}, "not the model's"),
    ],
)
def test_a_broken_contract_is_refused_with_the_fix(tmp_path, arguments, message):
    with pytest.raises(te.TorchestError, match=message):
        toy.estimator(tmp_path, **arguments).train(toy.batches)
    assert toy.saved_steps(tmp_path) in ([], [0])


def test_a_gradient_penalty_is_not_taken_for_a_stray_weight(tmp_path):
    def model_fn(features, mode, model):
        x = features["x"].clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return te.EstimatorSpec(mode, loss=slope.square().mean())

    estimator = toy.estimator(tmp_path, model_fn=model_fn).train(toy.batches)
    assert estimator.get_variable_value("global_step") == 5


@pytest.mark.parametrize(
    ("input_fn", "message"),
    [
        (lambda: (toy.X, toy.Y), "iterable of batches"),
        (lambda: None, "iterable of batches"),
        (toy.rows, r"Add \.batch"),
        (iter(toy.plain_batches()), "do not call it"),
        ([({"x": toy.X}, toy.Y[:3])], r"batch\[0\]\['x'\] has 23, batch\[1\] has 3.*input_context"),
        ([(toy.X, toy.X, toy.Y)], "has 3 parts"),
    ],
)
def test_bad_input_is_refused_with_the_fix(tmp_path, input_fn, message):
    with pytest.raises(te.TorchestError, match=message):
        toy.estimator(tmp_path).train(input_fn)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": lambda: nn.Sequential(nn.Linear(4, 3))}, r"0.weight is \[16, 4\] there"),
        ({"optimizer": lambda model: torch.optim.Adam(model.parameters())}, "fit the optimizer"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_and_left_intact(tmp_path, change, message):
    toy.estimator(tmp_path).train(toy.batches)

    def contents():  # the lock names whoever has taken it last
        paths = set(tmp_path.rglob("*")) - {tmp_path / "state" / "lock"}
        return {path: path.read_bytes() for path in paths if path.is_file()}

    before = contents()
    with pytest.raises(te.CheckpointError, match=message):
        toy.estimator(tmp_path, **change).train(toy.batches)
    assert contents() == before


def test_a_partial_model_fn_keeps_its_own_arguments(tmp_path):
    def model_fn(features, labels, mode, model, scale):
        return te.EstimatorSpec(mode, loss=scale * F.cross_entropy(model(features["x"]), labels))

    estimator = toy.estimator(tmp_path, model_fn=functools.partial(model_fn, scale=0.0))
    toy.assert_same_bits(toy.weights(estimator.train(toy.batches)), by_hand(0).state_dict())


def test_a_model_dir_may_be_a_url_or_hold_pattern_characters(tmp_path):
    for folder in (f"memory://{tmp_path.name}/run", tmp_path / "a [b] *::c"):
        estimator = toy.estimator(folder, keep_checkpoint_max=1, save_checkpoints_steps=2)
        estimator.train(toy.batches).train(toy.batches)
        toy.assert_same_bits(toy.weights(estimator), by_hand(2).state_dict())
        state = te.get_checkpoint_state(folder)
        assert state.all_model_checkpoint_paths == [f"{folder}/model.ckpt-10"]


def test_lazy_layers_train_and_resume_from_before_their_first_batch(tmp_path):
    def trained(folder, hooks=()):
        estimator = toy.estimator(folder, model=lambda: nn.LazyLinear(3))
        return toy.weights(estimator.train(toy.batches, hooks))

    with pytest.raises(toy.Crash):
        trained(tmp_path / "a", [toy.At(2, toy.crash)])
    toy.assert_same_bits(trained(tmp_path / "a"), trained(tmp_path / "b"))


def test_a_finished_job_says_that_its_result_is_of_other_params(tmp_path, caplog):
    for width in (1, 1, 2):
        toy.estimator(tmp_path, params={"width": width, "rate": 1}).train(toy.batches, max_steps=2)
    warnings = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert warnings == [f"These params differ from those of {tmp_path}/model.ckpt-2: width."]
