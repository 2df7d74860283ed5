"""Dynamic tables in an Estimator, under every strategy, against the job by hand."""

import functools
import os
import signal

import pytest
import torch
from torch import nn

import torchest as te
from tests.dynamic import jobs
from tests.support import toy
from torchest.nn.dynamic import memory_guard

BY_AGE = {"min_count": 2, "steps_to_live": 4}  # servers split `max_rows` between them
processes = pytest.mark.processes


def trained(folder, *arguments, **settings):
    return toy.weights(jobs.estimator(folder, *arguments, **settings).train(jobs.batches, epochs=2))


@pytest.mark.parametrize("policy", [{}, jobs.POLICY])
@pytest.mark.parametrize("kind", jobs.OPTIMIZERS)
def test_one_process_trains_it_like_a_plain_embedding(tmp_path, kind, policy):
    toy.assert_close(trained(tmp_path, kind, policy), jobs.by_hand(kind, policy), atol=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {"micro_batch_size": 2},
        {"fast_paths": False},
        pytest.param({"replicas": 3}, marks=processes),
        pytest.param({"replicas": 2, "micro_batch_size": 1}, marks=processes),
        pytest.param(
            {"train_distribute": te.distribute.FullyShardedStrategy(2, num_gpus=0)}, marks=processes
        ),
    ],
    ids=repr,
)
def test_the_split_of_a_batch_does_not_change_the_answer(tmp_path, settings):
    found = trained(tmp_path, "SparseAdam", clip_grad_norm=0.7, **settings)
    toy.assert_close(found, jobs.by_hand("SparseAdam", clip=0.7), atol=1e-5)


@processes
@pytest.mark.parametrize("kind", jobs.OPTIMIZERS)
def test_servers_train_it_alike_and_hand_it_to_any_number_of_others(tmp_path, kind):
    places = [jobs.on_servers(2), {}, jobs.on_servers(3)]
    for where, steps in zip(places, (7, 12, 26), strict=True):
        estimator = jobs.estimator(tmp_path, kind, BY_AGE, clip_grad_norm=0.7, **where)
        estimator.train(jobs.batches, max_steps=steps, epochs=None, resume_input=True)
    toy.assert_close(toy.weights(estimator), jobs.by_hand(kind, BY_AGE, clip=0.7), atol=1e-5)


@processes
def test_several_workers_count_each_id_once_and_servers_share_max_rows(tmp_path):
    where = jobs.on_servers(2, workers=2, transport="zmq")
    state = trained(tmp_path / "a", "Ftrl", {"min_count": 1000}, **where)
    ids, counts = jobs.KNOWN[jobs.PLACES][jobs.MASKS].unique(return_counts=True)
    assert torch.equal(state["table.counted_ids"], ids)
    assert torch.equal(state["table.counts"], 2 * counts)
    assert len(trained(tmp_path / "b", "Ftrl", {"max_rows": 11}, **where)["table.ids"]) == 11


@pytest.mark.parametrize(
    ("kind", "replicas"),
    [*((kind, None) for kind in jobs.OPTIMIZERS), pytest.param("Ftrl", 3, marks=processes)],
)
def test_a_resumed_job_has_the_same_bits(tmp_path, kind, replicas):
    settings = {"replicas": replicas, "save_checkpoints_steps": 2, "clip_grad_norm": 0.7}
    with pytest.raises(toy.Crash):
        estimator = jobs.estimator(tmp_path / "a", kind, **settings)
        estimator.train(jobs.batches, [toy.At(15, toy.crash, rank=0)], epochs=2)
    resumed, whole = (trained(tmp_path / name, kind, **settings) for name in "ab")
    toy.assert_same_bits(resumed, whole)


@processes
def test_a_killed_replica_takes_the_table_from_a_survivor(tmp_path, cluster):
    def run(folder, victim=None):
        hooks = (
            [toy.At(9, lambda run: os.kill(os.getpid(), signal.SIGKILL), rank=victim)]
            if victim is not None
            else []
        )
        estimator = jobs.estimator(folder, "Ftrl", save_checkpoints_steps=4)
        return toy.weights(estimator.train(jobs.batches, hooks, max_steps=26, epochs=None))

    cluster = cluster(chief=1, worker=1)
    tasks = cluster.start_all(lambda: run(tmp_path / "a", victim=0))
    assert tasks["chief:0"].wait() < 0
    found = cluster.start("chief:0", lambda: run(tmp_path / "a")).result()
    assert tasks["worker:0"].wait() == 0
    toy.assert_same_bits(found, cluster.run(lambda: run(tmp_path / "b"))["chief:0"])


