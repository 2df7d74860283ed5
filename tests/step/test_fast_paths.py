"""Each fast path against the plain way of doing the same."""

import types

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Subset, TensorDataset

import torchest as te
from tests.support import toy
from tests.support.pretend_gpu import DEVICE
from torchest.distribute.strategy import runtime_of
from torchest.optim.fused import fast_optimizer_step
from torchest.step import nan_guard

ADAMS = {
    "Adam": lambda model, **more: torch.optim.Adam(
        model.parameters(), 0.01, weight_decay=0.1, **more
    ),
    "AdamW": lambda model, **more: torch.optim.AdamW(
        model.parameters(), 0.01, maximize=True, **more
    ),
    "amsgrad": lambda model, **more: torch.optim.Adam(
        model.parameters(), 0.01, amsgrad=True, **more
    ),
}


@pytest.mark.parametrize("build", ADAMS.values(), ids=ADAMS)
def test_adam_is_fused_only_where_the_choice_is_open_and_learns_the_same(tmp_path, build):
    def trained(name, settings, **choice):
        fused = []
        look = toy.At(
            1, lambda run: fused.append(run.optimizers["optimizer"].param_groups[0]["fused"])
        )
        estimator = toy.estimator(
            tmp_path / name, optimizer=lambda model: build(model, **choice), **settings
        )
        return toy.weights(estimator.train(toy.batches, [look], epochs=4)), *fused

    (fast, on), (plain, off) = trained("a", {}), trained("b", {"fast_paths": False})
    chosen, left_alone = trained("c", {}, foreach=False)
    assert (on, off, left_alone) == (True, None, None)
    toy.assert_close(fast, plain)
    toy.assert_same_bits(chosen, plain)
    toy.assert_same_bits(fast, trained("d", {"fast_paths": False}, fused=True)[0])


def test_calling_the_kernel_directly_skips_no_step_hook():
    model, calls = toy.net(), []
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    step = fast_optimizer_step(optimizer)
    model(toy.X).sum().backward()
    step()
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    step()
    assert calls == [1]


def test_gathering_a_tensor_dataset_gives_the_rows_that_loading_them_does(tmp_path):
    class RowByRow(TensorDataset):
        pass

    def trained(kind):
        rows = Subset(Subset(kind(toy.X, toy.Y), range(2, 22)), [-1, 5, 3, 0, 7, 7, 12])
        estimator = toy.estimator(
            tmp_path / kind.__name__, model_fn=te.supervised(torch.nn.CrossEntropyLoss())
        )
        return toy.weights(estimator.train(DataLoader(rows, 3, shuffle=True), epochs=2))

    toy.assert_same_bits(trained(TensorDataset), trained(RowByRow))


@pytest.mark.processes
@pytest.mark.parametrize("replicas", [2, 5])
def test_shared_memory_sums_and_gathers_what_gloo_does(replicas):
    def compare():
        group = runtime_of(te.distribute.get_strategy()).current_replica().group
        generator = torch.Generator().manual_seed(group.rank)
        for dtype in (torch.float32, torch.float64, torch.int64):
            for count in (0, 1, 7, 40_001, 700_003):
                ours = torch.randint(-99, 99, (count,), generator=generator).to(dtype)
                dist.all_reduce(gloos := ours.clone())
                group.memory.all_reduce_(ours)
                assert torch.equal(ours, gloos)
        data = bytes([group.rank]) * (900_000 * group.rank)
        dist.all_gather_object(gloos := [None] * group.size, data)
        return group.memory.all_gather(data) == gloos

    assert toy.mirrored(replicas).launch(compare) == [True] * replicas


@pytest.mark.processes
def test_training_through_shared_memory_is_training_through_gloo(tmp_path):
    def model():  # large enough for several buckets
        return torch.nn.Sequential(
            torch.nn.Linear(4, 600), torch.nn.Linear(600, 600), torch.nn.Linear(600, 3)
        )

    def trained(fast):
        estimator = toy.estimator(
            tmp_path / str(fast), 3, model=model, fast_paths=fast, clip_grad_norm=1
        )
        return toy.weights(estimator.train(toy.batches))

    toy.assert_close(trained(True), trained(False))


@pytest.mark.processes
def test_replicas_in_different_collectives_are_told_so():
    def mismatched():
        group = runtime_of(te.distribute.get_strategy()).current_replica().group
        group.all_reduce_(torch.ones(2 + group.rank))

    with pytest.raises(te.ClusterError, match="different collective calls"):
        toy.mirrored(2).launch(mismatched)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=toy.ON_GPU)])
def test_a_nan_that_is_found_late_was_never_applied_and_names_its_step(
    tmp_path, monkeypatch, device
):
    def model_fn(features, labels, mode, model, global_step):
        spec = toy.model_fn(features, labels, mode, model)
        spec.loss = spec.loss * (float("nan") if global_step == 4 else 1)
        return spec

    def train(name, steps, hooks):
        strategy = te.distribute.OneDeviceStrategy(device)
        settings = {"save_checkpoints_steps": 3, "train_distribute": strategy}
        estimator = toy.estimator(
            tmp_path / name, None, model_fn, optimizer=ADAMS["Adam"], **settings
        )
        return estimator.train(toy.endless, hooks, steps)

    expected, live = toy.weights(train("good", 4, [])), {}
    monkeypatch.setattr(nan_guard, "DEFERRING_DEVICES", (device,))
    with pytest.raises(te.NanLossDuringTrainingError, match="nan in step 5"):
        train("bad", 20, [toy.At(6, lambda run: live.update(run.model.state_dict()))])
    toy.assert_same_bits({name: value.cpu() for name, value in live.items()}, expected)
    assert toy.saved_steps(tmp_path / "bad") == [0, 3]


def test_only_small_steps_of_a_ready_made_estimator_are_taken_on_one_thread(tmp_path):
    def trained(name, units, **settings):
        seen = []

        class Look(te.Hook):
            def after_step(self, run):
                seen.append(torch.get_num_threads())

        config = te.RunConfig(random_seed=0, num_cores=2, save_checkpoints_steps=2, **settings)
        columns = [te.feature_column.numeric_column("x", shape=4)]
        estimator = te.DNNClassifier(units, columns, tmp_path / name, n_classes=3, config=config)
        te.train_and_evaluate(
            estimator,
            te.TrainSpec(toy.batches, hooks=[Look()]),
            te.EvalSpec(toy.batches, steps=1, hooks=[Look()]),
        )
        return toy.weights(estimator), seen

    (fast, threads), (plain, always) = trained("a", [8]), trained("b", [8], fast_paths=False)
    assert threads == [1, 1, 2, 1, 1, 2, 1, 2]  # with an evaluation after steps 2, 4 and 5
    assert set(always) == set(trained("c", [2000, 2000])[1]) == {2}
    toy.assert_close(fast, plain)


def on_pretend_gpu(folder, monkeypatch, model_fn, **settings):
    monkeypatch.setattr(nan_guard, "DEFERRING_DEVICES", (DEVICE.type,))
    strategy = te.distribute.OneDeviceStrategy(DEVICE)
    return toy.estimator(folder, None, model_fn, train_distribute=strategy, **settings)


@pytest.mark.parametrize(("is_on", "waits"), [(True, 0), (False, 10)])
def test_a_step_of_any_optimizer_waits_for_no_gpu(tmp_path, monkeypatch, pretend_gpu, is_on, waits):
    counts = []
    looks = [toy.At(step, lambda run: counts.append(len(pretend_gpu.waits))) for step in (5, 15)]
    settings = {"gpu_fast_paths": is_on, "clip_grad_norm": 1.0}
    estimator = on_pretend_gpu(tmp_path, monkeypatch, toy.model_fn, **settings)
    estimator.train(toy.endless, looks, 20)
    assert counts[1] - counts[0] == waits


def test_a_nan_that_no_optimizer_can_skip_is_never_saved(tmp_path, monkeypatch, pretend_gpu):
    def model_fn(features, labels, mode, model, global_step):
        spec = toy.model_fn(features, labels, mode, model)
        spec.loss = spec.loss * (float("nan") if global_step == 4 else 1)
        return spec

    settings = {"gpu_fast_paths": True, "save_checkpoints_steps": 3}
    with pytest.raises(te.NanLossDuringTrainingError, match="nan in step 5, so nothing from that"):
        on_pretend_gpu(tmp_path, monkeypatch, model_fn, **settings).train(toy.endless, steps=20)
    assert toy.saved_steps(tmp_path) == [0, 3]


def test_a_replaced_step_is_called_beneath_a_scheduler(tmp_path):
    def optimizer(model):
        sgd = toy.sgd(model)
        sgd.step = types.MethodType(lambda self: None, sgd)
        return sgd

    def scheduler(optimizer):
        return torch.optim.lr_scheduler.StepLR(optimizer, 2)

    job = toy.estimator(tmp_path, optimizer=optimizer, lr_scheduler=scheduler).train(toy.batches)
    toy.assert_same_bits(toy.weights(job), job.load_model(tmp_path / "model.ckpt-0").state_dict())