def test_rows_of_weight_zero_count_alike_in_a_micro_batch_of_their_own(tmp_path):
    def model_fn(features, labels, mode, model):
        weights = (labels > 0).float()
        loss = ((model(features) - labels).square() * weights).sum() / weights.sum()
        return te.EstimatorSpec(mode, loss=loss, loss_weight=weights.sum())

    whole, split = (
        trained(tmp_path / str(size), "SparseAdam", model_fn=model_fn, micro_batch_size=size)
        for size in (None, 1)
    )
    toy.assert_close(split, whole, atol=1e-5)


def test_evaluation_and_prediction_make_no_rows_and_read_zeros(tmp_path):
    estimator = jobs.estimator(tmp_path, policy={})
    new = {"ids": torch.full((2, 3), 12345), "mask": torch.ones(2, 3, dtype=torch.bool)}
    spec = te.EvalSpec(lambda: [(new, torch.zeros(2))], every_n_steps=3)
    metrics, _ = te.train_and_evaluate(estimator, te.TrainSpec(jobs.batches, 26, epochs=2), spec)
    toy.assert_close(state := toy.weights(estimator), jobs.by_hand("Adagrad", {}), atol=1e-5)
    assert metrics["loss"] == pytest.approx(state["out.bias"].item() ** 2)
    assert [row["y"] for row in estimator.predict([new])] == [state["out.bias"].item()] * 2


def test_a_table_that_a_hook_puts_back_after_the_last_evaluation_is_saved(tmp_path):
    class PutBack(te.Hook):
        kept = None

        def after_evaluate(self, run, metrics):
            if run.global_step == 13 and self.kept:
                run.model.table.load_state_dict(self.kept)
                self.kept = {}
            elif self.kept is None:
                self.kept = run.model.table.state_dict()

    estimator, spec = jobs.estimator(tmp_path), te.EvalSpec(jobs.batches, every_n_steps=5)
    te.train_and_evaluate(estimator, te.TrainSpec(jobs.batches, 13, [PutBack()]), spec)
    early = estimator.load_model(tmp_path / "model.ckpt-5").state_dict()
    assert torch.equal(toy.weights(estimator)["table.weight"], early["table.weight"])


def test_a_frozen_table_neither_grows_nor_forgets(tmp_path):
    freeze = toy.At(5, lambda run: run.model.table.requires_grad_(False))
    early = toy.weights(jobs.estimator(tmp_path / "a").train(jobs.batches, steps=5))
    late = toy.weights(jobs.estimator(tmp_path / "b").train(jobs.batches, [freeze]))
    assert torch.equal(late["table.weight"], early["table.weight"])


def test_fp16_scales_and_unscales_its_gradients(tmp_path):
    found = trained(tmp_path, "SGD", {}, precision="fp16")
    expected = jobs.by_hand("SGD", {})["table.weight"]
    torch.testing.assert_close(found["table.weight"], expected, atol=0.15, rtol=0)


def test_a_compiled_model_fn_calls_it_as_usual(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    toy.assert_close(trained(tmp_path, compile=True), jobs.by_hand("Adagrad"), atol=1e-5)


@pytest.mark.parametrize(
    "where",
    [
        {},
        pytest.param({"replicas": 2}, marks=processes),
        pytest.param(jobs.on_servers(2), marks=processes),
    ],
    ids=["alone", "mirrored", "servers"],
)
def test_a_table_near_its_limit_stops_the_job_with_a_checkpoint_to_go_on_from(tmp_path, where):
    limit = 1000 if "train_distribute" in where else 1700
    full = jobs.estimator(tmp_path, policy={}, max_table_bytes=limit, **where)
    with pytest.raises(te.TableFullError, match=rf"'table.weight' is outgrowing.*is {limit:,}"):
        full.train(jobs.batches, epochs=2)
    assert 0 < toy.saved_steps(tmp_path)[-1] < 13
    toy.assert_close(trained(tmp_path, "Adagrad", {}), jobs.by_hand("Adagrad", {}), atol=1e-5)


def test_so_does_one_that_leaves_the_machine_too_little(tmp_path, monkeypatch):
    assert memory_guard.free_bytes() > 0
    monkeypatch.setattr(memory_guard, "_ASKED_EVERY_BYTES", 500)
    monkeypatch.setattr(memory_guard, "free_bytes", lambda: 1234)
    with pytest.raises(te.TableFullError, match="only 1,234 bytes of memory are free"):
        trained(tmp_path, "Adagrad", {})
    assert toy.saved_steps(tmp_path)[-1] > 0


def _twice(model):
    return {name: toy.sgd(model) for name in "ab"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": lambda model: torch.optim.Adam(model.parameters())}, "Adam cannot train"),
        ({"optimizer": lambda model: torch.optim.Adafactor(model.parameters())}, "cannot train"),
        ({"optimizer": _twice}, "both hold table.weight"),
        ({"ema_decay": 0.9}, "ema_decay cannot average the rows of 'table.weight'"),
    ],
)
def test_what_cannot_work_is_refused_before_a_step(tmp_path, settings, message):
    estimator = toy.estimator(tmp_path, model_fn=jobs.model_fn, model=jobs.Net, **settings)
    with pytest.raises(te.ConfigError, match=message):
        estimator.train(jobs.batches)
    assert not toy.saved_steps(tmp_path)


def test_a_penalty_on_its_parameter_is_refused(tmp_path):
    def model_fn(features, mode, model):
        penalty = sum(parameter.square().sum() for parameter in model.parameters())
        return te.EstimatorSpec(mode, loss=model(features).mean() + penalty)

    with pytest.raises(te.ModelFnError, match=r"uses table\.weight directly"):
        trained(tmp_path, model_fn=model_fn)


@processes
def test_a_custom_loop_on_replicas_is_refused():
    def loop():
        te.distribute.DynamicEmbedding(2)(torch.tensor([1])).sum().backward()

    with pytest.raises(te.TorchestError, match="custom loop on several replicas"):
        toy.mirrored(2).launch(loop)


def test_a_checkpoint_of_another_kind_of_table_does_not_fit(tmp_path):
    def wider():
        model = jobs.Net()
        model.table = te.distribute.DynamicEmbedding(4)
        return model

    def fixed():
        model = jobs.Net()
        model.table = nn.Embedding(9, 3)
        return model

    trained(tmp_path)
    for model, kind in ((wider, "a dynamic table of width 4"), (fixed, "no dynamic table")):
        with pytest.raises(te.CheckpointError, match=f"of width 3 there and {kind} in the model"):
            jobs.estimator(tmp_path, model=model).load_model()


@processes
def test_verify_passes_it(tmp_path):
    report = te.verify(jobs.estimator(tmp_path), jobs.batches)
    assert report.passed, str(report)


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def test_a_table_in_no_optimizer_draws_a_warning(tmp_path, caplog):
    def optimizer(model):
        return torch.optim.SGD(model.out.parameters())

    job = toy.estimator(tmp_path, model_fn=jobs.model_fn, model=jobs.Net, optimizer=optimizer)
    job.train(jobs.batches).train(jobs.batches)
    (said,) = warnings_in(caplog)
    assert "No optimizer holds table.weight" in said


VAIN_EDITS = {
    "nn.init": nn.init.zeros_,
    "through data": lambda weight: weight.data.clamp_(-0.1, 0.1),
    "assigned": lambda weight: setattr(weight, "data", weight.data / 2),
    "new data": lambda weight: setattr(weight, "data", torch.ones(5, 3)),
}


@pytest.mark.parametrize("edit", VAIN_EDITS.values(), ids=VAIN_EDITS)
@pytest.mark.parametrize("place", ["factory", "hook"])
def test_an_edit_that_reaches_no_rows_draws_one_warning(tmp_path, caplog, edit, place):
    def model():
        net = jobs.Net().double().float()
        if place == "factory":
            edit(net.table.weight)
        return net

    hooks = [toy.At(step, lambda run: edit(run.model.table.weight)) for step in (2, 3)]
    optimizer = functools.partial(jobs.optimizers, kind="SGD")
    job = toy.estimator(tmp_path, model_fn=jobs.model_fn, model=model, optimizer=optimizer)
    job.train(jobs.batches, hooks if place == "hook" else [])
    (said,) = warnings_in(caplog)
    assert "table.weight has been changed in place" in said


@pytest.mark.parametrize(
    "strategy", [None, pytest.param(toy.mirrored(2), marks=processes)], ids=["alone", "mirrored"]
)
def test_a_hook_of_the_optimizer_constrains_the_rows(tmp_path, caplog, strategy):
    def optimizer(model):
        def clamp(*_):
            model.table.weight.data.clamp_(-0.1, 0.1)

        sgd = torch.optim.SGD(model.parameters(), 0.1)
        sgd.register_step_post_hook(clamp)
        return sgd

    job = toy.estimator(
        tmp_path, None, jobs.model_fn, jobs.Net, optimizer, train_distribute=strategy
    )
    job.train(jobs.batches).train(jobs.batches)
    assert toy.weights(job)["table.weight"].abs().max() == torch.tensor(0.1)
    assert not warnings_in(caplog)
